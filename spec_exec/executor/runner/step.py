"""One step as one function of tensors: target forward, sample and accept, commit, draft.

Its shapes depend on the `StepSizes` alone. It reads nothing back and takes no branch on data, so a trace of it
holds for every later step of the same bucket, and a GPU can replay it as one graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from spec_exec.distributed.group import Group
from spec_exec.executor.runner.draft_budget import DeviceDraftBudget
from spec_exec.executor.runner.inputs import StepInputs, StepSizes
from spec_exec.kernels import Kernels, KvCache, Ragged
from spec_exec.models.batch import Batch, Sequences, SlotState
from spec_exec.models.target import Target
from spec_exec.models.tree import Tree
from spec_exec.modes import DraftBatch, Drafter, Drafts, GoOn, ModeNeeds
from spec_exec.samplers import SampleState, SpecSampler, Verification


class Drafted(NamedTuple):
    """For the drafting requests."""

    num_cached: Tensor  # positions with valid drafter KV
    drafts: Drafts | None  # for the next step


class StepOutputs(NamedTuple):
    tokens: Tensor  # [requests, max_draft_len + 1]
    counts: Tensor  # [requests]
    paths: Tensor | None  # like `tokens`: the nodes of a tree that yielded them
    drafted: Drafted | None
    num_rows: Tensor  # [requests]
    clock: Tensor  # the device's, at the start, before drafting, and at the end


class StepLogits(Protocol):
    """A step's logits, between the target's head and the sampler. The host asks only for the rows that it needs."""

    def read(self, rows: slice) -> Tensor:
        """A copy. These rows are those that yield tokens."""

    def write(self, rows: slice, values: Tensor) -> None: ...

    def of_prompt(self, rows: slice) -> Tensor:
        """These rows are among all of the step's."""


HostPass = Callable[[StepLogits], None]
"""A step that is given one cannot be a graph."""


class _Logits(NamedTuple):
    target: Target
    hidden: Tensor
    values: Tensor

    def read(self, rows: slice) -> Tensor:
        return self.values[rows].clone()

    def write(self, rows: slice, values: Tensor) -> None:
        self.values[rows] = values

    def of_prompt(self, rows: slice) -> Tensor:
        return self.target.logits(self.hidden[rows])


@dataclass(frozen=True)
class Step:
    kernels: Kernels
    group: Group
    state: SlotState
    sampler: SpecSampler
    target: Target
    target_caches: Sequence[KvCache]
    needs: ModeNeeds
    drafter: Drafter[Any] | None
    draft_caches: Sequence[KvCache]
    page_state: Tensor
    ledger: DeviceDraftBudget | None  # with the overlap scheduler

    def __call__(
        self, bucket: StepSizes, inputs: StepInputs[Tensor], host: HostPass | None = None, go_on: GoOn | None = None
    ) -> StepOutputs:
        state = self.state
        slots = inputs.slots
        started = self.kernels.clock()
        num_rows = self.ledger.take_rows(inputs, bucket.num_rows) if self.ledger else inputs.num_rows
        sequences = Sequences.select(state, slots, bucket.num_pages)
        rows = Ragged.of(num_rows, bucket.num_rows)
        start = state.num_cached[slots]
        anchors = state.num_tokens[slots] - 1
        # A request's drafts are stored after its tokens, so a prompt chunk and a verification are read alike.
        batch = sequences.stored_rows(rows, start, state.max_len[slots] + state.overhang)
        num_nodes = max(self.sampler.wire_width, bucket.max_predicted + 1)
        tree = Tree.of(state.parents[slots, :num_nodes]) if self.needs.tree else None
        arranged = Batch(batch.tokens, tree.arrange(batch.layout, anchors) if tree else batch.layout, slots, anchors)

        forward = self.target.forward(arranged, self.target_caches, self.needs.taps)
        judged, logits = self._logits(bucket, rows, anchors - start, forward.hidden)
        if host is not None:
            host(_Logits(self.target, forward.hidden, logits))
        drafts = state.read_tokens(slots[:, None], anchors[:, None] + torch.arange(1, num_nodes, device=slots.device))
        sampled = self.sampler.sample_async(
            logits, Verification(slots, anchors, judged, drafts, tree, bucket.max_predicted)
        )
        if self.group.size > 1:
            sampled = SampleState(*map(self._from_rank_0, (sampled.tokens, sampled.counts, sampled.path)))
        if sampled.path is not None:
            self._straighten(sequences, anchors, sampled.path, sampled.counts)
        self._commit(slots, rows, start, batch, sampled)

        committed = self.kernels.clock()
        drafted = None
        if self.drafter is not None and bucket.num_ingest_rows:
            first, unseen = self._unseen_rows(bucket, inputs, start)
            if taps := forward.taps:
                kept = _rows_along(sampled.path, rows, anchors - start, unseen)
                taps = tuple(tap[kept] for tap in taps)
            drafted = self._draft(self.drafter, self._draft_batch(bucket, inputs, unseen, first, taps, go_on))
        clock = torch.stack([started, committed, self.kernels.clock()])
        return StepOutputs(sampled.tokens, sampled.counts, sampled.path, drafted, num_rows, clock)

    def _logits(self, bucket: StepSizes, rows: Ragged, skipped: Tensor, hidden: Tensor) -> tuple[Ragged, Tensor]:
        """Only the rows from the anchor on yield tokens; `skipped` counts those before it."""
        judged = Ragged.of((rows.lengths - skipped).clamp(min=0) * (rows.lengths > 0), bucket.num_logits)
        return judged, self.target.logits(hidden[rows.row(judged.sequence, skipped[judged.sequence] + judged.offset)])

    def _straighten(self, sequences: Sequences, anchors: Tensor, path: Tensor, counts: Tensor) -> None:
        """Moves the KV of a tree's accepted nodes to where a chain would have put it."""
        depths = torch.arange(path.shape[1], device=path.device)
        moves = (depths < counts[:, None]) & (path != depths)
        sequence = torch.arange(len(path), device=path.device)
        sources, destinations = (
            sequences.cache_slots(sequence[:, None], (anchors[:, None] + nodes) * moves) for nodes in (path, depths)
        )
        self.target.move_kv(self.target_caches, sources.flatten(), destinations.where(moves, -1).flatten())

    def _commit(self, slots: Tensor, rows: Ragged, start: Tensor, batch: Batch, sampled: SampleState) -> None:
        state = self.state
        num_tokens = self.state.num_tokens[slots]
        state.write_tokens(slots, num_tokens, sampled.tokens.clamp(min=0), sampled.counts)
        num_tokens = num_tokens + sampled.counts
        num_cached = torch.minimum(start + rows.lengths, num_tokens - 1).clamp(min=0)
        state.num_tokens[slots] = num_tokens
        state.num_cached[slots] = num_cached
        if self.drafter is not None:  # it keeps the KV of its accepted drafts, and has yet to see the new anchor
            state.num_draft_cached[slots] = torch.minimum(state.num_draft_cached[slots], num_cached)
        self.target.commit(batch, batch.live & (batch.layout.positions < num_cached[rows.sequence]))

    def _unseen_rows(self, bucket: StepSizes, inputs: StepInputs[Tensor], first_row: Tensor) -> tuple[Tensor, Ragged]:
        """Where they start, too. With taps, they are the target's own less the rejected; without, up to the anchor."""
        state = self.state
        slots = inputs.draft_slots
        if self.needs.taps:
            start = first_row
            end = state.num_cached[slots]
        else:
            start = state.num_draft_cached[slots]
            end = state.num_tokens[slots]
        return start, Ragged.of(torch.minimum(end - start, inputs.num_ingest_rows), bucket.num_ingest_rows)

    def _draft_batch(
        self,
        bucket: StepSizes,
        inputs: StepInputs[Tensor],
        rows: Ragged,
        start: Tensor,
        taps: tuple[Tensor, ...],
        go_on: GoOn | None,
    ) -> DraftBatch:
        state = self.state
        slots = inputs.draft_slots
        sequences = Sequences.select(state, slots, bucket.num_pages)
        num_tokens = state.num_tokens[slots]
        end = start + rows.lengths
        return DraftBatch(
            sequences=sequences,
            rows=sequences.stored_rows(rows, start, end),
            taps=taps,
            start=start,
            end=end,
            last_rows=rows.last_rows(rows.lengths),
            anchors=num_tokens - 1,
            draft_len=bucket.draft_len,
            draft_lens=torch.minimum(inputs.draft_lens, state.max_len[slots] - num_tokens - 1).clamp(min=0),
            caches=self.draft_caches,
            page_state=self.page_state,
            go_on=go_on,
        )

    def _draft(self, drafter: Drafter[Any], batch: DraftBatch) -> Drafted:
        state = self.state
        slots = batch.sequences.slots
        ingested = drafter.ingest(batch)
        if not batch.draft_len:
            state.num_draft_cached[slots] = batch.end
            return Drafted(batch.end, None)
        drafts = drafter.propose(batch, ingested)
        if self.needs.tree != (drafts.parents is not None):
            raise ValueError("Drafts must have parents if, and only if, the mode's needs declare a tree.")
        if self.group.size > 1:
            drafts = Drafts(*map(self._from_rank_0, drafts._replace(probs=None)))._replace(probs=drafts.probs)
        state.write_tokens(slots, batch.anchors + 1, drafts.tokens, drafts.lengths)
        self.sampler.record_draft_probs(slots, drafts.probs)
        if self.ledger is not None:
            self.ledger.record(slots, drafts)
        if drafts.parents is not None:
            state.parents[slots, 1 : drafts.parents.shape[1] + 1] = drafts.parents
        state.num_draft_cached[slots] = end = batch.end if drafts.num_cached is None else batch.end + drafts.num_cached
        return Drafted(end, drafts._replace(probs=None, num_cached=None))  # the host has no use for those

    def _from_rank_0(self, value: Any) -> Any:
        """Ranks on unlike hardware may round a near tie differently, and must still go on from the same tokens."""
        if value is not None:
            self.group.broadcast(value := value.clone(memory_format=torch.contiguous_format))
        return value


def _rows_along(path: Tensor | None, rows: Ragged, skipped: Tensor, kept: Ragged) -> Tensor:
    """For each `kept` row, which of the target's `rows` it was: the same up to the anchor, then a node of the path."""
    if path is None:
        return rows.row(kept.sequence, kept.offset)
    depths = (kept.offset - skipped[kept.sequence]).clamp(0, path.shape[1] - 1)
    return rows.row(kept.sequence, kept.offset - depths + path[kept.sequence, depths])
