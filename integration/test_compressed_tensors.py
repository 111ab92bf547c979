"""A real model that compressed-tensors has quantised, against its twin. Downloads SmolLM2-135M-Instruct."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from spec_exec import LLM

from quantised_models import logit_error, write_compressed_tensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time, in a village by the sea, there lived an old fisherman and his wife."
W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 64}}
GROUPS = {"W4A16": {"group_0": W4A16}, "W8A8": {"W8A8": ["Linear"]}, "FP8": {"FP8_DYNAMIC": ["Linear"]}}
BOUNDS = {"reference": 1e-4, "cpu": 0.04}

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("scheme", GROUPS)
def test_logits_are_those_of_the_librarys_own_weights(tmp_path, scheme):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weights = write_compressed_tensors(tmp_path, GROUPS[scheme], model=model)
    twin = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    assert twin.load_state_dict(weights, strict=False).unexpected_keys == []

    prompt = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(PROMPT))
    for backend, bound in BOUNDS.items():
        with LLM(tmp_path, dtype="float32", backend_kernels=backend, skip_tokenizer_init=True) as llm:
            error = logit_error(llm, twin, prompt)
        print(f"{scheme} on the {backend} kernels: {error:.1e}")
        assert error < bound
