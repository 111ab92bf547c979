"""DFlash2 on the GPU's path, against the drafts of the default kernels, which tests/modes/test_maths.py checks."""

import pytest

from spec_exec import SamplingParams

from gpu_stand_ins import DEVICE, slow_without_a_gpu
from probes import accept_length, ids, record_proposals
from random_drafters import write_dflash2
from tiny_models import PROMPTS

SMALL = {"dtype": "float32", "max_batch_size": 4, "max_seq_len": 48, "max_num_tokens": 32}


@pytest.fixture
def run(make_llm, tmp_path):
    speculation = {"speculative_model": write_dflash2(tmp_path / "d", sample_from_anchor=True), "max_draft_len": 3}

    def run(prompts, params, **options):
        llm = make_llm(speculative_config=speculation, **SMALL | options)
        drafts, _ = record_proposals(llm)
        return llm, llm.generate(prompts, params), drafts

    return run


def test_a_padded_graph_drafts_what_each_request_gets_alone(run, plain, with_graphs):
    params = [SamplingParams(max_tokens=12, temperature=temperature, seed=1) for temperature in (0, 0.7, 0)]
    graphs = {"batch_sizes": [4], "max_num_tokens": 0}
    llm, outputs, drafts = run(PROMPTS[:3], params, **with_graphs, cuda_graph_config=graphs)
    assert llm._executor.status().captured_steps > 0
    assert ids(outputs) == ids(plain.generate(PROMPTS[:3], params))
    assert accept_length(outputs) > 1.5

    *_, expected = run(PROMPTS[:3], params, device="cpu", max_batch_size=1, cuda_graph_config=None)
    shared = drafts.keys() & expected.keys()
    assert len(shared) >= 6
    assert all(drafts[key][: len(expected[key])] == expected[key][: len(drafts[key])] for key in shared)


@pytest.mark.parametrize("kernels", slow_without_a_gpu(["triton"]))
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_draft_the_same(run, kernels):
    pytest.importorskip("triton")
    params = SamplingParams(max_tokens=8)
    *_, drafts = run(PROMPTS[:2], params, device=DEVICE, backend_kernels=kernels, disable_overlap_scheduler=True)
    *_, expected = run(PROMPTS[:2], params, device="cpu")
    assert drafts
    assert drafts == expected
