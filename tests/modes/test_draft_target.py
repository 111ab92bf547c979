"""A wrong drafter still gives the right text, so these look at the drafts."""

import pytest
import torch

from spec_exec import SamplingParams

from probes import accept_length, before_each_step, ids, record_drafts, step_of
from tiny_models import PROMPTS, copy_model, oracle, self_drafting, write_model

LONG = SamplingParams(max_tokens=41, ignore_eos=True)


@pytest.mark.parametrize(
    ("speculation", "options"),
    [
        ({}, {}),
        ({}, {"max_num_tokens": 9}),
        ({}, {"kv_cache_config": {"max_tokens": 100, "tokens_per_block": 4}}),
        ({"max_concurrency": 2}, {"max_num_tokens": 12}),
        ({"sa_config": {"threshold": 1}}, {}),
    ],
    ids=["batched", "chunked", "preempted", "lagging", "replaced"],
)
def test_drafts_are_the_drafters_greedy_continuation(make_llm, drafter, speculation, options):
    config = {"speculative_model": drafter, "max_draft_len": 3} | speculation
    llm, model = make_llm(dtype="float32", speculative_config=config, **options), oracle(drafter)
    drafts = record_drafts(llm)
    outputs = llm.generate(PROMPTS[:4], [SamplingParams(max_tokens=count) for count in (8, 14, 30, 40)])
    texts = {output.request_id: output.prompt_token_ids + output.outputs[0].token_ids for output in outputs}
    checked = 0
    for (request_id, anchor), draft in drafts.items():
        seen = texts[request_id][: anchor + 1]
        if "sa_config" not in speculation or seen[-1] not in seen[:-1]:  # else the host drafted
            assert model(torch.tensor([seen + draft])).logits[0, anchor:-1].argmax(-1).tolist() == draft
            checked += 1
    assert checked >= 10


@pytest.mark.parametrize("settings", [{}, {"temperature": 2.0, "top_k": 20, "seed": 3}])
def test_the_target_accepts_all_its_own_drafts(make_llm, settings):
    """When sampling, that holds only if the drafter draws with the target's noise and filters."""
    output = make_llm(speculative_config=self_drafting()).generate(PROMPTS[0], LONG.model_copy(update=settings))
    assert output.outputs[0].speculative_decoding.acceptance_histogram == (0, 0, 0, 0, 8)


def test_int8_is_the_default_and_keeps_the_accept_length(make_llm, drafter):
    lengths = {}
    for dtype, weights in ("auto", torch.uint8), ("float32", torch.bfloat16):
        llm = make_llm(dtype=dtype, speculative_config={"speculative_model": drafter})
        assert step_of(llm).drafter.model.head.weight.data.dtype == weights
        lengths[dtype] = accept_length(llm.generate(PROMPTS, SamplingParams(max_tokens=64)))
    assert lengths["auto"] > 0.97 * lengths["float32"] > 4


def test_a_prefix_hit_restores_the_drafters_cache(make_llm, plain):
    llm, prompt = make_llm(speculative_config=self_drafting()), (PROMPTS[0] * 12)[:200]
    ingested = []
    before_each_step(llm, lambda _, batch: ingested.append(batch.entries[0].num_ingest_rows))
    first = llm.generate(prompt, LONG)
    ingested.clear()
    second = llm.generate(prompt, LONG)
    assert (first.cached_tokens, second.cached_tokens, ingested[0]) == (0, 192, 9)
    assert second.outputs[0].speculative_decoding.acceptance_length == 5
    assert ids([first, second]) == ids([plain.generate(prompt, LONG)]) * 2


def test_pages_cached_without_drafting_are_filled_in(make_llm):
    llm, prompt = make_llm(speculative_config=self_drafting(), max_num_tokens=32), (PROMPTS[0] * 12)[:200]
    llm.generate(prompt, SamplingParams(max_draft_len=0))
    catching_up, caught_up = llm.generate(prompt, LONG), llm.generate(prompt, LONG)
    assert catching_up.cached_tokens == caught_up.cached_tokens == 192
    late, prompt_drafting = (output.outputs[0].speculative_decoding for output in (catching_up, caught_up))
    assert late.acceptance_rate == prompt_drafting.acceptance_rate == 1
    assert 0 < late.total_draft_tokens < prompt_drafting.total_draft_tokens


@pytest.mark.parametrize("rejection", [False, True])
@pytest.mark.parametrize("sizes", [(300, 340), (340, 300)])
def test_differently_padded_vocabularies(make_llm, tmp_path, sizes, rejection):
    model = oracle(write_model(tmp_path / "340", vocab_size=340, dtype=torch.float32))
    model.resize_token_embeddings(300)
    model.save_pretrained(copy_model(tmp_path / "340", tmp_path / "300"))
    target, drafter = (tmp_path / str(size) for size in sizes)
    params = SamplingParams(max_tokens=120, temperature=1, seed=0, ignore_eos=True)
    llm = make_llm(target, speculative_config={"speculative_model": drafter, "use_rejection_sampling": rejection})
    output = llm.generate("the tea", params)
    assert (max(output.outputs[0].token_ids) >= 300) == (sizes[0] == 340)
    assert accept_length([output]) > 1.5
    assert rejection or ids([output]) == ids([make_llm(target).generate("the tea", params)])
