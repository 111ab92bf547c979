import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from spec_exec import RequestError, SamplingParams, SpecSampler
from spec_exec.kernels import Ragged, create_kernels
from spec_exec.samplers import AcceptanceBoundError, SampleState, Verification

from probes import assert_all_pages_free
from tiny_models import PROMPTS, self_drafting


def make_sampler(max_draft_len, max_total_draft_tokens):
    args = SpecSampler.Args(
        max_num_sequences=4, max_seq_len=64, max_draft_len=max_draft_len, max_total_draft_tokens=max_total_draft_tokens
    )
    return SpecSampler(args, create_kernels("cpu", torch.float32, 1), vocab_size=10)


@pytest.mark.parametrize(("depth", "nodes", "widths"), [(0, 0, (1, 1)), (6, 6, (7, 7)), (6, 11, (12, 7))])
def test_widths_come_from_the_args_alone(depth, nodes, widths):
    sampler = make_sampler(depth, nodes)
    assert (sampler.wire_width, sampler.accepted_width) == widths


def test_drafts_are_kept_up_to_the_first_mismatch():
    sampler, slots = make_sampler(3, 3), torch.arange(4)
    drafts = torch.tensor([[1, 2, 3], [1, 9, 3], [5, 5, 5], [7, 8, 0]])
    targets = [[1, 2, 3, 4], [1, 2, 3, 4], [], [7, 8]]  # the last request verifies one draft only
    logits = torch.eye(10)[[token for row in targets for token in row]]
    rows = Ragged.of(torch.tensor([len(row) for row in targets]), len(logits))
    state = sampler.sample_async(logits, Verification(slots, slots + 10, rows, drafts))
    received = []
    request = SimpleNamespace(id=1, num_predicted=0, commit=received.append)
    sampler.update_requests(state, [request, request, None, request])
    assert received == [[1, 2, 3, 4], [1, 2], [7, 8]]


@pytest.mark.parametrize("count", [0, 5])
def test_the_bound_is_checked_before_any_request_changes(count):
    requests = [SimpleNamespace(id=number, num_predicted=0, commit=pytest.fail) for number in (6, 7)]
    with pytest.raises(AcceptanceBoundError, match=rf"Request 7 accepted {count} tokens.*= 4"):
        make_sampler(3, 6).update_requests(SampleState(torch.zeros(2, 4), torch.tensor([2, count])), requests)


@pytest.mark.slow
def test_the_bound_check_survives_python_dash_o():
    code = """
import torch, types
from spec_exec.kernels import create_kernels
from spec_exec.samplers import SampleState, SpecSampler
args = SpecSampler.Args(max_num_sequences=1, max_seq_len=8, max_draft_len=1, max_total_draft_tokens=3)
sampler = SpecSampler(args, create_kernels("cpu", torch.float32, 1), 10)
request = types.SimpleNamespace(id=5, num_predicted=0)
sampler.update_requests(SampleState(torch.zeros(1, 2), torch.tensor([3])), [request])
"""
    result = subprocess.run([sys.executable, "-O", "-c", code], capture_output=True, text=True)
    assert "AcceptanceBoundError: Request 5 accepted 3 tokens" in result.stderr


@pytest.mark.usefixtures("probe_modes")
def test_a_mode_that_over_accepts_fails_its_request(make_llm):
    llm = make_llm(speculative_config=self_drafting(2, decoding_type="OverAccepting"))
    with pytest.raises(RequestError, match=r"accepted 5 tokens.*= 3"):
        llm.generate(PROMPTS[0], SamplingParams(max_tokens=20))
    assert_all_pages_free(llm)
