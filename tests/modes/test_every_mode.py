"""What holds for every neural mode. A fault here leaves the text right, so these tests look at the drafts."""

import pytest

from spec_exec import SamplingParams

from conformance import EVERY_MODE
from probes import before_each_step, ids, parts, record_drafts, record_state, step_of
from tiny_models import PROMPTS

pytestmark = pytest.mark.parametrize("mode", EVERY_MODE)
PARAMS = [SamplingParams(max_tokens=36), SamplingParams(max_tokens=36, temperature=1.5, seed=3)] * 2
SMALL_PAGES = {"tokens_per_block": 4}


def drafts_by_anchor(llm, params=PARAMS):
    drafts, parents = record_drafts(llm), record_state(llm, "parents")
    outputs = llm.generate(PROMPTS[:4], params)
    index = {output.request_id: number for number, output in enumerate(outputs)}
    found = {(index[key[0]], key[1]): list(zip(drafts[key], parents[key], strict=False)) for key in drafts}
    return found, outputs


@pytest.mark.sampled(4)
def test_drafts_depend_on_the_text_alone(make_llm, mode):
    target, speculation = EVERY_MODE[mode]

    def make(**options):
        return make_llm(target, speculative_config=speculation, enable_iter_perf_stats=True, **options)

    # With every draft cut off before it is verified, there is one for every anchor.
    baseline, expected = make(kv_cache_config={"enable_block_reuse": False}), {}
    state, scheduler = step_of(baseline).state, parts(baseline).scheduler
    schedule = scheduler.schedule

    def schedule_without_drafts(in_flight):
        for allocation in scheduler.running:
            request, count = allocation.request, len(allocation.drafts.tokens) if allocation.drafts else 0
            anchor, is_tree = len(request.tokens) - 1, scheduler.drafting.max_tree_nodes > 0
            tokens = state.tokens[allocation.slot, anchor + 1 :][:count].tolist()
            parents = state.parents[allocation.slot, 1:].tolist() if is_tree else range(len(tokens))
            expected[request.id - 1, anchor] = list(zip(tokens, parents, strict=False))
            allocation.drafts = None
        return schedule(in_flight)

    scheduler.schedule = schedule_without_drafts
    tokens = ids(baseline.generate(PROMPTS[:4], PARAMS))

    def check(llm):
        found, outputs = drafts_by_anchor(llm)
        assert ids(outputs) == tokens
        assert len(found) >= 12
        assert found == {key: expected[key][: len(draft)] for key, draft in found.items()}  # the budget may cut them
        return outputs

    check(make(max_num_tokens=7))

    check(cached := make(kv_cache_config=SMALL_PAGES))
    assert all(output.cached_tokens >= 12 for output in check(cached))

    check(tight := make(max_seq_len=64, kv_cache_config=SMALL_PAGES | {"max_tokens": 100}))
    assert sum(step["inflightBatchingStats"]["numPausedRequests"] for step in tight.get_stats()) > 0

    steps, paused = [], make()
    before_each_step(paused, lambda index, _: steps.append(index))
    drafting = parts(paused).scheduler.drafting
    object.__setattr__(drafting, "draft_len_at", lambda _: 0 if len(steps) % 7 in (2, 3, 4) else drafting.max_draft_len)
    check(paused)
    assert sum(step["specDecodingStats"]["numDraftTokens"] == 0 for step in paused.get_stats()) >= 4


@pytest.mark.sampled(3)
def test_a_long_repeat_replaces_the_neural_draft(make_llm, mode):
    target, speculation = EVERY_MODE[mode]
    params = [own.model_copy(update={"max_tokens": 90, "ignore_eos": True}) for own in PARAMS]
    neural, outputs = drafts_by_anchor(make_llm(target, speculative_config=speculation), params)
    enhanced = make_llm(target, speculative_config=speculation | {"sa_config": {"threshold": 2}})
    found, enhanced_outputs = drafts_by_anchor(enhanced, params)
    assert ids(enhanced_outputs) == ids(outputs)

    replaced = kept = 0
    for (index, anchor), draft in found.items():
        text = (PROMPTS[index] + ids(outputs)[index])[: anchor + 1]
        repeats = [
            (n, end) for n in range(2, anchor) for end in range(anchor, n - 1, -1) if text[end - n : end] == text[-n:]
        ]
        if repeats:  # the last is the longest, at its first occurrence
            assert [token for token, _ in draft] == text[repeats[-1][1] :][: len(draft)]
            replaced += 1
        elif (index, anchor) in neural:
            assert [token for token, _ in draft] == [token for token, _ in neural[index, anchor]]
            kept += replaced > 0
    assert replaced > 0
    assert kept > 0
