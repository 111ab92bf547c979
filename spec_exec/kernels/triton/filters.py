"""Temperature, min-p, top-k and top-p, without a sort and with every processor at work on even one row.

1. Each chunk of the vocabulary finds its maximum.
2. Each chunk lists the few tokens that could survive a cut, by their depth: how far their score is below 0.
3. One program for each row finds the depth of the cut in that list, bit by bit.
4. Each chunk writes its scores.

Depths are not negative, so their bits order as integers. Masses are integers too: sums do not depend on the order
in which the chunks happened to finish.
"""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.interface import Filters
from spec_exec.kernels.triton.launch import block_of, blocks, kernel, power_of_two

CHUNK = 1024


def filter_logits(logits: Tensor, filters: Filters) -> Tensor:
    rows, vocab = logits.shape
    grid = (rows, blocks(vocab, CHUNK))
    scores = torch.empty_like(logits)
    maxima = logits.new_empty(grid)
    firsts = logits.new_empty(grid, dtype=torch.int32)
    tallies = logits.new_empty(rows, 2, dtype=torch.int64)
    cuts = logits.new_empty(rows)
    sizes = (vocab, CHUNK)
    chunks = (grid[1], power_of_two(grid[1]))
    settings = [each.contiguous() for each in (filters.temperature, filters.top_k, filters.top_p, filters.min_p)]
    _find_maxima[grid](logits, maxima, firsts, tallies, *sizes)
    _list_candidates[grid](logits, maxima, *settings, scores, tallies, *sizes, *chunks)  # `scores` is free so far
    _find_cut[(rows,)](scores, tallies, *settings[1:], cuts, vocab, min(4096, power_of_two(vocab)), num_warps=8)
    _write_scores[grid](logits, maxima, firsts, settings[0], cuts, scores, *sizes, *chunks)
    return scores


@kernel
def load_chunk(matrix: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row, its tokens, and their values. NaN reads as +inf, so that a maximum shows it."""
    row = tl.program_id(0).to(tl.int64)
    tokens = block_of(1, CHUNK)
    values = tl.load(matrix + row * VOCAB + tokens, tokens < VOCAB, -float("inf"))
    return row, tokens, tl.where(values == values, values, float("inf"))


@kernel
def load_by_chunk(table: tl.tensor, other: float, CHUNKS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """This program's row of a `[rows, chunks]` table."""
    return tl.load(table + tl.program_id(0) * CHUNKS + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < CHUNKS, other)


@kernel
def store_by_chunk(table: tl.tensor, value: tl.tensor) -> None:
    tl.store(table + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), value)


@kernel
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@kernel
def _depths(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(logits < top, tl.div_rn(top - logits, temperature), 0)


@kernel
def _masses(depths: tl.tensor) -> tl.tensor:
    return (tl.exp(-depths) * 2.0**40).to(tl.int64)


@kernel
def _min_p_cut(min_p: tl.tensor) -> tl.tensor:
    """Finite, so that it excludes a token whose logit is -inf."""
    return tl.where(min_p > 0, tl.abs(tl.log(tl.maximum(min_p, 1e-37))), 3e38)


@kernel
def _find_maxima(
    logits: tl.tensor,
    maxima: tl.tensor,
    firsts: tl.tensor,
    tallies: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, _, values = load_chunk(logits, VOCAB, CHUNK)
    top, first = tl.max(values, 0, return_indices=True)
    store_by_chunk(maxima, top)
    store_by_chunk(firsts, first)
    tl.store(tallies + 2 * row + tl.arange(0, 2), 0, tl.program_id(1) == 0)


@kernel
def _list_candidates(
    logits: tl.tensor, maxima: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    min_ps: tl.tensor, listed: tl.tensor, tallies: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A row's tallies are the length of its list, and the mass that min-p leaves."""
    row = tl.program_id(0).to(tl.int64)
    tops = load_by_chunk(maxima, -float("inf"), CHUNKS, WIDTH)
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    top = tl.max(tops)
    has_top_k = (top_k > 0) & (top_k < VOCAB)
    if ~((temperature > 0) & (has_top_k | (top_p < 1)) & is_finite(top)):
        return
    _, _, values = load_chunk(logits, VOCAB, CHUNK)
    depths = _depths(values, top, temperature)
    cut = _min_p_cut(tl.load(min_ps + row))
    tl.atomic_add(tallies + 2 * row + 1, tl.sum(tl.where(depths <= cut, _masses(depths), 0)))
    if has_top_k:  # at least k tokens are as high as the k-th highest of the chunks' maxima
        if WIDTH > 1:
            tops = tl.sort(tops, descending=True)
        is_listed = values >= tl.max(tl.where(tl.arange(0, WIDTH) == top_k - 1, tops, -float("inf")))
    else:  # all that are deeper than this hold less than 1 - top_p together
        is_listed = depths <= tl.log(VOCAB / (1 - top_p))
    is_listed &= depths <= cut
    counts = is_listed.to(tl.int32)
    start = tl.atomic_add(tallies + 2 * row, tl.sum(counts).to(tl.int64))
    tl.store(listed + row * VOCAB + start + tl.cumsum(counts, 0) - 1, depths, is_listed)


@kernel
def _weight_within(
    listed: tl.tensor, count: tl.tensor, limit: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number, or the mass, of the depths whose bits are at most `limit`."""
    weights = tl.zeros([BLOCK], tl.int64)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        depths = tl.load(listed + places, places < count, float("inf"))
        weights += tl.where(depths.to(tl.int32, bitcast=True) <= limit, _masses(depths) if BY_MASS else 1, 0)
    return tl.sum(weights)


@kernel
def _least_limit(
    listed: tl.tensor, count: tl.tensor, most: tl.tensor, wanted: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The least limit within which the weight is as `wanted`; `most` if there is none."""
    least = tl.zeros_like(most)
    while least < most:
        middle = least + (most - least) // 2
        is_enough = _weight_within(listed, count, middle, BY_MASS, BLOCK) >= wanted
        least = tl.where(is_enough, least, middle + 1)
        most = tl.where(is_enough, middle, most)
    return most


@kernel
def _find_cut(
    listed: tl.tensor, tallies: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    min_ps: tl.tensor, cuts: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(tallies + 2 * row).to(tl.int32)
    mass = tl.load(tallies + 2 * row + 1)
    listed = listed + row * VOCAB
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    cut = _min_p_cut(tl.load(min_ps + row)).to(tl.int32, bitcast=True)
    if (count > 0) & (top_k > 0) & (top_k < VOCAB):
        cut = _least_limit(listed, count, cut, top_k, False, BLOCK)
        mass = _weight_within(listed, count, cut, True, BLOCK)
    if (count > 0) & (top_p < 1):
        cut = _least_limit(listed, count, cut, (top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64), True, BLOCK)
    tl.store(cuts + row, cut.to(tl.float32, bitcast=True))


@kernel
def _write_scores(
    logits: tl.tensor, maxima: tl.tensor, firsts: tl.tensor, temperatures: tl.tensor, cuts: tl.tensor,
    scores: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, tokens, values = load_chunk(logits, VOCAB, CHUNK)
    top, chunk = tl.max(load_by_chunk(maxima, -float("inf"), CHUNKS, WIDTH), 0, return_indices=True)
    temperature = tl.load(temperatures + row)
    depths = tl.zeros([CHUNK], tl.float32)
    if (temperature > 0) & is_finite(top):
        depths = _depths(values, top, temperature)
        is_kept = depths <= tl.load(cuts + row)
    else:
        is_kept = tokens == tl.where(is_finite(top), chunk * CHUNK + tl.load(firsts + row * CHUNKS + chunk), -1)
    tl.store(scores + row * VOCAB + tokens, tl.where(is_kept, -depths, -float("inf")), tokens < VOCAB)
