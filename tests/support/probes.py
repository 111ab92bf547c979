"""Ways to look inside a running `LLM`, and modes that exist to test the executor."""

import threading
from dataclasses import replace
from itertools import cycle

import torch

from spec_exec import DecodingBaseConfig
from spec_exec.executor.loop import _offer
from spec_exec.executor.requests.draft_record import DraftSource
from spec_exec.modes import Drafter, Drafts, Mode, ModeNeeds
from spec_exec.modes.draft_target import DraftTargetMode


def parts(llm):
    return llm._executor._parts


def step_of(llm):
    """The step function, which holds the target, the drafter and the sampler."""
    return parts(llm).engine.runner.step


def assert_all_pages_free(llm):
    scheduler = parts(llm).scheduler
    pool = scheduler.pool
    assert sorted([*pool._empty, *pool._idle]) == list(range(pool.num_pages))
    assert not any(pool._holders)
    assert len(set(scheduler._free_slots)) == scheduler.num_slots


def ids(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def before_each_step(llm, hook):
    """Calls `hook(index, plan)` on the executor's thread. What it sends takes effect from the next step."""
    engine, plans = parts(llm).engine, []
    launch = engine.launch

    def hooked(plan):
        hook(len(plans), plan)
        plans.append(plan)
        return launch(plan)

    engine.launch = hooked


def price_steps(llm, price):
    """The planner is told that each step took `price(plan)`: the seconds of its verifying, and of its drafting."""
    planner = parts(llm).scheduler.planner
    observe = planner.observe

    def priced(plan, *_):
        verifying, drafting = price(plan)
        observe(plan, verifying + drafting, drafting)

    planner.observe = priced


def record_drafts(llm):
    """Returns a dict that fills with {(request id, anchor position): the drafts verified there}."""
    drafts, state = {}, parts(llm).engine.runner.step.state

    def record(_, plan):
        for work in plan.work:
            if work.num_drafts:
                start, held = len(work.request.tokens), work.residence
                made = held.host_drafts or state.tokens[held.slot, start:].tolist()
                drafts[work.request.id, start - 1] = made[: work.num_drafts]

    before_each_step(llm, record)
    return drafts


def record_state(llm, name):
    """Like `record_drafts`, for the drafts' `confidences` or `parents`."""
    seen = {}

    def record(_, plan):
        for work in plan.work:
            if work.num_drafts:
                seen[work.request.id, len(work.request.tokens) - 1] = list(getattr(work.proposal, name))

    before_each_step(llm, record)
    return seen


def record_proposals(llm):
    """The drafts and their confidences, each by (request id, anchor), as they are read back. It suits overlap too."""
    drafts, confidences, engine = {}, {}, parts(llm).engine
    settle = engine.settle

    def record(launched):
        settle(launched)
        for work in launched.plan.work:
            if work.tokens and work.num_drafts:
                key = work.request.id, work.start
                drafts[key], confidences[key] = work.proposal.tokens[: work.num_drafts], list(work.proposal.confidences)

    engine.settle = record
    return drafts, confidences


def record_draft_logits(llm):
    """Returns a list that fills with the `[requests, vocab]` logits of every draft that is drawn."""
    sampler, seen = parts(llm).engine.runner.step.sampler, []
    draw = sampler.draw_drafts
    sampler.draw_drafts = lambda logits, *args: seen.append(logits.clone()) or draw(logits, *args)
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
    if parts(llm).host_drafter:
        parts(llm).host_drafter.propose = lambda *_: []

    def replace_drafts(plan):
        for work in plan.work:
            tokens = work.request.tokens
            if work.is_current and work.num_logits and (room := work.request.useful_drafts(len(tokens))):
                text, count = next(text for text in texts if text[: len(tokens)] == tokens), next(turns)
                drafts = [token ^ (index >= count) for index, token in enumerate(text[len(tokens) :][: min(3, room)])]
                _offer(work.request, DraftSource.HOST, drafts, 9)

    engine = parts(llm).engine
    settle = engine.settle

    def scripted(launched):
        settle(launched)
        replace_drafts(launched.plan)

    engine.settle = scripted
