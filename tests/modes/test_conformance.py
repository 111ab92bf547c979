"""Each round's drafts against those of the reference implementations."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec import SamplingParams

from conformance import TRACES, altered, assert_same_rounds, pair
from probes import accept_length, ids, record_draft_logits, record_drafts, record_state

PARAMS = SamplingParams(max_tokens=100)


def check_trace(make_llm, name, batched, backend="cpu", **options):
    trace, (target, speculation) = TRACES[name], pair(name, adaptive=False, **options)
    llm = make_llm(target, dtype="float32", backend_kernels=backend, speculative_config=speculation)
    drafts, confidences, logits = record_drafts(llm), record_state(llm, "confidences"), record_draft_logits(llm)
    cases = trace["cases"][: 3 if backend == "reference" else None]
    prompts = [case["prompt"] for case in cases]
    outputs = llm.generate(prompts, PARAMS) if batched else [llm.generate(prompt, PARAMS) for prompt in prompts]
    assert ids(outputs) == [case["continuation"] for case in cases]

    assert_same_rounds(cases, outputs, drafts, confidences)
    if backend == "cpu":
        assert accept_length(outputs) == pytest.approx(trace["mean_accept_length"], abs=0.01)
    for ours, expected in zip(logits, trace["first_round_top5"], strict=False):
        assert_close(ours[0, expected["ids"]], torch.tensor(expected["logits"]), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("batched", "backend"), [(False, "cpu"), (True, "cpu"), (True, "reference")])
@pytest.mark.parametrize("name", TRACES)
def test_every_round_equals_the_reference(make_llm, name, batched, backend):
    check_trace(make_llm, name, batched, backend)


def test_no_trace_is_missing():
    assert len(TRACES) == 12


@pytest.mark.parametrize(
    ("name", "key"), [("dspark-speculators", "sample_from_anchor"), ("eagle3-speculators", "norm_before_residual")]
)
def test_a_speculators_export_may_omit_a_key(make_llm, tmp_path, name, key):
    check_trace(make_llm, name, True, speculative_model=altered(name, tmp_path / "drafter", without=[key]))


@pytest.mark.parametrize("name", TRACES)
def test_the_default_precision_keeps_the_accept_length(make_llm, name):
    trace, (target, speculation) = TRACES[name], pair(name)
    llm = make_llm(target, speculative_config=speculation)
    outputs = llm.generate([case["prompt"] for case in trace["cases"]], PARAMS)
    assert accept_length(outputs) >= 0.95 * trace["mean_accept_length"]
