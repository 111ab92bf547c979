import pytest
import torch

from spec_exec import ConfigError, SamplingParams
from spec_exec.kernels import create_kernels
from spec_exec.kernels.cpu import library

from tiny_models import CASES


def test_without_the_library_the_reference_runs_and_says_so(make_llm, monkeypatch, caplog):
    def not_built():
        raise OSError("they were not compiled at installation")

    monkeypatch.setattr(library, "load", not_built)
    llm = make_llm(dtype="float32")
    assert llm.kernels_name == "reference"
    assert "Install g++ or clang" in caplog.text
    output = llm.generate(CASES[0]["prompt"], SamplingParams(max_tokens=8))
    assert output.outputs[0].token_ids == CASES[0]["continuation"][:8]
    with pytest.raises(ConfigError, match="not compiled"):
        make_llm(backend_kernels="cpu")


def test_the_instruction_set_can_be_chosen(monkeypatch):
    monkeypatch.setenv("SPEC_EXEC_CPU_ISA", "generic")
    assert create_kernels("auto", torch.bfloat16, 1).name == "cpu (generic)"
    monkeypatch.setenv("SPEC_EXEC_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"choose from .*generic"):
        create_kernels("auto", torch.bfloat16, 1)
