"""Relaxed acceptance is lossy, so these tests pin down exactly how far it may stray."""

import pytest
import torch

from spec_exec import ConfigError, SamplingParams

from probes import ids, record_drafts
from random_drafters import write_mtp_model
from tiny_models import DEEPSEEK, oracle

BEGIN, END, TOP_K, DELTA = 5, 2, 3, 0.2
RELAXED = {
    "max_draft_len": 3,
    "use_relaxed_acceptance_for_thinking": True,
    "relaxed_topk": TOP_K,
    "relaxed_delta": DELTA,
    "begin_thinking_phase_token": BEGIN,
    "end_thinking_phase_token": END,
}
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True}
PROMPTS = [[*start, token, 1] for start in ([BEGIN], [BEGIN, END], [0], [END, BEGIN]) for token in (0, 3, 4, 6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_mtp_model(tmp_path_factory.mktemp("mtp"), "deepseek_v3", 1, vocab_size=8, tokenizer=False, **DEEPSEEK)


def test_every_round_follows_the_rule(make_llm, model):
    llm, target = make_llm(model, speculative_config=RELAXED, **OPTIONS), oracle(model)
    drafts, strayed, changes = record_drafts(llm), 0, set()
    for output in llm.generate(PROMPTS, SamplingParams(max_tokens=30)):
        text, was_thinking = output.prompt_token_ids + output.outputs[0].token_ids, None
        probs = target(torch.tensor([text])).logits[0].softmax(-1)
        for anchor, draft in (
            (anchor, draft) for (owner, anchor), draft in drafts.items() if owner == output.request_id
        ):
            is_thinking = [END, *(token for token in text[: anchor + 1] if token in (BEGIN, END))][-1] == BEGIN
            changes.add((was_thinking, was_thinking := is_thinking))
            for position, token in enumerate([*draft, None], anchor):
                row, best = probs[position], int(probs[position].argmax())
                is_near = token in row.topk(TOP_K).indices.tolist() and row[token] >= row[best] - DELTA
                assert text[position + 1] == (token if is_thinking and is_near else best)
                strayed += text[position + 1] != best
                if text[position + 1] != token:
                    break
    assert strayed >= 5
    assert {(True, False), (False, True)} <= changes


@pytest.mark.parametrize(("switch", "temperature"), [(False, 0.0), (True, 1.0)])
def test_it_needs_the_switch_and_a_greedy_request(make_llm, model, switch, temperature):
    llm = make_llm(model, speculative_config=RELAXED | {"use_relaxed_acceptance_for_thinking": switch}, **OPTIONS)
    params = SamplingParams(max_tokens=30, temperature=temperature, seed=0)
    assert ids(llm.generate(PROMPTS, params)) == ids(make_llm(model, **OPTIONS).generate(PROMPTS, params))


def test_markers_that_can_never_appear_are_refused(make_llm, model):
    with pytest.raises(ConfigError, match="begin_thinking_phase_token is 128798, but vocab_size is 8"):
        make_llm(model, speculative_config={"use_relaxed_acceptance_for_thinking": True}, **OPTIONS)
