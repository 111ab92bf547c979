"""`SlotOptions`: the requests' penalties, biases, bans, masks and logprobs, as data that a step reads.

A row is edited as a function of its request's committed text and of the drafts on the row's own path. Only committed
tokens are ever added to the tables, so nothing has to be undone when a draft is rejected.
"""

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.executor.runner.transfer import upload
from spec_exec.kernels import Kernels
from spec_exec.kernels.options import MASK_WORD_BITS, STOP, UNCOUNTED, OptionTables, RowHistories, TokenScores
from spec_exec.samplers import SampleState, Verification
from spec_exec.samplers.step_options import MAX_TOP_LOGPROBS, StepEdits, StepOptions


class SlotOptions:
    """The owner of the `OptionTables`. In a step it has `edit` before the sampler, and `score` and `commit` after."""

    def __init__(self, kernels: Kernels, num_slots: int, vocab_size: int, max_logit_rows: int) -> None:
        """Makes tables for so many slots, and for the one after them, which belongs to padding and has no options."""
        self._kernels = kernels
        self._padding_slot = num_slots

        def by_slot(dtype: torch.dtype, *columns: int) -> Tensor:
            return kernels.zeros((num_slots + 1, *columns), dtype)

        self.tables = OptionTables(
            is_edited=by_slot(torch.bool),
            is_masked=by_slot(torch.bool),
            num_scores=by_slot(torch.int64),
            repetition=by_slot(torch.float32),
            presence=by_slot(torch.float32),
            frequency=by_slot(torch.float32),
            min_len=by_slot(torch.int64),
            counts=by_slot(torch.int32, vocab_size),
            marks=by_slot(torch.uint8, vocab_size),
            biases=by_slot(torch.float32, vocab_size),
            masks=kernels.zeros((max_logit_rows, ceil_div(vocab_size, MASK_WORD_BITS)), torch.int32),
        )

    # Between steps

    def setup_slot(self, slot: int, options: StepOptions, tokens: Tensor) -> None:
        """Stores the options of a slot's new request. `tokens` is its text so far, on the device."""
        # `table[slot] = value` would copy the value from the host, and so wait for the step in flight.
        self.tables.num_scores[slot].fill_(options.num_scores)
        self.tables.is_edited[slot].fill_(options.edits is not None)
        if options.edits is not None:
            self._store_edits(slot, options.edits, tokens)

    def _store_edits(self, slot: int, edits: StepEdits, tokens: Tensor) -> None:
        tables = self.tables
        device = self._kernels.device
        tables.is_masked[slot].fill_(edits.is_masked)
        tables.repetition[slot].fill_(edits.repetition)
        tables.presence[slot].fill_(edits.presence)
        tables.frequency[slot].fill_(edits.frequency)
        tables.min_len[slot].fill_(edits.min_len)

        counted = tokens[edits.num_uncounted :]
        tables.counts[slot].zero_().index_add_(0, counted, torch.ones_like(counted, dtype=torch.int32))

        marks = tables.marks[slot].zero_().index_fill_(0, tokens[: edits.num_uncounted], UNCOUNTED)
        stop_ids = upload(edits.stop_ids, device)
        marks[stop_ids] |= STOP

        biases = tables.biases[slot].zero_()
        biases.index_copy_(0, upload(edits.biased_tokens, device), upload(edits.biases, device))
        if edits.embedding_bias is not None:
            biases += upload(edits.embedding_bias, device)
        biases.index_fill_(0, upload(edits.banned_tokens, device), -torch.inf)

    def set_masks(self, rows: slice, masks: Tensor) -> None:
        """Uploads a grammar's `[rows, words]` masks for some of the step's rows of logits."""
        self.tables.masks[rows] = upload(masks, self._kernels.device)

    # In a step

    def edit(self, logits: Tensor, verification: Verification) -> Tensor:
        """Edits the logits in place, and returns the originals that `score` needs."""
        rows = verification.rows
        drafts = verification.drafts[rows.sequence]  # [rows, drafts]
        if verification.tree is None:
            is_on_path = torch.arange(drafts.shape[1], device=drafts.device) < rows.offset[:, None]
        else:
            is_on_path = verification.tree.ancestors[rows.sequence, rows.offset, 1:]
        histories = RowHistories(
            slots=verification.slots[rows.sequence].where(rows.live, self._padding_slot),
            positions=verification.yielded_positions(),
            drafts=drafts.where(is_on_path, -1),
        )
        return self._kernels.edit_logits(logits, self.tables, histories)

    def score(self, originals: Tensor, verification: Verification, sampled: SampleState) -> TokenScores:
        """Scores the tokens that were gained, where that is wanted. Each tensor is `[requests, tokens, ...]`."""
        num_requests, width = sampled.tokens.shape
        nodes = torch.arange(width, device=originals.device) if sampled.path is None else sampled.path
        rows = (verification.rows.starts[:, None] + nodes).clamp(max=len(originals) - 1)
        counts = self.tables.num_scores[verification.slots, None] * _is_gained(sampled)
        tokens = sampled.tokens.contiguous().flatten()
        scores = self._kernels.score_tokens(originals, rows.flatten(), tokens, counts.flatten(), 1 + MAX_TOP_LOGPROBS)
        return TokenScores(*(part.unflatten(0, (num_requests, width)) for part in scores))

    def commit(self, slots: Tensor, sampled: SampleState) -> None:
        """Counts the tokens that were gained."""
        counts = self.tables.counts
        is_counted = _is_gained(sampled) & self.tables.is_edited[slots, None]
        entries = (slots[:, None] * counts.shape[1] + sampled.tokens).where(is_counted, 0)
        counts.view(-1).index_add_(0, entries.flatten(), is_counted.flatten().int())


def _is_gained(sampled: SampleState) -> Tensor:
    """Returns which of the sampled tokens count. One of -1 does not: it stands for a row with nothing to choose."""
    columns = torch.arange(sampled.tokens.shape[1], device=sampled.tokens.device)
    return (columns < sampled.counts[:, None]) & (sampled.tokens >= 0)
