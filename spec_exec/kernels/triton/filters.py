"""Temperature, min-p, top-k and top-p, without a sort, and divided so that even one row keeps every SM busy.

A token's *gap* is how far its logit is below the row's maximum, divided by the temperature. Its score is `-gap`, and
its *mass* is `exp(-gap)`. Every filter keeps the tokens up to some gap, the *cut*. Four kernels find and apply it:

1. `_find_maxima`: each chunk of the vocabulary finds its maximum.
2. `_list_candidates`: each chunk lists the gaps of the few tokens that could survive the cut.
3. `_find_cut`: one program for each row finds the cut in that list, by bisecting its bits.
4. `_write_scores`: each chunk writes its scores.

Gaps are not negative, so their bits order as integers. Masses are integers too, so that sums do not depend on the
order in which the chunks happened to finish.
"""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.interface import Filters
from spec_exec.kernels.triton.chunks import CHUNK, is_finite, load_by_chunk, load_chunk, store_by_chunk
from spec_exec.kernels.triton.launch import follow_last_kernel, kernel, launched, next_power_of_two

_MAX_BLOCK_GAPS = 4096  # how much of a row's list `_find_cut` reads at a time


def filter_logits(logits: Tensor, filters: Filters) -> Tensor:
    """Returns `[rows, vocab]` scores whose maximum is 0, with -inf for the tokens that each row's filters exclude."""
    num_rows, vocab_size = logits.shape
    num_chunks = ceil_div(vocab_size, CHUNK)
    block_chunks = next_power_of_two(num_chunks)

    scores = torch.empty_like(logits)
    listed_gaps = scores  # the lists are finished with before the scores are written, so they borrow their memory
    maxima = logits.new_empty(num_rows, num_chunks)
    argmaxes = logits.new_empty(num_rows, num_chunks, dtype=torch.int32)
    tallies = logits.new_empty(num_rows, 2, dtype=torch.int64)  # a row's list's length, and the mass that min-p leaves
    cuts = logits.new_empty(num_rows)

    temperatures = filters.temperature.contiguous()
    top_ks = filters.top_k.contiguous()
    top_ps = filters.top_p.contiguous()
    min_ps = filters.min_p.contiguous()

    _find_maxima[num_rows, num_chunks](logits, maxima, argmaxes, tallies, VOCAB=vocab_size, CHUNK=CHUNK)
    _list_candidates[num_rows, num_chunks](
        logits,
        maxima,
        temperatures,
        top_ks,
        top_ps,
        min_ps,
        listed_gaps,
        tallies,
        VOCAB=vocab_size,
        CHUNK=CHUNK,
        CHUNKS=num_chunks,
        BLOCK_CHUNKS=block_chunks,
    )
    _find_cut[(num_rows,)](
        listed_gaps,
        tallies,
        top_ks,
        top_ps,
        min_ps,
        cuts,
        VOCAB=vocab_size,
        BLOCK=min(_MAX_BLOCK_GAPS, next_power_of_two(vocab_size)),
        num_warps=8,
    )
    _write_scores[num_rows, num_chunks](
        logits,
        maxima,
        argmaxes,
        temperatures,
        cuts,
        scores,
        VOCAB=vocab_size,
        CHUNK=CHUNK,
        CHUNKS=num_chunks,
        BLOCK_CHUNKS=block_chunks,
    )
    return scores


@kernel
def _gaps(logits: tl.tensor, maximum: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Returns each token's gap: how deep its score lies below 0."""
    return tl.where(logits < maximum, tl.div_rn(maximum - logits, temperature), 0)


@kernel
def _masses(gaps: tl.tensor) -> tl.tensor:
    """Returns each token's unnormalised probability in fixed point, where the best token has 2**40."""
    return (tl.exp(-gaps) * 2.0**40).to(tl.int64)


@kernel
def _min_p_cut(min_p: tl.tensor) -> tl.tensor:
    """Returns the largest gap that min-p keeps. It is finite even if min-p is off, so it excludes a logit of -inf."""
    return tl.where(min_p > 0, tl.abs(tl.log(tl.maximum(min_p, 1e-37))), 3e38)


@launched
def _find_maxima(
    logits: tl.tensor,  # [rows, VOCAB]
    maxima: tl.tensor,  # out: [rows, chunks]
    argmaxes: tl.tensor,  # out: [rows, chunks], as indices within the chunk
    tallies: tl.tensor,  # out: [rows, 2]
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Finds a chunk's first maximum. A row's first chunk also zeroes the row's tallies, for the next kernel."""
    follow_last_kernel()
    row, _, values = load_chunk(logits, VOCAB, CHUNK)
    maximum, argmax = tl.max(values, 0, return_indices=True)
    store_by_chunk(maxima, maximum)
    store_by_chunk(argmaxes, argmax)
    tl.store(tallies + 2 * row + tl.arange(0, 2), 0, mask=tl.program_id(1) == 0)


@launched
def _list_candidates(
    logits: tl.tensor,  # [rows, VOCAB]
    maxima: tl.tensor,  # [rows, CHUNKS]
    temperatures: tl.tensor,  # [rows]
    top_ks: tl.tensor,  # [rows]
    top_ps: tl.tensor,  # [rows]
    min_ps: tl.tensor,  # [rows]
    listed_gaps: tl.tensor,  # out: [rows, VOCAB], filled from the left in no fixed order
    tallies: tl.tensor,  # added to: [rows, 2], the length of the row's list, and the mass that min-p leaves
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Appends to its row's list the gaps of a chunk's tokens that top-k or top-p might keep."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    chunk_maxima = load_by_chunk(maxima, -float("inf"), CHUNKS, BLOCK_CHUNKS)
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    maximum = tl.max(chunk_maxima)
    has_top_k = (top_k > 0) & (top_k < VOCAB)
    needs_list = (temperature > 0) & (has_top_k | (top_p < 1)) & is_finite(maximum)
    if ~needs_list:
        return

    _, _, values = load_chunk(logits, VOCAB, CHUNK)
    gaps = _gaps(values, maximum, temperature)
    min_p_cut = _min_p_cut(tl.load(min_ps + row))
    tl.atomic_add(tallies + 2 * row + 1, tl.sum(tl.where(gaps <= min_p_cut, _masses(gaps), 0)))

    if has_top_k:
        # At least k tokens are as high as the k-th highest of the chunks' maxima, so no lower one is in the top k.
        if BLOCK_CHUNKS > 1:
            chunk_maxima = tl.sort(chunk_maxima, descending=True)
        is_listed = values >= tl.max(tl.where(tl.arange(0, BLOCK_CHUNKS) == top_k - 1, chunk_maxima, -float("inf")))
    else:
        # All tokens with a larger gap than this hold less than 1 - top_p of the mass together.
        is_listed = gaps <= tl.log(VOCAB / (1 - top_p))
    is_listed &= gaps <= min_p_cut

    # Reserve room at the end of the list, and pack this chunk's gaps into it.
    counts = is_listed.to(tl.int32)
    start = tl.atomic_add(tallies + 2 * row, tl.sum(counts).to(tl.int64))
    tl.store(listed_gaps + row * VOCAB + start + tl.cumsum(counts, 0) - 1, gaps, is_listed)


@kernel
def _weight_within(
    row_gaps: tl.tensor, length: tl.tensor, limit: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the weight of the listed gaps whose bits are at most `limit`: their mass, or else their number."""
    weights = tl.zeros([BLOCK], tl.int64)
    for start in range(0, length, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        gaps = tl.load(row_gaps + indices, indices < length, float("inf"))
        is_within = gaps.to(tl.int32, bitcast=True) <= limit
        weights += tl.where(is_within, _masses(gaps) if BY_MASS else 1, 0)
    return tl.sum(weights)


@kernel
def _least_limit(
    row_gaps: tl.tensor,
    length: tl.tensor,
    high: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the least limit within which the weight reaches `wanted`, or `high` if none below that does."""
    low = tl.zeros_like(high)
    while low < high:
        middle = low + (high - low) // 2
        is_enough = _weight_within(row_gaps, length, middle, BY_MASS, BLOCK) >= wanted
        low = tl.where(is_enough, low, middle + 1)
        high = tl.where(is_enough, middle, high)
    return high


@launched
def _find_cut(
    listed_gaps: tl.tensor,  # [rows, VOCAB]
    tallies: tl.tensor,  # [rows, 2]
    top_ks: tl.tensor,  # [rows]
    top_ps: tl.tensor,  # [rows]
    min_ps: tl.tensor,  # [rows]
    cuts: tl.tensor,  # out: [rows]
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the largest gap that a row keeps. It starts from min-p's; top-k and then top-p each tighten it."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(tallies + 2 * row).to(tl.int32)
    mass = tl.load(tallies + 2 * row + 1)
    row_gaps = listed_gaps + row * VOCAB
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)

    cut_bits = _min_p_cut(tl.load(min_ps + row)).to(tl.int32, bitcast=True)
    if (length > 0) & (top_k > 0) & (top_k < VOCAB):
        cut_bits = _least_limit(row_gaps, length, cut_bits, top_k, BY_MASS=False, BLOCK=BLOCK)
        mass = _weight_within(row_gaps, length, cut_bits, BY_MASS=True, BLOCK=BLOCK)
    if (length > 0) & (top_p < 1):
        wanted_mass = (top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
        cut_bits = _least_limit(row_gaps, length, cut_bits, wanted_mass, BY_MASS=True, BLOCK=BLOCK)
    tl.store(cuts + row, cut_bits.to(tl.float32, bitcast=True))


@launched
def _write_scores(
    logits: tl.tensor,  # [rows, VOCAB]
    maxima: tl.tensor,  # [rows, CHUNKS]
    argmaxes: tl.tensor,  # [rows, CHUNKS]
    temperatures: tl.tensor,  # [rows]
    cuts: tl.tensor,  # [rows]
    scores: tl.tensor,  # out: [rows, VOCAB]
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Writes a chunk's scores: `-gap` for the tokens that are kept, and -inf for the others."""
    follow_last_kernel()
    row, tokens, values = load_chunk(logits, VOCAB, CHUNK)
    chunk_maxima = load_by_chunk(maxima, -float("inf"), CHUNKS, BLOCK_CHUNKS)
    maximum, best_chunk = tl.max(chunk_maxima, 0, return_indices=True)
    temperature = tl.load(temperatures + row)
    gaps = tl.zeros([CHUNK], tl.float32)
    if (temperature > 0) & is_finite(maximum):
        gaps = _gaps(values, maximum, temperature)
        is_kept = gaps <= tl.load(cuts + row)
    else:
        # A greedy row keeps its first maximum alone. A row without a finite maximum keeps nothing.
        best_token = best_chunk * CHUNK + tl.load(argmaxes + row * CHUNKS + best_chunk)
        is_kept = tokens == tl.where(is_finite(maximum), best_token, -1)
    tl.store(scores + row * VOCAB + tokens, tl.where(is_kept, -gaps, -float("inf")), tokens < VOCAB)
