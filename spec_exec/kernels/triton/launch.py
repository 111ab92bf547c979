"""What all kernels share: how they are declared, and how work of ragged size is cut into tiles."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., Any]) -> Any:
    """Declares a kernel, or a function that kernels call, as `triton.jit` does.

    Parameters named `num_*` vary with the batch, so Triton is told not to recompile for their values.
    """
    counts = [name for name in inspect.signature(function).parameters if name.startswith("num_")]
    return triton.jit(function, do_not_specialize=counts)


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
