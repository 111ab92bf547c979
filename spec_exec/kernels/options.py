"""Requests' options as tables on the device, and in plain torch what the two kernels that read them compute.

An *edit* changes a row's logits before a token is drawn from them: a penalty, a bias, a ban or a grammar's mask. A
*score* is a token's log-probability and rank under the logits as they were before any edit.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The bits of `OptionTables.marks`.
UNCOUNTED = 1  # the token is in the part of the prompt that only the repetition penalty looks at
STOP = 2  # the token would end the request

MASK_WORD_BITS = 32


@dataclass(frozen=True, slots=True, kw_only=True)
class OptionTables:
    """The options of each slot's request. A slot's penalties and rows of tables count only while it `is_edited`."""

    is_edited: Tensor  # bool [slots]
    is_masked: Tensor  # bool [slots]; its rows have entries in `masks`
    num_scores: Tensor  # [slots] for each token: 0 for none, or the token's own and then so many less one of the best

    repetition: Tensor  # [slots] divides the positive logits of tokens that have occurred, and multiplies the negative
    presence: Tensor  # [slots] is taken once from the logits of counted tokens
    frequency: Tensor  # [slots] is taken from them once for each count
    min_len: Tensor  # [slots] stop tokens are banned at positions below this

    counts: Tensor  # int32 [slots, vocab] how often each token occurs in the committed text
    marks: Tensor  # uint8 [slots, vocab]
    biases: Tensor  # [slots, vocab]; -inf bans a token

    # It is by row of the step's logits, not by slot. Bit `t % 32` of word `t // 32` is set if token t is allowed.
    masks: Tensor  # int32 [rows, words]


class RowHistories(NamedTuple):
    """Whose each row of logits is, and what comes between that request's committed text and the row's token."""

    slots: Tensor  # [rows]
    positions: Tensor  # [rows] of the token that the row yields
    drafts: Tensor  # [rows, drafts] those on the row's own path, and -1 in the other places


class TokenScores(NamedTuple):
    """The scores of some tokens. Column 0 is a token's own, and the others are the likeliest tokens in its place.

    Those come best first, and of equals the lower id first. Whatever was not asked for is arbitrary.
    """

    tokens: Tensor  # [tokens, width]
    logprobs: Tensor  # [tokens, width]
    ranks: Tensor  # [tokens] 1 plus the number of likelier tokens


def edit_logits(logits: Tensor, options: OptionTables, rows: RowHistories) -> Tensor:
    """Does what `Kernels.edit_logits` describes."""
    originals = logits.clone()
    slots = rows.slots
    is_draft = (rows.drafts >= 0).int()
    counts = options.counts[slots].scatter_add(1, rows.drafts.clamp(min=0), is_draft)  # [rows, vocab]
    marks = options.marks[slots]

    repetition = options.repetition[slots, None]
    has_occurred = (counts > 0) | (marks & UNCOUNTED != 0)
    edited = torch.where(logits < 0, logits * repetition, logits / repetition).where(has_occurred, logits)
    penalties = counts * options.frequency[slots, None] + options.presence[slots, None]
    edited = edited - penalties.where(counts > 0, 0) + options.biases[slots]

    is_early = rows.positions < options.min_len[slots]
    is_banned = is_early[:, None] & (marks & STOP != 0)
    row_indices = torch.arange(len(logits), device=logits.device).clamp(max=len(options.masks) - 1)
    is_allowed = unpack_masks(options.masks[row_indices], logits.shape[1])
    is_banned |= options.is_masked[slots, None] & ~is_allowed
    logits.copy_(edited.masked_fill(is_banned, -math.inf).where(options.is_edited[slots, None], logits))
    return originals


def score_tokens(logits: Tensor, rows: Tensor, tokens: Tensor, width: int) -> TokenScores:
    """Does what `Kernels.score_tokens` describes, in full for every token."""
    logits = logits[rows]
    own = tokens.clamp(min=0)[:, None]
    best = logits.argsort(descending=True, stable=True)[:, : width - 1]
    scored = F.pad(torch.cat([own, best], dim=1), (0, width - 1 - best.shape[1]))  # a tiny vocabulary has too few
    ranks = (logits > logits.gather(1, own)).sum(-1) + 1
    return TokenScores(scored, logits.log_softmax(-1).gather(1, scored), ranks)


def unpack_masks(masks: Tensor, vocab_size: int) -> Tensor:
    """Returns `[..., words]` masks as `[..., vocab]` bools, which are true for the allowed tokens."""
    bits = torch.arange(MASK_WORD_BITS, dtype=torch.int32, device=masks.device)
    return ((masks[..., None] >> bits) & 1).bool().flatten(-2)[..., :vocab_size]
