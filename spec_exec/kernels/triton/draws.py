"""Random draws, under the same noise as `philox.py` makes on a CPU.

A draw over the vocabulary takes two kernels: one works on each chunk of a row, and the next joins the chunks' results.
"""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.triton.chunks import CHUNK, is_finite, load_by_chunk, load_chunk, store_by_chunk
from spec_exec.kernels.triton.launch import block_of, follow_last_kernel, kernel, launched, next_power_of_two

_BLOCK = 128  # values of noise for one program, in the kernels that do not go over the vocabulary


def gumbel_argmax(scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
    """Returns a token drawn from each row's softmax, or -1 for a row without a finite maximum."""
    num_rows, vocab_size = scores.shape
    num_chunks = ceil_div(vocab_size, CHUNK)
    tokens = torch.empty_like(seeds)
    maxima = scores.new_empty(num_rows, num_chunks)
    argmaxes = scores.new_empty(num_rows, num_chunks, dtype=torch.int32)
    _draw_in_chunks[num_rows, num_chunks](scores, seeds, offsets, maxima, argmaxes, VOCAB=vocab_size, CHUNK=CHUNK)
    _pick_winners[(num_rows,)](
        maxima,
        argmaxes,
        tokens,
        CHUNK=CHUNK,
        CHUNKS=num_chunks,
        BLOCK_CHUNKS=next_power_of_two(num_chunks),
        num_warps=1,
    )
    return tokens


def top_share(logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
    """Returns the largest entry of each row's `softmax(logits + scale * noise)`, or 0 without a finite maximum."""
    num_rows, vocab_size = logits.shape
    num_chunks = ceil_div(vocab_size, CHUNK)
    top_probs = logits.new_empty(num_rows)
    maxima = logits.new_empty(num_rows, num_chunks)
    sums = logits.new_empty(num_rows, num_chunks)
    _sum_in_chunks[num_rows, num_chunks](logits, scales, seeds, offsets, maxima, sums, VOCAB=vocab_size, CHUNK=CHUNK)
    _join_sums[(num_rows,)](
        maxima, sums, top_probs, CHUNKS=num_chunks, BLOCK_CHUNKS=next_power_of_two(num_chunks), num_warps=1
    )
    return top_probs


def gumbel_at(seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
    """Returns the Gumbel noise of `[rows, count]` tokens."""
    noise = torch.empty_like(tokens, dtype=torch.float32)
    num_tokens = tokens.numel()
    _gumbel_at[(ceil_div(num_tokens, _BLOCK),)](
        seeds, offsets, tokens, noise, num_tokens=num_tokens, TOKENS_PER_ROW=tokens.shape[1], BLOCK=_BLOCK
    )
    return noise


def uniform(seeds: Tensor, offsets: Tensor) -> Tensor:
    """Returns a number between 0 and 1 for each row, independent of its Gumbel noise."""
    out = torch.empty_like(seeds, dtype=torch.float32)
    num_rows = len(seeds)
    _uniform[(ceil_div(num_rows, _BLOCK),)](seeds, offsets, out, num_rows=num_rows, BLOCK=_BLOCK)
    return out


@kernel
def _words(seed: tl.tensor, offset: tl.tensor, counters: tl.tensor, DOMAIN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns Philox's four random words for each counter. `DOMAIN` is 0 for Gumbel noise, and 1 for uniforms."""
    zeros = tl.zeros_like(counters).to(tl.uint32)
    offset_low = zeros + offset.to(tl.uint32)
    offset_high = zeros + (offset >> 32).to(tl.uint32)
    word0, word1, word2, word3 = tl.philox(seed, counters.to(tl.uint32), offset_low, offset_high, zeros + DOMAIN)
    return word0, word1, word2, word3


@kernel
def _as_gumbel(bits: tl.tensor) -> tl.tensor:
    """Turns random words into Gumbel noise. It works in float64, where `1 - uniforms` is exact."""
    uniforms = (bits.to(tl.float64) + 0.5) * 2.0**-32
    return -tl.log(-tl.log(1 - uniforms)).to(tl.float32)


@kernel
def _chunk_noise(seed: tl.tensor, offset: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Returns the Gumbel noise of this program's chunk. Token t takes word `t % 4` of counter `t // 4`."""
    word0, word1, word2, word3 = _words(seed, offset, block_of(1, CHUNK // 4), DOMAIN=0)
    return _as_gumbel(tl.interleave(tl.interleave(word0, word2), tl.interleave(word1, word3)))


@launched
def _draw_in_chunks(
    scores: tl.tensor,  # [rows, VOCAB]
    seeds: tl.tensor,  # [rows]
    offsets: tl.tensor,  # [rows]
    maxima: tl.tensor,  # out: [rows, chunks]
    argmaxes: tl.tensor,  # out: [rows, chunks], as indices within the chunk
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Finds a chunk's best token under the noise."""
    follow_last_kernel()
    row, _, values = load_chunk(scores, VOCAB, CHUNK)
    if is_finite(tl.max(values)):  # the filters leave most chunks empty, and those need no noise
        values += _chunk_noise(tl.load(seeds + row), tl.load(offsets + row), CHUNK)
    maximum, argmax = tl.max(values, 0, return_indices=True)
    store_by_chunk(maxima, maximum)
    store_by_chunk(argmaxes, argmax)


@launched
def _pick_winners(
    maxima: tl.tensor,  # [rows, CHUNKS]
    argmaxes: tl.tensor,  # [rows, CHUNKS]
    tokens: tl.tensor,  # out: [rows]
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Picks the best of a row's chunks' best tokens."""
    follow_last_kernel()
    row = tl.program_id(0)
    chunk_maxima = load_by_chunk(maxima, -float("inf"), CHUNKS, BLOCK_CHUNKS)
    maximum, chunk = tl.max(chunk_maxima, 0, return_indices=True)
    winner = chunk * CHUNK + tl.load(argmaxes + row * CHUNKS + chunk)
    tl.store(tokens + row, tl.where(is_finite(maximum), winner, -1))


@launched
def _sum_in_chunks(
    logits: tl.tensor,  # [rows, VOCAB]
    scales: tl.tensor,  # [rows]
    seeds: tl.tensor,  # [rows]
    offsets: tl.tensor,  # [rows]
    maxima: tl.tensor,  # out: [rows, chunks]
    sums: tl.tensor,  # out: [rows, chunks]
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Finds the maximum of a chunk's noisy logits, and the sum of their exponentials relative to it."""
    follow_last_kernel()
    row, _, values = load_chunk(logits, VOCAB, CHUNK)
    scale = tl.load(scales + row)
    if scale > 0:
        values += scale * _chunk_noise(tl.load(seeds + row), tl.load(offsets + row), CHUNK)
    maximum = tl.max(values)
    store_by_chunk(maxima, maximum)
    store_by_chunk(sums, tl.sum(tl.exp(values - tl.where(is_finite(maximum), maximum, 0))))


@launched
def _join_sums(
    maxima: tl.tensor,  # [rows, CHUNKS]
    sums: tl.tensor,  # [rows, CHUNKS]
    top_probs: tl.tensor,  # out: [rows]
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Rescales a row's sums to its overall maximum. The top token's probability is 1 over their total."""
    follow_last_kernel()
    chunk_maxima = load_by_chunk(maxima, -float("inf"), CHUNKS, BLOCK_CHUNKS)
    top_prob = 0.0
    if is_finite(tl.max(chunk_maxima)):
        chunk_sums = load_by_chunk(sums, 0, CHUNKS, BLOCK_CHUNKS)
        top_prob = 1 / tl.sum(chunk_sums * tl.exp(chunk_maxima - tl.max(chunk_maxima)))
    tl.store(top_probs + tl.program_id(0), top_prob)


@launched
def _gumbel_at(
    seeds: tl.tensor,  # [rows]
    offsets: tl.tensor,  # [rows]
    tokens: tl.tensor,  # [rows, TOKENS_PER_ROW]
    noise: tl.tensor,  # out: [rows, TOKENS_PER_ROW]
    num_tokens: int,  # in all rows together
    TOKENS_PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_last_kernel()
    indices = block_of(0, BLOCK)
    rows = indices // TOKENS_PER_ROW
    exists = indices < num_tokens
    token = tl.load(tokens + indices, exists, 0)
    seed = tl.load(seeds + rows, exists, 0)
    offset = tl.load(offsets + rows, exists, 0)

    # Token t takes word `t % 4` of counter `t // 4`.
    word0, word1, word2, word3 = _words(seed, offset, token // 4, DOMAIN=0)
    is_even = token % 2 == 0
    bits = tl.where(token % 4 < 2, tl.where(is_even, word0, word1), tl.where(is_even, word2, word3))
    tl.store(noise + indices, _as_gumbel(bits), exists)


@launched
def _uniform(seeds: tl.tensor, offsets: tl.tensor, out: tl.tensor, num_rows: int, BLOCK: tl.constexpr) -> None:
    follow_last_kernel()
    rows = block_of(0, BLOCK)
    exists = rows < num_rows
    seed = tl.load(seeds + rows, exists, 0)
    offset = tl.load(offsets + rows, exists, 0)
    bits, _, _, _ = _words(seed, offset, rows * 0, DOMAIN=1)
    # The top 23 bits and a half are exact in float32, so the result is never 0 or 1.
    tl.store(out + rows, ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23, exists)
