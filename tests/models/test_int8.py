import pytest
import torch

from spec_exec import ConfigError, SamplingParams

from conformance import EVERY_MODE
from probes import accept_length, ids, step_of
from tiny_models import PROMPTS, TARGET, oracle


def test_an_int8_target_stays_near_transformers(make_llm):
    llm = make_llm(quantization="int8")
    assert step_of(llm).target.head.weight.format.name == "int8"
    for output in llm.generate(PROMPTS[:4], SamplingParams(max_tokens=20, logprobs=0)):
        tokens, sample = output.prompt_token_ids + output.outputs[0].token_ids, output.outputs[0]
        exact = oracle(TARGET)(torch.tensor([tokens[:-1]])).logits[0, -sample.length :].log_softmax(-1)
        expected = exact[range(sample.length), sample.token_ids].tolist()
        assert [
            row[token].logprob for row, token in zip(sample.logprobs, sample.token_ids, strict=True)
        ] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("mode", ["dspark", "eagle3-tree", "mtp", "pard"])
def test_speculation_and_batching_change_none_of_its_tokens(make_llm, mode):
    target, speculation = EVERY_MODE[mode]
    params = [SamplingParams(max_tokens=30, temperature=2 * (seed % 2), seed=seed) for seed in range(6)]
    alone = make_llm(target, quantization="int8", max_batch_size=1, num_threads=1).generate(PROMPTS[:6], params)
    llm = make_llm(target, quantization="int8", speculative_config=speculation, max_num_tokens=23)
    assert ids(outputs := llm.generate(PROMPTS[:6], params)) == ids(alone)
    assert accept_length(outputs[::2]) > 1.8


def test_an_unknown_format_is_refused(make_llm, no_weights_fetched):
    with pytest.raises(ConfigError, match="quantization"):
        make_llm(quantization="int3")
