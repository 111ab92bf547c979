"""`SnapshotPool`: the snapshots of a recurrent target's states, without which no prefix of its text can be reused."""

from collections import OrderedDict
from dataclasses import dataclass, field

from spec_exec.executor.requests.allocation import Allocation, Progress
from spec_exec.executor.requests.request import Request
from spec_exec.executor.runner.inputs import Snapshot


@dataclass(slots=True)
class _Plan:
    """The snapshots of one running request."""

    positions: list[int]  # in its prompt, where it has yet to ask for one, in rising order
    resumed_from: Snapshot | None
    pending: list[Snapshot] = field(default_factory=list)  # asked of the device, and not yet known to be taken
    latest_key: bytes | None = None  # of its newest one from decoding


class SnapshotPool:
    """The bookkeeping of all snapshots. Each lies at the end of a page, and is found by that page's key.

    A request leaves snapshots where a later one is likely to go on:

    - where its prompt left the text that was in the prefix cache, as at the end of a shared system prompt;
    - at the last page boundary of its prompt, for another sample or the conversation's next turn;
    - at the last page boundary that its answer has passed, for that turn too, and for itself if it is preempted.

    When none is free, the one that was least recently used gives way.
    """

    def __init__(self, num_snapshots: int, page_size: int) -> None:
        self._page_size = page_size
        self._free = list(reversed(range(num_snapshots)))
        self._by_key: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._plans: dict[Allocation, _Plan] = {}

    def resumable(self, request: Request, num_pages: int) -> list[bool]:
        """Returns, for each number of a cached prefix's pages from 0 on, whether there is a snapshot at their end."""
        return [True] + [key in self._by_key for key in request.page_keys[:num_pages]]

    def admit(self, allocation: Allocation, *, num_matched_pages: int, num_prompt_pages: int) -> None:
        """Plans a new request's snapshots, given how many pages it found cached, and how many its prompt could."""
        resumed_from = None
        if allocation.num_cached:
            key = self._key(allocation, allocation.num_cached)
            self._by_key.move_to_end(key)
            resumed_from = Snapshot(allocation.num_cached, self._by_key[key])
        ends = {num_matched_pages * self._page_size, num_prompt_pages * self._page_size}
        self._plans[allocation] = _Plan(sorted(end for end in ends if end > allocation.num_cached), resumed_from)

    def resumed_from(self, allocation: Allocation) -> Snapshot | None:
        """Returns the snapshot that a request starts from. The device restores it before its first step."""
        return self._plans[allocation].resumed_from

    def max_end(self, allocation: Allocation) -> int | None:
        """Returns the position at which a prompt's next chunk must end at the latest, as it can take one snapshot."""
        positions = self._plans[allocation].positions
        return positions[1] - 1 if len(positions) > 1 else None

    def for_chunk(self, allocation: Allocation, end: int) -> Snapshot | None:
        """Returns the snapshot to take in a chunk of the prompt that goes up to `end`, if any is due."""
        plan = self._plans[allocation]
        if not plan.positions or plan.positions[0] > end:
            return None
        return self._ask(plan, plan.positions.pop(0))

    def for_decoding(self, progress: Progress) -> Snapshot | None:
        """Returns a snapshot to take at the next page boundary, if the request may soon pass that."""
        plan = self._plans[progress.allocation]
        num_tokens = len(progress.request.tokens)  # no step so far has settled a position beyond these
        boundary = (num_tokens // self._page_size + 1) * self._page_size
        is_near = boundary <= num_tokens + progress.max_unread_tokens + progress.max_drafts + 1
        if plan.pending or not is_near or boundary >= progress.request.max_len:
            return None
        return self._ask(plan, boundary)

    def publish(self, allocation: Allocation, num_settled: int) -> None:
        """Offers the prefix cache the snapshots that a request has left, now that its state is at `num_settled`."""
        plan = self._plans[allocation]
        end = min(num_settled, allocation.num_pages_published * self._page_size)
        while plan.pending and plan.pending[0].position <= end:
            snapshot = plan.pending.pop(0)
            key = self._key(allocation, snapshot.position)
            if key in self._by_key:  # another request got there first
                self._free.append(snapshot.number)
                continue
            self._by_key[key] = snapshot.number
            if snapshot.position > allocation.request.prompt_len:
                if plan.latest_key is not None and plan.latest_key in self._by_key:
                    self._free.append(self._by_key.pop(plan.latest_key))
                plan.latest_key = key

    def release(self, allocation: Allocation) -> None:
        """Forgets a request that has left, and the snapshots that it did not get to."""
        self._free += [snapshot.number for snapshot in self._plans.pop(allocation).pending]

    def _ask(self, plan: _Plan, position: int) -> Snapshot | None:
        """Sets a snapshot aside, unless all are pending. This very batch may still restore it, before it runs."""
        if not self._free and self._by_key:
            self._free.append(self._by_key.popitem(last=False)[1])
        if not self._free:
            return None
        plan.pending.append(Snapshot(position, self._free.pop()))
        return plan.pending[-1]

    def _key(self, allocation: Allocation, position: int) -> bytes:
        return allocation.request.page_keys[position // self._page_size - 1]
