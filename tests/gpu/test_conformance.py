"""The whole executor on the Triton kernels, against the drafts of the reference implementations."""

import pytest

from spec_exec import SamplingParams

from conformance import TRACES, assert_same_rounds, pair
from gpu_stand_ins import DEVICE, ON_GPU, slow_without_a_gpu
from probes import accept_length, ids, record_proposals

pytest.importorskip("triton")
pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def reproduce(make_llm, name, cases, max_tokens=100):
    target, speculation = pair(name)
    options = {"device": DEVICE, "backend_kernels": "triton", "dtype": "float32", "max_batch_size": 16}
    llm = make_llm(target, speculative_config=speculation, **options)
    drafts, confidences = record_proposals(llm)
    outputs = llm.generate([case["prompt"] for case in cases], SamplingParams(max_tokens=max_tokens))
    assert ids(outputs) == [case["continuation"][:max_tokens] for case in cases]
    assert_same_rounds(cases, outputs, drafts, confidences)
    assert (llm._executor.status().captured_steps > 0) == ON_GPU
    return outputs


@pytest.mark.parametrize("name", ["dspark-deepspec", "mtp-deepseek-v3-k3"])
@pytest.mark.sampled(2)
def test_the_first_round(make_llm, name):
    case = TRACES[name]["cases"][0]
    reproduce(make_llm, name, [case | {"rounds": case["rounds"][:1]}], TRACES[name]["num_draft_tokens"] + 2)


@pytest.mark.parametrize("name", slow_without_a_gpu(TRACES))
def test_every_round(make_llm, name):
    """Of all cases on a GPU, and of the shortest in the interpreter."""
    cases = TRACES[name]["cases"]
    outputs = reproduce(make_llm, name, cases if ON_GPU else [min(cases, key=lambda case: len(case["rounds"]))])
    assert accept_length(outputs) > (0.98 * TRACES[name]["mean_accept_length"] if ON_GPU else 1)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter has no bfloat16")
@pytest.mark.parametrize("name", TRACES)
def test_the_defaults_keep_the_accept_length(make_llm, name):
    trace, (target, speculation) = TRACES[name], pair(name)
    llm = make_llm(target, speculative_config=speculation, max_batch_size=16)
    assert (llm.args.device, llm.kernels_name) == ("cuda", "triton")
    outputs = llm.generate([case["prompt"] for case in trace["cases"]], SamplingParams(max_tokens=100))
    assert accept_length(outputs) >= 0.93 * trace["mean_accept_length"]
