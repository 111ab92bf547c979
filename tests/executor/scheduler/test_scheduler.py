"""The scheduler and the page pool, without a model."""

import dataclasses
import itertools

import pytest

from spec_exec import LlmArgs, SamplingParams
from spec_exec.executor.batch import DeviceTimes, RequestResult, StepResult
from spec_exec.executor.planner import DraftingSpec
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler import PagePool, Scheduler


class Simulation:
    """Plays the device's part: every draft is accepted, and every token is 0."""

    def __init__(self, num_pages=100, draft_len=0, policy="MAX_UTILIZATION", queue="priority", **options):
        config = {"capacity_scheduler_policy": policy, "waiting_queue_policy": queue}
        drafting = DraftingSpec(
            max_draft_len=draft_len, draft_len_at=lambda _: draft_len, has_drafter=draft_len > 0, draft_width=draft_len
        )
        self.pool, self.ids = PagePool(num_pages, page_size=4, reuse=True), itertools.count()
        self.scheduler = Scheduler(LlmArgs(model="m", scheduler_config=config, **options), self.pool, drafting)

    def add(self, prompt, max_tokens=4, max_draft_len=8, **fields):
        number, params = next(self.ids), SamplingParams()
        tokens = [1000 + number] * prompt if isinstance(prompt, int) else list(prompt)
        lengths = {"prompt_len": len(tokens), "max_len": len(tokens) + max_tokens, "max_draft_len": max_draft_len}
        output = OutputProcessor(params, max_tokens, frozenset(), None)
        request = Request(id=number, tokens=tokens, params=params, seed=0, output=output, **lengths, **fields)
        self.scheduler.add(request)
        return request

    def step(self):
        """Returns {request id: rows}."""
        self.batch = self.scheduler.schedule()
        result = StepResult(entries=tuple(map(self.accept_all, self.batch.entries)), times=DeviceTimes())
        self.scheduler.update(self.batch, result, cost=lambda: 1)
        return {entry.request.id: entry.num_rows for entry in self.batch.entries}

    def accept_all(self, entry):
        request, allocation = entry.request, entry.allocation
        assert allocation.num_cached + entry.num_rows <= 4 * len(allocation.pages)
        count = min(entry.draft_len, request.max_useful_drafts(len(request.tokens) + entry.num_logits))
        return RequestResult(
            num_rows=entry.num_rows,
            tokens=[0] * entry.num_logits,
            num_draft_cached=allocation.num_draft_cached + entry.num_ingest_rows + max(0, entry.draft_len - 1),
            next_drafts=DraftRecord.after_match(DraftSource.DEVICE, [0] * count, 1) if count else None,
        )

    def run(self):
        steps = list(iter(self.step, {}))
        assert self.scheduler.num_waiting == 0
        assert self.pool.num_free == self.pool.num_pages
        return steps


def test_prompts_are_chunked_into_what_decodes_and_drafts_leave():
    sim = Simulation(draft_len=4, max_num_tokens=12)
    sim.add(5, max_tokens=50)
    sim.add(20)
    assert [sim.step() for _ in range(3)] == [{0: 5, 1: 7}, {0: 5, 1: 7}, {0: 5, 1: 6}]


def test_drafts_share_a_tight_budget_evenly():
    sim = Simulation(draft_len=4, max_num_tokens=10)
    for cap in 4, 1, 4:
        sim.add(1, max_tokens=50, max_draft_len=cap)
    sim.step()
    assert sim.step() == {0: 4, 1: 2, 2: 4}


def test_without_chunking_a_prompt_waits_for_room():
    sim = Simulation(max_num_tokens=10, enable_chunked_prefill=False)
    sim.add(6, max_tokens=2)
    sim.add(10, max_tokens=1)
    assert sim.run() == [{0: 6}, {0: 1}, {1: 10}]


@pytest.mark.parametrize(("queue", "order"), [("priority", [1, 3, 0, 2]), ("fcfs", [0, 1, 2, 3])])
def test_the_order_of_admission(queue, order):
    sim = Simulation(max_batch_size=1, queue=queue)
    for priority in 0.5, 0.9, 0.1, 0.9:
        sim.add(1, max_tokens=1, priority=priority)
    assert [next(iter(step)) for step in sim.run()] == order


@pytest.mark.parametrize(("policy", "first_step"), [("MAX_UTILIZATION", 3), ("GUARANTEED_NO_EVICT", 2)])
def test_the_policy_decides_who_starts_and_whether_anyone_is_preempted(policy, first_step):
    sim = Simulation(num_pages=8, policy=policy)
    requests = [sim.add(4, max_tokens=12, priority=priority) for priority in (0.1, 0.5, 0.5)]
    steps = sim.run()
    assert len(steps[0]) == first_step
    assert [request.output.num_steps for request in requests] == [12] * 3
    # Only a preempted request is ever prefilled again, and the lowest priority goes first.
    absent = [number for number in steps[0] if any(number not in step for step in steps[:12])]
    assert absent == ([0] if policy == "MAX_UTILIZATION" else [])


def test_a_static_batch_takes_nobody_in_until_it_is_done():
    sim = Simulation(policy="STATIC_BATCH", max_batch_size=2)
    for max_tokens in 1, 3, 1:
        sim.add(1, max_tokens)
    assert sim.run() == [{0: 1, 1: 1}, {1: 1}, {1: 1}, {2: 1}]


def test_a_prefix_hit_needs_the_same_start_and_salt_and_leaves_a_row():
    sim, prompt = Simulation(), list(range(12))
    sim.add(prompt)
    sim.run()
    hits = [sim.add(prompt), sim.add([*prompt, 7]), sim.add([*prompt[:6], 9, 9, 9]), sim.add([9, *prompt[1:]])]
    hits += [sim.add(prompt, cache_salt=salt) for salt in ("a", "None")]
    sim.run()
    assert [request.output.cached_tokens for request in hits] == [8, 12, 4, 0, 0, 0]


def test_the_oldest_prefix_is_evicted_from_its_end():
    sim = Simulation(num_pages=7)
    for token in 1, 2:
        sim.add([token] * 13, max_tokens=1)
        sim.run()
    sim.add([3] * 5, max_tokens=1)
    sim.run()
    assert [len(sim.pool.find_prefix(sim.add([token] * 13))) for token in (1, 2)] == [2, 3]


def test_a_drafter_catches_up_within_a_budget_before_it_drafts():
    sim = Simulation(draft_len=2, max_num_tokens=8)
    sim.add([1] * 25, max_tokens=1, max_draft_len=0)
    sim.run()
    sim.add([1] * 25, max_tokens=50)
    steps = [(sim.step(), sim.batch.entries[0]) for _ in range(4)]
    assert [(entry.num_ingest_rows, entry.draft_len) for _, entry in steps] == [(10, 0), (10, 0), (8, 2), (2, 2)]


def test_a_batch_cannot_be_changed_and_only_its_update_moves_a_request_on():
    sim = Simulation(draft_len=2)
    request = sim.add(3, max_tokens=50)
    sim.step()
    batch = sim.scheduler.schedule()
    (entry,) = batch.entries
    with pytest.raises(dataclasses.FrozenInstanceError):
        entry.num_rows = 1

    # Scheduling behind it, as the overlap scheduler does, leaves both it and its request as they were.
    before = dataclasses.replace(entry)
    (behind,) = sim.scheduler.schedule(batch).entries
    assert (len(request.tokens), entry.allocation.num_cached, behind.row_range) == (4, 3, range(3, 4))

    report = sim.scheduler.update(
        batch, StepResult(entries=(sim.accept_all(entry),), times=DeviceTimes()), cost=lambda: 1
    )
    assert (len(request.tokens), entry.allocation.num_cached, entry) == (7, 6, before)
    assert (report.entries[0].start, report.entries[0].delivery) == (3, (3, 2, 2))


def test_a_released_slot_is_passed_on_with_the_next_batch_that_runs():
    sim = Simulation()
    sim.add(1, max_tokens=1)
    sim.run()  # which ends on an empty batch
    assert sim.batch.released_slots == ()
    sim.add(1, max_tokens=2)
    assert [(sim.step(), sim.batch.released_slots) for _ in range(2)] == [({1: 1}, (0,)), ({1: 1}, ())]


def test_on_a_cpu_a_deep_chunk_shrinks_only_beside_a_request_that_decodes():
    def chunk_sizes(has_neighbour, device="cpu"):
        sim = Simulation(num_pages=2000, max_num_tokens=1025, device=device)
        if has_neighbour:
            sim.add(1, max_tokens=50)
            sim.step()
        prompt = sim.add(6000)
        return [sim.step()[prompt.id] for _ in range(5)]

    assert chunk_sizes(has_neighbour=True) == [1024, 512, 512, 342, 342]
    assert chunk_sizes(has_neighbour=True, device="cuda") == [1024] * 5
    assert chunk_sizes(has_neighbour=False) == [1025] * 5
