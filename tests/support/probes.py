"""Ways to look inside a running `LLM`, and modes that exist to test the executor."""

import threading
from dataclasses import replace
from itertools import count, cycle

import torch

from spec_exec import DecodingBaseConfig
from spec_exec.executor.requests.draft_record import DraftSource
from spec_exec.executor.scheduler.update import replace_drafts
from spec_exec.modes import Drafter, Drafts, Mode, ModeNeeds
from spec_exec.modes.draft_target import DraftTargetMode


def parts(llm):
    return llm._executor._components


def runner_of(llm):
    return parts(llm).batch_io.runner


def step_of(llm):
    """The step function, which holds the target, the drafter and the sampler."""
    return runner_of(llm).step


def assert_all_pages_free(llm):
    scheduler = parts(llm).scheduler
    pool = scheduler.pool
    assert sorted([*pool._empty, *pool._idle]) == list(range(pool.num_pages))
    assert not any(pool._holders)
    if (windows := pool.windows) is not None:
        assert (windows.num_held, windows._num_unreserved) == (0, windows.num_pages)
        assert sorted([*windows._empty, *windows._lent.values()]) == list(range(windows.num_pages))
    if (snapshots := pool.snapshots) is not None:
        numbers = sorted([*snapshots._free, *snapshots._by_key.values()])
        assert numbers == list(range(runner_of(llm).info.capacity.num_snapshots))
    assert len(set(scheduler._capacity._free_slots)) == scheduler.num_slots


def ids(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def before_each_step(llm, hook):
    """Calls `hook(index, batch)` on the executor's thread. What it sends takes effect from the next step."""
    batch_io, indices = parts(llm).batch_io, count()
    launch = batch_io.launch

    def hooked(batch):
        hook(next(indices), batch)
        return launch(batch)

    batch_io.launch = hooked


def after_each_step(llm, hook):
    """Calls `hook(batch, report)` on the executor's thread, once the scheduler has applied the step's result."""
    scheduler = parts(llm).scheduler
    update = scheduler.update

    def hooked(batch, result, cost):
        report = update(batch, result, cost)
        hook(batch, report)
        return report

    scheduler.update = hooked


def price_steps(llm, price):
    """The planner is told that each step took `price(report)`: the seconds of its verifying, and of its drafting."""
    planner = parts(llm).scheduler.planner
    observe = planner.observe

    def priced(report, *_):
        verifying, drafting = price(report)
        observe(report, verifying + drafting, drafting)

    planner.observe = priced


def record_drafts(llm):
    """Returns a dict that fills with {(request id, anchor position): the drafts verified there}."""
    drafts, state = {}, step_of(llm).state

    def record(_, batch):
        for entry in batch.entries:
            if entry.num_drafts:
                start = len(entry.request.tokens)
                on_device = state.tokens[entry.allocation.slot, start:].tolist()
                made = entry.drafts.tokens if entry.drafts and entry.drafts.source != DraftSource.DEVICE else on_device
                drafts[entry.request.id, start - 1] = made[: entry.num_drafts]

    before_each_step(llm, record)
    return drafts


def record_state(llm, name):
    """Like `record_drafts`, for the drafts' `confidences` or `parents`."""
    seen = {}

    def record(_, batch):
        for entry in batch.entries:
            if entry.num_drafts:
                seen[entry.request.id, len(entry.request.tokens) - 1] = list(getattr(entry.drafts, name))

    before_each_step(llm, record)
    return seen


def record_proposals(llm):
    """The drafts and their confidences, each by (request id, anchor), as they are read back. It suits overlap too."""
    drafts, confidences = {}, {}

    def record(_, report):
        for entry in report.entries:
            if entry.tokens and entry.num_drafts:
                key = entry.request.id, entry.start
                drafts[key], confidences[key] = entry.drafts.tokens[: entry.num_drafts], list(entry.drafts.confidences)

    after_each_step(llm, record)
    return drafts, confidences


def record_draft_logits(llm):
    """Returns a list that fills with the `[requests, vocab]` logits of every draft that is drawn."""
    step, seen = step_of(llm), []
    drawer = getattr(step.drafter, "drawer", step.sampler.drawer)
    draw = drawer.draw
    vars(drawer)["draw"] = lambda logits, settings: seen.append(logits.clone()) or draw(logits, settings)
    return seen


def accept_length(outputs):
    stats = [output.outputs[0].speculative_decoding for output in outputs]
    return 1 + sum(item.total_accepted_draft_tokens for item in stats) / sum(item.num_spec_steps for item in stats)


class Gate:
    """Holds the executor just before step `at`, until it is opened."""

    def __init__(self, llm, at=0):
        self.reached, self._opened, self._at = threading.Event(), threading.Event(), at
        before_each_step(llm, self._wait)

    def open(self):
        self._opened.set()

    def _wait(self, index, _):
        if index == self._at:
            self.reached.set()
            self._opened.wait(30)


class TapRecorder(Mode, Drafter):
    """Asks for hidden states and one token of look-ahead, as Eagle does. It drafts the anchor again."""

    config_class = DecodingBaseConfig

    def __init__(self, config, setup):
        length = config.max_draft_len
        self.needs = ModeNeeds(max_draft_len=length, max_total_draft_tokens=length, taps=(0, 3, 8), lookahead=1)
        self.rows = []

    def load_drafter(self, target, sampler):
        return self

    def ingest(self, batch):
        layout, live = batch.rows.layout, batch.rows.live
        following = batch.next_tokens()
        states = torch.stack(batch.taps, dim=1)
        self.rows += zip(layout.positions[live].tolist(), following[live].tolist(), states[live], strict=True)

    def propose(self, batch, ingested):
        return Drafts(batch.anchor_tokens()[:, None].expand(-1, batch.draft_len), batch.draft_lens)


class OverAccepting(DraftTargetMode):
    """Drafts a chain twice as deep as it declares."""

    def __init__(self, config, setup):
        super().__init__(config, setup)
        length = self.needs.max_draft_len
        self.needs = ModeNeeds(**vars(self.needs) | {"max_total_draft_tokens": 2 * length, "draft_width": 2 * length})

    def load_drafter(self, target, sampler):
        drafter = super().load_drafter(target, sampler)
        propose = drafter.propose

        def twice_as_deep(batch, ingested):
            return propose(replace(batch, draft_len=2 * batch.draft_len, draft_lens=2 * batch.draft_lens), ingested)

        drafter.propose = twice_as_deep
        return drafter


def script_drafts(llm, texts, accepted=(0, 3, 1, 2, 3)):
    """Replaces the drafts of each step with three of which so many are right, in turn. `texts` have their answers."""
    turns = cycle(accepted)
    if host_drafter := parts(llm).scheduler.host_drafter:
        host_drafter.propose = lambda *_: []

    def script(batch, _):
        for entry in batch.entries:
            tokens = entry.request.tokens
            if entry.is_current and entry.num_logits and (room := entry.request.max_useful_drafts(len(tokens))):
                text, right = next(text for text in texts if text[: len(tokens)] == tokens), next(turns)
                drafts = [token ^ (index >= right) for index, token in enumerate(text[len(tokens) :][: min(3, room)])]
                replace_drafts(entry.allocation, DraftSource.HOST, drafts, 9)

    after_each_step(llm, script)
