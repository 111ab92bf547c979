"""The border between the host's requests and the device's step: `launch` goes one way, `settle` the other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.executor.host_rows import HostRows
from spec_exec.executor.scheduler import Plan, Work
from spec_exec.executor.step import Bucket, Step, StepInputs, StepOutputs
from spec_exec.samplers import SampleState


@dataclass(frozen=True, slots=True)
class Launched:
    plan: Plan
    outputs: StepOutputs
    host_rows: HostRows


class Engine:
    def __init__(self, step: Step) -> None:
        self.step = step

    def launch(self, plan: Plan) -> Launched:
        """Starts a step, and reads nothing back unless a request needs the host to see its logits."""
        for work in plan.work:
            self._upload(work)
        step, inputs = self.step, self._inputs(plan.work)
        host_rows = HostRows(plan.work, step.state, step.needs.tree, step.target)
        return Launched(plan, step(*inputs, host_rows) if host_rows else self.run(*inputs), host_rows)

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
        first_nodes = [1] * len(batch) if outputs.paths is None else outputs.paths[:, 1].tolist()
        columns = (column.tolist() for column in (outputs.counts, outputs.num_drafts, outputs.num_draft_cached))
        for work, first_node, count, num_drafts, num_draft_cached in zip(batch, first_nodes, *columns, strict=False):
            held = work.residence
            work.num_tokens, work.took_best_draft = count, count > 1 and first_node == 1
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
            state.parents[slot, 1 : len(held.host_drafts) + 1] = self._tensor(
                [*range(len(held.host_drafts))]
            )  # a chain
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
