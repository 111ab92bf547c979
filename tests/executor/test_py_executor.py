import pytest
import torch
from safetensors.torch import load_file, save_file

from spec_exec import ConfigError, ExecutorRequest, LlmArgs, PyExecutor, RequestError, SamplingParams

from probes import assert_all_pages_free, before_each_step, ids, parts, step_of
from tiny_models import CASES, PROMPTS, TARGET, copy_model, self_drafting


def test_enqueue_await_cancel_and_shut_down():
    with PyExecutor(LlmArgs(model=TARGET, speculative_config=self_drafting(), max_batch_size=1)) as executor:
        streamed = executor.enqueue_request(ExecutorRequest(PROMPTS[0], SamplingParams(max_tokens=11), streaming=True))
        cancelled = executor.enqueue_request(ExecutorRequest([1], SamplingParams(max_tokens=None, ignore_eos=True)))
        executor.cancel_request(cancelled)
        responses = [response for some in iter(lambda: executor.await_responses(streamed), []) for response in some]
        tokens = CASES[0]["continuation"]
        assert [response.token_ids for response in responses] == [tokens[:1], tokens[1:6], tokens[6:11]]
        assert [response.is_final for response in responses] == [False, False, True]
        assert [(last.request_id, last.finish_reason) for last in executor.await_responses()] == [
            (cancelled, "cancelled")
        ]
        assert executor.await_responses() == []
        with pytest.raises(ConfigError, match="index 1"):
            executor.enqueue_requests([ExecutorRequest([1]), ExecutorRequest([])])
        assert executor.await_responses() == []
    with pytest.raises(RuntimeError, match="shut down"):
        executor.enqueue_request(ExecutorRequest([1]))


def test_a_listener_that_raises_harms_nobody(make_llm, caplog):
    llm = make_llm()
    llm._executor.enqueue_request(ExecutorRequest([1], SamplingParams(max_tokens=1)), listener=lambda _: 1 / 0)
    assert llm.generate(PROMPTS[0]).finished
    assert "listener of request 1 failed" in caplog.text


def test_a_fault_in_a_step_fails_its_requests_and_no_others(make_llm, plain, caplog):
    llm = make_llm(max_batch_size=2, speculative_config=self_drafting())
    drafter, calls = parts(llm).batch_io.runner.step.drafter, []
    propose = drafter.propose
    drafter.propose = lambda *args: 1 / 0 if calls.append(1) or len(calls) == 2 else propose(*args)
    outputs = llm._submit(PROMPTS[:3], None, None, 0.5, streaming=True)
    with pytest.raises(RequestError, match="Request 1 failed in a step: ZeroDivisionError"):
        outputs[0].result()
    with pytest.raises(RequestError, match="ZeroDivisionError"):
        list(outputs[1])
    assert ids([outputs[2].result(), llm.generate(PROMPTS[0])]) == ids(plain.generate([PROMPTS[2], PROMPTS[0]]))
    assert "A step failed" in caplog.text
    assert_all_pages_free(llm)


def test_when_the_loop_dies_nobody_waits_for_ever(make_llm):
    llm, late = make_llm(max_batch_size=1), []

    def break_the_scheduler(index, batch):
        late.append(llm.generate_async([2]))
        parts(llm).scheduler.schedule = lambda _: 1 / 0

    before_each_step(llm, break_the_scheduler)
    with pytest.raises(RequestError, match="The executor stopped: ZeroDivisionError"):
        llm.generate(PROMPTS[:2])
    with pytest.raises(RequestError, match="The executor stopped"):
        late[0].result(10)
    with pytest.raises(RequestError, match="stopped on ZeroDivisionError"):
        llm.generate([1])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_non_finite_logits_fail_one_request_and_poison_no_page(make_llm, tmp_path, backend):
    folder = copy_model(TARGET, tmp_path / "model")
    weights = load_file(TARGET / "model.safetensors")
    weights["model.embed_tokens.weight"][255] = torch.nan
    save_file(weights, folder / "model.safetensors")
    llm = make_llm(folder, backend_kernels=backend, dtype="float32", speculative_config=self_drafting(2, folder))
    good, bad = llm._submit([PROMPTS[0], [255] * 30], SamplingParams(max_tokens=8), None, 0.5, streaming=False)
    with pytest.raises(RequestError, match="NaN"):
        bad.result()
    later = llm.generate([PROMPTS[0]] * 2, SamplingParams(max_tokens=8))
    assert ids([good.result(), *later]) == [CASES[0]["continuation"][:8]] * 3


def test_a_fault_on_the_device_stops_the_executor(make_llm):
    def fault(*_):
        raise torch.AcceleratorError("an illegal memory access")

    before_each_step(llm := make_llm(), fault)
    with pytest.raises(RequestError, match="The executor stopped: AcceleratorError"):
        llm.generate(PROMPTS[0])
    assert "illegal memory access" in llm._executor.status().stopped_because


def test_a_step_that_failed_is_not_counted_as_a_graph(make_llm):
    llm = make_llm(speculative_config=self_drafting(), enable_iter_perf_stats=True)
    step_of(llm).drafter.ingest = lambda batch: 1 / 0
    with pytest.raises(RequestError, match="ZeroDivisionError"):
        llm.generate(PROMPTS[0])
    (record,) = llm.get_stats()
    assert (record["deviceStats"]["captured"], record["deviceStats"]["uncapturedReason"]) == (False, "no_graphs")
