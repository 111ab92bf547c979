"""A reply's text agrees with its tokens, on a vocabulary whose decoder drops a text's first space."""

from itertools import accumulate

import pytest

from spec_exec import SamplingParams
from spec_exec.serve.text_offsets import TextOffsets, offsets_in_prompt

from serving import chunks, serving
from tiny_models import CHATML, MARKER, OPENER, TOKENIZER_STYLES

BYTES_OF_E = ["bytes:\\xc3", "bytes:\\xa9"]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = TOKENIZER_STYLES["sentencepiece"]()
    tokenizer.chat_template = CHATML
    return tokenizer


@pytest.fixture(scope="module")
def server(random_model, tokenizer):
    with serving(random_model, tokenizer=tokenizer) as clients:
        yield clients


def forcing(tokenizer, piece, count=1):
    return {"max_tokens": count, "logit_bias": {tokenizer.convert_tokens_to_ids(piece): 100}}


def complete(server, prompt, **fields):
    """Returns the text, the tokens and their offsets, which are the same if they are streamed."""
    (whole,) = server.complete(prompt, logprobs=0, **fields).json()["choices"]
    parts = [chunk["choices"][0] for chunk in chunks(server.complete(prompt, logprobs=0, stream=True, **fields))]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert [offset for part in parts for offset in part["logprobs"]["text_offset"]] == whole["logprobs"]["text_offset"]
    return whole["text"], whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"]


def test_a_completion_keeps_its_first_space_and_a_chat_reply_does_not(make_llm, random_model, tokenizer):
    llm = make_llm(random_model, tokenizer=tokenizer)
    params = SamplingParams(**forcing(tokenizer, "▁tea", 2))
    messages = [{"role": "user", "content": "a"}]
    assert llm.generate("a", params).outputs[0].text == " tea tea"
    assert llm.generate([tokenizer.bos_token_id], params).outputs[0].text == "tea tea"
    assert llm.chat(messages, params).outputs[0].text == "tea tea"
    assert llm.generate_async(llm.chat_prompt(messages), params).result().outputs[0].text == "tea tea"

    unfinished = [*messages, {"role": "assistant", "content": "a"}]
    reply = llm.chat(unfinished, params, chat_template_kwargs={"continue_final_message": True})
    assert reply.outputs[0].text == " tea tea"


def test_offsets_of_a_completion(server, tokenizer):
    assert complete(server, "a", **forcing(tokenizer, "▁tea", 2)) == (" tea tea", [" tea", " tea"], [0, 4])
    assert complete(server, "a", **forcing(tokenizer, MARKER, 2)) == ("", [MARKER, MARKER], [0, 0])
    kept = complete(server, "a", skip_special_tokens=False, **forcing(tokenizer, OPENER, 2))
    assert kept == (2 * OPENER, [OPENER, OPENER], [0, len(OPENER)])


def test_offsets_in_an_echoed_text_count_the_special_tokens_that_it_spells(server, tokenizer):
    text, tokens, offsets = complete(server, f"teaé{OPENER}tea", echo=True, **forcing(tokenizer, "▁tea"))
    assert text == f"teaé{OPENER}tea tea"
    assert tokens == ["<s>", " tea", *BYTES_OF_E, OPENER, " tea", " tea"]
    assert offsets == [0, 0, 3, 3, 4, 4 + len(OPENER), 7 + len(OPENER)]


@pytest.mark.parametrize(
    ("skip", "texts"), [(True, ["", "tea", "", " tea", " tea"]), (False, ["<s>", " tea", OPENER, " tea", " tea"])]
)
def test_offsets_in_echoed_tokens(server, tokenizer, skip, texts):
    prompt = tokenizer.encode(f"tea{OPENER}tea")
    text, _, offsets = complete(server, prompt, echo=True, skip_special_tokens=skip, **forcing(tokenizer, "▁tea"))
    assert text == "".join(texts)
    assert offsets == list(accumulate(map(len, texts[:-1]), initial=0))


def test_an_echoed_prompt_may_end_inside_a_character(server, tokenizer):
    prompt = tokenizer.encode("teaéé")[:-1]
    text, _, offsets = complete(server, prompt, echo=True, **forcing(tokenizer, "<0xA9>"))
    assert (text, offsets) == ("teaéé", [0, 0, 3, 3, 4, 4])


def test_a_token_starts_after_the_bytes_that_never_became_a_character():
    tokenizer = TOKENIZER_STYLES["bytes"]()
    finder = TextOffsets(tokenizer, skip_special_tokens=True)
    assert list(map(finder.add, tokenizer.convert_tokens_to_ids(["a", "Ã", "Ġtea", "a"]))) == [0, 1, 2, 6]


def test_a_word_starts_at_the_space_before_it():
    assert offsets_in_prompt(TOKENIZER_STYLES["words"](), "tea a  tea", add_special_tokens=True) == [0, 3, 5]
