"""The seam for drafters that read the target's hidden states."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec import SamplingParams

from probes import step_of
from tiny_models import PROMPTS, TARGET, oracle

pytestmark = pytest.mark.usefixtures("probe_modes")
SPECULATION = {"decoding_type": "TapRecorder", "max_draft_len": 3}


@pytest.mark.parametrize("max_draft_len", [None, 0])
def test_every_committed_row_is_ingested_once_with_its_states(make_llm, max_draft_len):
    llm = make_llm(dtype="float32", speculative_config=SPECULATION, max_num_tokens=7)
    output = llm.generate(PROMPTS[0], SamplingParams(max_tokens=20, max_draft_len=max_draft_len))
    text = output.prompt_token_ids + output.outputs[0].token_ids
    assert (output.outputs[0].speculative_decoding.total_draft_tokens > 0) == (max_draft_len is None)

    positions, following, states = zip(*step_of(llm).drafter.rows, strict=True)
    assert list(positions) == list(range(len(text) - 1))
    assert list(following) == text[1:]
    model = oracle(TARGET)
    model.model.norm = torch.nn.Identity()  # the last tap comes before it
    expected = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    assert_close(torch.stack(states), torch.stack([expected[tap][0] for tap in (0, 3, 8)], 1), atol=1e-4, rtol=1e-4)


def test_a_page_is_reused_only_if_the_token_after_it_agrees(make_llm):
    llm = make_llm(speculative_config=SPECULATION, kv_cache_config={"tokens_per_block": 4})
    prompt = list(range(12))
    llm.generate(prompt)
    assert llm.generate([*prompt[:9], 50]).cached_tokens == 8
    assert llm.generate([*prompt[:8], 50, 50]).cached_tokens == 4
