"""The Triton kernels of sparse attention and of hyper-connections, and whole models that use them."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec import SamplingParams
from spec_exec.executor.startup.self_check import check_kernels
from spec_exec.kernels.reference import ReferenceKernels

from gpu_stand_ins import DEVICE, ON_GPU, SLOW_WITHOUT_A_GPU
from probes import ids, runner_of
from sparse_kernels import run_sparse_kernels
from sparse_models import write_with_drafter
from tiny_models import PROMPTS

pytest.importorskip("triton")
pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SMALL = {
    "max_batch_size": 2,
    "max_seq_len": 64,
    "max_num_tokens": 16,
    "kv_cache_config": {"tokens_per_block": 4},
    "skip_tokenizer_init": True,
}
MODELS = [("deepseek-v4", "DSpark"), ("glm-5.2", "MTP")]
SOME_ROWS = slice(None) if ON_GPU else [3, 70, 135, 138, 146, 150]  # the interpreter takes its time over each


def triton_kernels(dtype, **options):
    from spec_exec.kernels.triton import TritonKernels

    return TritonKernels(dtype, torch.device(DEVICE), num_processors=4, **options)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-4), pytest.param(torch.float16, 2e-2, marks=SLOW_WITHOUT_A_GPU)],
    ids=str,
)
def test_the_kernels_match_the_reference(dtype, tolerance):
    expected = run_sparse_kernels(ReferenceKernels(dtype, 1), SOME_ROWS)
    ours = run_sparse_kernels(triton_kernels(dtype), SOME_ROWS)
    assert_close(ours, expected, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize("row", [pytest.param(138, marks=SLOW_WITHOUT_A_GPU)])
def test_with_batch_invariant_a_row_has_the_same_bits_beside_any_others(row):
    kernels = triton_kernels(torch.float16, is_row_invariant=True)
    among_all = {name: result[[row]] for name, result in run_sparse_kernels(kernels).items()}
    assert_close(run_sparse_kernels(kernels, [row]), among_all, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "decoding_type"), [pytest.param(*model, marks=SLOW_WITHOUT_A_GPU) for model in MODELS]
)
def test_a_model_gives_the_references_tokens_and_passes_its_own_check(tmp_path, make_llm, name, decoding_type):
    speculation = write_with_drafter(tmp_path, name, decoding_type)
    options = SMALL | {"dtype": "float32"}
    llm = make_llm(tmp_path, speculative_config=speculation, device=DEVICE, backend_kernels="triton", **options)
    with torch.inference_mode():
        assert {"select", "attend"} <= set(check_kernels(runner_of(llm)))
    plain = make_llm(tmp_path, device="cpu", backend_kernels="reference", **options)
    params = SamplingParams(max_tokens=5, ignore_eos=True)
    prompt = (PROMPTS[0] * 2)[:30]
    assert ids([llm.generate(prompt, params)]) == ids([plain.generate(prompt, params)])


@pytest.mark.parametrize(
    ("name", "decoding_type"), [*MODELS, pytest.param("deepseek-v4", "MTP", marks=SLOW_WITHOUT_A_GPU)]
)
def test_target_and_drafter_are_one_graph(tmp_path, make_llm, with_graphs, name, decoding_type):
    speculation = write_with_drafter(tmp_path, name, decoding_type)
    graphs = {"cuda_graph_config": {"batch_sizes": [2]}, "speculative_config": speculation}
    llm = make_llm(tmp_path, **with_graphs | SMALL | graphs)
    plain = make_llm(tmp_path, **with_graphs | SMALL | {"cuda_graph_config": None})
    params = SamplingParams(max_tokens=7, ignore_eos=True)
    long_prompt = list(range(5, 35))
    for prompts in [long_prompt, PROMPTS[1]], [long_prompt]:
        outputs = llm.generate(prompts, params)
        assert ids(outputs) == ids(plain.generate(prompts, params))
    assert outputs[0].cached_tokens == 28
    assert llm._executor.status().uncaptured_steps.keys() <= {"catching_up"}
