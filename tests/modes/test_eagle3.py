"""Eagle3's passes are fused: they are replayed, and draft what they would draft kernel by kernel."""

import pytest
import torch

from spec_exec import SamplingParams
from spec_exec.kernels import Kernels
from spec_exec.kernels.cpu.backend import CpuKernels
from spec_exec.kernels.cpu.replay import FusedPass
from spec_exec.modes.eagle3 import Eagle3Drafter, Eagle3Model

from conformance import pair, tree
from probes import record_drafts
from tiny_models import PROMPTS

PARAMS = SamplingParams(max_tokens=48)
SHAPES = {
    "chain": pair("eagle3-original", max_draft_len=3),
    "chain with norms": pair("eagle3-speculators-norms", max_draft_len=3),
    "tree": tree("eagle3-speculators", 3, 3),
}


def record_calls(monkeypatch, owner, name):
    """Returns a list that fills with the result of every call."""
    calls = []
    method = getattr(owner, name)

    def recorded(*arguments):
        result = method(*arguments)
        calls.append(result)
        return result

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize("models", SHAPES.values(), ids=SHAPES)
def test_passes_of_a_known_shape_are_replayed(make_llm, monkeypatch, models):
    described = record_calls(monkeypatch, Eagle3Model, "run_on_states")  # which ingesting calls too
    ingested = record_calls(monkeypatch, Eagle3Drafter, "ingest")
    advanced = record_calls(monkeypatch, Eagle3Drafter, "advance")
    llm = make_llm(models.target, speculative_config=models.speculation)
    prompt = PROMPTS[0][:8]  # short enough to be recorded, and less than a page, so that none of it is reused
    llm.generate(prompt, PARAMS)
    assert described

    for calls in (described, ingested, advanced):
        calls.clear()
    llm.generate(prompt, PARAMS)
    assert len(advanced) > len(ingested) > 10
    assert not described


@pytest.mark.parametrize("models", SHAPES.values(), ids=SHAPES)
def test_fusing_changes_no_bit_of_the_drafts(make_llm, monkeypatch, models):
    def run(is_fused):
        llm = make_llm(models.target, speculative_config=models.speculation)
        replays = record_calls(monkeypatch, FusedPass, "_replay")
        drafts = record_drafts(llm)
        logits = record_calls(monkeypatch, Eagle3Drafter, "logits")
        llm.generate(PROMPTS[0], PARAMS)
        assert bool(replays) == is_fused
        return list(drafts.values()), list(logits)

    fused_drafts, fused_logits = run(is_fused=True)
    monkeypatch.setattr(CpuKernels, "fuse", Kernels.fuse)
    drafts, logits = run(is_fused=False)
    assert len(logits) > len(drafts) > 10
    assert fused_drafts == drafts
    assert all(torch.equal(fused, unfused) for fused, unfused in zip(fused_logits, logits, strict=True))
