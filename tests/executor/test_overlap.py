"""The overlap scheduler, on the CPU. The same-tokens property test runs with it too."""

import pytest

from spec_exec import RequestError, SamplingParams

from conformance import EVERY_MODE
from probes import after_each_step, assert_all_pages_free, before_each_step, ids, parts, price_steps, record_proposals
from tiny_models import PROMPTS, TARGET, self_drafting

OVERLAP = {"disable_overlap_scheduler": False}
LONG = SamplingParams(max_tokens=40, ignore_eos=True)


def record_order(llm):
    """Returns a list that fills with L for each launch, and S for each step whose result is read."""
    batch_io, order = parts(llm).batch_io, []
    before_each_step(llm, lambda *_: order.append("L"))
    collect = batch_io.collect
    batch_io.collect = lambda launched: order.append("S") or collect(launched)
    return order


@pytest.mark.parametrize(
    ("options", "fields", "expected"),
    [
        (OVERLAP, {}, "LLSLSLSS"),
        ({}, {}, "LS" * 4),
        (OVERLAP, {"repetition_penalty": 1.2}, "LLSLSLSS"),
        (OVERLAP, {"logprobs": 0}, "LLSLSLSS"),
        (OVERLAP, {"no_repeat_ngram_size": 2}, "LS" * 4),
        (OVERLAP, {"prediction": [1]}, "LS" * 4),
        (OVERLAP | {"speculative_config": {"decoding_type": "SA"}}, {}, "LS" * 4),
    ],
)
def test_a_step_is_launched_before_the_last_is_read_unless_the_host_has_a_part(make_llm, options, fields, expected):
    order = record_order(llm := make_llm(**options))
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=4, **fields))
    assert "".join(order) == expected


@pytest.mark.parametrize("mode", [*EVERY_MODE, "draft-target"])
@pytest.mark.sampled(4)
def test_every_draft_is_as_without_overlap(make_llm, mode):
    target, speculation = EVERY_MODE.get(mode, (TARGET, self_drafting()))
    params, runs = [SamplingParams(max_tokens=30), SamplingParams(max_tokens=17, temperature=1.5, seed=3)] * 2, []
    for options in OVERLAP, {}:
        llm = make_llm(target, speculative_config=speculation, max_batch_size=3, **options)
        drafts, _ = record_proposals(llm)
        outputs = llm.generate(PROMPTS[:4], params)
        runs.append(
            (ids(outputs), drafts, [output.outputs[0].speculative_decoding.acceptance_histogram for output in outputs])
        )
    assert runs[0] == runs[1]
    assert len(runs[0][1]) > 10


def test_a_drafter_that_rested_catches_up_behind_a_step_in_flight(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting(max_concurrency=1), max_num_tokens=8, **OVERLAP)
    params = [SamplingParams(max_tokens=12), SamplingParams(max_tokens=60, ignore_eos=True)]
    outputs = llm.generate(PROMPTS[:2], params)
    assert ids(outputs) == ids(plain.generate(PROMPTS[:2], params))
    stats = outputs[1].outputs[0].speculative_decoding
    assert (stats.acceptance_rate, stats.draftless_steps["catching_up"] > 0) == (1, True)
    assert stats.num_spec_steps > 5


def test_requests_that_need_the_host_join_others_in_flight(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting(), max_batch_size=2, max_num_tokens=12, **OVERLAP)
    edited = SamplingParams(max_tokens=6, repetition_penalty=1.5, logprobs=2, prompt_logprobs=1)
    params = [SamplingParams(max_tokens=80, ignore_eos=True), SamplingParams(max_tokens=9), edited, LONG, edited]
    for ours, expected in zip(llm.generate(PROMPTS[:5], params), plain.generate(PROMPTS[:5], params), strict=True):
        for name in "token_ids", "logprobs", "prompt_logprobs":
            assert getattr(ours.outputs[0], name) == getattr(expected.outputs[0], name)


@pytest.mark.parametrize("phase", ["launch", "collect"])
def test_a_failed_step_fails_its_requests_and_no_others(make_llm, plain, phase):
    llm = make_llm(speculative_config=self_drafting(), max_batch_size=1, **OVERLAP)
    batch_io, calls = parts(llm).batch_io, []
    original = getattr(batch_io, phase)

    def fail_once(argument):
        calls.append(argument)
        return 1 / 0 if len(calls) == 3 else original(argument)

    setattr(batch_io, phase, fail_once)
    first, second = (llm.generate_async(prompt, LONG) for prompt in PROMPTS[:2])
    with pytest.raises(RequestError, match="ZeroDivisionError"):
        first.result()
    assert ids([second.result()]) == ids([plain.generate(PROMPTS[1], LONG)])
    assert_all_pages_free(llm)


def test_the_slot_of_a_request_that_was_cancelled_in_flight_serves_the_next(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting(), max_batch_size=1, **OVERLAP)
    before_each_step(llm, lambda index, batch: index == 2 and llm._executor.cancel_request(batch.entries[0].request.id))
    first, second = llm.generate(PROMPTS[:2], LONG)
    assert (first.outputs[0].finish_reason, first.outputs[0].length) == ("cancelled", 6)
    assert ids([second]) == ids([plain.generate(PROMPTS[1], LONG)])


@pytest.mark.parametrize("mode", ["dspark", "pard", "eagle3-tree"])
def test_the_host_fixes_the_total_of_rows_and_the_device_shares_them(make_llm, plain, mode):
    target, speculation = EVERY_MODE[mode]
    llm = make_llm(target, speculative_config=speculation | {"adaptive": True}, **OVERLAP)
    price_steps(llm, lambda report: (1 + 0.25 * sum(entry.num_rows for entry in report.entries), 0.01))
    finished, (drafts, _) = [], record_proposals(llm)
    after_each_step(llm, lambda batch, report: finished.append((report.entries, batch.entries)))
    assert ids(llm.generate(PROMPTS, LONG)) == ids(plain.generate(PROMPTS, LONG))
    steps = [
        ([entry.num_rows for entry in ran], [entry.num_rows for entry in scheduled])
        for ran, scheduled in finished
        if all(entry.tokens for entry in ran)
    ]
    assert all(sum(ran) <= sum(rows) for ran, rows in steps)
    assert any(ran != rows for ran, rows in steps)

    # The drafter's cache has no holes, or its drafts would differ from those of an executor that hides no row.
    full = make_llm(target, speculative_config=speculation)
    expected, _ = record_proposals(full)
    full.generate(PROMPTS, LONG)
    assert len(shared := drafts.keys() & expected.keys()) > 15
    assert [drafts[key][0] for key in shared] == [expected[key][0] for key in shared]
