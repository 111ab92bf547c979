"""The Triton kernels of the gated DeltaNet and of the elementwise formulas, and whole models that use them."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec import SamplingParams
from spec_exec.executor.startup.self_check import check_kernels
from spec_exec.kernels.combinations import Combination, Formula
from spec_exec.kernels.reference import ReferenceKernels

from family_models import write_family
from gpu_stand_ins import DEVICE, ON_GPU, slow_without_a_gpu
from probes import ids, runner_of
from recurrent_layer import RecurrentLayer, at_once, stacked, with_drafts_and_snapshots
from tiny_models import PROMPTS, self_drafting

pytest.importorskip("triton")
pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

REFERENCE = ReferenceKernels(torch.float32, 1)
SMALL = {"max_batch_size": 2, "max_seq_len": 64, "max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": 4}}
FAMILIES = ("qwen3.5", "gemma3", "qwen3-next", "gemma4-moe", "gemma4-small", "gpt-oss", "olmo2", "ministral3")


@pytest.fixture
def kernels():
    from spec_exec.kernels.triton import TritonKernels

    return TritonKernels(torch.float32, torch.device(DEVICE), num_processors=4)


def test_a_row_has_the_same_bits_after_drafts_and_snapshots(kernels):
    sizes = {"key_dim": 128, "value_dim": 128} if ON_GPU else {"key_dim": 6}
    outputs = stacked(with_drafts_and_snapshots(RecurrentLayer(kernels, device=DEVICE, **sizes)))
    assert_close(outputs, stacked(at_once(RecurrentLayer(REFERENCE, **sizes))), atol=1e-4, rtol=1e-4)
    assert torch.equal(outputs, stacked(at_once(RecurrentLayer(kernels, device=DEVICE, **sizes))))


@pytest.mark.parametrize("formula", Formula, ids=lambda formula: formula.name)
def test_every_formula(kernels, formula):
    a, b = torch.randn(2, 3, 37, device=DEVICE) * torch.logspace(-3, 2, 37, device=DEVICE)
    a[0, 0] = torch.nan
    combination = Combination(formula, 2.5)
    for other in [None] if formula <= Formula.SOFT_CAP else [b, b[:, 30:31]]:
        expected = REFERENCE.combine(combination, a, other)
        assert_close(kernels.combine(combination, a, other), expected, equal_nan=True, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", slow_without_a_gpu(FAMILIES))
def test_a_model_on_triton_has_the_references_kernels_and_tokens(tmp_path, make_llm, name):
    write_family(tmp_path, name)
    options = SMALL | {"dtype": "float32"}
    llm = make_llm(
        tmp_path, speculative_config=self_drafting(2, tmp_path), device=DEVICE, backend_kernels="triton", **options
    )
    with torch.inference_mode():
        assert "attention" in check_kernels(runner_of(llm))
    params = SamplingParams(max_tokens=8, ignore_eos=True)
    plain = make_llm(tmp_path, device="cpu", backend_kernels="reference", **options)
    for prompt in PROMPTS[0] * 2, PROMPTS[0] * 2 + [7]:
        output = llm.generate(prompt[-34:], params)
        assert ids([output]) == ids([plain.generate(prompt[-34:], params)])
        assert output.outputs[0].speculative_decoding.total_accepted_draft_tokens >= 4


@pytest.mark.parametrize("name", slow_without_a_gpu(FAMILIES, quick=FAMILIES[:2]))
def test_a_step_is_one_graph(tmp_path, make_llm, with_graphs, name):
    write_family(tmp_path, name)
    graphs = {"cuda_graph_config": {"batch_sizes": [2]}, "speculative_config": self_drafting(2, tmp_path)}
    llm = make_llm(tmp_path, **with_graphs | SMALL | graphs)
    plain = make_llm(tmp_path, **with_graphs | SMALL | {"cuda_graph_config": None})
    params = SamplingParams(max_tokens=7, ignore_eos=True)
    for prompts in [[5] * 30, PROMPTS[1]], [[5] * 30]:
        outputs = llm.generate(prompts, params)
        assert ids(outputs) == ids(plain.generate(prompts, params))
    assert outputs[0].cached_tokens == 28
    assert llm._executor.status().uncaptured_steps.keys() <= {"catching_up"}
