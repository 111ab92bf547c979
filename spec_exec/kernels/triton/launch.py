"""What all kernels share: how they are declared, and how work of ragged size is cut into tiles."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit`, except that arguments named `num_*` vary with the batch, and so must not cause a recompilation."""
    counts = [name for name in inspect.signature(function).parameters if name.startswith("num_")]
    return triton.jit(function, do_not_specialize=counts)


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


@kernel
def block_of(axis: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's indices along a grid axis. They are 64 bits wide, as rows times features may not fit in 32."""
    return tl.program_id(axis).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


def ragged_tiles(num_items: int, num_groups: int, tile: int) -> int:
    """How many programs `find_tile` needs, however the items are spread over the groups."""
    return num_items // tile + num_groups


@kernel
def find_tile(starts: tl.tensor, num_groups: int, SCALE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's group, its first item, and the group's end. A spare program's first item is past that end.

    Group g owns the items from `starts[g] * SCALE` on, and the programs from `starts[g] * SCALE // TILE + g` on.
    """
    program = tl.program_id(0)
    group = tl.full((), -1, tl.int32)
    for first in range(0, num_groups, 256):
        groups = first + tl.arange(0, 256)
        programs = tl.load(starts + groups, groups < num_groups, 0) * SCALE // TILE + groups
        group += tl.sum(((programs <= program) & (groups < num_groups)).to(tl.int32))
    start = tl.load(starts + group) * SCALE
    return group, start + (program - group - start // TILE) * TILE, tl.load(starts + group + 1) * SCALE
