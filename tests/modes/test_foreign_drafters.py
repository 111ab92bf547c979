"""The drafters of Gemma 4, Qwen3.5, DeepSeek-V4 and Kimi K3, against plain statements of their maths."""

import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from spec_exec import CheckpointError, ConfigError, SamplingParams

import foreign_models as tiny
from foreign_maths import Statement, generated
from probes import after_each_step, ids, record_draft_logits, script_drafts
from tiny_models import copy_model

PROMPT = random.Random(0).choices(range(5, 290), k=13)


def own(family, add, maths, folder):
    target = tiny.write_multimodal(folder, family) if family == "qwen3_5" else tiny.write_target(folder, family)
    statement = Statement(target, add(folder), folder)
    return {}, statement, getattr(statement, maths)


def apart(family, write, maths, folder, **options):
    target, drafter = tiny.write_target(folder, family), folder / "drafter"
    statement = Statement(target, write(drafter), drafter)
    return {"speculative_model": drafter, **options}, statement, getattr(statement, maths)


def qwen(family, target=None, **options):
    return partial(own, target or family, partial(tiny.add_qwen_mtp, family=family, **options), "qwen_mtp")


def gemma(kind, maths, **changes):
    return partial(apart, "gemma4_text", partial(tiny.write_gemma_drafter, kind=kind, **changes), maths)


DRAFTERS = {
    "v4-dspark": partial(own, "deepseek_v4", tiny.add_v4_dspark, "v4_dspark"),
    "v4-mtp": partial(own, "deepseek_v4", tiny.add_v4_mtp, "v4_mtp"),
    "qwen3-next-mtp": qwen("qwen3_next"),
    "qwen3.5-mtp": qwen("qwen3_5_text", "qwen3_5"),
    "qwen3.5-moe-mtp": qwen("qwen3_5_moe_text", fused=True),
    "gemma4-dspark": gemma("DSpark", "gemma_block"),
    "gemma4-dflash": gemma("DFlash", "gemma_block", attention_k_eq_v=False),
    "gemma4-eagle3": gemma("Eagle3", "gemma_eagle3"),
    "k3": partial(apart, "llama", tiny.write_k3_drafter, "k3", decoding_type="DSpark"),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in DRAFTERS),
        *(
            pytest.param(name, backend, marks=pytest.mark.slow)
            for name in DRAFTERS
            for backend in ("reference", "triton")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.timeout(900)  # for the Triton interpreter
def test_every_drafts_logits_after_rounds_that_accept_none_some_and_all(make_llm, tmp_path, name, backend):
    speculation, statement, expected = DRAFTERS[name](tmp_path)
    options = {
        "dtype": "float32",
        "max_num_tokens": 9,
        "kv_cache_config": {"tokens_per_block": 4},
        "backend_kernels": backend,
    }
    llm = make_llm(tmp_path, speculative_config=speculation | {"max_draft_len": 3}, skip_tokenizer_init=True, **options)
    answer, rounds, logits = generated(statement.target, PROMPT, 18), [], record_draft_logits(llm)

    def record(batch, _):
        entry = batch.entries[0]
        made = entry.allocation.drafts
        if entry.draft_len and made and len(made.tokens) == 3:
            rounds.append((list(entry.request.tokens), made, torch.cat(logits[-3:])))

    after_each_step(llm, record)
    script_drafts(llm, [PROMPT + answer])
    assert ids([llm.generate(PROMPT, SamplingParams(max_tokens=18, ignore_eos=True))]) == [answer]
    assert len(rounds) >= 5
    for text, made, ours in rounds:
        assert_close(ours, expected(text, made.tokens), atol=2e-3, rtol=1e-3)
        if statement.confidences:
            assert made.confidences == pytest.approx(statement.confidences[-1], abs=1e-3)
    assert bool(statement.confidences) == ("dspark" in name or name == "k3")


@pytest.mark.parametrize("name", ["v4-dspark", "v4-mtp", "gemma4-eagle3", "qwen3-next-mtp"])
@pytest.mark.sampled(4)
def test_the_defaults_run_a_batch_in_16_bits_with_an_int8_drafter(make_llm, tmp_path, name):
    speculation, *_ = DRAFTERS[name](tmp_path)
    llm = make_llm(tmp_path, speculative_config=speculation, skip_tokenizer_init=True, dtype="bfloat16")
    logits = record_draft_logits(llm)
    llm.generate([PROMPT, PROMPT[:3], PROMPT], SamplingParams(max_tokens=5, ignore_eos=True))
    assert_close(logits[0][0], logits[0][2])
    assert not torch.allclose(logits[0][0], logits[0][1])


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("name", "config", "options", "message"),
    [
        ("gemma4-dspark", {"enable_moe_block": True}, {}, "enable_moe_block"),
        ("gemma4-eagle3", {"hidden_size_per_layer_input": 8}, {}, "hidden_size_per_layer_input"),
        ("k3", {"mla_use_output_gate": True}, {}, "mla_use_output_gate"),
        ("v4-mtp", {}, {"use_mtp_vanilla": True}, "one MTP layer that is run repeatedly"),
        ("v4-dspark", {}, {"max_draft_len": 4}, "at most 3 drafts"),
    ],
)
def test_variants_that_cannot_run_are_refused(make_llm, tmp_path, name, config, options, message):
    speculation, *_ = DRAFTERS[name](tmp_path)
    if config:
        speculation["speculative_model"] = copy_model(tmp_path / "drafter", tmp_path / "changed", **config)
    with pytest.raises((CheckpointError, ConfigError), match=message):
        make_llm(tmp_path, speculative_config=speculation | options, skip_tokenizer_init=True)
