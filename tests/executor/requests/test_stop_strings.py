"""Stop strings end an output and are never streamed, also where they spell a special token that is skipped."""

import random

import pytest

from spec_exec import SamplingParams
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.stop_strings import StopStrings, safe_length

from tiny_models import MARKER, OPENER, TOKENIZER_STYLES


@pytest.fixture(scope="module")
def tokenizer():
    return TOKENIZER_STYLES["bytes"]()


def stream(tokenizer, text, shown=frozenset(), **params):
    """Returns the text that is streamed, the stop reason, and the text of the tokens that were delivered."""
    tokens = tokenizer.encode(text)
    end_ids = frozenset({tokenizer.eos_token_id})
    output = OutputProcessor(SamplingParams(**params), len(tokens), end_ids, tokenizer, shown_special_ids=shown)
    responses = []
    for token in tokens:
        output.add_tokens([token])
        responses.append(output.take_response(0, 1))
        if output.is_finished:
            break
    streamed = "".join(response.text for response in responses)
    return streamed, responses[-1].stop_reason, tokenizer.decode(output.token_ids)


@pytest.mark.parametrize("includes_stop", [False, True])
@pytest.mark.parametrize(
    ("before", "stop", "expected"),
    [
        ("tea", OPENER, "tea"),
        ("tea", f"\n{OPENER}user", "tea"),
        ("", f"{OPENER}{MARKER}", ""),
        (f"a\n{OPENER}us{MARKER}b", f"\n{OPENER}user", "a\nusb"),
    ],
)
def test_a_stop_string_may_spell_a_skipped_token(tokenizer, before, stop, expected, includes_stop):
    found = stream(tokenizer, f"{before}{stop}xyz", stop=stop, include_stop_str_in_output=includes_stop)
    assert found == (expected + stop if includes_stop else expected, stop, before + stop)


def test_a_skipped_token_neither_makes_nor_breaks_another_stop(tokenizer):
    stops = ["|", "start", "xy", f"{OPENER}user"]
    assert stream(tokenizer, f"a{OPENER}bx{OPENER}yz", stop=stops)[:2] == ("ab", "xy")


def test_a_shown_token_is_text_like_any_other(tokenizer):
    shown = frozenset(tokenizer.encode(MARKER + "<eos>"))
    assert stream(tokenizer, f"a{OPENER}{MARKER}<eos>b", shown)[:2] == (f"a{MARKER}", None)
    assert stream(tokenizer, f"a{MARKER}b", shown, stop=MARKER)[:2] == ("a", MARKER)


def test_the_earliest_stop_wins_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(2)]
        search = StopStrings(stops)
        text = ""
        found = None
        while found is None:
            assert search.streamable_length() == safe_length(text, stops)
            piece = "".join(rng.choices("ab", k=rng.randint(1, 3)))
            text += piece
            found = search.add_text(piece)
            assert found == min(((text.index(stop), stop) for stop in stops if stop in text), default=None)


@pytest.mark.parametrize(("text", "safe"), [("a <", 2), ("a </s", 2), ("a <x", 4), ("<<", 1), ("", 0)])
def test_a_possible_start_of_a_stop_is_held_back(text, safe):
    assert safe_length(text, ["</s>", "#"]) == safe
