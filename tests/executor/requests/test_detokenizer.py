"""The text of an output, a token at a time, against the tokenizer's own decoding of the whole sequence."""

import random
from functools import cache

import pytest

from spec_exec.executor.requests.detokenizer import Detokenizer

from tiny_models import MARKER, OPENER, TOKENIZER_STYLES

PADDING_ID = 299  # models often have more rows than their tokenizers have tokens


@cache
def tokenizer_of(style):
    return TOKENIZER_STYLES[style]()


def detokenize(tokenizer, tokens, skip=True, **options):
    detokenizer = Detokenizer(tokenizer, skip, **options)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.held_text()


def random_runs(style, rng):
    """Returns runs of tokens, each of which holds whole characters."""
    tokenizer = tokenizer_of(style)
    words = ["tea", " tea", " ", "  ", "a", "\n", "é", "寿司", "🍵", "\ufffd", MARKER, OPENER, tokenizer.eos_token]
    runs = [tokenizer.encode(word, add_special_tokens=False) for word in words]
    if style == "sentencepiece":  # the same without the space that encoding puts first
        runs += [run[1:] for run in runs]
    return rng.choices([*runs, [PADDING_ID]], k=8)


class Counting:
    """A caller's own tokenizer, which can only decode. It counts the tokens that it is given."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.num_decoded = 0

    def decode(self, tokens, **options):
        self.num_decoded += len(tokens)
        return self.tokenizer.decode(tokens, **options)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("style", TOKENIZER_STYLES)
def test_the_prompt_and_the_output_add_up_to_the_whole_text(style, skip):
    tokenizer = tokenizer_of(style)
    rng = random.Random(0)
    for _ in range(100):
        runs = random_runs(style, rng)
        cut = rng.randrange(len(runs))
        prompt = [token for run in runs[:cut] for token in run]
        output = [token for run in runs[cut:] for token in run]
        text = tokenizer.decode(prompt, skip_special_tokens=skip) + detokenize(tokenizer, output, skip, prompt=prompt)
        assert text == tokenizer.decode(prompt + output, skip_special_tokens=skip)


@pytest.mark.parametrize("only_decodes", [False, True])
def test_any_bytes_decode_as_the_whole_does(only_decodes):
    tokenizer = tokenizer_of("bytes")
    rng = random.Random(0)
    for _ in range(50):
        tokens = rng.choices(range(PADDING_ID), k=20)
        text = detokenize(Counting(tokenizer) if only_decodes else tokenizer, tokens)
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("num_missing", [1, 2, 3])
@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_a_character_that_the_prompt_begins_belongs_to_the_output(style, num_missing):
    tokenizer = tokenizer_of(style)
    tokens = tokenizer.encode("tea é🍵")
    assert detokenize(tokenizer, tokens[-num_missing:], prompt=tokens[:-num_missing]) == "🍵"


@pytest.mark.parametrize(
    ("style", "pieces", "expected"),
    [
        ("bytes", ["a", MARKER, "a", OPENER, MARKER, "Ġtea", "<eos>"], f"a{MARKER}a{MARKER} tea"),
        ("bytes", ["Ã", MARKER, "©"], f"\ufffd{MARKER}\ufffd"),
        ("sentencepiece", ["▁tea", MARKER, "a", OPENER, MARKER, "</s>", "▁tea"], f"tea{MARKER}a{MARKER} tea"),
        ("sentencepiece", [MARKER, "▁tea"], f"{MARKER} tea"),
        ("words", ["a", MARKER, "a", "tea", OPENER, MARKER, MARKER, "<eos>"], f"a{MARKER}a tea{MARKER}{MARKER}"),
    ],
)
def test_a_shown_special_token_is_written_as_it_is_spelt(style, pieces, expected):
    tokenizer = tokenizer_of(style)
    shown = {tokenizer.convert_tokens_to_ids(MARKER)}
    assert detokenize(tokenizer, tokenizer.convert_tokens_to_ids(pieces), shown_special_ids=shown) == expected


@pytest.mark.parametrize("piece", [OPENER, "Ã", "©"], ids=["skipped", "first byte", "last byte"])
def test_a_long_run_without_a_whole_character_costs_the_same_for_each_token(piece):
    tokenizer = tokenizer_of("bytes")
    counting = Counting(tokenizer)
    tokens = tokenizer.convert_tokens_to_ids(["a", *[piece] * 500]) + tokenizer.encode("🍵 tea")
    assert detokenize(counting, tokens) == tokenizer.decode(tokens, skip_special_tokens=True)
    assert counting.num_decoded < 50 * len(tokens)
