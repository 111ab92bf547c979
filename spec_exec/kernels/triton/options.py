"""Edits of logits and scores of tokens, as `kernels/options.py` states them. A row without options costs no traffic.

The likeliest tokens are found by their *keys*: int64s that hold a logit in their upper half and a token in their lower,
so that the larger key is the better token, and no two are equal.
"""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels import options
from spec_exec.kernels.options import OptionTables, RowHistories, TokenScores
from spec_exec.kernels.triton.chunks import CHUNK, load_by_chunk, store_by_chunk
from spec_exec.kernels.triton.launch import block_of, follow_last_kernel, kernel, launched, next_power_of_two

_UNCOUNTED = tl.constexpr(options.UNCOUNTED)
_STOP = tl.constexpr(options.STOP)
_MASK_WORD_BITS = tl.constexpr(options.MASK_WORD_BITS)
_MAX_INT32 = tl.constexpr(2**31 - 1)
_MAX_KEY = tl.constexpr(2**63 - 1)
_WIDE_CHUNK = 4 * CHUNK  # most programs return at once, so there should be few


def edit_logits(logits: Tensor, tables: OptionTables, rows: RowHistories) -> Tensor:
    """Edits the logits in place, and returns the originals of the rows that want scores."""
    num_rows, vocab_size = logits.shape
    originals = torch.empty_like(logits)
    chunk = min(_WIDE_CHUNK, next_power_of_two(vocab_size))
    _edit_logits[num_rows, ceil_div(vocab_size, chunk)](
        logits,
        originals,
        *(column.contiguous() for column in rows),
        tables.is_edited,
        tables.is_masked,
        tables.num_scores,
        tables.repetition,
        tables.presence,
        tables.frequency,
        tables.min_len,
        tables.counts,
        tables.marks,
        tables.biases,
        tables.masks,
        num_drafts=rows.drafts.shape[1],
        VOCAB=vocab_size,
        CHUNK=chunk,
        num_warps=8,
    )
    return originals


def score_tokens(logits: Tensor, rows: Tensor, tokens: Tensor, counts: Tensor, *, width: int) -> TokenScores:
    """Returns the first `counts` columns of each token's scores."""
    num_tokens = len(tokens)
    vocab_size = logits.shape[1]
    chunk = min(_WIDE_CHUNK, next_power_of_two(vocab_size))
    num_chunks = ceil_div(vocab_size, chunk)
    block_best = next_power_of_two(width - 1)

    maxima = logits.new_empty(num_tokens, num_chunks)
    sums = logits.new_empty(num_tokens, num_chunks)
    likelier = logits.new_empty(num_tokens, num_chunks, dtype=torch.int32)
    best_keys = tokens.new_empty(num_tokens, num_chunks, block_best)
    inputs = (logits, rows, tokens, counts, maxima, sums, likelier, best_keys)
    _score_chunks[num_tokens, num_chunks](*inputs, VOCAB=vocab_size, CHUNK=chunk, BLOCK_BEST=block_best, num_warps=8)

    scores = TokenScores(
        tokens.new_empty(num_tokens, width), logits.new_empty(num_tokens, width), torch.empty_like(rows)
    )
    _join_scores[(num_tokens,)](
        *inputs,
        *scores,
        VOCAB=vocab_size,
        WIDTH=width,
        CHUNKS=num_chunks,
        BLOCK_CHUNKS=next_power_of_two(num_chunks),
        BLOCK_BEST=block_best,
    )
    return scores


@launched
def _edit_logits(
    logits: tl.tensor,  # edited: [rows, VOCAB]
    originals: tl.tensor,  # out: [rows, VOCAB]
    slots: tl.tensor,  # these three are `RowHistories`
    positions: tl.tensor,
    drafts: tl.tensor,
    is_edited: tl.tensor,  # the rest are `OptionTables`
    is_masked: tl.tensor,
    score_counts: tl.tensor,
    repetitions: tl.tensor,
    presences: tl.tensor,
    frequencies: tl.tensor,
    min_lens: tl.tensor,
    count_table: tl.tensor,
    mark_table: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    num_drafts: int,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Edits one chunk of one row."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    tokens = block_of(1, CHUNK)
    exists = tokens < VOCAB
    slot = tl.load(slots + row)
    is_scored = tl.load(score_counts + slot) > 0
    has_edits = tl.load(is_edited + slot) != 0
    if ~(is_scored | has_edits):
        return
    values = tl.load(logits + row * VOCAB + tokens, exists, 0)
    tl.store(originals + row * VOCAB + tokens, values, exists & is_scored)
    if ~has_edits:
        return

    counts = tl.load(count_table + slot * VOCAB + tokens, exists, 0)
    for index in range(num_drafts):
        counts += (tokens == tl.load(drafts + row * num_drafts + index)).to(tl.int32)
    marks = tl.load(mark_table + slot * VOCAB + tokens, exists, 0)

    repetition = tl.load(repetitions + slot)
    has_occurred = (counts > 0) | (marks & _UNCOUNTED != 0)
    values = tl.where(has_occurred, tl.where(values < 0, values * repetition, tl.div_rn(values, repetition)), values)
    values -= tl.where(counts > 0, counts * tl.load(frequencies + slot) + tl.load(presences + slot), 0)
    values += tl.load(biases + slot * VOCAB + tokens, exists, 0)

    is_early = tl.load(positions + row) < tl.load(min_lens + slot)
    is_banned = is_early & (marks & _STOP != 0)
    if tl.load(is_masked + slot) != 0:
        words = tl.load(masks + row * tl.cdiv(VOCAB, _MASK_WORD_BITS) + tokens // _MASK_WORD_BITS, exists, 0)
        is_banned |= words >> (tokens % _MASK_WORD_BITS).to(tl.int32) & 1 == 0
    tl.store(logits + row * VOCAB + tokens, tl.where(is_banned, -float("inf"), values), exists)


@kernel
def _keys(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Returns the tokens' keys. As an integer, a negative float orders backwards until its other bits are flipped."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)  # adding 0 turns -0 into 0
    ordered = tl.where(bits < 0, bits ^ _MAX_INT32, bits)
    return ordered.to(tl.int64) << 32 | _MAX_INT32 - tokens


@kernel
def _best_keys(keys: tl.tensor, count: tl.tensor, BLOCK_BEST: tl.constexpr) -> tl.tensor:
    """Returns the `count` largest of a block of keys in order, and then the smallest possible key."""
    places = tl.arange(0, BLOCK_BEST)
    best = tl.full([BLOCK_BEST], -_MAX_KEY, tl.int64)
    last = tl.full((), _MAX_KEY, tl.int64)
    for place in range(count):
        last = tl.max(tl.where(keys < last, keys, -_MAX_KEY))
        best = tl.where(places == place, last, best)
    return best


@launched
def _score_chunks(
    logits: tl.tensor,  # [rows, VOCAB]
    rows: tl.tensor,  # [scored]
    own_tokens: tl.tensor,  # [scored]
    counts: tl.tensor,  # [scored]
    maxima: tl.tensor,  # out: [scored, chunks]
    sums: tl.tensor,  # out: [scored, chunks] of the exponentials, relative to the maximum
    likelier: tl.tensor,  # out: [scored, chunks] how many tokens beat the scored one
    best_keys: tl.tensor,  # out: [scored, chunks, BLOCK_BEST]
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_BEST: tl.constexpr,
) -> None:
    """Finds what one chunk of the vocabulary adds to one token's scores."""
    follow_last_kernel()
    index = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + index).to(tl.int32)
    if count == 0:
        return
    row_ptr = logits + tl.load(rows + index) * VOCAB
    tokens = block_of(1, CHUNK)
    values = tl.load(row_ptr + tokens, tokens < VOCAB, -float("inf"))
    maximum = tl.max(values)
    store_by_chunk(maxima, maximum)
    store_by_chunk(sums, tl.sum(tl.exp(values - tl.where(maximum > -float("inf"), maximum, 0))))
    store_by_chunk(likelier, tl.sum((values > tl.load(row_ptr + tl.load(own_tokens + index))).to(tl.int32)))

    best = _best_keys(tl.where(tokens < VOCAB, _keys(values, tokens), -_MAX_KEY), count - 1, BLOCK_BEST)
    tl.store(best_keys + (index * tl.num_programs(1) + tl.program_id(1)) * BLOCK_BEST + tl.arange(0, BLOCK_BEST), best)


@launched
def _join_scores(
    logits: tl.tensor,  # the first eight are those of `_score_chunks`
    rows: tl.tensor,
    own_tokens: tl.tensor,
    counts: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    likelier: tl.tensor,
    best_keys: tl.tensor,
    scored: tl.tensor,  # out: [scored, WIDTH]
    logprobs: tl.tensor,  # out: [scored, WIDTH]
    ranks: tl.tensor,  # out: [scored]
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_BEST: tl.constexpr,
) -> None:
    """Joins the chunks' parts of one token's scores."""
    follow_last_kernel()
    index = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + index).to(tl.int32)
    if count == 0:
        return
    chunk_maxima = load_by_chunk(maxima, -float("inf"), CHUNKS, BLOCK_CHUNKS)
    maximum = tl.max(chunk_maxima)
    log_total = tl.log(tl.sum(load_by_chunk(sums, 0, CHUNKS, BLOCK_CHUNKS) * tl.exp(chunk_maxima - maximum)))

    row_ptr = logits + tl.load(rows + index) * VOCAB
    own_token = tl.load(own_tokens + index)
    tl.store(scored + index * WIDTH, own_token)
    tl.store(logprobs + index * WIDTH, tl.load(row_ptr + own_token) - maximum - log_total)
    tl.store(ranks + index, 1 + tl.sum(load_by_chunk(likelier, 0, CHUNKS, BLOCK_CHUNKS)))

    entries = tl.arange(0, BLOCK_CHUNKS * BLOCK_BEST)
    candidates = tl.load(best_keys + index * CHUNKS * BLOCK_BEST + entries, entries < CHUNKS * BLOCK_BEST, -_MAX_KEY)
    tokens = _MAX_INT32 - (_best_keys(candidates, count - 1, BLOCK_BEST) & _MAX_INT32)
    columns = 1 + tl.arange(0, BLOCK_BEST)
    is_wanted = columns < count
    tl.store(scored + index * WIDTH + columns, tokens, is_wanted)
    tl.store(logprobs + index * WIDTH + columns, tl.load(row_ptr + tokens, is_wanted) - maximum - log_total, is_wanted)
