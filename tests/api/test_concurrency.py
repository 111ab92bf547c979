import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from spec_exec import LLM, SamplingParams

from probes import Gate, assert_all_pages_free, ids, parts
from tiny_models import PROMPTS, TARGET, self_drafting, write_model

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def test_many_threads_share_two_llms(make_llm, plain, drafter):
    llms = [make_llm(speculative_config=config) for config in ({"speculative_model": drafter}, {"decoding_type": "SA"})]
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda number: llms[number % 2].generate(PROMPTS[number // 2]), range(24))
    assert ids(outputs) == [tokens for tokens in ids(plain.generate(PROMPTS)) for _ in range(2)]


def test_asyncio(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting(), enable_iter_perf_stats=True)

    async def stream(prompt):
        return "".join([update.outputs[0].text_diff async for update in llm.generate_async(prompt, streaming=True)])

    async def main():
        first, second = llm.generate_async(PROMPTS[0]), llm.generate_async(PROMPTS[1], streaming=True)
        *awaited, third, fourth = await asyncio.gather(first, second.aresult(), *map(stream, PROMPTS[2:4]))
        completed = sum([step["numCompletedRequests"] async for step in llm.get_stats_async()])
        return [*(output.outputs[0].text for output in awaited), third, fourth], completed

    assert asyncio.run(main()) == ([output.outputs[0].text for output in plain.generate(PROMPTS[:4])], 4)


def test_a_timeout_leaves_the_request_running(make_llm, plain):
    gate = Gate(llm := make_llm(), at=2)
    output = llm.generate_async(PROMPTS[0])
    with pytest.raises(TimeoutError):
        output.result(timeout=0.01)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(output.aresult(), 0.01))
    assert not output.finished
    gate.open()
    assert ids([output.result(timeout=30)]) == ids([plain.generate(PROMPTS[0])])


def test_abort_while_running_or_waiting(make_llm, plain):
    gate = Gate(llm := make_llm(max_batch_size=1), at=2)
    running, waiting, other = (llm.generate_async(PROMPTS[0], params) for params in (ENDLESS, ENDLESS, None))
    assert gate.reached.wait(10)
    running.abort()
    waiting.abort()
    gate.open()
    expected = ids([plain.generate(PROMPTS[0])])[0]
    assert ids(output.result() for output in (running, waiting, other)) == [expected[:3], [], expected]
    assert running.outputs[0].finish_reason == waiting.outputs[0].finish_reason == "cancelled"
    other.abort()
    assert (running.aborted(), other.aborted(), other.outputs[0].finish_reason) == (True, False, "length")
    assert_all_pages_free(llm)


def test_several_samples_stream_side_by_side(plain):
    params = SamplingParams(n=3, temperature=2, seed=1)
    texts = [""] * 3
    for update in plain.generate_async([1, 2], params, streaming=True):
        texts = [text + sample.text_diff for text, sample in zip(texts, update.outputs, strict=True)]
    assert texts == [sample.text for sample in plain.generate([1, 2], params).outputs]


def test_shutdown_cancels_what_is_unfinished(make_llm):
    llm = make_llm(max_batch_size=1)
    outputs = [llm.generate_async([1], ENDLESS) for _ in range(5)]
    llm.shutdown()
    assert outputs[-1].result(timeout=0).outputs[0].finish_reason == "cancelled"
    llm.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate_async([1])


def test_a_dropped_llm_finishes_its_requests_and_then_stops():
    llm = LLM(TARGET)
    thread, output = llm._executor._thread, llm.generate_async([1], ENDLESS)
    del llm
    assert output.result().outputs[0].finish_reason == "length"
    thread.join(10)
    assert not thread.is_alive()


def test_the_pool_takes_memory_as_it_is_used_and_shutdown_frees_everything(tmp_path):
    write_model(tmp_path, hidden_size=1024, intermediate_size=8192, num_key_value_heads=4)  # 120 MB
    process = psutil.Process()
    gc.collect()
    gc.disable()  # freeing must not wait for the cycle collector
    try:
        before = process.memory_info().rss
        llm = LLM(tmp_path, kv_cache_config={"max_tokens": 250_000}, speculative_config=self_drafting(2, tmp_path))
        output = llm.generate("the tea")
        loaded = process.memory_info().rss
        assert 200e6 < loaded - before < 600e6  # the pool is 4 GB
        runtime = weakref.ref(parts(llm).kernels._runtime)
        llm.shutdown()
        assert loaded - process.memory_info().rss > 200e6
        assert runtime() is None
        assert output.finished
    finally:
        gc.enable()


def test_torch_settings_of_the_caller_are_neither_changed_nor_felt(make_llm, plain):
    threads, seen, expected = torch.get_num_threads(), [], ids([plain.generate(PROMPTS[0])])
    torch.set_default_dtype(torch.float64)
    try:
        assert ids([make_llm(speculative_config={"speculative_model": TARGET}).generate(PROMPTS[0])]) == expected
    finally:
        torch.set_default_dtype(torch.float32)
    thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert seen == [threads] == [torch.get_num_threads()]
