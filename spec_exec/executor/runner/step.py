"""`Step`: the target's pass, acceptance and drafting, as one function of tensors.

    prepare inputs -> forward -> logits -> edit -> sample and accept -> score -> commit -> draft

Its shapes depend on `StepSizes` alone. Unless it is given a `host_pass` or `keep_drafting`, it reads nothing back and
takes no branch on data. So a trace of it holds for every later step of the same sizes, and a GPU can replay it as one
graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_exec.distributed.group import Group
from spec_exec.executor.runner.draft_budget import DeviceDraftBudget
from spec_exec.executor.runner.inputs import StepInputs, StepSizes
from spec_exec.executor.runner.outputs import DrafterOutputs, HostPass, LocalLogits, StepOutputs
from spec_exec.executor.runner.slot_options import SlotOptions
from spec_exec.kernels import Kernels, KvCache, Ragged, StateCache
from spec_exec.models.batch import Batch, Sequences, SlotState
from spec_exec.models.target import Forward, Target
from spec_exec.models.tree import Tree
from spec_exec.modes import DraftBatch, Drafter, Drafts, GoOn, ModeNeeds
from spec_exec.samplers import SampleState, SpecSampler, Verification


class _Prepared(NamedTuple):
    """A step's rows, and where each request stood when the step began."""

    sequences: Sequences
    num_rows: Tensor  # [requests]
    rows: Ragged  # all that the target runs
    logit_rows: Ragged  # those from each anchor on, which yield tokens
    start: Tensor  # [requests] the position of the first row, which is the number of tokens with KV
    anchors: Tensor  # [requests] the position of the newest committed token
    anchor_offsets: Tensor  # [requests] `anchors - start`: the number of prompt rows before the anchor's
    num_nodes: int  # the most rows that one request may have verified
    tree: Tree | None
    stored: Batch  # the rows at the positions where their tokens are stored
    batch: Batch  # the same for the target: in a tree, a row's position is its depth, and it sees only its ancestors


class Halfway(NamedTuple):
    """A step once the target has run, and before anything is drawn or committed."""

    started_at: Tensor
    prepared: _Prepared
    forward: Forward
    logits: Tensor  # of the rows that yield tokens


@dataclass(frozen=True, kw_only=True)
class Step:
    """The step function, with the models and the device's state that it works on."""

    kernels: Kernels
    group: Group
    state: SlotState
    sampler: SpecSampler
    options: SlotOptions
    target: Target
    needs: ModeNeeds
    drafter: Drafter[Any] | None
    draft_budget: DeviceDraftBudget | None  # only with the overlap scheduler

    # The caches are added once the weights are loaded, and it is known how much memory is left.
    target_caches: Sequence[KvCache] = ()
    target_states: Sequence[StateCache] = ()
    draft_caches: Sequence[KvCache] = ()
    draft_states: Sequence[StateCache] = ()
    page_map: Tensor  # the `KvCache.page_map` of the target's window layers
    page_state: Tensor

    def __call__(
        self,
        sizes: StepSizes,
        inputs: StepInputs[Tensor],
        host_pass: HostPass | None = None,
        keep_drafting: GoOn | None = None,
    ) -> StepOutputs:
        halfway = self.run_target(sizes, inputs)
        if host_pass is not None:
            host_pass(LocalLogits(self.target, self.options, halfway.forward.hidden, halfway.logits))
        return self.finish(sizes, inputs, halfway, keep_drafting)

    def run_target(self, sizes: StepSizes, inputs: StepInputs[Tensor]) -> Halfway:
        """Runs the first half of the step."""
        started_at = self.kernels.clock()
        prepared = self._prepare_inputs(sizes, inputs)
        forward = self.target.forward(prepared.batch, (*self.target_caches, *self.target_states), self.needs.taps)
        return Halfway(started_at, prepared, forward, self._logits(prepared, forward.hidden))

    def finish(
        self, sizes: StepSizes, inputs: StepInputs[Tensor], halfway: Halfway, keep_drafting: GoOn | None = None
    ) -> StepOutputs:
        """Runs the second half of the step."""
        started_at, prepared, forward, logits = halfway
        verification = self._verification(prepared, sizes)
        scores = None
        if sizes.has_options:
            originals = self.options.edit(logits, verification)
            sampled = self._sample_and_accept(logits, verification)
            scores = self.options.score(originals, verification, sampled)
            self.options.commit(verification.slots, sampled)
        else:
            sampled = self._sample_and_accept(logits, verification)
        self._commit(prepared, sampled)

        committed_at = self.kernels.clock()
        drafted = None
        if self.drafter is not None and sizes.num_ingest_rows:
            draft_batch = self._prepare_draft_inputs(
                sizes, inputs, prepared, taps=forward.taps, path=sampled.path, keep_drafting=keep_drafting
            )
            drafted = self._draft(self.drafter, draft_batch)

        return StepOutputs(
            tokens=sampled.tokens,
            counts=sampled.counts,
            paths=sampled.path,
            scores=scores,
            drafted=drafted,
            num_rows=prepared.num_rows,
            clock=torch.stack([started_at, committed_at, self.kernels.clock()]),
        )

    def _prepare_inputs(self, sizes: StepSizes, inputs: StepInputs[Tensor]) -> _Prepared:
        """Derives each row's token, position and cache slot from the number of rows that each request has."""
        state = self.state
        slots = inputs.slots
        num_rows = self.draft_budget.take_rows(inputs, sizes.num_rows) if self.draft_budget else inputs.num_rows
        sequences = Sequences.select(state, slots, sizes.num_pages)
        rows = state.indexing.divide_rows(num_rows, sizes.num_rows)
        num_tokens, max_len, start, _ = state.indexing.gather(state.lengths, slots)
        anchors = num_tokens - 1
        if self.target_states:  # no verification can take back a row up to the anchor
            ends = torch.minimum(start + rows.lengths, num_tokens).where(rows.lengths > 0, 0)
            sequences = sequences.settling(state.num_settled, ends)

        # A request's drafts are stored after its tokens, so a prompt chunk and a verification are read alike.
        stored = sequences.stored_rows(rows, start, max_len + state.overhang)
        num_nodes = max(self.sampler.wire_width, sizes.max_predicted + 1)
        tree = Tree.of(state.parents[slots, :num_nodes]) if self.needs.may_branch and sizes.may_branch else None
        layout = tree.arrange(stored.layout, anchors) if tree else stored.layout

        anchor_offsets = anchors - start
        logit_rows = rows
        if sizes.has_prompt_rows:
            num_logits = (rows.lengths - anchor_offsets).clamp(min=0).where(rows.lengths > 0, 0)
            logit_rows = state.indexing.divide_rows(num_logits, sizes.num_logits)
        return _Prepared(
            sequences=sequences,
            num_rows=num_rows,
            rows=rows,
            logit_rows=logit_rows,
            start=start,
            anchors=anchors,
            anchor_offsets=anchor_offsets,
            num_nodes=num_nodes,
            tree=tree,
            stored=stored,
            batch=Batch(stored.tokens, layout, slots, anchors),
        )

    def _logits(self, prepared: _Prepared, hidden: Tensor) -> Tensor:
        """Returns the logits of the rows that yield tokens."""
        yielding = hidden
        if prepared.logit_rows is not prepared.rows:
            sequence = prepared.logit_rows.sequence
            offsets = prepared.anchor_offsets[sequence] + prepared.logit_rows.offset
            yielding = hidden[prepared.rows.row(sequence, offsets)]
        return self.target.logits(yielding)

    def _verification(self, prepared: _Prepared, sizes: StepSizes) -> Verification:
        """Returns the drafts that the step's logits judge."""
        slots = prepared.sequences.slots
        draft_positions = prepared.anchors[:, None] + torch.arange(1, prepared.num_nodes, device=slots.device)
        return Verification(
            slots=slots,
            anchors=prepared.anchors,
            rows=prepared.logit_rows,
            drafts=self.state.read_tokens(slots[:, None], draft_positions),
            tree=prepared.tree,
            max_predicted=sizes.max_predicted,
        )

    def _sample_and_accept(self, logits: Tensor, verification: Verification) -> SampleState:
        """Draws the target's token at every row, and keeps the drafts that agree with those."""
        sampled = self.sampler.sample_async(logits, verification)
        if self.group.size == 1:
            return sampled
        return SampleState(
            tokens=self._from_rank_0(sampled.tokens),
            counts=self._from_rank_0(sampled.counts),
            path=self._from_rank_0(sampled.path),
        )

    def _commit(self, prepared: _Prepared, sampled: SampleState) -> None:
        """Appends the accepted tokens, and advances the cached lengths over them. Rejected rows are left behind."""
        moves = None
        if sampled.path is not None:
            moves = self._compact_kv(prepared, sampled.path, sampled.counts)

        state = self.state
        slots = prepared.sequences.slots
        state.indexing.append_tokens(state.tokens, slots, prepared.anchors, sampled.tokens, sampled.counts)
        state.indexing.advance(state.lengths, slots, prepared.rows.lengths, sampled.counts)
        if self.needs.leaves and moves is not None:  # only a leaf moves, and the drafter has read none
            num_valid = state.num_cached[slots] - moves.sum(1)
            state.num_draft_cached[slots] = torch.minimum(state.num_draft_cached[slots], num_valid)

        if self.target.keeps_rows_outside_pages:
            stored = prepared.stored
            num_cached = state.num_cached[slots[prepared.rows.sequence]]
            self.target.commit(stored, stored.live & (stored.layout.positions < num_cached))

    def _compact_kv(self, prepared: _Prepared, path: Tensor, counts: Tensor) -> Tensor:
        """Moves the KV of a tree's accepted nodes to where a chain would have put it, and returns which ones moved."""
        depths = torch.arange(path.shape[1], device=path.device)
        sequence = torch.arange(len(path), device=path.device)[:, None]
        anchors = prepared.anchors[:, None]
        moves = (depths < counts[:, None]) & (path != depths)  # [requests, depths]
        sources = prepared.sequences.cache_slots(sequence, (anchors + path).where(moves, 0))
        destinations = prepared.sequences.cache_slots(sequence, (anchors + depths).where(moves, 0))
        self.target.move_kv(self.target_caches, sources.flatten(), destinations.where(moves, -1).flatten())
        return moves

    def _prepare_draft_inputs(
        self,
        sizes: StepSizes,
        inputs: StepInputs[Tensor],
        prepared: _Prepared,
        *,
        taps: tuple[Tensor, ...],
        path: Tensor | None,
        keep_drafting: GoOn | None,
    ) -> DraftBatch:
        """Returns the committed rows that the drafter has not read, and how deep each request may draft after them.

        A drafter that reads the target's states gets this step's accepted rows. One that reads tokens gets those that
        its KV cache lacks, up to the new anchor.
        """
        state = self.state
        slots = inputs.draft_slots
        num_tokens, max_len, num_cached, num_draft_cached = state.indexing.gather(state.lengths, slots)
        if self.needs.taps:
            start = prepared.start
            num_unread = num_cached - start
        else:
            start = num_cached if self.needs.shares_target_kv else num_draft_cached
            if self.needs.state_layers:  # a step that overlaps a request's end goes back to the anchor; a state cannot
                start = torch.maximum(start, state.num_draft_settled[slots])
            num_unread = num_tokens - start
        rows = state.indexing.divide_rows(torch.minimum(num_unread, inputs.num_ingest_rows), sizes.num_ingest_rows)
        end = start + rows.lengths
        if taps:
            target_rows = _target_rows_of(rows, prepared, path)
            taps = tuple(tap[target_rows] for tap in taps)

        sequences = Sequences.select(state, slots, sizes.num_pages)
        if self.draft_states and self.needs.shares_target_kv:  # it must leave the target's states as they are
            sequences = sequences.settling(state.num_settled, torch.zeros_like(end))
        elif self.draft_states:
            sequences = sequences.settling(state.num_draft_settled, end.where(rows.lengths > 0, 0))
        max_useful_drafts = max_len - num_tokens - 1
        return DraftBatch(
            sequences=sequences,
            rows=sequences.stored_rows(rows, start, end),
            taps=taps,
            start=start,
            end=end,
            last_rows=rows.last_rows(rows.lengths),
            anchors=num_tokens - 1,
            draft_len=sizes.draft_len,
            draft_lens=torch.minimum(inputs.draft_lens, max_useful_drafts).clamp(min=0),
            caches=self.draft_caches,
            states=self.draft_states,
            page_state=self.page_state,
            go_on=keep_drafting,
        )

    def _draft(self, drafter: Drafter[Any], batch: DraftBatch) -> DrafterOutputs:
        """Has the drafter read its rows and propose drafts, which are stored for the next step to verify."""
        slots = batch.sequences.slots
        ingested = drafter.ingest(batch)
        num_cached = batch.end
        drafts = None
        leaves = None
        if batch.draft_len:
            if self.needs.leaves:
                drafts, leaves = drafter.propose_with_leaves(batch, ingested)
            else:
                drafts = drafter.propose(batch, ingested)
            drafts = self._agree_on(drafts)
            self._store_drafts(batch, drafts)
            if drafts.num_cached is not None:
                num_cached = batch.end + drafts.num_cached
            drafts = drafts._replace(probs=None, num_cached=None)  # the host has no use for those
        self.state.num_draft_cached[slots] = num_cached
        return DrafterOutputs(num_cached, drafts, leaves)

    def _store_drafts(self, batch: DraftBatch, drafts: Drafts) -> None:
        """Writes the drafts after each slot's anchor, where the next step reads them as its rows."""
        if self.needs.tree != (drafts.parents is not None):
            raise ValueError("Drafts must have parents if, and only if, the mode's needs declare a tree.")
        slots = batch.sequences.slots
        self.state.indexing.append_tokens(self.state.tokens, slots, batch.anchors, drafts.tokens, drafts.lengths)
        if drafts.parents is not None:
            self.state.parents[slots, 1 : drafts.parents.shape[1] + 1] = drafts.parents
        self.sampler.record_draft_probs(slots, drafts.probs)
        if self.draft_budget is not None:
            self.draft_budget.record(slots, drafts)

    def _agree_on(self, drafts: Drafts) -> Drafts:
        """Returns rank 0's drafts on every rank. Each keeps its own `probs`, which are too large to send."""
        if self.group.size == 1:
            return drafts
        return Drafts(
            tokens=self._from_rank_0(drafts.tokens),
            lengths=self._from_rank_0(drafts.lengths),
            probs=drafts.probs,
            num_cached=self._from_rank_0(drafts.num_cached),
            parents=self._from_rank_0(drafts.parents),
            confidences=self._from_rank_0(drafts.confidences),
        )

    def _from_rank_0(self, value: Any) -> Any:
        """Returns rank 0's copy of a tensor, or `None` for `None`.

        Ranks on unlike hardware may round a near tie differently, and must still go on from the same tokens.
        """
        if value is None:
            return None
        copy = value.clone(memory_format=torch.contiguous_format)
        self.group.broadcast(copy)
        return copy


def _target_rows_of(kept: Ragged, prepared: _Prepared, path: Tensor | None) -> Tensor:
    """Returns, for each committed row in `kept`, which of the target's rows computed it.

    Up to the anchor they are the same. After it, a tree's committed rows are the nodes of its accepted `path`.
    """
    if path is None:
        return prepared.rows.row(kept.sequence, kept.offset)
    depths = (kept.offset - prepared.anchor_offsets[kept.sequence]).clamp(0, path.shape[1] - 1)
    return prepared.rows.row(kept.sequence, kept.offset - depths + path[kept.sequence, depths])
