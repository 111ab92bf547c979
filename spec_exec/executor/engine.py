"""The border between the host's requests and the device's step: `launch` goes one way, `settle` the other."""

from dataclasses import dataclass
from itertools import repeat

from spec_exec.executor.bucket import Bucket, StepInputs, inputs_of
from spec_exec.executor.graphs import Graphs
from spec_exec.executor.host_rows import HostRows
from spec_exec.executor.plan import DeviceTimes, Plan, Work
from spec_exec.executor.proposal import UNSTATED_CONFIDENCE, Proposal, Source
from spec_exec.executor.step import Drafted, Step, StepOutputs
from spec_exec.executor.transfer import Download, Upload, send
from spec_exec.samplers import SampleState


@dataclass(frozen=True, slots=True)
class Launched:
    plan: Plan
    outputs: Download[StepOutputs]
    host_rows: HostRows


class Engine:
    def __init__(self, step: Step, graphs: Graphs | None) -> None:
        self.step, self.graphs, self._device = step, graphs, step.kernels.device
        self._last_end: int | None = None  # on the device's clock

    def launch(self, plan: Plan) -> Launched:
        """Starts a step, and reads nothing back unless the host has to see its logits or its confidences."""
        step, upload = self.step, Upload()
        for work in plan.work:
            self._upload(upload, work)
        upload.flush(self._device)
        host_rows = HostRows(plan.work, step.state, step.needs.tree, step.target)
        return Launched(plan, Download(self._run(plan, host_rows), self._device), host_rows)

    def settle(self, launched: Launched) -> None:
        """Reads a step's results into those of its requests that are still there to take them."""
        outputs, plan = launched.outputs.wait(), launched.plan
        for work, num_rows in zip(plan.work, outputs.num_rows.tolist(), strict=False):
            if work.is_current:
                work.take_rows(num_rows)
        self.step.sampler.update_requests(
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
        idle, self._last_end = max(0, start - (self._last_end or start)), end
        plan.times = DeviceTimes(busy=(end - start) / 1e9, drafting=(end - committed) / 1e9, idle=idle / 1e9)

    def _run(self, plan: Plan, host_rows: HostRows) -> StepOutputs:
        if self.graphs is None:
            plan.uncaptured = "no_graphs"
        elif isinstance(shape := self.graphs.shape_of(plan.work), str):
            plan.uncaptured = shape
        elif host_rows:
            plan.uncaptured = "host_logits"
        else:
            return self.graphs.replay(shape, plan.work)
        inputs = StepInputs(*send(inputs_of(plan.work), self._device))
        return self.step(Bucket.fitting(plan.work), inputs, host_rows or None, plan.go_on)

    def _settle_drafts(self, plan: Plan, drafted: Drafted) -> None:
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
                work.residence.proposal = Proposal(Source.DEVICE, tokens[:count], claims[:count], links[:count])

    def _upload(self, upload: Upload, work: Work) -> None:
        """Writes what only the host knows: a new request, new pages, and drafts made on the host."""
        state, request, held = self.step.state, work.request, work.residence
        slot, num_tokens = held.slot, len(request.tokens)
        if not held.is_uploaded:
            upload.write(state.tokens, slot, request.tokens)
            upload.write(state.num_tokens, slot, [num_tokens])
            upload.write(state.max_len, slot, [request.max_len])
            upload.write(state.num_cached, slot, [held.num_cached])
            upload.write(state.num_draft_cached, slot, [held.num_draft_cached])
            self.step.sampler.setup_slot(slot, request)
            held.is_uploaded = True
        if new_pages := held.pages[held.num_pages_uploaded :]:
            upload.write(state.page_table, slot, new_pages, held.num_pages_uploaded)
            held.num_pages_uploaded = len(held.pages)
        if (drafts := held.host_drafts) and self.step.drafter is not None:
            upload.write(state.num_draft_cached, slot, [held.num_draft_cached])
            self.step.sampler.forget_draft_probs(slot)
        if drafts and (count := work.num_drafts):
            upload.write(state.tokens, slot, drafts[:count], num_tokens)
            if self.step.needs.tree:
                upload.write(state.parents, slot, range(count), 1)  # a chain
