"""Whole requests through `LLM`, against the distribution that transformers gives."""

import itertools
import random
from collections import Counter

import pytest
import torch
from scipy import stats

from spec_exec import SamplingParams
from spec_exec.kernels import philox
from spec_exec.samplers import noise

from conformance import EVERY_MODE
from probes import ids, parts, price_steps
from random_drafters import write_block_drafter, write_eagle3, write_mtp_model
from tiny_models import DEEPSEEK, PROMPTS, oracle, self_drafting, write_model

VOCAB, LENGTH, SAMPLES = 4, 4, 6000
PROMPT = [0, 1, 2, 3, 1, 0, 2]
WIDE = {"max_batch_size": 500, "max_num_tokens": 4000, "max_seq_len": 16}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return [write_model(tmp_path_factory.mktemp("m"), seed=seed, vocab_size=VOCAB, tokenizer=False) for seed in (1, 2)]


def p_value(make_llm, target, speculation, temperature=1.0, top_k=VOCAB, price=None):
    llm = make_llm(target, dtype="float32", skip_tokenizer_init=True, speculative_config=speculation, **WIDE)
    params = SamplingParams(max_tokens=LENGTH, temperature=temperature, top_k=top_k, seed=0, n=SAMPLES)
    if price is not None:
        price_steps(llm, price)
        params = params.model_copy(update={"seed": None})
    samples = llm.generate(PROMPT, params).outputs
    drafted = sum(sample.speculative_decoding.total_draft_tokens for sample in samples)
    accepted = sum(sample.speculative_decoding.total_accepted_draft_tokens for sample in samples)
    assert SAMPLES / 10 < accepted < drafted - SAMPLES / 10  # both branches were taken often

    outcomes = torch.tensor(list(itertools.product(range(VOCAB), repeat=LENGTH)))
    sequences = torch.cat([torch.tensor(PROMPT).expand(len(outcomes), -1), outcomes], dim=1)
    logits = oracle(target)(sequences).logits[:, len(PROMPT) - 1 : -1].detach().double() / temperature
    logits[logits < logits.topk(top_k).values[..., -1:]] = -torch.inf
    expected = logits.softmax(-1).gather(2, outcomes[..., None]).prod(1)[:, 0] * SAMPLES
    counts = Counter(tuple(sample.token_ids) for sample in samples)
    observed = torch.tensor([counts[tuple(outcome)] for outcome in outcomes.tolist()]).double()
    assert observed[expected == 0].sum() == 0
    rare = expected < expected[expected >= 5].min() * 1.001  # pooled, so that every bin expects at least 5
    return stats.chisquare(*([*column[~rare], column[rare].sum()] for column in (observed, expected))).pvalue


def with_drafter(drafter, rejection=True):
    return {"speculative_model": drafter, "max_draft_len": 2, "use_rejection_sampling": rejection}


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.5, "top_k": 3}])
@pytest.mark.sampled(2)
def test_rejection_sampling_keeps_the_distribution(make_llm, pair, settings):
    assert p_value(make_llm, pair[0], with_drafter(pair[1]), **settings) > 1e-3


def test_the_same_test_fails_without_the_salt(make_llm, pair, monkeypatch):
    monkeypatch.setattr(noise, "draft_offsets", lambda positions, _: noise.target_offsets(positions))
    assert p_value(make_llm, pair[0], with_drafter(pair[1])) < 1e-6


def test_the_planner_keeps_the_distribution_of_unseeded_requests(make_llm, pair, monkeypatch):
    monkeypatch.setattr(noise.secrets, "randbits", random.Random(0).getrandbits)
    kept = Counter()

    def price(report):
        kept.update(entry.num_drafts == len(entry.drafts.tokens) for entry in report.entries if entry.drafts)
        return 1 + sum(entry.num_rows for entry in report.entries) / 3000, 0.001

    assert p_value(make_llm, pair[0], with_drafter(pair[1]) | {"adaptive": True}, price=price) > 1e-3
    assert min(kept[True], kept[False]) > SAMPLES / 20, kept  # it did choose


def test_exact_matching_keeps_the_distribution(make_llm, pair):
    assert p_value(make_llm, pair[0], with_drafter(pair[1], rejection=False)) > 1e-3


@pytest.mark.parametrize("mode", [{"decoding_type": "SA"}, {"use_sa_spec": True, "sa_spec_threshold": 1}])
@pytest.mark.sampled(2)
def test_host_drafts_are_judged_as_one_hot(make_llm, pair, mode):
    speculation = with_drafter(pair[1] if "use_sa_spec" in mode else None) | mode
    assert p_value(make_llm, pair[0], speculation) > 1e-3


TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 2}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dspark", {}),
        pytest.param("dspark", {"sa_config": {"threshold": 2}}, marks=pytest.mark.slow),
        pytest.param("dflash", {}, marks=pytest.mark.slow),
        ("eagle3", {}),
        ("eagle3", TREE),
        pytest.param("eagle3", {"eagle_choices": [[0], [1]]}, marks=pytest.mark.slow),
        pytest.param("mtp", {}, marks=pytest.mark.slow),
        pytest.param("mtp", TREE, marks=pytest.mark.slow),
        pytest.param("mtp", {"use_mtp_vanilla": True}, marks=pytest.mark.slow),
        ("pard", {"decoding_type": "PARD", "mask_token_id": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value), "chain"),
)
@pytest.mark.sampled(3)
def test_every_mode_keeps_the_distribution(make_llm, pair, tmp_path, kind, options):
    drafter = {
        "dspark": lambda: write_block_drafter(tmp_path, VOCAB, markov_rank=64),
        "dflash": lambda: write_block_drafter(tmp_path, VOCAB, markov_rank=0),
        "eagle3": lambda: write_eagle3(tmp_path, VOCAB),
        "mtp": lambda: write_mtp_model(tmp_path, "deepseek_v3", 1, vocab_size=VOCAB, tokenizer=False, **DEEPSEEK),
        "pard": lambda: pair[1],
    }[kind]()
    assert p_value(make_llm, drafter if kind == "mtp" else pair[0], with_drafter(drafter) | options) > 1e-3


@pytest.mark.parametrize("mode", [mode for mode in EVERY_MODE if "tree" not in mode])
def test_every_mode_drafts_from_the_salted_stream(make_llm, monkeypatch, mode):
    target, speculation = EVERY_MODE[mode]
    llm, offsets = make_llm(target, speculative_config=speculation | {"use_rejection_sampling": True}), []
    kernels, length = parts(llm).kernels, llm.args.speculative_config.max_draft_len
    draw = kernels.gumbel_argmax
    monkeypatch.setattr(kernels, "gumbel_argmax", lambda *args: offsets.extend(args[-1].tolist()) or draw(*args))
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=12, temperature=1, seed=0))
    assert offsets[1 : length + 1] == [len(PROMPTS[0]) + index + 2**30 for index in range(length)]


@pytest.mark.parametrize("rejection", [False, True])
def test_the_offsets_of_every_draw(make_llm, monkeypatch, rejection):
    # The C++ back end draws inside a fused pass, where the offsets cannot be read.
    llm = make_llm(speculative_config=self_drafting(3, use_rejection_sampling=rejection), backend_kernels="reference")
    kernels, gumbels, uniforms = parts(llm).kernels, [], []

    def recording(function, calls):
        return lambda *args: calls.append(args[-1].tolist()) or function(*args)

    monkeypatch.setattr(kernels, "gumbel_argmax", recording(kernels.gumbel_argmax, gumbels))
    monkeypatch.setattr(philox, "uniform", recording(philox.uniform, uniforms))
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=9, temperature=1, seed=0))

    p, salt = len(PROMPTS[0]), 2**30 if rejection else 0  # the first anchor is at p
    verified = [p, p + 1, p + 2, p + 3]  # recovery after d_1..d_3, then the bonus
    assert gumbels[:5] == [[p - 1], [p + salt], [p + 1 + salt], [p + 2 + salt], verified]
    assert uniforms[:2] == ([[p - 1], verified] if rejection else [])


def test_greedy_and_draftless_requests_keep_their_tokens(make_llm, plain, drafter):
    llm = make_llm(speculative_config={"speculative_model": drafter, "use_rejection_sampling": True})
    params = [SamplingParams(), SamplingParams(temperature=2, seed=1, max_draft_len=0)] * 6
    assert ids(llm.generate(PROMPTS, params)) == ids(plain.generate(PROMPTS, params))
