"""The border between the host's requests and the device's step: `launch` goes one way, `settle` the other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.executor.scheduler import Plan, Work
from spec_exec.executor.step import Bucket, Step, StepInputs, StepOutputs
from spec_exec.samplers import SampleState


@dataclass(frozen=True, slots=True)
class Launched:
    plan: Plan
    outputs: StepOutputs


class Engine:
    def __init__(self, step: Step) -> None:
        self.step = step

    def launch(self, plan: Plan) -> Launched:
        """Starts a step, and reads nothing back."""
        for work in plan.work:
            self._upload(work)
        return Launched(plan, self.run(*self._inputs(plan.work)))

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
        reports = zip(batch, outputs.num_drafts.tolist(), outputs.num_draft_cached.tolist(), strict=False)
        for work, num_drafts, num_draft_cached in reports:
            held = work.residence
            held.num_drafts, held.num_draft_cached = num_drafts, num_draft_cached
            if not work.num_logits:
                held.num_cached += work.num_rows
        return [work for work, current in zip(batch, is_current, strict=True) if current]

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
        if held.host_drafts:
            state.tokens[slot, num_tokens : num_tokens + len(held.host_drafts)] = self._tensor(held.host_drafts)
            state.parents[slot, 1:] = self._tensor(list(range(state.parents.shape[1] - 1)))  # a chain
            state.num_draft_cached[slot] = held.num_draft_cached
            self.step.sampler.record_draft_probs(self._tensor([slot]), None)

    def _inputs(self, batch: list[Work]) -> tuple[Bucket, StepInputs]:
        drafting = [work for work in batch if work.num_ingest_rows]
        bucket = Bucket(
            num_rows=sum(work.num_rows for work in batch),
            num_logits=max(1, sum(work.num_logits for work in batch)),
            num_pages=max(len(work.residence.pages) for work in batch),
            num_ingest_rows=sum(work.num_ingest_rows for work in drafting),
            draft_len=max(work.draft_len for work in batch),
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
