"""The noise of `philox.py`, and draws under it. A row is cut into chunks, whose results a second kernel joins."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.triton.filters import CHUNK, is_finite, load_by_chunk, load_chunk, store_by_chunk
from spec_exec.kernels.triton.launch import block_of, blocks, kernel, power_of_two


def gumbel_argmax(scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
    rows, vocab = scores.shape
    grid = (rows, blocks(vocab, CHUNK))
    tokens = torch.empty_like(seeds)
    maxima = scores.new_empty(grid)
    firsts = scores.new_empty(grid, dtype=torch.int32)
    _draw_in_chunks[grid](scores, seeds, offsets, maxima, firsts, vocab, CHUNK)
    _pick_winners[(rows,)](maxima, firsts, tokens, CHUNK, grid[1], power_of_two(grid[1]), num_warps=1)
    return tokens


def top_share(logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
    rows, vocab = logits.shape
    grid = (rows, blocks(vocab, CHUNK))
    shares = logits.new_empty(rows)
    maxima = logits.new_empty(grid)
    sums = logits.new_empty(grid)
    _sum_in_chunks[grid](logits, scales, seeds, offsets, maxima, sums, vocab, CHUNK)
    _join_sums[(rows,)](maxima, sums, shares, grid[1], power_of_two(grid[1]), num_warps=1)
    return shares


def gumbel_at(seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
    noise = torch.empty_like(tokens, dtype=torch.float32)
    _gumbel_at[(blocks(tokens.numel(), 128),)](seeds, offsets, tokens, noise, tokens.numel(), tokens.shape[1], 128)
    return noise


def uniform(seeds: Tensor, offsets: Tensor) -> Tensor:
    out = torch.empty_like(seeds, dtype=torch.float32)
    _uniform[(blocks(len(seeds), 128),)](seeds, offsets, out, len(seeds), 128)
    return out


@kernel
def _words(seed: tl.tensor, offset: tl.tensor, counters: tl.tensor, DOMAIN: tl.constexpr) -> tuple[tl.tensor, ...]:
    zeros = tl.zeros_like(counters).to(tl.uint32)
    low = zeros + offset.to(tl.uint32)
    high = zeros + (offset >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(seed, counters.to(tl.uint32), low, high, zeros + DOMAIN)
    return a, b, c, d


@kernel
def _as_gumbel(bits: tl.tensor) -> tl.tensor:
    """In 64 bits, where one less the uniform is exact."""
    return -tl.log(-tl.log(1 - (bits.to(tl.float64) + 0.5) * 2.0**-32)).to(tl.float32)


@kernel
def _chunk_noise(seed: tl.tensor, offset: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    a, b, c, d = _words(seed, offset, block_of(1, CHUNK // 4), 0)
    return _as_gumbel(tl.interleave(tl.interleave(a, c), tl.interleave(b, d)))


@kernel
def _draw_in_chunks(
    scores: tl.tensor, seeds: tl.tensor, offsets: tl.tensor, maxima: tl.tensor, firsts: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row, _, values = load_chunk(scores, VOCAB, CHUNK)
    if is_finite(tl.max(values)):  # the filters leave most chunks empty
        values += _chunk_noise(tl.load(seeds + row), tl.load(offsets + row), CHUNK)
    top, first = tl.max(values, 0, return_indices=True)
    store_by_chunk(maxima, top)
    store_by_chunk(firsts, first)


@kernel
def _pick_winners(
    maxima: tl.tensor,
    firsts: tl.tensor,
    tokens: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    top, chunk = tl.max(load_by_chunk(maxima, -float("inf"), CHUNKS, WIDTH), 0, return_indices=True)
    tl.store(tokens + row, tl.where(is_finite(top), chunk * CHUNK + tl.load(firsts + row * CHUNKS + chunk), -1))


@kernel
def _sum_in_chunks(
    logits: tl.tensor, scales: tl.tensor, seeds: tl.tensor, offsets: tl.tensor, maxima: tl.tensor, sums: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row, _, values = load_chunk(logits, VOCAB, CHUNK)
    scale = tl.load(scales + row)
    if scale > 0:
        values += scale * _chunk_noise(tl.load(seeds + row), tl.load(offsets + row), CHUNK)
    top = tl.max(values)
    store_by_chunk(maxima, top)
    store_by_chunk(sums, tl.sum(tl.exp(values - tl.where(is_finite(top), top, 0))))


@kernel
def _join_sums(
    maxima: tl.tensor, sums: tl.tensor, shares: tl.tensor, CHUNKS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    tops = load_by_chunk(maxima, -float("inf"), CHUNKS, WIDTH)
    share = 0.0
    if is_finite(tl.max(tops)):
        share = 1 / tl.sum(load_by_chunk(sums, 0, CHUNKS, WIDTH) * tl.exp(tops - tl.max(tops)))
    tl.store(shares + tl.program_id(0), share)


@kernel
def _gumbel_at(
    seeds: tl.tensor, offsets: tl.tensor, tokens: tl.tensor, noise: tl.tensor, num_tokens: int,
    PER_ROW: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = block_of(0, BLOCK)
    rows = places // PER_ROW
    exists = places < num_tokens
    token = tl.load(tokens + places, exists, 0)
    a, b, c, d = _words(tl.load(seeds + rows, exists, 0), tl.load(offsets + rows, exists, 0), token // 4, 0)
    is_even = token % 2 == 0
    bits = tl.where(token % 4 < 2, tl.where(is_even, a, b), tl.where(is_even, c, d))
    tl.store(noise + places, _as_gumbel(bits), exists)


@kernel
def _uniform(seeds: tl.tensor, offsets: tl.tensor, out: tl.tensor, num_rows: int, BLOCK: tl.constexpr) -> None:
    rows = block_of(0, BLOCK)
    exists = rows < num_rows
    bits, _, _, _ = _words(tl.load(seeds + rows, exists, 0), tl.load(offsets + rows, exists, 0), rows * 0, 1)
    tl.store(out + rows, ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23, exists)
