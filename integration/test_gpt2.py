"""Real weights on the transformers target."""

from transformers import AutoModelForCausalLM

from spec_exec import LLM, SamplingParams

from foreign_maths import generated
from probes import ids, script_drafts

PROMPT = "The list of colours is red, green and blue. The list of"


def test_speculation_gives_the_tokens_of_generate():
    with LLM("gpt2", speculative_config={"decoding_type": "SA", "max_draft_len": 3, "adaptive": False}) as llm:
        prompt, params = llm.tokenizer.encode(PROMPT), SamplingParams(max_tokens=32)
        answer = generated(AutoModelForCausalLM.from_pretrained("gpt2"), prompt, 32)
        outputs = [llm.generate(PROMPT, params)]
        script_drafts(llm, [prompt + answer])
        outputs.append(llm.generate(PROMPT, params))
    assert ids(outputs) == [answer, answer]
    own, scripted = (output.outputs[0].speculative_decoding for output in outputs)
    assert own.acceptance_length > 1.5
    assert all(scripted.acceptance_histogram)
