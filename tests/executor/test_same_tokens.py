"""The promise: however a request is run, it gives the tokens of plain decoding, alone."""

import random
from collections import Counter

import pytest

from spec_exec import LLM, SamplingParams

from probes import assert_all_pages_free, ids
from tiny_models import PROMPTS, TARGET, self_drafting, write_model

MAX_SEQ_LEN = 96


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    """By (model, dtype). The random model's flat distributions show a changed bit sooner than a trained one's."""
    windowed = write_model(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=12)
    options = {"max_seq_len": MAX_SEQ_LEN, "max_batch_size": 1, "kv_cache_config": {"enable_block_reuse": False}}
    llms = {
        (model, dtype): LLM(model, dtype=dtype, num_threads=1, **options)
        for model in (TARGET, windowed)
        for dtype in ("auto", "float32", "float16")
    }
    yield llms
    for llm in llms.values():
        llm.shutdown()


def random_speculation(rng, model, drafter):
    length = rng.randint(1, 8)
    mode = rng.choice(
        [
            self_drafting(length, model),
            {"speculative_model": drafter},
            {"speculative_model": drafter, "decoding_type": "WithHostDrafts"},
            {"decoding_type": "SA", "enable_global_pool": rng.random() < 0.5},
            {"decoding_type": "NGram"},
            None,
        ]
    )
    schedule = rng.choice([{}, {}, {"max_concurrency": 2}, {"draft_len_schedule": {1: length, 3: 1}}])
    return mode and mode | schedule | {"max_draft_len": length}


def random_request(rng, shared):
    prompt = rng.choice([[], shared[: rng.randint(1, 40)], shared]) + rng.choice(PROMPTS)[: rng.randint(1, 17)]
    sampled = {
        "temperature": rng.choice([0.7, 1.0, 2.5]),
        "top_k": rng.choice([None, 8]),
        "top_p": rng.choice([None, 0.9]),
        "min_p": rng.choice([None, 0.02]),
        "n": rng.choice([1, 1, 2]),
    }
    params = SamplingParams(
        max_tokens=rng.choice([1, 2, 13, 30, None]),
        seed=rng.getrandbits(64),
        ignore_eos=rng.random() < 0.5,
        max_draft_len=rng.choice([None, None, None, 0, 2]),
        **rng.choice([{}, sampled]),
    )
    return prompt, params


def check_one(seed, baselines, drafter):
    rng, seen = random.Random(seed), Counter()
    (model, dtype), baseline = rng.choice(list(baselines.items()))
    options = {
        "speculative_config": random_speculation(rng, model, drafter if model == TARGET else model),
        "max_batch_size": rng.choice([1, 3, 16]),
        "max_num_tokens": rng.choice([3, 11, 32, 256]),
        "num_threads": rng.choice([1, 2, 3]),
        "kv_cache_config": {
            "tokens_per_block": rng.choice([1, 4, 16, 32]),
            "max_tokens": rng.choice([MAX_SEQ_LEN, 160, None]),
            "enable_block_reuse": rng.random() < 0.7,
        },
        "scheduler_config": {
            "capacity_scheduler_policy": rng.choice(["MAX_UTILIZATION"] * 3 + ["GUARANTEED_NO_EVICT", "STATIC_BATCH"])
        },
    }
    shared = rng.choices(range(250), k=40)
    with LLM(model, dtype=dtype, max_seq_len=MAX_SEQ_LEN, enable_iter_perf_stats=True, **options) as llm:
        for _ in range(2):
            prompts, params = zip(*(random_request(rng, shared) for _ in range(rng.randint(1, 6))), strict=True)
            outputs = llm.generate(prompts, params, use_tqdm=False, priority=[rng.random() for _ in prompts])
            without = [own.model_copy(update={"max_draft_len": None}) for own in params]
            expected = baseline.generate(prompts, without, use_tqdm=False)
            assert ids(outputs) == ids(expected), (seed, options)
            assert [output.outputs[0].text for output in outputs] == [output.outputs[0].text for output in expected]
            assert_all_pages_free(llm)
            seen["prefix hits"] += sum(output.cached_tokens > 0 for output in outputs)
        for step in llm.get_stats():
            batch, drafts = step["inflightBatchingStats"], step["specDecodingStats"]
            assert batch["numScheduledTokens"] <= options["max_num_tokens"]
            seen["preemptions"] += batch["numPausedRequests"]
            seen["mixed steps"] += batch["numContextRequests"] > 0 and drafts["numDraftTokens"] > 0
            seen["accepted"] += drafts["numAcceptedTokens"]
            seen["rejected"] += drafts["numDraftTokens"] - drafts["numAcceptedTokens"]
    return seen


@pytest.mark.usefixtures("probe_modes")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1000), marks=pytest.mark.slow)], ids=str)
def test_tokens_always_equal_plain_decoding(seeds, baselines, drafter):
    seen = sum((check_one(seed, baselines, drafter) for seed in seeds), Counter())
    assert all(seen[event] >= 10 for event in ("prefix hits", "preemptions", "mixed steps", "accepted", "rejected")), (
        seen
    )
