"""A real model, against transformers. Downloads SmolLM2-135M-Instruct."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from spec_exec import LLM, SamplingParams

from probes import ids

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "def fib(n):",
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "Translate to German: The weather is lovely today.",
    "Q: What is 17 + 25? Think step by step.\nA:",
    '{"name": "Ada", "languages": [',
    "寿司 is a Japanese dish. It",
    "Photosynthesis turns light into chemical energy. " * 30 + "In summary,",
]
PARAMS = SamplingParams(max_tokens=64, ignore_eos=True)

pytestmark = pytest.mark.timeout(900)


def test_float32_greedy_tokens_equal_transformers():
    with LLM(MODEL, dtype="float32", speculative_config={"decoding_type": "SA"}) as llm:
        speculative = llm.generate(PROMPTS, PARAMS)
        plain = llm.generate(PROMPTS, PARAMS.model_copy(update={"max_draft_len": 0}), cache_salt="plain")
    model, expected = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    model.generation_config.eos_token_id = None
    for prompt in PROMPTS:
        tokens = llm.tokenizer(prompt, return_tensors="pt")
        expected.append(model.generate(**tokens, max_new_tokens=64, do_sample=False)[0, -64:].tolist())
    assert ids(plain) == expected
    assert ids(speculative) == expected
    assert [output.outputs[0].text for output in plain] == llm.tokenizer.batch_decode(
        expected, skip_special_tokens=True
    )


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.95, "seed": 7}])
def test_an_int8_copy_drafts_well_and_changes_no_token(sampling):
    params = PARAMS.model_copy(update=sampling)
    with LLM(MODEL, max_batch_size=1, num_threads=1) as llm:
        expected = ids(llm.generate(PROMPTS, params))
    with LLM(MODEL, speculative_config={"speculative_model": MODEL, "max_draft_len": 4}) as llm:
        outputs = llm.generate(PROMPTS, params)
    stats = [output.outputs[0].speculative_decoding for output in outputs]
    assert ids(outputs) == expected
    assert sum(item.total_accepted_draft_tokens for item in stats) > 0.8 * sum(
        item.total_draft_tokens for item in stats
    )
