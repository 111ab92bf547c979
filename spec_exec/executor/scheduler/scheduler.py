"""`Scheduler`: `schedule` chooses who runs in a step and with how many rows, and `update` applies the step's result."""

from collections.abc import Callable, Sequence

from spec_exec.arithmetic import ceil_div
from spec_exec.config.llm_args import LlmArgs
from spec_exec.executor.batch import DeviceTimes, ScheduledBatch, ScheduledRequest, StepReport, StepResult
from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.planner import DraftingSpec, Planner
from spec_exec.executor.requests.allocation import Allocation, Progress
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler import layer_resources
from spec_exec.executor.scheduler.acceptance_cutoff import AcceptanceCutoff
from spec_exec.executor.scheduler.acceptance_watch import AcceptanceWatch
from spec_exec.executor.scheduler.capacity import Arrival, CapacityScheduler
from spec_exec.executor.scheduler.draft_quota import DraftQuota, share_rows_evenly
from spec_exec.executor.scheduler.drafter_work import add_drafter_work
from spec_exec.executor.scheduler.page_pool import PagePool
from spec_exec.executor.scheduler.progress import foresee, progress_now
from spec_exec.executor.scheduler.update import apply_result, draft_on_host, report_without_result
from spec_exec.modes import HostDrafter

_KEYS_PER_ROW = 1024  # attending to so many keys takes about as long as the rest of a small model's row


class Scheduler:
    """The owner of the waiting and running requests.

    A step has a budget of `max_num_tokens` rows. Each decoding request gets one, their drafts come next, and chunks of
    prompts take the rest.
    """

    def __init__(
        self,
        args: LlmArgs,
        pool: PagePool,
        drafting: DraftingSpec,
        *,
        planner: Planner | None = None,
        host_drafter: HostDrafter | None = None,
        cutoff: AcceptanceCutoff | None = None,
    ) -> None:
        self.pool = pool
        self.drafting = drafting
        self.planner = planner
        self.host_drafter = host_drafter
        self.num_slots = args.num_slots

        self._capacity = CapacityScheduler(args, pool, drafting)
        self._cutoff = cutoff
        self._watch = AcceptanceWatch()
        self._token_budget = args.token_budget
        self._weighs_prompt_rows = args.device == "cpu" and args.enable_chunked_prefill
        self._draft_budget = args.draft_budget(drafting.max_tree_nodes or drafting.max_draft_len)

    @property
    def running(self) -> Sequence[Allocation]:
        """The allocations of the running requests, from the highest priority to the lowest."""
        return self._capacity.running

    @property
    def num_waiting(self) -> int:
        return self._capacity.num_waiting

    def add(self, request: Request) -> None:
        """Puts a new request in the waiting queue."""
        self._capacity.add(request)

    def remove(self, *requests: Request) -> None:
        """Forgets requests that have ended, and takes back any slots and pages that they hold."""
        # The plug-in goes first: if it raises, every request is still where `abandon` will find it.
        if self.host_drafter is not None:
            for request in requests:
                self.host_drafter.finish(request.id)
        for request in requests:
            self._capacity.remove(request)

    def needs_tokens_on_host(self, request: Request) -> bool:
        """Returns whether the host has a part in the request's next step, and so must first see this step's result."""
        drafts_on_host = request.prediction is not None or (self.host_drafter is not None and request.max_draft_len > 0)
        return drafts_on_host or request.needs_host_pass or request.lacks_prompt_logprobs

    def schedule(self, in_flight: ScheduledBatch | None = None) -> ScheduledBatch:
        """Returns the next batch, which is valid whatever the outcome of the step `in_flight`.

        The batch is empty if every request has to wait for that step.
        """
        # 1. Give the running requests the pages for one more step, preempting the last in line if need be.
        running = foresee(self.running, in_flight, self.drafting)
        num_preempted = self._capacity.grow_or_preempt(running)
        running = [progress for progress in running if not progress.allocation.is_released]
        prefilling = [progress for progress in running if progress.has_prompt_left]
        has_decodes = len(prefilling) < len(running)
        arrival = self._capacity.next_arrival(has_decodes=has_decodes)

        # 2. Give each decoding request a row, and rows for those of its drafts that fit and pay.
        quotas = [DraftQuota.of(progress) for progress in running if _can_decode(progress)]
        self._fit_drafts(quotas)
        if self.planner is not None:
            self._drop_drafts_that_do_not_pay(self.planner, quotas, prefilling, arrival)
        rows_left = self._token_budget - sum(quota.num_rows for quota in quotas)

        # 3. Give the rest to prompts: first to those that have begun, and then to waiting requests.
        chunks = []
        for progress in prefilling:
            if rows_left > 0:
                weight = self._prompt_row_weight(progress, has_decodes)
                chunks.append(self._context_entry(progress, ceil_div(rows_left, weight)))
                rows_left -= weight * chunks[-1].num_rows
        if chunks and arrival:  # they may have taken a window page or a snapshot that it was to start from
            arrival = self._capacity.next_arrival(has_decodes=has_decodes)
        num_admitted = 0
        while rows_left > 0 and not num_preempted and arrival and self._capacity.may_start(arrival, rows_left):
            running.append(progress_now(self._capacity.admit(arrival)))
            weight = self._prompt_row_weight(running[-1], has_decodes)
            chunks.append(self._context_entry(running[-1], ceil_div(rows_left, weight)))
            rows_left -= weight * chunks[-1].num_rows
            num_admitted += 1
            arrival = self._capacity.next_arrival(has_decodes=has_decodes)
        if num_admitted:
            self._fit_drafts(quotas)  # a larger batch may be allowed only shorter drafts
        entries = [*chunks, *(self._provided(self._decode_entry(quota), quota.progress) for quota in quotas)]

        # 4. Decide what the drafter reads after the verification, and how far it drafts for the next step.
        keep_drafting = None
        if self.drafting.has_drafter:
            entries, keep_drafting = add_drafter_work(
                entries,
                running,
                self.drafting,
                self.planner,
                allowed_draft_len=self._allowed_draft_len(),
                max_backlog=self._token_budget,
            )
        return ScheduledBatch(
            entries=tuple(entries),
            released_slots=self._capacity.take_released_slots() if entries else (),  # an empty batch is not launched
            window_pages=self.pool.windows.take_newly_lent() if self.pool.windows else {},
            num_admitted=num_admitted,
            num_preempted=num_preempted,
            keep_drafting=keep_drafting,
        )

    def update(self, batch: ScheduledBatch, result: StepResult, cost: Callable[[], float]) -> StepReport:
        """Applies a step's result to its requests, learns from it, and removes the requests that have finished.

        `cost` gives the seconds that the planner should charge for the step. It is read once the requests have been
        updated, so that it can include the host's drafting.
        """
        entries = []
        for scheduled, own_result in zip(batch.entries, result.entries, strict=True):
            entry = apply_result(scheduled, own_result)
            entries.append(entry)
            if not entry.is_dropped and entry.request.output.error is None:
                self.pool.publish(scheduled.allocation)
                layer_resources.publish_snapshots(self.pool, scheduled.allocation, entry)
                draft_on_host(scheduled.allocation, self.host_drafter, self.planner, self._allowed_draft_len())
                self._watch.observe(entry)
        report = StepReport(entries=tuple(entries), draft_depth=result.draft_depth, times=result.times)

        if self._cutoff is not None:
            self._cutoff.observe(report)
        if self.planner is not None:
            self.planner.observe(report, cost(), result.times.drafting)

        finished = [entry.request for entry in report.applied if entry.request.output.is_finished]
        self.remove(*finished)
        return report

    def abandon(self, batch: ScheduledBatch) -> StepReport:
        """Removes the requests of a step that has failed, and returns a report in which they gained nothing."""
        entries = tuple(report_without_result(scheduled) for scheduled in batch.entries)
        report = StepReport(entries=entries, draft_depth=0, times=DeviceTimes())
        self.remove(*(entry.request for entry in report.applied))
        return report

    @property
    def _is_cut_off(self) -> bool:
        return self._cutoff is not None and self._cutoff.is_reached

    def _allowed_draft_len(self) -> int:
        """Returns the draft length that the options allow at the present batch size."""
        return 0 if self._is_cut_off else self.drafting.draft_len_at(len(self.running))

    def _fit_drafts(self, quotas: Sequence[DraftQuota]) -> None:
        """Cuts the drafts to the allowed length, and evenly to the rows that the budget has for them."""
        allowed = self._allowed_draft_len()
        # At full length there is no cap, since a tree has more nodes than it is deep, and a prediction may be longer.
        cap = allowed if allowed < self.drafting.max_draft_len else None
        share_rows_evenly(quotas, min(self._token_budget - len(quotas), self._draft_budget), cap)

    def _drop_drafts_that_do_not_pay(
        self, planner: Planner, quotas: Sequence[DraftQuota], prefilling: Sequence[Progress], arrival: Arrival | None
    ) -> None:
        """Lets the planner cut the drafts further. Prompts get their rows later, and so can use those it frees."""
        num_prompt_rows = sum(progress.num_prompt_rows_left for progress in prefilling)
        num_arriving = 0
        if arrival is not None:
            num_prompt_rows += arrival.num_uncached
            num_arriving = self._capacity.estimate_arrivals(arrival)
        planner.survey([allocation.request for allocation in self.running], num_arriving)
        counts = planner.choose_drafts(
            [(quota.progress.allocation, quota.num_drafts) for quota in quotas],
            min(num_prompt_rows, self._token_budget),
        )
        for quota, count in zip(quotas, counts, strict=True):
            quota.keep_likeliest(count)

    def _prompt_row_weight(self, progress: Progress, has_decodes: bool) -> int:
        """Returns how many rows of the budget one row of a prompt counts as.

        On a CPU a row costs more the deeper it lies, and more again if it needs logits. The requests that decode beside
        it would wait seconds for each token, so for their sake the chunk shrinks.
        """
        if not (self._weighs_prompt_rows and has_decodes):
            return 1
        return 1 + progress.min_start // _KEYS_PER_ROW + progress.request.lacks_prompt_logprobs

    def _context_entry(self, progress: Progress, max_rows: int) -> ScheduledRequest:
        """Returns the next chunk of a prompt. Only the last chunk yields a token."""
        num_rows = min(max_rows, layer_resources.max_chunk(self.pool, progress, self.drafting.draft_width))
        entry = ScheduledRequest(
            allocation=progress.allocation,
            is_context=True,
            num_rows=num_rows,
            num_logits=1 if num_rows == progress.num_prompt_rows_left else 0,
        )
        return self._provided(entry, progress)

    def _provided(self, entry: ScheduledRequest, progress: Progress) -> ScheduledRequest:
        return layer_resources.provide(self.pool, entry, progress, self.drafting.draft_width)

    def _decode_entry(self, quota: DraftQuota) -> ScheduledRequest:
        """Returns a decoding request's part in the step: a row for its anchor, and one for each draft in its quota."""
        allocation = quota.progress.allocation
        row_range = None
        if quota.progress.is_in_flight:
            min_drafts = quota.num_drafts
            if self.planner is not None:
                min_drafts = self.planner.min_drafts(allocation, quota.num_drafts)
            row_range = range(1 + min_drafts, quota.num_rows + quota.num_spare_drafts + 1)

        drafts = allocation.drafts
        leaf_indices = self.planner.choose_leaves(allocation, quota.num_drafts) if self.planner else []
        if drafts is not None and leaf_indices:
            drafts = drafts.with_leaves(quota.num_drafts - len(leaf_indices), leaf_indices)
        return ScheduledRequest(
            allocation=allocation,
            is_context=False,
            num_rows=quota.num_rows,
            num_logits=quota.num_rows,
            drafts=drafts,
            num_leaves=len(leaf_indices),
            why_no_drafts=self._why_no_drafts(quota),
            row_range=row_range,
        )

    def _why_no_drafts(self, quota: DraftQuota) -> DraftlessReason | None:
        """Returns why a request verifies no draft, or `None` if it does or the executor has no mode."""
        if quota.num_drafts or not self.drafting.max_draft_len:
            return None
        request = quota.progress.request
        if not request.max_draft_len:
            return "turned_off"
        if not request.max_useful_drafts(quota.progress.min_tokens):
            return "last_token"
        if self._is_cut_off:
            return "cut_off"
        if not self._allowed_draft_len():
            return "schedule"
        return quota.why_no_drafts


def _can_decode(progress: Progress) -> bool:
    """Returns whether a request is past its prompt, and is not sure to end in the step that is in flight."""
    return not progress.has_prompt_left and progress.min_tokens < progress.request.max_len
