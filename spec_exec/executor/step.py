"""One step as one function of tensors: target forward, sample and accept, commit, draft.

Its shapes depend on the `Bucket` alone. It reads nothing back and takes no branch on data, so a trace of it
holds for every later step of the same bucket, and a GPU can replay it as one graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_exec.kernels import KvCache, Ragged
from spec_exec.models.batch import Batch, Sequences, SlotState
from spec_exec.models.target import Target
from spec_exec.modes import DraftBatch, Drafter
from spec_exec.samplers import SampleState, SpecSampler, Verification


class Bucket(NamedTuple):
    """Sizes that the host fixes before launch. Each may be above what the inputs use; the rest is padding."""

    num_rows: int
    num_logits: int
    num_pages: int  # of the longest request
    num_ingest_rows: int
    draft_len: int


class StepInputs(NamedTuple):
    slots: Tensor  # [requests]
    num_rows: Tensor  # [requests]
    draft_slots: Tensor  # [drafting requests]; the same as `slots` for a drafter with taps
    num_ingest_rows: Tensor  # [drafting requests]
    draft_lens: Tensor  # [drafting requests]


class StepOutputs(NamedTuple):
    tokens: Tensor  # [requests, max_draft_len + 1]
    counts: Tensor  # [requests]
    num_drafts: Tensor  # [requests] made for the next step
    num_draft_cached: Tensor  # [requests]


@dataclass(frozen=True)
class Step:
    state: SlotState
    sampler: SpecSampler
    target: Target
    target_caches: Sequence[KvCache]
    drafter: Drafter[Any] | None
    draft_caches: Sequence[KvCache]
    taps: tuple[int, ...]

    def __call__(self, bucket: Bucket, inputs: StepInputs) -> StepOutputs:
        state, slots = self.state, inputs.slots
        sequences = Sequences.select(state, slots, bucket.num_pages)
        rows, start = Ragged.of(inputs.num_rows, bucket.num_rows), state.num_cached[slots]
        # A request's drafts are stored after its tokens, so a prompt chunk and a verification are read alike.
        batch = sequences.stored_rows(rows, start, state.max_len[slots])

        forward = self.target.forward(batch, self.target_caches, self.taps)
        sampled = self._sample(bucket, slots, rows, start, forward.hidden)
        self._commit(slots, rows, start, batch, sampled)
        if self.drafter is not None and bucket.num_ingest_rows:
            self._draft(self.drafter, bucket, inputs, start, forward.taps)
        return StepOutputs(sampled.tokens, sampled.counts, state.num_drafts[slots], state.num_draft_cached[slots])

    def _sample(self, bucket: Bucket, slots: Tensor, rows: Ragged, start: Tensor, hidden: Tensor) -> SampleState:
        """Only the rows from the anchor on yield tokens."""
        anchors = self.state.num_tokens[slots] - 1
        judged = Ragged.of((start + rows.lengths - anchors).clamp(min=0) * (rows.lengths > 0), bucket.num_logits)
        logits = self.target.logits(
            hidden[rows.row(judged.sequence, (anchors - start)[judged.sequence] + judged.offset)]
        )
        depths = torch.arange(1, self.sampler.wire_width, device=slots.device)
        drafts = self.state.read_tokens(slots[:, None], anchors[:, None] + depths)
        return self.sampler.sample_async(logits, Verification(slots, anchors, judged, drafts))

    def _commit(self, slots: Tensor, rows: Ragged, start: Tensor, batch: Batch, sampled: SampleState) -> None:
        state, num_tokens = self.state, self.state.num_tokens[slots]
        state.write_tokens(slots, num_tokens, sampled.tokens.clamp(min=0), sampled.counts)
        num_tokens = num_tokens + sampled.counts
        num_cached = torch.minimum(start + rows.lengths, num_tokens - 1).clamp(min=0)
        state.num_tokens[slots], state.num_cached[slots] = num_tokens, num_cached
        state.num_drafts[slots] = torch.zeros_like(slots)
        # The drafter keeps the KV of its accepted drafts, and has yet to see the new anchor.
        state.num_draft_cached[slots] = torch.minimum(state.num_draft_cached[slots], num_cached)
        self.target.commit(batch, batch.live & (batch.layout.positions < num_cached[rows.sequence]))

    def _draft(
        self, drafter: Drafter[Any], bucket: Bucket, inputs: StepInputs, first_row: Tensor, taps: tuple[Tensor, ...]
    ) -> None:
        state, slots = self.state, inputs.draft_slots
        sequences, num_tokens = Sequences.select(state, slots, bucket.num_pages), state.num_tokens[slots]
        rows = Ragged.of(inputs.num_ingest_rows, bucket.num_ingest_rows)
        # With taps, the rows are the target's own, less the rejected. Without, they run up to the anchor.
        start, end = (first_row, state.num_cached[slots]) if taps else (state.num_draft_cached[slots], num_tokens)
        end = torch.minimum(end, start + rows.lengths)
        draft_lens = torch.minimum(inputs.draft_lens, state.max_len[slots] - num_tokens - 1).clamp(min=0)
        batch = DraftBatch(
            sequences=sequences,
            rows=sequences.stored_rows(rows, start, end),
            taps=taps,
            last_rows=rows.last_rows(end - start),
            anchors=num_tokens - 1,
            draft_lens=draft_lens,
            caches=self.draft_caches,
        )
        ingested = drafter.ingest(batch)
        if bucket.draft_len:
            drafts = drafter.propose(batch, ingested, bucket.draft_len)
            state.write_tokens(slots, num_tokens, drafts.tokens, drafts.lengths)
            state.num_drafts[slots] = drafts.lengths
            self.sampler.record_draft_probs(slots, drafts.probs)
            end = end if drafts.num_cached is None else end + drafts.num_cached
        state.num_draft_cached[slots] = end
