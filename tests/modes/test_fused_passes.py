"""On the C++ kernels, the passes of DSpark, DFlash and MTP are replayed, and that changes no bit of a draft."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch

from spec_exec import SamplingParams
from spec_exec.kernels import Kernels
from spec_exec.kernels.cpu.backend import CpuKernels

import foreign_models as tiny
from conformance import EVERY_MODE
from probes import record_draft_logits, record_proposals, step_of
from random_drafters import write_dflash2
from tiny_models import PROMPTS, TARGET

# Each with its number of fused passes: a block drafter has one for the context, and one for the block.
NATIVE = {"dspark": 2, "dspark-fill-in": 2, "dflash": 2, "mtp": 1, "mtp-vanilla": 1, "mtp-tree": 1}
FOREIGN = {"v4-dspark": 2, "gemma4-dspark": 2, "k3": 2, "v4-mtp": 1, "qwen3-next-mtp": 1}
LONG_PROMPT = list(range(5, 45))  # too many rows to record, so its pass is run once


@dataclass
class Counts:
    called: int = 0
    described: int = 0  # the calls in which the pass's own Python ran


def write_foreign(name, folder):
    """Writes a target to `folder`, and returns the `speculative_config` of its drafter."""
    drafter = folder / "drafter"
    if name == "gemma4-dspark":
        tiny.write_target(folder, "gemma4_text")
        tiny.write_gemma_drafter(drafter, kind="DSpark")
        return {"speculative_model": drafter}
    if name == "k3":
        tiny.write_target(folder, "llama")
        tiny.write_k3_drafter(drafter)
        return {"speculative_model": drafter, "decoding_type": "DSpark"}
    if name == "qwen3-next-mtp":
        tiny.write_target(folder, "qwen3_next")
        tiny.add_qwen_mtp(folder, family="qwen3_next")
        return {}
    tiny.write_target(folder, "deepseek_v4")
    (tiny.add_v4_dspark if name == "v4-dspark" else tiny.add_v4_mtp)(folder)
    return {}


def count_drafter_passes(monkeypatch):
    """Returns a list that fills with the `Counts` of each pass that a mode fuses."""
    passes, fuse = [], CpuKernels.fuse

    def counting_fuse(kernels, layers):
        if not getattr(layers, "func", layers).__module__.startswith("spec_exec.modes"):
            return fuse(kernels, layers)
        counts = Counts()
        passes.append(counts)

        def describe(*arguments):
            counts.described += 1
            return layers(*arguments)

        def call(*arguments):
            counts.called += 1
            return fused(*arguments)

        fused = fuse(kernels, describe)
        return call

    monkeypatch.setattr(CpuKernels, "fuse", counting_fuse)
    return passes


@pytest.fixture
def check(make_llm, monkeypatch):
    def draft(target, speculation, prompts, max_tokens):
        options = {"skip_tokenizer_init": True, "kv_cache_config": {"tokens_per_block": 4}}
        llm = make_llm(target, speculative_config=speculation, **options)
        logits, proposals = record_draft_logits(llm), record_proposals(llm)
        llm.generate(prompts, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
        return logits, proposals

    def check(target, speculation, num_passes, prompts, max_tokens):
        passes = count_drafter_passes(monkeypatch)
        fused_logits, fused_proposals = draft(target, speculation, prompts, max_tokens)
        assert len(passes) == num_passes
        for counts in passes:
            assert 0 < counts.described < counts.called / 2

        monkeypatch.setattr(CpuKernels, "fuse", Kernels.fuse)
        logits, proposals = draft(target, speculation, prompts, max_tokens)
        assert proposals[0]
        assert fused_proposals == proposals
        assert len(fused_logits) == len(logits)
        assert all(map(torch.equal, fused_logits, logits))

    return check


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_drafter_is_replayed_and_drafts_the_same(check, name):
    check(*EVERY_MODE[name], NATIVE[name], [PROMPTS[0], LONG_PROMPT], max_tokens=80)


def test_dflash2_is_replayed_and_drafts_the_same(check, tmp_path):
    check(TARGET, {"speculative_model": write_dflash2(tmp_path / "d")}, 2, [PROMPTS[0], LONG_PROMPT], max_tokens=32)


@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_drafter_is_replayed_and_drafts_the_same(check, tmp_path, name):
    speculation = write_foreign(name, tmp_path) | {"max_draft_len": 3}
    check(tmp_path, speculation, FOREIGN[name], [LONG_PROMPT], max_tokens=16)


@pytest.mark.parametrize("name", ["dspark", "mtp"])
def test_fused_passes_do_not_keep_a_drafter_for_the_cycle_collector(make_llm, name):
    target, speculation = EVERY_MODE[name]
    llm = make_llm(target, speculative_config=speculation)
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=8))
    drafter = step_of(llm).drafter
    owner = weakref.ref(drafter.backbone if name == "dspark" else drafter.module)
    del drafter
    gc.disable()
    try:
        llm.shutdown()
        assert owner() is None
    finally:
        gc.enable()
