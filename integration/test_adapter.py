"""A LoRA adapter on a real model from the hub, against peft. Downloads SmolLM2-135M-Instruct."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from spec_exec import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time, in a village by the sea,"
NUM_TOKENS = 32

pytestmark = pytest.mark.timeout(900)


def test_greedy_tokens_equal_those_of_pefts_merge(tmp_path):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(tmp_path)

    with LLM(tmp_path, dtype="float32", speculative_config={"speculative_model": MODEL}) as llm:
        output = llm.generate(PROMPT, SamplingParams(max_tokens=NUM_TOKENS, ignore_eos=True))

    def greedy(reference):
        prompt = torch.tensor([output.prompt_token_ids])
        tokens = reference.generate(prompt, max_new_tokens=NUM_TOKENS, do_sample=False, eos_token_id=None)
        return tokens[0, -NUM_TOKENS:].tolist()

    with model.disable_adapter():
        assert output.outputs[0].token_ids != greedy(model)
    assert output.outputs[0].token_ids == greedy(model.merge_and_unload())
