"""The border between the host's requests and the device's step: `launch` goes one way, `settle` the other."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat

from spec_exec.executor.batch import DeviceTimes, ScheduledBatch, ScheduledRequest
from spec_exec.executor.graph_dispatch import GraphDispatcher, GraphKey
from spec_exec.executor.host_logits import HostLogits
from spec_exec.executor.requests.draft_record import UNSTATED_CONFIDENCE, DraftRecord, DraftSource
from spec_exec.executor.runner.inputs import StepSizes, inputs_of, padded_inputs
from spec_exec.executor.runner.model_runner import Runner, SlotUpdates, StepCommand
from spec_exec.executor.runner.step import Drafted, StepOutputs
from spec_exec.samplers import SampleState, SpecSampler


@dataclass(frozen=True, slots=True)
class Launched:
    plan: ScheduledBatch
    outputs: Callable[[], StepOutputs]  # waits for them
    host_rows: HostLogits


class BatchIO:
    def __init__(self, runner: Runner, sampler: SpecSampler, shapes: GraphDispatcher | None, is_tree: bool) -> None:
        self.runner = runner
        self._sampler = sampler
        self._shapes = shapes
        self._is_tree = is_tree
        self._changes = SlotUpdates()
        self._last_end: int | None = None  # on the device's clock

    def release(self, slot: int) -> None:
        self._changes.released.append(slot)

    def rest(self) -> None:
        """The time until the next step does not count as the device's waiting for the host."""
        self._last_end = None

    def launch(self, plan: ScheduledBatch) -> Launched:
        """Starts a step, and reads nothing back unless the host has to see its logits or its confidences."""
        changes = self._changes
        self._changes = SlotUpdates()
        host_rows = HostLogits(plan.work)
        for work in plan.work:
            self._note_changes(changes, work)
        shape = self._shapes.of(plan.work) if self._shapes else "no_graphs"
        if isinstance(shape, GraphKey) and not host_rows:
            order = StepCommand(
                changes, shape, padded_inputs(plan.work, shape.num_requests, self._sampler.padding_slot)
            )
        else:
            plan.uncaptured = "host_logits" if isinstance(shape, GraphKey) else shape
            order = StepCommand(changes, StepSizes.fitting(plan.work), inputs_of(plan.work))
        return Launched(plan, self.runner.launch(order, host_rows or None, plan.go_on), host_rows)

    def settle(self, launched: Launched) -> None:
        """Reads a step's results into those of its requests that are still there to take them."""
        outputs = launched.outputs()
        plan = launched.plan
        for work, num_rows in zip(plan.work, outputs.num_rows.tolist(), strict=False):
            if work.is_current:
                work.take_rows(num_rows)
        self._sampler.update_requests(
            SampleState(outputs.tokens, outputs.counts),
            [work.request if work.is_current and work.num_logits else None for work in plan.work],
        )
        launched.host_rows.settle(outputs.paths)
        for work, tokens, count in zip(plan.work, outputs.tokens.tolist(), outputs.counts.tolist(), strict=False):
            work.tokens = tokens[:count] if work.is_current else ()
            if not work.num_logits:
                work.residence.num_cached += work.num_rows
            work.residence.num_draft_cached = min(work.residence.num_draft_cached, work.residence.num_cached)
        if outputs.drafted is not None:
            self._settle_drafts(plan, outputs.drafted)
        start, committed, end = outputs.clock.tolist()
        idle = max(0, start - (self._last_end or start))
        self._last_end = end
        plan.times = DeviceTimes(busy=(end - start) / 1e9, drafting=(end - committed) / 1e9, idle=idle / 1e9)

    def _settle_drafts(self, plan: ScheduledBatch, drafted: Drafted) -> None:
        batch = [work for work in plan.work if work.num_ingest_rows]
        for work, num_cached in zip(batch, drafted.num_cached.tolist(), strict=False):
            work.residence.num_draft_cached = num_cached
        if (drafts := drafted.drafts) is None:
            return
        width = drafts.tokens.shape[1]
        plan.depth = min(width, max((work.draft_len for work in batch), default=0))
        confidences = (
            repeat([UNSTATED_CONFIDENCE] * width) if drafts.confidences is None else drafts.confidences.tolist()
        )
        parents = repeat(range(width)) if drafts.parents is None else drafts.parents.tolist()
        columns = batch, drafts.lengths.tolist(), drafts.tokens.tolist(), confidences, parents
        for work, count, tokens, claims, links in zip(*columns, strict=False):
            if count:
                work.residence.num_drafts = count
                work.residence.proposal = DraftRecord(DraftSource.DEVICE, tokens[:count], claims[:count], links[:count])

    def _note_changes(self, changes: SlotUpdates, work: ScheduledRequest) -> None:
        """A new request, new pages, and drafts made on the host."""
        request = work.request
        held = work.residence
        slot = held.slot
        num_tokens = len(request.tokens)
        if not held.is_uploaded:
            changes.write("tokens", slot, request.tokens)
            changes.write("num_tokens", slot, [num_tokens])
            changes.write("max_len", slot, [request.max_len])
            changes.write("num_cached", slot, [held.num_cached])
            changes.write("num_draft_cached", slot, [held.num_draft_cached])
            changes.settings[slot] = self._sampler.settings_of(request)
            held.is_uploaded = True
        if new_pages := held.pages[held.num_pages_uploaded :]:
            changes.write("page_table", slot, new_pages, held.num_pages_uploaded)
            held.num_pages_uploaded = len(held.pages)
        if (drafts := held.host_drafts) and self.runner.traits.has_drafter:
            changes.write("num_draft_cached", slot, [held.num_draft_cached])
            changes.host_drafted.append(slot)
        if drafts and (count := work.num_drafts):
            changes.write("tokens", slot, drafts[:count], num_tokens)
            if self._is_tree:
                changes.write("parents", slot, range(count), 1)  # a chain
