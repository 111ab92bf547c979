"""The border between the host's requests and the device's step: `launch` goes one way, `settle` the other."""

from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from spec_exec.executor.host_rows import HostRows
from spec_exec.executor.plan import Plan, Work
from spec_exec.executor.proposal import Proposal, Source
from spec_exec.executor.step import Bucket, Drafted, Step, StepInputs, StepOutputs
from spec_exec.samplers import SampleState

_UNSTATED_CONFIDENCE = 0.7  # calibration finds the true share


@dataclass(frozen=True, slots=True)
class Launched:
    plan: Plan
    outputs: StepOutputs
    host_rows: HostRows


class Engine:
    def __init__(self, step: Step) -> None:
        self.step = step

    def launch(self, plan: Plan) -> Launched:
        """Starts a step, and reads nothing back unless the host has to see its logits or its confidences."""
        for work in plan.work:
            self._upload(work)
        step, inputs = self.step, self._inputs(plan.work)
        host_rows = HostRows(plan.work, step.state, step.needs.tree, step.target)
        if not host_rows and plan.go_on is None:
            return Launched(plan, self.run(*inputs), host_rows)
        return Launched(plan, step(*inputs, host_rows or None, plan.go_on), host_rows)

    def run(self, bucket: Bucket, inputs: StepInputs) -> StepOutputs:
        """Where a captured graph can stand in for the function."""
        return self.step(bucket, inputs)

    def settle(self, launched: Launched) -> list[Work]:
        """Reads a step's results into its requests. Returns the work of those that were still there to take them."""
        outputs, batch = launched.outputs, launched.plan.work
        is_current = [work.request.residence is work.residence for work in batch]
        self.step.sampler.update_requests(
            SampleState(outputs.tokens, outputs.counts),
            [
                work.request if current and work.num_logits else None
                for work, current in zip(batch, is_current, strict=True)
            ],
        )
        launched.host_rows.settle(outputs.paths)
        for work, tokens, count in zip(batch, outputs.tokens.tolist(), outputs.counts.tolist(), strict=False):
            work.tokens = tokens[:count]
            if not work.num_logits:
                work.residence.num_cached += work.num_rows
            work.residence.num_draft_cached = min(work.residence.num_draft_cached, work.residence.num_cached)
        if outputs.drafted is not None:
            self._settle_drafts(launched.plan, outputs.drafted)
        return [work for work, current in zip(batch, is_current, strict=True) if current]

    def _settle_drafts(self, plan: Plan, drafted: Drafted) -> None:
        batch = [work for work in plan.work if work.num_ingest_rows]
        for work, num_cached in zip(batch, drafted.num_cached.tolist(), strict=False):
            work.residence.num_draft_cached = num_cached
        if (drafts := drafted.drafts) is None:
            return
        width = drafts.tokens.shape[1]
        plan.depth = min(width, max((work.draft_len for work in batch), default=0))
        confidences = (
            repeat([_UNSTATED_CONFIDENCE] * width) if drafts.confidences is None else drafts.confidences.tolist()
        )
        parents = repeat(range(width)) if drafts.parents is None else drafts.parents.tolist()
        columns = batch, drafts.lengths.tolist(), drafts.tokens.tolist(), confidences, parents
        for work, count, tokens, claims, links in zip(*columns, strict=False):
            if count:
                work.residence.num_drafts = count
                work.residence.proposal = Proposal(Source.DEVICE, tokens[:count], claims[:count], links[:count])

    def _upload(self, work: Work) -> None:
        """Writes what only the host knows: a new request, new pages, and drafts made on the host."""
        state, request, held = self.step.state, work.request, work.residence
        slot, num_tokens = held.slot, len(request.tokens)
        if not held.is_uploaded:
            state.tokens[slot, :num_tokens] = self._tensor(request.tokens)
            state.num_tokens[slot], state.max_len[slot] = num_tokens, request.max_len
            state.num_cached[slot], state.num_draft_cached[slot] = held.num_cached, held.num_draft_cached
            self.step.sampler.setup_slot(slot, request)
            held.is_uploaded = True
        if new_pages := held.pages[held.num_pages_uploaded :]:
            state.page_table[slot, held.num_pages_uploaded : len(held.pages)] = self._tensor(new_pages)
            held.num_pages_uploaded = len(held.pages)
        if (drafts := held.host_drafts) and self.step.drafter is not None:
            state.num_draft_cached[slot] = held.num_draft_cached
            self.step.sampler.record_draft_probs(self._tensor([slot]), None)
        if drafts and (count := work.num_drafts):
            state.tokens[slot, num_tokens : num_tokens + count] = self._tensor(drafts[:count])
            if self.step.needs.tree:
                state.parents[slot, 1 : count + 1] = self._tensor([*range(count)])  # a chain

    def _inputs(self, batch: list[Work]) -> tuple[Bucket, StepInputs]:
        drafting = [work for work in batch if work.num_ingest_rows]
        bucket = Bucket(
            num_rows=sum(work.num_rows for work in batch),
            num_logits=max(1, sum(work.num_logits for work in batch)),
            num_pages=max(len(work.residence.pages) for work in batch),
            num_ingest_rows=sum(work.num_ingest_rows for work in drafting),
            draft_len=max(work.draft_len for work in batch),
            max_predicted=max(work.request.num_predicted for work in batch),
        )
        return bucket, StepInputs(
            slots=self._tensor([work.residence.slot for work in batch]),
            num_rows=self._tensor([work.num_rows for work in batch]),
            draft_slots=self._tensor([work.residence.slot for work in drafting]),
            num_ingest_rows=self._tensor([work.num_ingest_rows for work in drafting]),
            draft_lens=self._tensor([work.draft_len for work in drafting]),
        )

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.step.state.tokens.device)
