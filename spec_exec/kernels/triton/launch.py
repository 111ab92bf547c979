"""What all kernels share: how they are declared, and how work of ragged size is cut into tiles."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import current_target

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
_TARGET = None if IS_INTERPRETED else current_target()
CAPABILITY = 0 if _TARGET is None else int(_TARGET.arch)  # such as 90 for Hopper

# From Hopper on, a kernel can start while the one before it is still running, which hides the time that a launch takes.
# NVIDIA calls it programmatic dependent launch.
OVERLAPS_LAUNCHES = tl.constexpr(CAPABILITY >= 90)

# A drafter lays out all its passes in one tensor each of these, so one pass's part may start at any address.
_SLICED_BY_PASS = ("positions", "write_slots", "key_end", "offsets")


def kernel(function: Callable[..., Any]) -> Any:
    """Declares a function that kernels call, as `triton.jit` does.

    Parameters named `num_*` vary with the batch, so Triton is told not to recompile for their values.
    """
    names = inspect.signature(function).parameters
    counts = [name for name in names if name.startswith("num_")]
    slices = [name for name in names if name in _SLICED_BY_PASS]
    return triton.jit(function, do_not_specialize=counts, do_not_specialize_on_alignment=slices)


class launched:
    """The decorator of a kernel that the host launches. The kernel may start before the last one has finished.

    So every one of its programs must call `wait_for_last_kernel` or `follow_last_kernel` before it touches any tensor
    but a weight. One that returned without would let the next kernel overtake the last.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._kernel = kernel(function)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return partial(self._kernel[grid], launch_pdl=OVERLAPS_LAUNCHES.value)


@kernel
def wait_for_last_kernel() -> None:
    """Waits until all earlier kernels have finished, and what they wrote can be read."""
    if OVERLAPS_LAUNCHES:
        tl.extra.cuda.gdc_wait()


@kernel
def let_next_kernel_start() -> None:
    """Lets the next kernel's programs start, up to their own wait, once all programs of this one have come here."""
    if OVERLAPS_LAUNCHES:
        tl.extra.cuda.gdc_launch_dependents()


@kernel
def follow_last_kernel() -> None:
    """Begins a kernel that is so short that the next one may as well start at once."""
    let_next_kernel_start()
    wait_for_last_kernel()


def contiguous(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def next_power_of_two(size: int, at_least: int = 1) -> int:
    """Returns the least power of two that holds `size`, or `at_least` if that is more."""
    return max(at_least, 1 << (size - 1).bit_length())


@kernel
def block_of(axis: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns this program's indices along a grid axis. They are int64, as rows times features may overflow int32."""
    return tl.program_id(axis).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


def ragged_tiles(num_items: int, num_groups: int, tile: int) -> int:
    """Returns how many programs `find_tile` needs, however the items are divided among the groups.

    A tile never spans two groups, so each group may end in one that is partly empty.
    """
    return num_items // tile + num_groups


@kernel
def find_tile(starts: tl.tensor, num_groups: int, SCALE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's group, its first item, and the group's end. A spare program has no item before that end.

    Group g owns the items from `starts[g] * SCALE` on, and the programs from `starts[g] * SCALE // TILE + g` on.
    """
    # This program's group is the last whose first program is not after it. Count such groups, 256 at a time.
    program = tl.program_id(0)
    group = tl.full((), -1, tl.int32)
    for first_group in range(0, num_groups, 256):
        groups = first_group + tl.arange(0, 256)
        first_programs = tl.load(starts + groups, groups < num_groups, 0) * SCALE // TILE + groups
        group += tl.sum(((first_programs <= program) & (groups < num_groups)).to(tl.int32))

    group_start = tl.load(starts + group) * SCALE
    tile_in_group = program - group - group_start // TILE
    first_item = group_start + tile_in_group * TILE
    group_end = tl.load(starts + group + 1) * SCALE
    return group, first_item, group_end
