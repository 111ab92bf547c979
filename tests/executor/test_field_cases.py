"""Faults that users of other engines have reported. The target drafts for itself unless stated, so at K = 4
prefill gives b[0], the next step b[1..5], and the one after b[6..10]."""

import pytest

from spec_exec import LLM, SamplingParams

from probes import assert_all_pages_free, before_each_step, ids, parts
from tiny_models import PROMPTS, self_drafting

PROMPT = list(range(58, 70))


@pytest.fixture(scope="module")
def llms(random_model):
    """The random model by draft length; 0 is plain decoding."""
    made = {
        length: LLM(random_model, speculative_config=self_drafting(length, random_model) if length else None)
        for length in (0, 4, 8)
    }
    yield made
    for llm in made.values():
        llm.shutdown()


@pytest.fixture(scope="module")
def baseline(llms):
    tokens = llms[0].generate(PROMPT, SamplingParams(max_tokens=12)).outputs[0].token_ids
    assert len(set(tokens[:11])) == 11  # so that a stop cannot occur earlier than meant
    return tokens


def visible(sample):
    return sample.token_ids, sample.text, sample.finish_reason, sample.stop_reason


def streamed(llm, prompt, params):
    """The finished sample, after checking that its chunks add up to it."""
    request = llm.generate_async(prompt, params, streaming=True)
    chunks = [(update.outputs[0].text_diff, update.outputs[0].token_ids_diff) for update in request]
    sample = request.outputs[0]
    assert "".join(text for text, _ in chunks) == sample.text
    assert [token for _, tokens in chunks for token in tokens] == sample.token_ids
    return sample


@pytest.mark.parametrize("position", range(1, 11))
def test_a_stop_token_inside_a_block(llms, baseline, position):
    token = baseline[position]
    for stop, reason in ({"end_id": token}, None), ({"stop_token_ids": [token]}, token):
        expected, sample = (streamed(llms[length], PROMPT, SamplingParams(**stop)) for length in (0, 4))
        text = llms[0].tokenizer.decode(baseline[:position])
        assert visible(sample) == visible(expected) == (baseline[: position + 1], text, "stop", reason)


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize(("first", "last"), [(2, 2), (9, 10), (3, 11)])
def test_a_stop_string_inside_a_block_or_across_steps(make_llm, plain, first, last, include):
    tokens = plain.generate(PROMPTS[0]).outputs[0].token_ids
    prompt_text = plain.tokenizer.decode(PROMPTS[0])
    before, through = (
        plain.tokenizer.decode(PROMPTS[0] + tokens[:end]).removeprefix(prompt_text) for end in (first, last + 1)
    )
    stop = through[len(before) :]
    params = SamplingParams(stop=["never", stop], include_stop_str_in_output=include)
    sample = streamed(make_llm(speculative_config=self_drafting(8)), PROMPTS[0], params)
    assert visible(sample) == (tokens[: last + 1], through if include else before, "stop", stop)
    assert visible(sample) == visible(plain.generate(PROMPTS[0], params).outputs[0])


def test_text_held_back_for_a_stop_that_never_comes_is_released(plain):
    text = plain.generate(PROMPTS[0]).outputs[0].text
    assert streamed(plain, PROMPTS[0], SamplingParams(stop=[text[5:20] + "!", text[-6:] + "!"])).text == text


def test_streamed_multi_byte_text_equals_the_whole(llms):
    for seed in range(20):
        sample = streamed(llms[8], "寿司", SamplingParams(max_tokens=60, temperature=1, seed=seed))
        assert sample.text == llms[8].tokenizer.decode(sample.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_max_tokens_is_never_overshot(llms, baseline, max_tokens):
    sample = streamed(llms[4], PROMPT, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    stats = sample.speculative_decoding
    assert (sample.token_ids, sample.finish_reason) == (baseline[:max_tokens], "length")
    assert 1 + stats.num_spec_steps + stats.total_accepted_draft_tokens <= max_tokens


def test_statistics_count_delivered_tokens_only(make_llm, random_model, baseline):
    llm = make_llm(random_model, speculative_config=self_drafting(4, random_model), enable_iter_perf_stats=True)
    output = llm.generate(PROMPT, SamplingParams(end_id=baseline[3]))
    stats, last_step = output.outputs[0].speculative_decoding, llm.get_stats()[-1]
    assert (stats.num_spec_steps, stats.total_draft_tokens, stats.total_accepted_draft_tokens) == (1, 2, 2)
    assert (stats.acceptance_length, stats.acceptance_histogram) == (3, (0, 0, 1, 0, 0))
    assert (output.decoding_iter, output.avg_decoded_tokens_per_iter) == (2, 2)
    assert last_step["specDecodingStats"]["acceptanceLength"] == 3
    assert last_step["inflightBatchingStats"]["avgNumDecodedTokensPerIter"] == 3


@pytest.mark.parametrize("speculation", [self_drafting(), {"decoding_type": "SA"}, {"decoding_type": "NGram"}])
def test_the_edge_of_the_context(make_llm, plain, speculation):
    llm = make_llm(max_seq_len=64, speculative_config=speculation, kv_cache_config={"max_tokens": 64})
    for length in range(56, 64):
        prompt = ([7, 8, 9] * 21)[:length]
        sample = llm.generate(prompt, SamplingParams(max_tokens=None, ignore_eos=True)).outputs[0]
        expected = plain.generate(prompt, SamplingParams(max_tokens=64 - length, ignore_eos=True)).outputs[0]
        assert (visible(sample), sample.finish_reason) == (visible(expected), "length")


def test_drafts_count_against_the_token_budget(make_llm, plain):
    llm, params = make_llm(max_num_tokens=32, speculative_config=self_drafting()), SamplingParams(ignore_eos=True)
    prompts, rows, late = [prompt[:5] for prompt in PROMPTS[:5]] + [list(range(100))], [], []

    def watch(index, batch):
        rows.append(sum(entry.num_rows for entry in batch.entries))
        if index == 1:
            late.append(llm.generate_async(prompts[5], params))

    before_each_step(llm, watch)
    outputs = [*llm.generate(prompts[:5], params), late[0].result()]
    assert rows[1:3] == [25, 32]
    assert max(rows) == 32
    assert ids(outputs) == ids(plain.generate(prompts, params))


@pytest.mark.parametrize("aborted", [(), (0, 5)])
def test_preemption(make_llm, plain, aborted):
    cache, params = {"max_tokens": 256, "tokens_per_block": 8}, SamplingParams(max_tokens=64, ignore_eos=True)
    llm, preemptions = make_llm(kv_cache_config=cache, speculative_config=self_drafting()), []

    def watch(index, batch):
        preemptions.append(batch.num_preempted)
        if batch.num_preempted:
            for number in aborted:
                llm._executor.cancel_request(number + 1)

    before_each_step(llm, watch)
    outputs = llm.generate(PROMPTS[:8], params)
    assert sum(preemptions) >= 2
    for number, (output, expected) in enumerate(zip(outputs, ids(plain.generate(PROMPTS[:8], params)), strict=True)):
        sample = output.outputs[0]
        assert sample.finish_reason == ("cancelled" if number in aborted else "length")
        assert sample.token_ids == expected[: sample.length]
        assert sample.speculative_decoding.acceptance_rate == 1
    assert_all_pages_free(llm)


def test_a_result_that_lands_after_its_request_left_is_dropped(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting())
    scheduler = parts(llm).scheduler
    batch_io = parts(llm).batch_io
    collect, preempted = batch_io.collect, []

    def preempt_in_flight(launched):
        victim = launched.batch.entries[-1]
        if victim.num_drafts and not preempted:
            preempted.append(victim.request.id)
            scheduler.remove(victim.request)
            scheduler.add(victim.request)
        return collect(launched)

    batch_io.collect = preempt_in_flight
    assert ids(llm.generate(PROMPTS[:2])) == ids(plain.generate(PROMPTS[:2]))
    assert preempted == [2]


def test_a_seed_gives_the_same_tokens_at_any_draft_length(make_llm, plain, drafter):
    prompts = [prompt[:cut] for prompt in PROMPTS[:10] for cut in (6, 17)]
    params = SamplingParams(seed=42, temperature=0.8)
    expected = ids(plain.generate(prompts, params))
    assert expected != ids(plain.generate(prompts, SamplingParams(seed=43, temperature=0.8)))
    for length in 1, 4:
        llm = make_llm(speculative_config={"speculative_model": drafter, "max_draft_len": length})
        assert ids(llm.generate(prompts, params)) == expected


def test_unseeded_requests_do_not_share_a_random_stream(make_llm, random_model):
    llm = make_llm(random_model, speculative_config=self_drafting(4, random_model, use_rejection_sampling=True))
    settings = {"temperature": 1, "max_tokens": 12, "ignore_eos": True}
    outputs = [llm.generate(PROMPT, SamplingParams(**settings)) for _ in range(20)]
    outputs += [llm.generate(PROMPT, SamplingParams(n=4, seed=seed, **settings)) for seed in (None, None, 0, 1)]
    assert len({tuple(tokens) for tokens in ids(outputs)}) == 36


@pytest.mark.parametrize("length", range(9))
@pytest.mark.sampled(4)
def test_bfloat16_is_exact_at_every_width(make_llm, llms, random_model, length):
    llm = make_llm(random_model, speculative_config={"speculative_model": random_model, "max_draft_len": 8})
    prompts = [PROMPT[:cut] for cut in range(5, 13)]
    expected = [llms[0].generate(prompt, SamplingParams(max_tokens=200, ignore_eos=True)) for prompt in prompts]
    params = SamplingParams(max_tokens=200, ignore_eos=True, max_draft_len=length)
    assert llm.args.dtype == "bfloat16"
    assert ids([llm.generate(prompts[0], params), *llm.generate(prompts, params)]) == ids([expected[0], *expected])


def test_drafting_resumes_at_full_acceptance_after_a_busy_spell(make_llm):
    llm, steps = make_llm(speculative_config=self_drafting(max_concurrency=2)), []

    def watch(index, batch):
        steps.append((len(batch.entries), sum(entry.num_drafts for entry in batch.entries)))
        if index == 2:
            for prompt in PROMPTS[1:3]:
                llm.generate_async(prompt, SamplingParams(max_tokens=10))

    before_each_step(llm, watch)
    output = llm.generate(PROMPTS[0], SamplingParams(max_tokens=42, ignore_eos=True))
    assert steps == [(1, 0), (1, 4), (1, 4), *[(3, 0)] * 10, (1, 0), *[(1, 4)] * 4]
    assert output.outputs[0].speculative_decoding.acceptance_rate == 1


@pytest.mark.parametrize("speculation", [self_drafting(), {"decoding_type": "SA"}])
def test_one_request_of_a_batch_can_opt_out(make_llm, plain, speculation):
    params = [SamplingParams(max_draft_len=cap) for cap in (0, 2, None)]
    outputs = make_llm(speculative_config=speculation).generate(PROMPTS[:3], params)
    assert [len(output.outputs[0].speculative_decoding.acceptance_histogram) for output in outputs] == [0, 3, 5]
    assert ids(outputs) == ids(plain.generate(PROMPTS[:3]))
