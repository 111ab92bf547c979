import random
import sys

import pytest

from spec_exec import NGramDecodingConfig, SADecodingConfig, SamplingParams
from spec_exec.modes.common.suffix_automaton import SuffixAutomaton
from spec_exec.modes.common.suffix_drafter import SuffixDrafter

from probes import record_drafts
from tiny_models import PROMPTS


def search(text, source, limit, count):
    """By brute force: the longest suffix of `text` that is followed by something in `source`, and by what first."""
    for length in range(min(limit or len(text), len(text)), 0, -1):
        for start in range(len(source) - length):
            if source[start : start + length] == text[-length:]:
                return length, source[start + length : start + length + count]
    return 0, []


def automaton_of(text, limit=None):
    automaton = SuffixAutomaton(limit)
    for token in text:
        automaton.append(token)
    return automaton


def test_the_worked_example():
    automaton = automaton_of([1, 2, 3, 1, 2, 4, 1, 2])
    assert (automaton.match_len, automaton.continuation(3)) == (2, [3, 1, 2])


@pytest.mark.parametrize("limit", [None, 1, 2, 5])
def test_every_prefix_agrees_with_brute_force(limit):
    rng = random.Random(0)
    for _ in range(60):
        automaton, alphabet = SuffixAutomaton(limit), rng.choice([1, 2, 3, 8])
        for _ in range(60):
            automaton.append(rng.randrange(alphabet))
            assert (automaton.match_len, automaton.continuation(4)) == search(automaton.text, automaton.text, limit, 4)


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("pattern", [lambda i: 0, lambda i: i, lambda i: i.bit_count() % 2, lambda i: i % 700 == 0])
def test_work_per_token_does_not_grow_with_the_text(limit, pattern):
    def lines_per_token(length):
        text, lines, previous = [pattern(i) for i in range(length)], 0, sys.gettrace()

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        sys.settrace(count)
        try:
            automaton_of(text, limit)
        finally:
            sys.settrace(previous)
        return lines / length

    assert lines_per_token(8000) < 1.3 * lines_per_token(1000)


@pytest.mark.parametrize("limit", [None, 3])
def test_the_pool_prefers_length_then_own_text_then_continuation(limit):
    rng = random.Random(1)
    for _ in range(300):
        drafter = SuffixDrafter(limit, pool_size=8)
        texts = [[rng.randrange(3) for _ in range(rng.randint(1, 14))] for _ in range(4)]
        for request_id, text in enumerate(texts):
            drafter.observe(request_id, text, None)
        found = [(*search(texts[0], text, limit, 4), text is texts[0]) for text in texts]
        assert drafter.propose(0, 4) == max(found, key=lambda match: (match[0], match[2], len(match[1])))[1]


def test_the_oldest_finished_request_leaves_a_full_pool_first():
    drafter = SuffixDrafter(None, pool_size=3)
    for request_id in range(3):
        drafter.observe(request_id, [request_id, 10 + request_id], None)
    drafter.finish(2)
    drafter.finish(1)
    drafts = []
    for text in [0], [0, 1], [0, 1, 2]:
        drafter.observe(9, text, None)
        drafts.append(drafter.propose(9, 1))
    assert drafts == [[10], [11], []]


@pytest.mark.parametrize(
    ("config", "limit"),
    [(SADecodingConfig(adaptive=False), None), (NGramDecodingConfig(is_public_pool=False, adaptive=False), 2)],
)
def test_the_drafts_that_are_verified(make_llm, config, limit):
    llm = make_llm(speculative_config=config)
    drafts = record_drafts(llm)
    output = llm.generate(PROMPTS[1], SamplingParams(max_tokens=100))
    text = output.prompt_token_ids + output.outputs[0].token_ids
    assert len(drafts) > 10
    for (_, anchor), draft in drafts.items():
        assert draft == search(text[: anchor + 1], text[: anchor + 1], limit, 4)[1]


def test_the_pool_is_shared_only_under_one_cache_salt(make_llm):
    llm = make_llm(speculative_config=SADecodingConfig(enable_global_pool=True, adaptive=False))
    first, other_salt, unsalted, same_salt = (
        llm.generate(PROMPTS[0], SamplingParams(max_tokens=41), cache_salt=salt).outputs[0].speculative_decoding
        for salt in ("a", "b", None, "a")
    )
    assert first == other_salt == unsalted
    assert first.acceptance_length < 2
    assert same_salt.acceptance_length == 5
