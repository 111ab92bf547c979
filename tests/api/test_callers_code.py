"""What a caller's own code does, in a callback or in a forked child, harms no other request."""

import asyncio
import multiprocessing
import sys

import numpy as np
import pytest

from spec_exec import ExecutorRequest, RequestError, SamplingParams

from probes import Gate, ids
from tiny_models import CASES, PROMPTS


def test_a_processor_or_a_listener_that_exits_ends_only_its_own_request(make_llm):
    llm = make_llm()
    llm._executor.enqueue_request(ExecutorRequest([1], SamplingParams(max_tokens=1)), listener=lambda _: sys.exit(2))
    params = [SamplingParams(logits_processor=lambda *_: sys.exit(3)), SamplingParams(max_tokens=4)]
    exits, other = llm._submit(PROMPTS[:2], params, None, 0.5, streaming=False)
    with pytest.raises(RequestError, match="A logits processor failed: SystemExit: 3"):
        exits.result()
    assert ids([other.result()]) == [CASES[1]["continuation"][:4]]


def test_a_processor_may_return_an_array(plain):
    def favour_seven(request_id, logits, *_):
        scores = np.zeros(logits.shape[-1])
        scores[-8] = 1
        return scores[::-1]

    assert ids([plain.generate([1], SamplingParams(max_tokens=2, logits_processor=favour_seven))]) == [[7, 7]]
    with pytest.raises(RequestError, match=r"A logits processor failed.*size"):
        plain.generate([1], SamplingParams(logits_processor=lambda *_: np.zeros(3)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_that_it_cannot_use_the_llm(make_llm):
    llm = make_llm()
    finished = llm.generate([1], SamplingParams(max_tokens=1))
    gate = Gate(llm)
    running = llm.generate_async(PROMPTS[0], SamplingParams(max_tokens=4))
    assert gate.reached.wait(30)

    def child():
        for use in (
            lambda: llm.generate("write"),
            lambda: llm._executor.enqueue_request(ExecutorRequest([1])),
            llm._executor.await_responses,
            running.result,
            lambda: list(running),
            lambda: asyncio.run(running.aresult()),
        ):
            with pytest.raises(RequestError, match="forked child"):
                use()
        assert finished.result().finished
        llm.shutdown()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    gate.open()
    assert ids([running.result()]) == [CASES[0]["continuation"][:4]]
