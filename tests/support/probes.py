"""Ways to look inside a running `LLM`, and modes that exist to test the executor."""

import threading

import torch

from spec_exec import DecodingBaseConfig
from spec_exec.modes import Drafter, Drafts, Mode, ModeNeeds
from spec_exec.modes.draft_target import DraftTargetMode
from spec_exec.modes.sa import SuffixDrafter


def parts(llm):
    return llm._executor._parts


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


def record_drafts(llm):
    """Returns a dict that fills with {(request id, anchor position): the drafts verified there}."""
    drafts, state = {}, parts(llm).engine.step.state

    def record(_, plan):
        for work in plan.work:
            if work.num_drafts:
                start, held = len(work.request.tokens), work.residence
                made = held.host_drafts or state.tokens[held.slot, start:].tolist()
                drafts[work.request.id, start - 1] = made[: work.num_drafts]

    before_each_step(llm, record)
    return drafts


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
        following = batch.sequences.state.read_tokens(batch.sequences.slots[layout.sequence], layout.positions + 1)
        states = torch.stack(batch.taps, dim=1)
        self.rows += zip(layout.positions[live].tolist(), following[live].tolist(), states[live], strict=True)

    def propose(self, batch, ingested, draft_len):
        anchors = batch.sequences.state.read_tokens(batch.sequences.slots, batch.anchors)
        return Drafts(anchors[:, None].expand(-1, draft_len), batch.draft_lens)


class OverAccepting(DraftTargetMode):
    """Drafts a chain twice as deep as it declares."""

    def __init__(self, config, setup):
        super().__init__(config, setup)
        length = self.needs.max_draft_len
        self.needs = ModeNeeds(**vars(self.needs) | {"max_total_draft_tokens": 2 * length, "draft_width": 2 * length})

    def load_drafter(self, target, sampler):
        drafter = super().load_drafter(target, sampler)
        propose = drafter.propose

        def twice_as_deep(batch, ingested, draft_len):
            batch.draft_lens.mul_(2)
            return propose(batch, ingested, 2 * draft_len)

        drafter.propose = twice_as_deep
        return drafter


class WithHostDrafts(DraftTargetMode):
    """A neural drafter whose drafts are replaced whenever the text repeats."""

    def create_host_drafter(self):
        return SuffixDrafter(max_match=None, pool_size=0)
