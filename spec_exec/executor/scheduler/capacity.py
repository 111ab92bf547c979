"""Which requests hold a slot and KV pages: the waiting queue, admission and preemption."""

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from spec_exec.config.llm_args import CapacitySchedulerPolicy, LlmArgs
from spec_exec.executor.planner import DraftingSpec
from spec_exec.executor.requests.allocation import Allocation, Progress
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler.page_pool import PagePool


class Arrival(NamedTuple):
    """The waiting request that is next in line, and for which there is room."""

    request: Request
    prefix: list[int]  # its pages in the prefix cache
    num_uncached: int  # its tokens after those pages
    num_matched_pages: int  # that the prefix cache has of it, though it may not be able to go on from all of them


class _Precedence(NamedTuple):
    """A request's place in line. The lowest is admitted first, and preempted last."""

    negated_priority: float
    request_id: int


class CapacityScheduler:
    """The keeper of the slots and the waiting queue. It follows TensorRT-LLM's `CapacitySchedulerPolicy`."""

    def __init__(self, args: LlmArgs, pool: PagePool, drafting: DraftingSpec) -> None:
        self.running: list[Allocation] = []  # in order of precedence
        self._allocations: dict[int, Allocation] = {}  # the same, by request id
        self._waiting: dict[int, Request] = {}  # by request id
        self._queue: list[_Precedence] = []  # a heap; the entries of requests that no longer wait are skipped
        self._free_slots = list(reversed(range(args.num_slots)))
        self._released_slots: list[int] = []

        self._pool = pool
        self._drafting = drafting
        self._policy = args.scheduler_config.capacity_scheduler_policy
        self._by_priority = args.scheduler_config.waiting_queue_policy == "priority"
        self._chunks_prompts = args.enable_chunked_prefill

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        """Puts a request in the waiting queue."""
        self._waiting[request.id] = request
        heapq.heappush(self._queue, self._precedence(request))

    def remove(self, request: Request) -> None:
        """Takes a request out of the queue, or takes back its slot and pages."""
        self._waiting.pop(request.id, None)
        allocation = self._allocations.pop(request.id, None)
        if allocation is not None:
            allocation.is_released = True
            self.running.remove(allocation)
            for pool in (self._pool.windows, self._pool.snapshots):
                if pool is not None:
                    pool.release(allocation)
            self._pool.release(allocation.pages)
            self._free_slots.append(allocation.slot)
            self._released_slots.append(allocation.slot)

    def take_released_slots(self) -> tuple[int, ...]:
        """Returns the slots that were given back since the last call."""
        slots = tuple(self._released_slots)
        self._released_slots.clear()
        return slots

    def grow_or_preempt(self, running: Sequence[Progress]) -> int:
        """Gives each running request the pages for its next step, and returns how many were preempted to find them.

        A victim keeps its tokens and goes back to the queue. It loses its drafts, and its KV is computed again.
        """
        if self._pool.windows is not None:
            self._pool.windows.begin_step({progress.allocation: progress.min_start for progress in running})
        num_preempted = 0
        for progress in running:
            allocation = progress.allocation
            num_needed = self._pages_for_step(progress.request, progress.max_unread_tokens + progress.max_drafts)
            num_missing = num_needed - len(allocation.pages)
            while not allocation.is_released and num_missing > self._pool.num_free:
                victim = self.running[-1].request
                self.remove(victim)
                self.add(victim)
                num_preempted += 1
            if not allocation.is_released and num_missing > 0:
                allocation.pages += self._pool.allocate(num_missing)
        return num_preempted

    def next_arrival(self, *, has_decodes: bool) -> Arrival | None:
        """Returns the first waiting request, if it fits. Later ones never overtake it, so none can starve."""
        while self._queue and self._queue[0].request_id not in self._waiting:
            heapq.heappop(self._queue)
        if not self._queue or not self._free_slots:
            return None
        if self._policy is CapacitySchedulerPolicy.STATIC_BATCH and has_decodes:
            return None

        request = self._waiting[self._queue[0].request_id]
        if self._awaits_prompt_logprobs(request):
            return None
        windows = self._pool.windows
        if windows is not None and not windows.can_admit(self._max_pages(request)):
            return None
        matched = self._usable_prefix(request)
        prefix = self._pool.resumable_part(request, matched)
        num_available = self._pool.num_free - self._pool.num_idle(prefix)
        if self._pages_to_admit(request) - len(prefix) > num_available:
            return None
        num_uncached = len(request.tokens) - len(prefix) * self._pool.page_size
        return Arrival(request, prefix, num_uncached, num_matched_pages=len(matched))

    def estimate_arrivals(self, first: Arrival) -> int:
        """Returns how many waiting requests could start now, if all were the size of the first."""
        num_fitting = max(1, self._pool.num_free // self._pages_to_admit(first.request))
        return min(self.num_waiting, len(self._free_slots), num_fitting)

    def may_start(self, arrival: Arrival, num_rows: int) -> bool:
        """Returns whether a request may start with so many rows. One that was preempted may always be chunked."""
        return self._chunks_prompts or _is_resumed(arrival.request) or arrival.num_uncached <= num_rows

    def admit(self, arrival: Arrival) -> Allocation:
        """Gives the request that `next_arrival` has just returned a slot and its pages."""
        pool = self._pool
        request = arrival.request
        prefix = arrival.prefix
        heapq.heappop(self._queue)
        del self._waiting[request.id]

        pool.hold_prefix(request, prefix)
        new_pages = pool.allocate(self._pages_for_step(request, 0) - len(prefix))
        allocation = Allocation(
            request=request,
            slot=self._free_slots.pop(),
            pages=prefix + new_pages,
            num_cached=len(prefix) * pool.page_size,
            num_draft_cached=self._num_drafter_pages(prefix) * pool.page_size,
        )
        if pool.windows is not None:
            pool.windows.admit(allocation, self._max_pages(request))
        if pool.snapshots is not None:
            matched = arrival.num_matched_pages
            pool.snapshots.admit(allocation, num_matched_pages=matched, num_prompt_pages=pool.max_prefix(request))
        if not _is_resumed(request):
            request.output.cached_tokens = allocation.num_cached
        self._allocations[request.id] = allocation
        bisect.insort(self.running, allocation, key=lambda each: self._precedence(each.request))
        return allocation

    def _precedence(self, request: Request) -> _Precedence:
        return _Precedence(-request.priority if self._by_priority else 0, request.id)

    def _awaits_prompt_logprobs(self, request: Request) -> bool:
        """Returns whether another sample is scoring the request's prompt, whose scores and pages it will then share."""
        if not request.lacks_prompt_logprobs:
            return False
        return any(other.request.output.prompt_logprobs is request.output.prompt_logprobs for other in self.running)

    def _usable_prefix(self, request: Request) -> list[int]:
        """Returns the cached pages that the request may use."""
        if request.lacks_prompt_logprobs:  # scoring a prompt takes the logits of all its rows
            return []
        prefix = self._pool.find_prefix(request)
        if request.needs_full_drafts and self._drafting.has_drafter:
            # It could not verify drafts while the drafter caught up, and that would change its tokens.
            return prefix[: self._num_drafter_pages(prefix)]
        return prefix

    def _num_drafter_pages(self, prefix: list[int]) -> int:
        """Returns how much of a prefix the drafter can skip. A recurrent one has no snapshots, and reads it all."""
        return 0 if self._drafting.is_recurrent else self._pool.num_with_draft_kv(prefix)

    def _pages_for_step(self, request: Request, num_new_tokens: int) -> int:
        """Returns the pages that a request needs if it gains so many tokens, and the drafter goes on from there."""
        num_positions = len(request.tokens) + num_new_tokens
        if request.max_draft_len > 0 or not self._drafting.may_lag:
            num_positions += self._drafting.draft_width
        return min(self._pool.pages_for(num_positions), self._max_pages(request))

    def _max_pages(self, request: Request) -> int:
        """Returns the pages that a request needs at its full length."""
        return self._pool.pages_for(request.max_len + self._drafting.overhang)

    def _pages_to_admit(self, request: Request) -> int:
        """Returns the free pages that admitting a request takes: its own, and those kept for the running requests."""
        still_to_come = [self._max_pages(other.request) - len(other.pages) for other in self.running]
        if self._policy is CapacitySchedulerPolicy.MAX_UTILIZATION:
            # Each request that can still grow keeps one page, or the newcomer would be preempted at once.
            num_growing = len([pages for pages in still_to_come if pages > 0])
            return self._pages_for_step(request, 0) + num_growing
        return self._max_pages(request) + sum(still_to_come)


def _is_resumed(request: Request) -> bool:
    """Returns whether a waiting request was preempted after it had yielded tokens."""
    return len(request.tokens) > request.prompt_len
