"""The drafter's second choices, and lookup beside them. Steps are given made-up times."""

import random
from collections import Counter
from unittest.mock import Mock

import pytest
import torch

from spec_exec import SamplingParams
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.scheduler.update import draft_on_host

from probes import accept_length, after_each_step, before_each_step, ids, parts, price_steps, step_of
from simulation import Machine, Simulation
from tiny_models import PROMPTS, oracle

# The drafter was trained on other text, so it is often wrong after these.
ODD_PROMPTS = [random.Random(seed).choices(range(256), k=5) for seed in range(6)]
HOT = [SamplingParams(max_tokens=40, temperature=3, seed=seed, ignore_eos=True) for seed in range(6)]


def free_rows(report):
    return 1, 0.05 * (1 + report.draft_depth)


def dear_rows(report):
    return 1 + 0.6 * sum(entry.num_rows for entry in report.entries), 0.001


@pytest.fixture
def make_planned(make_llm, drafter):
    def make(price=free_rows, speculation=None, **options):
        config = {"speculative_model": drafter, "adaptive": True, "sa_config": None} | (speculation or {})
        llm = make_llm(speculative_config=config, **options)
        price_steps(llm, price)
        return llm

    return make


def record_drafts_at_hand(llm):
    """Returns a list that fills with each request's text and its drafts, as each step begins."""
    seen = []

    def record(_, batch):
        allocations = [entry.allocation for entry in batch.entries]
        seen.extend((list(each.request.tokens), each.drafts) for each in allocations if each.drafts)

    before_each_step(llm, record)
    return seen


def record_leaves(llm):
    """Returns a list that fills with whether each verified leaf was accepted."""
    accepted = []

    def record(batch, report):
        for entry, result in zip(batch.entries, report.entries, strict=True):
            if entry.num_leaves:
                leaves = list(zip(entry.drafts.parents, entry.drafts.tokens, strict=True))[-entry.num_leaves :]
                last = len(result.tokens) - 2
                accepted.extend(leaf == (last, result.tokens[last]) for leaf in leaves)

    after_each_step(llm, record)
    return accepted


@pytest.mark.parametrize("pauses", [False, True])
def test_drafts_and_leaves_are_the_drafters_two_best_guesses(make_planned, drafter, pauses):
    """They are so after an accepted leaf too, whose place in the drafter's cache was taken by the draft beside it."""
    llm = make_planned(lambda _: (1, 0.001), dtype="float32", max_batch_size=3)
    if pauses:  # the drafter sits out the steps that verify drafts, and catches up in the others
        parts(llm).scheduler.planner.choose_depth = lambda progress, depth: 0 if progress.max_drafts else depth
    accepted = record_leaves(llm)
    seen = record_drafts_at_hand(llm)
    # The ban acts on the target alone, so the drafter's first choice is often wrong.
    llm.generate(ODD_PROMPTS, SamplingParams(max_tokens=32, no_repeat_ngram_size=2, ignore_eos=True))

    model = oracle(drafter)
    for text, drafts in seen:
        best = model(torch.tensor([text + drafts.tokens])).logits[0, len(text) - 1 : -1].softmax(-1).topk(2)
        assert drafts.tokens == best.indices[:, 0].tolist()
        assert [leaf.token for leaf in drafts.leaves] == best.indices[:, 1].tolist()
        for leaf, (first, second) in zip(drafts.leaves, best.values.tolist(), strict=True):
            assert leaf.confidence * (1 - first) == pytest.approx(second, abs=1e-4)
    assert sum(accepted) >= 3


def test_leaves_lengthen_what_is_accepted_and_change_no_token(make_planned, plain):
    params = [each.model_copy(update={"logprobs": index % 2 or None}) for index, each in enumerate(HOT)]
    expected = plain.generate(ODD_PROMPTS, params)
    options = {"max_batch_size": 2, "kv_cache_config": {"tokens_per_block": 4}}
    with_leaves, without = make_planned(**options), make_planned(**options)
    parts(without).scheduler.planner.choose_leaves = lambda *_: []
    choose_drafts = parts(without).scheduler.planner.choose_drafts
    parts(without).scheduler.planner.choose_drafts = lambda decoding, rows: choose_drafts(
        [(each, min(most, len(each.drafts.tokens)) if each.drafts else most) for each, most in decoding], rows
    )

    outputs = with_leaves.generate(ODD_PROMPTS, params)
    assert ids(outputs) == ids(expected)
    assert [each.outputs[0].logprobs for each in outputs] == [each.outputs[0].logprobs for each in expected]
    assert accept_length(outputs) > 1.05 * accept_length(without.generate(ODD_PROMPTS, params))


def test_leaves_get_no_rows_where_rows_are_dear(make_planned):
    counts = {}
    for price in free_rows, dear_rows:
        llm = make_planned(price, max_batch_size=1)
        llm.generate(ODD_PROMPTS[:2], HOT[:2])
        verified = record_leaves(llm)
        llm.generate(ODD_PROMPTS[2], HOT[2])
        counts[price] = len(verified)
    assert counts[free_rows] > 10 > 3 > counts[dear_rows]


@pytest.mark.parametrize(
    ("speculation", "options"),
    [
        ({"adaptive": False}, {}),
        ({"use_rejection_sampling": True}, {}),
        ({"acceptance_rate_window_size": 9, "acceptance_rate_threshold": 0.1}, {}),
        ({}, {"disable_overlap_scheduler": False}),
    ],
)
def test_options_that_rule_leaves_out(make_llm, drafter, speculation, options):
    llm = make_llm(speculative_config={"speculative_model": drafter, "adaptive": True} | speculation, **options)
    assert not step_of(llm).needs.leaves


@pytest.mark.parametrize(
    ("confidences", "found", "kept", "num_still_cached"),
    [
        ([0.9, 0.9], [1, 2, 3, 4], [1, 2, 3, 4], 1),
        ([0.9, 0.9], [1], [1, 2], 1),
        ([0.9, 0.9], [1, 7, 8, 9], [1, 2], 1),
        ([0.9, 0.2], [1, 7, 8, 9], [1, 7, 8, 9], 1),
        ([0.2, 0.9], [6, 7, 8, 9], [6, 7, 8, 9], 0),
    ],
    ids=["extends", "adds nothing", "is overruled", "wins at the second", "wins at the first"],
)
def test_lookup_extends_a_chain_and_replaces_only_a_doubtful_one(confidences, found, kept, num_still_cached):
    sim = Simulation(Machine())
    sim._add(max_tokens=50)
    sim._step()
    (allocation,) = sim.scheduler.running
    length = len(allocation.request.tokens)
    allocation.drafts = DraftRecord(DraftSource.DEVICE, [1, 2], confidences, range(2))
    allocation.num_draft_cached = length + 1
    lookup = Mock(**{"propose.return_value": found, "match_length.return_value": 4})
    draft_on_host(allocation, lookup, sim.planner, allowed_draft_len=11)
    assert (allocation.drafts.tokens, allocation.num_draft_cached - length) == (kept, num_still_cached)


def test_the_drafters_cache_stays_right_beside_lookup(make_planned, drafter):
    llm = make_planned(lambda report: (1, 0.3 * report.draft_depth), {"sa_config": {"threshold": 1}}, dtype="float32")
    seen = record_drafts_at_hand(llm)
    llm.generate(PROMPTS[:3], SamplingParams(max_tokens=60, ignore_eos=True))
    model = oracle(drafter)
    for text, drafts in seen:
        if drafts.source is DraftSource.DEVICE:
            logits = model(torch.tensor([text + drafts.tokens])).logits[0, len(text) - 1 : -1]
            assert drafts.confidences == pytest.approx(logits.softmax(-1).amax(-1).tolist(), abs=1e-3)
    assert min(Counter(drafts.source for _, drafts in seen)[DraftSource[name]] for name in ("DEVICE", "HOST")) >= 5
