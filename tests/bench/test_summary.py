import asyncio

import pytest

from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.race import Turn, race
from spec_exec.bench.summary import summarise
from spec_exec.bench.workload import Item, Workload


def turn(seconds, output_tokens, finish_reason="stop", **fields):
    """One request, whose first token takes a second."""
    reply = Reply(0, 1, seconds, prompt_tokens=50, output_tokens=output_tokens, finish_reason=finish_reason, **fields)
    return Turn([Item("p", 100)], [reply], seconds)


def test_rates_are_totals_over_totals():
    baseline = [turn(5, 4, text="a"), turn(19, 91, text="b")]
    turns = [
        turn(2, 4, text="a", drafted=2, accepted=2, histogram=[0, 0, 1], cached_tokens=40),
        turn(10, 91, text="c", drafted=79, accepted=10, histogram=[69, 10], draftless_steps={"no_match": 1}),
    ]
    summary = summarise("own", 1, turns, baseline)
    assert (summary.tokens_per_second, summary.decode_tokens_per_second) == (95 / 12, 93 / 10)
    assert summary.prefill_tokens_per_second == 60 / 2
    assert summary.acceptance_by_position == [11 / 80, 1 / 80]
    assert (summary.accept_length, summary.tokens_per_step) == pytest.approx((92 / 80, 93 / 81))
    assert (summary.mean_draft_length, summary.draftless_steps) == (1, {"no_match": 1})
    assert list(vars(summary.speed_up).values()) == pytest.approx([2, 2.2, 1.9, 2.5])
    assert (summary.identical, summary.compared) == (1, 2)
    assert summary.tpot_ms["p50"] == pytest.approx(1000 * (1 / 3 + 9 / 90) / 2)


def test_failed_and_truncated_requests_are_counted_and_earn_nothing():
    turns = [turn(2, 100, "length"), turn(2, 30, "length"), turn(2, 30), turn(4, 9, error="gone")]
    summary = summarise("own", 1, turns, turns)
    assert (summary.requests, summary.failed, summary.truncated, summary.errors) == (4, 1, 1, {"gone": 1})
    assert summary.tokens_per_second == 160 / 10


class Recorder(Contender):
    def __init__(self, name, log):
        self.name, self.log, self.active, self.most_active = name, log, 0, 0

    async def ask(self, item, workload, salt):
        self.log.append((self.name + item.prompt, salt))
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        await asyncio.sleep(0)
        self.active -= 1
        return Reply(0)


@pytest.mark.parametrize(("clients", "order"), [(1, "a1 b1 b2 a2 a3 b3"), (2, "a1 a2 a3 b1 b2 b3")])
def test_contenders_alternate_and_share_no_cache(clients, order):
    log = []
    contenders = [Recorder(name, log) for name in "ab"]
    race(contenders, Workload("", [Item(text, 1) for text in "123"]), clients, rounds=1)
    assert " ".join(name for name, _ in log) == order
    assert len({salt for _, salt in log}) == 6
    assert contenders[0].most_active == clients
