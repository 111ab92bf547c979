"""Whole requests under the planner. Steps are given made-up times, so that no test depends on the real ones."""

import random

import pytest

from spec_exec import ConfigError, SamplingParams

from conformance import EVERY_MODE, pair
from probes import ids, price_steps
from random_drafters import write_eagle3
from tiny_models import PROMPTS, self_drafting

PLANNED = {"adaptive": True}
LONG = SamplingParams(max_tokens=80, ignore_eos=True)


def free(report):
    return 1, 0.001


def dear(report):
    return sum(entry.num_rows for entry in report.entries), 2 * report.draft_depth + 0.1


def erratic(seed):
    rng = random.Random(seed)
    return lambda report: (rng.choice([0.1, 1, 9]), rng.choice([0.001, 0.3]))


def stats_of(outputs):
    return [output.outputs[0].speculative_decoding for output in outputs]


@pytest.mark.parametrize("mode", [*EVERY_MODE, "self", "sa"])
@pytest.mark.sampled(2)
def test_any_timings_give_the_tokens_of_plain_decoding(make_llm, plain, mode):
    others = {"self": self_drafting(6), "sa": {"decoding_type": "SA"}}
    target, speculation = EVERY_MODE.get(mode) or (plain.args.model, others[mode])
    llm = make_llm(target, speculative_config=speculation | PLANNED, max_batch_size=3)
    price_steps(llm, erratic(0))
    params = [SamplingParams(max_tokens=40, temperature=index % 2, seed=index) for index in range(8)]
    outputs = llm.generate(PROMPTS[:8], params)
    assert ids(outputs) == ids(make_llm(target).generate(PROMPTS[:8], params))
    assert sum(stats.total_accepted_draft_tokens for stats in stats_of(outputs)) > 0


@pytest.mark.parametrize("mode", ["dspark", "eagle3", "eagle3-tree", "mtp", "pard"])
def test_every_mode_drafts_where_that_is_free_and_says_why_not_where_it_is_dear(make_llm, mode):
    lengths = {}
    for price in free, dear:
        speculation = EVERY_MODE[mode].speculation | PLANNED | {"sa_config": None}
        llm = make_llm(EVERY_MODE[mode].target, speculative_config=speculation)
        price_steps(llm, price)
        stats = stats_of(llm.generate(prompt, LONG) for prompt in PROMPTS[:3])[-1]
        lengths[price] = stats.mean_draft_length
    assert lengths[free] > 2 > 0.3 > lengths[dear]
    assert stats.draftless_steps["does_not_pay"] > 60
    assert stats.num_spec_steps + stats.total_accepted_draft_tokens + sum(stats.draftless_steps.values()) == 79


def test_a_seeded_request_verifies_its_whole_draft_under_rejection_sampling(make_llm, drafter):
    speculation = {"speculative_model": drafter, "max_draft_len": 3, "use_rejection_sampling": True}
    params = [SamplingParams(max_tokens=40, temperature=1, seed=seed, ignore_eos=True) for seed in range(4)]
    expected = make_llm(speculative_config=speculation).generate(PROMPTS[:4], params)
    llm = make_llm(speculative_config=speculation | PLANNED)
    price_steps(llm, dear)
    outputs = llm.generate(PROMPTS[:4], params)
    unseeded = llm.generate(PROMPTS[0], params[0].model_copy(update={"seed": None}))
    assert (ids(outputs), stats_of(outputs)) == (ids(expected), stats_of(expected))
    assert stats_of([unseeded])[0].draftless_steps["does_not_pay"] > 10


def test_a_cached_prefix_that_the_drafter_skipped_changes_no_seeded_token(make_llm, drafter):
    speculation = {"speculative_model": drafter, "max_draft_len": 3, "use_rejection_sampling": True} | PLANNED
    options = {"speculative_config": speculation, "max_num_tokens": 8, "kv_cache_config": {"tokens_per_block": 4}}
    prompt, params = PROMPTS[0] * 3, SamplingParams(max_tokens=20, temperature=2, seed=1, ignore_eos=True)
    (llm := make_llm(**options)).generate(prompt, SamplingParams(max_tokens=1, max_draft_len=0))
    outputs = [each.generate(prompt, params) for each in (llm, make_llm(**options))]
    assert (ids(outputs[:1]), stats_of(outputs[:1])) == (ids(outputs[1:]), stats_of(outputs[1:]))


def test_timings_change_no_greedy_token_under_relaxed_acceptance(make_llm):
    target, speculation = EVERY_MODE["mtp"]
    relaxed = {"use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 5, "relaxed_delta": 1}
    speculation = speculation | relaxed | {"begin_thinking_phase_token": PROMPTS[0][0], "end_thinking_phase_token": 255}
    price_steps(llm := make_llm(target, speculative_config=speculation | PLANNED), dear)
    outputs = [each.generate(PROMPTS[0], LONG) for each in (llm, make_llm(target, speculative_config=speculation))]
    assert ids(outputs[:1]) == ids(outputs[1:]) != ids([make_llm(target).generate(PROMPTS[0], LONG)])


def test_a_broken_drafter_is_reported_before_it_is_given_up_on(make_llm, random_model, tmp_path, caplog):
    speculation = {"speculative_model": write_eagle3(tmp_path, 300), "sa_config": None}
    llm = make_llm(random_model, speculative_config=speculation | PLANNED)
    price_steps(llm, dear)
    (stats,) = stats_of([llm.generate(PROMPTS[0], LONG)])
    assert "accept length is only 1." in caplog.text
    assert stats.draftless_steps["does_not_pay"] > 50


def test_step_records_give_the_chosen_lengths_and_the_reasons(make_llm):
    llm = make_llm(speculative_config=self_drafting(3), enable_iter_perf_stats=True)
    llm.generate(PROMPTS[:2], [LONG, LONG.model_copy(update={"max_draft_len": 0})])
    record = llm.get_stats()[3]["specDecodingStats"]
    assert (record["draftDepth"], record["meanDraftLength"]) == (3, 1.5)
    assert record["numDraftlessRequests"] == {"turned_off": 1}


@pytest.mark.parametrize(
    ("keys", "is_cut_off"),
    [
        ({"acceptance_rate_window_size": 5, "acceptance_rate_threshold": 0.99}, True),
        ({"acceptance_rate_window_size": 5, "acceptance_rate_threshold": 0.01}, False),
        ({"acceptance_window": 5, "acceptance_length_threshold": 50}, True),
        ({"acceptance_window": 5, "acceptance_length_threshold": 1.01}, False),
    ],
)
def test_the_cut_off_ends_drafting_for_good(make_llm, plain, caplog, keys, is_cut_off):
    llm = make_llm(speculative_config=pair("pard").speculation | keys)
    outputs = [llm.generate(prompt, LONG) for prompt in PROMPTS[:2]]
    assert ids(outputs) == ids(plain.generate(PROMPTS[:2], LONG))
    assert (stats_of(outputs)[1].draftless_steps.get("cut_off", 0) > 70) == is_cut_off
    assert caplog.text.count("Drafting has stopped for good") == is_cut_off


def test_the_planners_own_short_drafts_do_not_cut_a_perfect_drafter_off(make_llm, caplog):
    llm = make_llm(speculative_config=self_drafting(6, acceptance_window=5, acceptance_length_threshold=3, **PLANNED))
    price_steps(llm, dear)
    assert stats_of([llm.generate(PROMPTS[0], LONG)])[0].acceptance_histogram[1] > 5
    assert "Drafting has stopped" not in caplog.text


def test_half_a_cut_off_is_noticed_and_two_thresholds_are_refused(make_llm, caplog):
    make_llm(speculative_config=self_drafting(acceptance_rate_threshold=0.5))
    assert "needs both acceptance_rate_window_size and a threshold" in caplog.text
    with pytest.raises(ConfigError, match="keep one"):
        make_llm(speculative_config=self_drafting(acceptance_rate_threshold=0.5, acceptance_length_threshold=2))
