"""Decides who runs in a step, and with how many rows. It works on integers and lists."""

import bisect
import heapq
from collections.abc import Callable
from typing import NamedTuple

from spec_exec.config.llm_args import CapacitySchedulerPolicy, LlmArgs
from spec_exec.executor.batch import DraftingSpec, ScheduledBatch, ScheduledRequest
from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.planner import Planner
from spec_exec.executor.requests.request import Allocation, Request
from spec_exec.executor.scheduler.page_pool import PagePool


class _Arrival(NamedTuple):
    request: Request
    prefix: list[int]  # its pages in the prefix cache


class Scheduler:
    """Decodes come first, then their drafts, then prompts, all within one budget of rows."""

    def __init__(
        self,
        args: LlmArgs,
        pool: PagePool,
        drafting: DraftingSpec,
        on_release: Callable[[int], None],
        planner: Planner | None = None,
    ) -> None:
        self.pool = pool
        self.drafting = drafting
        self.planner = planner
        self.is_cut_off = False  # drafting has ended for good
        self.running: list[Request] = []  # by rank; the last is preempted first
        self._waiting: dict[int, Request] = {}
        self._queue: list[tuple[float, int]] = []  # a heap of ranks; those no longer waiting are skipped
        self._budget = args.token_budget
        self._chunked = args.enable_chunked_prefill
        self._policy = args.scheduler_config.capacity_scheduler_policy
        self._by_priority = args.scheduler_config.waiting_queue_policy == "priority"
        self.num_slots = args.num_slots
        self._draft_budget = args.draft_budget(drafting.tree_nodes or drafting.max_draft_len)
        self._free_slots = list(reversed(range(self.num_slots)))
        self._on_release = on_release

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def allowed_draft_len(self) -> int:
        return 0 if self.is_cut_off else self.drafting.draft_len_at(len(self.running))

    def add(self, request: Request) -> None:
        self._waiting[request.id] = request
        heapq.heappush(self._queue, self._rank(request))

    def remove(self, request: Request) -> None:
        """Gives back the request's slot and pages, if it has any."""
        self._waiting.pop(request.id, None)
        if (held := request.residence) is not None:
            request.residence = None
            self.running.remove(request)
            self.pool.release(held.pages)
            self._free_slots.append(held.slot)
            self._on_release(held.slot)

    def schedule(self, in_flight: ScheduledBatch | None = None) -> ScheduledBatch:
        """The plan holds whatever the outcome of the step `in_flight`. It is empty if all must wait for that step."""
        plan = ScheduledBatch()
        self._foresee(in_flight)
        self._grow_or_preempt(plan)
        decoding = [
            request
            for request in self.running
            if not request.running.has_prompt_left and request.least_tokens < request.max_len
        ]
        self._limit_drafts(decoding)
        arrival = self._next_to_admit()
        if self.planner is not None:
            self._thin_drafts(self.planner, decoding, arrival)
        budget = self._budget - sum(1 + request.running.num_drafts for request in decoding)

        for request in self.running:
            if request.running.has_prompt_left and budget > 0:
                budget -= self._add_chunk(plan, request, budget)
        while budget > 0 and not plan.num_preempted and arrival and self._admit(arrival, budget):
            plan.num_admitted += 1
            budget -= self._add_chunk(plan, arrival.request, budget)
            arrival = self._next_to_admit()

        if plan.num_admitted:
            self._limit_drafts(decoding)
        for request in decoding:
            self._add_decode(plan, request)
        if self.drafting.on_device:
            self._plan_drafting(plan)
        return plan

    def _rank(self, request: Request) -> tuple[float, int]:
        return -request.priority if self._by_priority else 0, request.id

    def _foresee(self, in_flight: ScheduledBatch | None) -> None:
        for request in self.running:
            request.running.unsettled = None
            request.running.num_spare_drafts = 0
        for work in in_flight.work if in_flight else ():
            if work.is_current:
                held = work.residence
                held.unsettled = work.foresee()
                depth = min(work.draft_len, work.request.useful_drafts(work.request.least_tokens))
                held.num_drafts = depth and (self.drafting.tree_nodes or depth)

    def _pages_for_step(self, request: Request, num_further: int) -> int:
        """Enough for the case that every draft is accepted, and the drafter goes on from there."""
        drafts_again = request.max_draft_len > 0 or not self.drafting.may_lag
        length = len(request.tokens) + num_further + self.drafting.width * drafts_again
        return min(self.pool.pages_for(length), self._most_pages(request))

    def _most_pages(self, request: Request) -> int:
        return self.pool.pages_for(request.max_len + self.drafting.overhang)

    def _grow_or_preempt(self, plan: ScheduledBatch) -> None:
        for request in list(self.running):
            while (held := request.residence) is not None:
                missing = self._pages_for_step(request, held.most_new_tokens + held.num_drafts) - len(held.pages)
                if missing <= self.pool.num_free:
                    held.pages += self.pool.allocate(missing)
                    break
                # The victim keeps its tokens. Its drafts go with its residence, and its KV is computed again.
                victim = self.running[-1]
                self.remove(victim)
                self.add(victim)
                plan.num_preempted += 1

    def _limit_drafts(self, decoding: list[Request]) -> None:
        """Cuts drafts to the schedule's length, and evenly to the rows that the budget has left."""
        room = min(self._budget - len(decoding), self._draft_budget)
        allowed = self.allowed_draft_len
        is_cut = allowed < self.drafting.max_draft_len  # a full draft may have more nodes than it is deep
        held = sorted((request.running for request in decoding), key=lambda residence: residence.num_drafts)
        for index, residence in enumerate(held):
            share = room // (len(held) - index)
            residence.cut_drafts(min(share, allowed) if is_cut else share, "token_budget")
            room -= residence.num_drafts

    def _thin_drafts(self, planner: Planner, decoding: list[Request], arrival: _Arrival | None) -> None:
        """Comes before prompts get their rows, so that they can have those that drafts give up."""
        prompts = (request for request in self.running if request.running.has_prompt_left)
        prompt_rows = sum(len(request.tokens) - request.running.next_start for request in prompts)
        num_arriving = 0
        if arrival is not None:
            first, prefix = arrival
            prompt_rows += len(first.tokens) - len(prefix) * self.pool.page_size
            room = max(1, self.pool.num_free // self._pages_to_admit(first))
            num_arriving = min(self.num_waiting, len(self._free_slots), room)
        planner.survey(self.running, num_arriving)
        for request, count in zip(decoding, planner.choose_rows(decoding, min(prompt_rows, self._budget)), strict=True):
            held = request.running
            num_spare = request.running.num_drafts - count
            held.cut_drafts(count, "unlikely_drafts")
            held.num_spare_drafts = num_spare

    def _why_draftless(self, request: Request) -> DraftlessReason:
        if not request.useful_drafts(request.least_tokens):
            return "last_token" if request.max_draft_len else "turned_off"
        if not self.allowed_draft_len:
            return "cut_off" if self.is_cut_off else "schedule"
        return request.running.why_no_drafts

    def _add_decode(self, plan: ScheduledBatch, request: Request) -> None:
        held = request.running
        rows = 1 + request.running.num_drafts
        reason = self._why_draftless(request) if rows == 1 and self.drafting.max_draft_len else None
        plan.work.append(
            work := ScheduledRequest(request, held, held.next_start, rows, rows, False, held.proposal, reason)
        )
        if held.unsettled is not None:
            least = 1 + self.planner.least_drafts(request) if self.planner else rows
            work.row_range = range(least, rows + held.num_spare_drafts + 1)
        held.why_no_drafts = "no_match"

    def _add_chunk(self, plan: ScheduledBatch, request: Request, budget: int) -> int:
        held = request.running
        rows = min(left := len(request.tokens) - held.next_start, budget)
        plan.work.append(
            ScheduledRequest(request, held, held.next_start, rows, num_logits=int(rows == left), is_context=True)
        )
        return rows

    def _next_to_admit(self) -> _Arrival | None:
        """The first waiting request, if it fits. Later ones never overtake it: none can starve."""
        while self._queue and self._queue[0][1] not in self._waiting:
            heapq.heappop(self._queue)
        if not self._queue or not self._free_slots:
            return None
        is_static = self._policy is CapacitySchedulerPolicy.STATIC_BATCH
        if is_static and not all(request.running.has_prompt_left for request in self.running):
            return None
        pool = self.pool
        request = self._waiting[self._queue[0][1]]
        prefix = [] if request.lacks_prompt_logprobs else pool.find_prefix(request)
        if request.needs_full_drafts and self.drafting.on_device:  # catching up would cost it steps without drafts
            del prefix[pool.num_with_draft_kv(prefix) :]
        fits = self._pages_to_admit(request) - len(prefix) <= pool.num_free - pool.num_idle(prefix)
        return _Arrival(request, prefix) if fits else None

    def _admit(self, arrival: _Arrival, budget: int) -> bool:
        pool = self.pool
        (request, prefix) = arrival
        num_cached = len(prefix) * pool.page_size
        is_resumed = len(request.tokens) > request.prompt_len
        if not (self._chunked or is_resumed) and len(request.tokens) - num_cached > budget:
            return False

        pool.hold_prefix(request, prefix)
        pages = prefix + pool.allocate(self._pages_for_step(request, 0) - len(prefix))
        num_draft_cached = pool.num_with_draft_kv(prefix) * pool.page_size
        request.residence = Allocation(self._free_slots.pop(), pages, num_cached, num_draft_cached)
        if not is_resumed:
            request.completion.cached_tokens = num_cached
        heapq.heappop(self._queue)
        del self._waiting[request.id]
        bisect.insort(self.running, request, key=self._rank)
        return True

    def _pages_to_admit(self, request: Request) -> int:
        """The request's own pages, and those that must stay free for the running ones."""
        owed = [self._most_pages(other) - len(other.running.pages) for other in self.running]
        if self._policy is CapacitySchedulerPolicy.MAX_UTILIZATION:  # a page each, or it would be preempted at once
            return self._pages_for_step(request, 0) + sum(pages > 0 for pages in owed)
        return self._most_pages(request) + sum(owed)

    def _plan_drafting(self, plan: ScheduledBatch) -> None:
        """Sets what the drafter ingests after this step, and how far it drafts for the next."""
        allowed = self.allowed_draft_len
        spare_rows = self._budget  # for catching up, so that a long backlog cannot stall everyone else
        for work in plan.work:
            request = work.request
            held = work.residence
            draft_len = work.max_draft_len = min(allowed, request.useful_drafts(request.least_tokens + 1))
            if self.planner is not None:
                draft_len = self.planner.choose_depth(request, draft_len)
            is_current = work.num_logits > 0
            if not self.drafting.may_lag:
                keeps_one_path = self.drafting.tree_nodes and not (work.is_context or held.host_drafts)
                work.num_ingest_rows = (
                    min(work.num_rows, request.max_draft_len + 1) if keeps_one_path else work.num_rows
                )
            elif draft_len > 0:
                unseen = max(1, held.draft_lag + work.num_rows + is_current)
                work.num_ingest_rows = min(unseen, work.num_rows + 1 + spare_rows)
                spare_rows -= max(0, work.num_ingest_rows - work.num_rows - 1)
                is_current &= work.num_ingest_rows == unseen
            work.draft_len = draft_len if is_current else 0
            held.why_no_drafts = "catching_up" if draft_len else "does_not_pay" if allowed else "schedule"
        if self.planner is not None:
            self.planner.watch_drafting(plan)
