"""A step that hangs stops the executor, and holds neither a caller nor the process."""

import subprocess
import sys
import threading

import pytest

from spec_exec import ExecutorRequest, RequestError, SamplingParams
from spec_exec.executor import py_executor, watchdog

from probes import Gate
from tiny_models import PROMPTS, TARGET


@pytest.fixture
def patient_with_prompts(monkeypatch):
    """However busy the machine is, a step with a prompt does not time out."""
    monkeypatch.setattr(watchdog, "_PREFILL_FACTOR", 1000)


def test_a_hung_step_fails_running_waiting_and_later_requests_once(make_llm, patient_with_prompts):
    llm = make_llm(max_batch_size=1, step_timeout=0.2)
    gate = Gate(llm, at=1)
    executor = llm._executor
    running, waiting = llm._submit(PROMPTS[:2], None, None, 0.5, streaming=False)
    for output in running, waiting:
        with pytest.raises(RequestError, match=r"within 0\.2 seconds.*raise step_timeout"):
            output.result(30)
    assert "has hung" in executor.status().stopped_because
    with pytest.raises(RequestError, match=r"no more requests.*has hung"):
        llm.generate([1])
    llm.shutdown()

    # The step ends after all, and sends nothing more.
    gate.open()
    executor._thread.join(30)
    assert not executor._thread.is_alive()
    assert len(running.outputs[0].token_ids) == 1


def test_a_step_with_a_prompt_has_longer(make_llm, patient_with_prompts):
    llm = make_llm(step_timeout=0.1)
    gate = Gate(llm)
    output = llm.generate_async(PROMPTS[0], SamplingParams(max_tokens=1))
    with pytest.raises(TimeoutError):
        output.result(0.3)
    gate.open()
    assert output.result(30).outputs[0].finish_reason == "length"


@pytest.mark.parametrize("hangs", ["step", "listener"])
def test_shutdown_cancels_and_returns_though_something_hangs(make_llm, monkeypatch, hangs):
    monkeypatch.setattr(py_executor, "_SHUTDOWN_SECONDS", 0.1)
    monkeypatch.setattr(py_executor, "_LAST_RESPONSES_SECONDS", 0.1)
    monkeypatch.setattr("spec_exec.executor.requests.request._LISTENER_SECONDS", 0.1)
    llm = make_llm(step_timeout=None)
    has_hung, released = threading.Event(), threading.Event()

    def hang(*_):
        has_hung.set()
        released.wait()

    params = SamplingParams(logits_processor=hang if hangs == "step" else None)
    llm._executor.enqueue_request(ExecutorRequest([1], params, streaming=True), hang if hangs == "listener" else None)
    assert has_hung.wait(30)
    output = llm.generate_async([2])
    llm.shutdown()
    assert output.result(30).outputs[0].finish_reason == "cancelled"
    released.set()


@pytest.mark.slow
@pytest.mark.parametrize("step_timeout", [0.5, None])
def test_the_process_exits_while_a_step_hangs(step_timeout):
    script = f"""
import threading
from spec_exec import LLM, SamplingParams
llm = LLM({str(TARGET)!r}, step_timeout={step_timeout})
has_hung = threading.Event()
output = llm.generate_async([1], SamplingParams(logits_processor=lambda *_: has_hung.set() or threading.Event().wait()))
has_hung.wait()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0
