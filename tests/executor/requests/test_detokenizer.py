import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from spec_exec.executor.requests.detokenizer import Detokenizer, find_stop, safe_length

from tiny_models import byte_tokenizer


def sentencepiece_style():
    """Drops a leading space, and spells unknown characters in bytes, as Llama 2 and Mistral do."""
    pieces = ["▁", "▁the", "▁tea", "s", *(f"<0x{byte:02X}>" for byte in "é寿".encode())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_pieces_add_up_to_the_whole_text(style, skip):
    tokenizer, rng = byte_tokenizer() if style == "bytes" else sentencepiece_style(), random.Random(0)
    runs = [[token] for token in range(len(tokenizer))] if style == "bytes" else [[0], [1], [2], [3], [4, 5], [6, 7, 8]]
    for _ in range(200):
        tokens = [token for run in rng.choices([*runs, [tokenizer.eos_token_id]], k=20) for token in run]
        detokenizer = Detokenizer(tokenizer, skip)
        text = "".join(map(detokenizer.add, tokens)) + detokenizer.flush()
        assert text == tokenizer.decode(tokens, skip_special_tokens=skip)


def test_the_earliest_stop_wins():
    assert find_stop("one two three", 5, ["three", "e two", "one"]) == (2, "e two")
    assert find_stop("one two three", 7, ["two"]) is None


@pytest.mark.parametrize(("text", "safe"), [("a <", 2), ("a </s", 2), ("a <x", 4), ("<<", 1), ("", 0)])
def test_a_possible_start_of_a_stop_is_held_back(text, safe):
    assert safe_length(text, ["</s>", "#"]) == safe
