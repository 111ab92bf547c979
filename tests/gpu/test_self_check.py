"""The start-up check: it passes what is right, and names what is wrong."""

import pytest
import torch

from spec_exec import SamplingParams
from spec_exec.executor.startup import self_check
from spec_exec.executor.startup.self_check import check_graph, check_kernels
from spec_exec.kernels.checking import WrongResultError
from spec_exec.modes.draft_target import LanguageModelDrafter

from conformance import MTP
from gpu_stand_ins import DEVICE
from probes import ids, runner_of
from tiny_models import PROMPTS, self_drafting

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = {"max_batch_size": 1, "max_num_tokens": 16, "max_seq_len": 32}
TRITON = SMALL | {"device": DEVICE, "backend_kernels": "triton", "dtype": "float16", "cuda_graph_config": None}


@torch.inference_mode()
def test_every_kernel_in_use_is_compared(make_llm, monkeypatch):
    monkeypatch.setattr(self_check, "_PROMPT_LENS", (3,))
    llm = make_llm(MTP, quantization="int8", kv_cache_config={"dtype": "fp8"}, **TRITON)
    checked = check_kernels(runner_of(llm))
    assert checked >= {"linear", "grouped_linear", "route", "cache_latent", "attention", "edit_logits", "divide_rows"}


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        ("attention", "attention", lambda result: result.roll(1, dims=1)),
        ("look_ups", "rotary", lambda result: result * 0.8),
        ("pointwise", "rms_norm", lambda result: result * (len(result) <= 16)),
    ],
)
@torch.inference_mode()
def test_a_wrong_kernel_is_named(make_llm, random_model, monkeypatch, module, name, fault):
    llm = make_llm(random_model, **TRITON)
    owner = pytest.importorskip(f"spec_exec.kernels.triton.{module}")
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: fault(right(*args, **kwargs)))
    with pytest.raises(WrongResultError, match=f"The kernel {name.replace('rms_norm', 'linear')} gives a wrong result"):
        check_kernels(runner_of(llm))


def test_a_graph_that_has_frozen_a_value_is_noticed(make_llm, with_graphs, random_model, monkeypatch):
    llm = make_llm(random_model, speculative_config=self_drafting(2, random_model), **with_graphs | SMALL)
    expected = ids([llm.generate(PROMPTS[0], SamplingParams(max_tokens=4))])
    with torch.inference_mode():
        check_graph(runner_of(llm))
        propose = LanguageModelDrafter.propose
        monkeypatch.setattr(LanguageModelDrafter, "propose", lambda self, batch, own: propose(self, batch, -own))
        with pytest.raises(WrongResultError, match="other results as a CUDA graph"):
            check_graph(runner_of(llm))
    assert (
        ids([make_llm(random_model, **with_graphs | SMALL).generate(PROMPTS[0], SamplingParams(max_tokens=4))])
        == expected
    )
