"""The promise: however a request is run, it gives the tokens of plain decoding, alone."""

import random
import zlib
from collections import Counter
from functools import cache

import pytest

from spec_exec import LLM, SamplingParams
from spec_exec.executor.runner import kv_capacity

from conformance import EVERY_MODE, MTP
from family_models import FAMILIES as NEWER_FAMILIES
from family_models import write_family
from foreign_models import add_qwen_mtp
from form_models import FAMILIES, MIXED, opening_forms, write_random
from probes import assert_all_pages_free, ids, runner_of
from random_drafters import write_block_drafter, write_eagle3, write_mtp_model
from random_matrices import FORMS
from sparse_models import write_sparse, write_with_drafter
from tiny_models import EXPERTS, GROUPED, PROMPTS, TARGET, byte_tokenizer, self_drafting, write_model

MAX_SEQ_LEN = 96


@pytest.fixture(scope="module")
def cases(tmp_path_factory, drafter):
    """(target, speculation). A random model's flat distributions show a changed bit sooner than a trained one's."""
    new = tmp_path_factory.mktemp
    windowed = write_model(new("windowed"), "mistral", sliding_window=12)
    experts = write_model(new("experts"), "qwen3_moe", num_experts=6, **EXPERTS)
    glm, glm_two = (write_mtp_model(new("glm"), "glm4_moe", modules, head_dim=16, **GROUPED) for modules in (1, 2))
    wide_tree = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 40, "max_draft_len": 2}
    return [
        *EVERY_MODE.values(),
        *((model, self_drafting(8, model)) for model in (TARGET, windowed, experts, MTP)),
        *(
            (model, {"decoding_type": mode, "max_draft_len": 8})
            for model in (TARGET, windowed)
            for mode in ("SA", "NGram")
        ),
        (TARGET, {"speculative_model": drafter, "max_draft_len": 8}),
        (windowed, {"speculative_model": write_eagle3(new("eagle3"), 300)} | wide_tree),
        (glm, wide_tree),
        (glm_two, {"max_draft_len": 4}),
        (windowed, None),
    ]


@pytest.fixture(scope="module")
def baseline_of():
    """A function that returns the plain `LLM` of a model, which it loads once."""
    options = {"max_seq_len": MAX_SEQ_LEN, "max_batch_size": 1, "kv_cache_config": {"enable_block_reuse": False}}
    llms = []

    @cache
    def load(model, dtype, quantization):
        llms.append(LLM(model, dtype=dtype, quantization=quantization, num_threads=1, **options))
        return llms[-1]

    yield load
    for llm in llms:
        llm.shutdown()


def vary(rng, speculation):
    length = rng.choice([speculation["max_draft_len"], rng.randint(1, speculation["max_draft_len"])])
    schedule = rng.choice([{}, {}, {"max_concurrency": 2}, {"draft_len_schedule": {1: length, 3: 1}}])
    pool = {"enable_global_pool": rng.random() < 0.5}
    host = {"SA": pool, "NGram": {}}.get(speculation.get("decoding_type"))
    if host is None:
        host = rng.choice([{}, {}, {"sa_config": pool | {"threshold": rng.randint(1, 4)}}])
    return speculation | schedule | host | {"max_draft_len": length}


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


def check_one(seed, baseline_of, cases, overlap, quantization=None, is_crowded=False):
    rng, seen = random.Random(seed), Counter()
    (model, speculation), dtype = cases[seed % len(cases)], rng.choice(["auto", "auto", "float32", "float16"])
    baseline = baseline_of(model, dtype, quantization)
    options = {
        "quantization": quantization,
        "speculative_config": speculation and vary(rng, speculation),
        "disable_overlap_scheduler": not overlap,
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
    if is_crowded:
        options |= {"max_batch_size": 4, "max_prediction_len": 1, "scheduler_config": {}}
        options["scheduler_config"]["capacity_scheduler_policy"] = "MAX_UTILIZATION"
        options["kv_cache_config"] |= {"max_tokens": rng.choice([MAX_SEQ_LEN, 128]), "tokens_per_block": 4}
        options["kv_cache_config"] |= {"max_state_snapshots": rng.choice([1, 3, None])}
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
        if runner_of(llm).info.capacity.num_window_pages:
            seen["window pools"] += 1
        for step in llm.get_stats():
            batch, drafts = step["inflightBatchingStats"], step["specDecodingStats"]
            assert batch["numScheduledTokens"] <= options["max_num_tokens"]
            seen["preemptions"] += batch["numPausedRequests"]
            seen["mixed steps"] += batch["numContextRequests"] > 0 and drafts["numDraftTokens"] > 0
            seen["accepted"] += drafts["numAcceptedTokens"]
            seen["rejected"] += drafts["numDraftTokens"] - drafts["numAcceptedTokens"]
    return seen


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(
    ("seeds", "overlap"),
    [
        (range(50), False),
        (range(1000, 1012), True),
        pytest.param(range(50, 1000), False, marks=pytest.mark.slow),
        pytest.param(range(1012, 1500), True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_tokens_always_equal_plain_decoding(seeds, overlap, baseline_of, cases):
    seen = sum((check_one(seed, baseline_of, cases, overlap) for seed in seeds), Counter())
    assert all(
        seen[event] >= len(seeds) / 10
        for event in ("prefix hits", "preemptions", "mixed steps", "accepted", "rejected")
    ), seen


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.slow)], ids=str)
def test_a_copy_that_writes_to_the_targets_kv_changes_no_token(seeds, baseline_of, cases):
    models = dict.fromkeys(model for model, _ in reversed(cases))
    copies = [(model, {"speculative_model": "self", "max_draft_len": 8}) for model in models]
    seen = sum((check_one(seed, baseline_of, copies, overlap=seed % 3 == 0) for seed in seeds), Counter())
    assert all(seen[event] for event in ("prefix hits", "mixed steps", "accepted", "rejected")), seen


QUICK_FAMILIES = ("qwen3.5", "gemma4-small")


@pytest.mark.parametrize(
    ("name", "num_seeds"),
    [
        ("qwen3.5", 16),  # the last of these overlaps a step with a request's end
        ("gemma4-small", 8),
        *(pytest.param(name, 200 if name in QUICK_FAMILIES else 25, marks=pytest.mark.slow) for name in NEWER_FAMILIES),
    ],
)
@pytest.mark.timeout(2400)
def test_tokens_of_windows_and_states_equal_plain_decoding(tmp_path, baseline_of, monkeypatch, name, num_seeds):
    """An exact copy has every draft accepted, an int4 one has some, and a random drafter has hardly any."""
    model = tmp_path / "model"
    hidden_size = write_family(model, name).config.get_text_config().hidden_size
    cases = [
        (model, self_drafting(5, model, draft_quantization="none")),
        (model, self_drafting(8, model, draft_quantization="int4", adaptive=True)),
        (model, {"speculative_model": "self", "max_draft_len": 8}),
        (model, {"decoding_type": "SA", "max_draft_len": 8}),
    ]
    if name == "qwen3.5":
        add_qwen_mtp(model, "qwen3_5_text")
        cases.append((model, {"decoding_type": "MTP", "max_draft_len": 3}))
    elif hidden_size == 48 and not name.startswith(("qwen3.5", "qwen3-next")):
        tree = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 40, "max_draft_len": 2}
        cases.append((model, {"speculative_model": write_eagle3(tmp_path / "eagle3", 300)} | tree))
    plan_pages = kv_capacity._plan_pages

    def with_few_window_pages(args, budget, costs, *sizes):
        num_pages, num_window_pages = plan_pages(args, budget, costs, *sizes)
        if costs.window_page and args.max_prediction_len == 1:  # as if memory were short
            num_window_pages = costs.window_pages_per_request * (1 + seed % 4)
        return num_pages, num_window_pages

    monkeypatch.setattr(kv_capacity, "_plan_pages", with_few_window_pages)
    seen = Counter()
    for seed in range(num_seeds):
        seen += check_one(seed, baseline_of, cases, overlap=seed % 3 == 0, is_crowded=seed % 7 < 4)
    assert all(seen[event] for event in ("prefix hits", "preemptions", "mixed steps", "accepted", "rejected")), seen
    assert bool(seen["window pools"]) == bool(NEWER_FAMILIES[name][1].get("sliding_window"))


SPARSE_CASES = [("deepseek-v4", "DSpark"), ("glm-5.2", "MTP"), ("deepseek-v4", "MTP"), ("deepseek-v3.2", "MTP")]


@pytest.mark.parametrize(
    ("name", "decoding_type", "num_seeds"),
    [
        *((*case, 8) for case in SPARSE_CASES[:2]),
        *(pytest.param(*case, 100, marks=pytest.mark.slow) for case in SPARSE_CASES),
    ],
)
@pytest.mark.timeout(2400)
def test_tokens_of_sparse_attention_equal_plain_decoding(tmp_path, baseline_of, name, decoding_type, num_seeds):
    """Entries pool 4 and 8 positions, so most rounds that reject a draft have made one that must not be read."""
    own_drafter = write_with_drafter(tmp_path, name, decoding_type)
    write_sparse(copy := tmp_path / "copy", name)
    for folder in tmp_path, copy:
        byte_tokenizer().save_pretrained(folder)
    cases = [
        (tmp_path, own_drafter),
        (tmp_path, self_drafting(8, copy, draft_quantization="int4")),
        (tmp_path, {"speculative_model": "self", "max_draft_len": 8}),
    ]
    if name == "glm-5.2":
        cases.append(
            (
                tmp_path,
                {"speculative_model": write_block_drafter(tmp_path / "dspark", 300, 8), "max_draft_len": 3},
            )
        )
    seen = Counter()
    for seed in range(num_seeds):
        seen += check_one(seed, baseline_of, cases, overlap=seed % 5 == 0, is_crowded=seed % 7 < 4)
    assert all(seen[event] for event in ("prefix hits", "preemptions", "mixed steps", "accepted", "rejected")), seen


ROUNDED = ("int4", "int8")  # while they load, as `quantization` asks
QUICK_FORMS = {(MIXED, "mla"), ("int4", "moe")}


@pytest.mark.parametrize(
    ("form", "family"),
    [
        pytest.param(form, family, marks=[] if (form, family) in QUICK_FORMS else [pytest.mark.slow])
        for form in (*FORMS, MIXED, *ROUNDED)
        for family in FAMILIES
    ],
)
def test_tokens_of_quantised_weights_equal_plain_decoding(tmp_path, baseline_of, form, family):
    """The target's copy has every draft accepted. Its twin, which is rounded in another way, has some rejected."""
    quantization = form if form in ROUNDED else None
    quantised, twin = write_random(tmp_path, family, MIXED if quantization else form)
    target = twin if quantization else quantised
    cases = [
        (target, self_drafting(8, target, draft_quantization=quantization or "auto")),
        (target, self_drafting(8, twin, draft_quantization="int8" if form == "int4" else "int4")),
    ]
    first_seed = zlib.crc32(f"{form} {family}".encode())
    seen = Counter()
    with opening_forms():
        for seed in range(first_seed, first_seed + 20):
            seen += check_one(seed, baseline_of, cases, overlap=seed % 3 == 0, quantization=quantization)
            if seed > first_seed and seen["accepted"] and seen["rejected"]:
                return
    pytest.fail(f"drafts were never both accepted and rejected: {seen}")
