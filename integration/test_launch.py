"""The three ways to start ranks, and the ways in which a job ends."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import openai
import psutil
import pytest

from spec_exec import LLM, CheckpointError, RequestError, SamplingParams

from mpi_jobs import MARK, MPIEXEC, SCRIPTS, SHARED_MEMORY, altered_second_rank, assert_gone, launcher, processes, ranks
from probes import Gate, parts
from serving import serve_command, wait_until
from tiny_models import PROMPTS, TARGET, copy_model

pytestmark = pytest.mark.timeout(900)

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
PAIRS = [
    pytest.param(TARGET, TARGET, "write a note : quito rosa bell friday six white", "this is about rosa", id="tiny"),
    pytest.param(
        SMOL.format("1.7B"),
        SMOL.format("135M"),
        "What is the capital of France?",
        "The capital of France is Paris",
        id="1.7B",
        marks=pytest.mark.slow,
    ),
]
SCRIPT = """
import os, sys
from spec_exec import LLM, SamplingParams
model, draft, prompt = sys.argv[1:]
llm = LLM(model, tensor_parallel_size=2, speculative_config={"speculative_model": draft})
output = llm.chat([{"role": "user", "content": prompt}], SamplingParams(max_tokens=16)).outputs[0]
print(output.speculative_decoding.acceptance_length > 1, "PMI_RANK" in os.environ, output.text)
assert "mpi4py" not in sys.modules
"""
ENDLESS = f"""
from spec_exec import LLM, SamplingParams
llm = LLM({str(TARGET)!r}, tensor_parallel_size=2)
print("ready", flush=True)
while True:
    llm.generate([1], SamplingParams(max_tokens=400, ignore_eos=True), use_tqdm=False)
"""


@pytest.fixture(autouse=True)
def mark(monkeypatch):
    """No test may leave a process behind."""
    for name, value in (SHARED_MEMORY | {MARK: uuid.uuid4().hex}).items():
        monkeypatch.setenv(name, value)
    yield (own := os.environ[MARK])
    try:
        assert_gone(own)
    finally:
        for process in processes(own):
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def running(*command):
    """Yields a job that never ends by itself. It is killed at the end, so that a failing test does not wait for it."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


def finish(*command):
    return subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.parametrize(("model", "draft", "prompt", "answer"), PAIRS)
@pytest.mark.parametrize(
    "start",
    [[], pytest.param(launcher(2), marks=pytest.mark.slow), pytest.param([MPIEXEC, "-n", 1], marks=pytest.mark.slow)],
    ids=["spawn", "launch", "spawn-under-mpiexec"],
)
def test_a_script_runs_once_and_needs_no_main_guard(tmp_path, start, model, draft, prompt, answer):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = finish(*start, sys.executable, tmp_path / "script.py", model, draft, prompt)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"True {MPIEXEC in start and 1 in start} {answer}")
    assert result.stdout.count(answer) == 1


@pytest.mark.parametrize(("model", "draft", "prompt", "answer"), PAIRS)
@pytest.mark.parametrize("start", [pytest.param([], marks=pytest.mark.slow), launcher(2)], ids=["spawn", "launch"])
def test_the_server_answers_and_drains_on_ctrl_c(tmp_path, start, model, draft, prompt, answer):
    with serve_command(tmp_path, model, "--draft", draft, "--tp_size", 2, launcher=start) as server:
        request = {"model": "m", "messages": [{"role": "user", "content": prompt}], "temperature": 0}
        choice = server.openai.chat.completions.create(**request, max_tokens=16).choices[0]
        assert choice.message.content.startswith(answer)
        assert choice.speculative_decoding["acceptance_length"] > 1
        long = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
        next(stream := server.openai.chat.completions.create(**request, **long, stream=True))
        server.process.send_signal(signal.SIGINT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        server.process.wait(30)


@pytest.mark.slow
def test_bench_under_the_launcher_with_two_models_at_once(tmp_path):
    options = "--draft", TARGET, "--fixed", 2, "--tp", 2, "--input-len", 8, "--output-len", 8, "--json", tmp_path / "r"
    assert (result := finish(*launcher(2), SCRIPTS / "spec-exec", "bench", TARGET, *options)).returncode == 0, (
        result.stderr
    )
    assert [each["identical"] for each in json.loads((tmp_path / "r").read_text())["results"]] == [8, 8, 8]


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_when_a_rank_dies_running_and_waiting_requests_fail(mark, rank):
    with LLM(TARGET, tensor_parallel_size=2, max_batch_size=1) as llm:
        gate = Gate(llm, at=2)
        requests = [
            llm.generate_async(prompt, SamplingParams(max_tokens=20, ignore_eos=True)) for prompt in PROMPTS[:2]
        ]
        assert gate.reached.wait(30)
        ranks(mark)[rank].kill()
        gate.open()
        for request in requests:
            with pytest.raises(RequestError, match="A rank has died"):
                request.result(30)
        assert_gone(mark)


@pytest.mark.parametrize(
    ("start", "rank", "is_busy"),
    [
        (launcher(2), 1, True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(launcher(2), 0, False), ([], 1, False), ([], 0, True)]
        ),
    ],
)
def test_when_a_rank_dies_the_server_exits(tmp_path, mark, start, rank, is_busy):
    with serve_command(tmp_path, TARGET, "--tp_size", 2, launcher=start) as server:
        if is_busy:
            long = {"max_tokens": 500, "extra_body": {"ignore_eos": True}}
            next(stream := server.openai.completions.create(model="m", prompt=[1], stream=True, **long))
        ranks(mark)[rank].kill()
        if is_busy:
            with pytest.raises(openai.APIError, match="A rank has died"):
                list(stream)
        assert server.process.wait(30) != 0


@pytest.mark.parametrize(
    ("rank", "is_busy"), [(1, True), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0, True), (1, False)])]
)
def test_when_a_rank_hangs_the_executor_stops_and_ends_the_ranks(mark, rank, is_busy):
    with LLM(TARGET, tensor_parallel_size=2, max_batch_size=1, step_timeout=3) as llm:
        gate = Gate(llm, at=2)
        requests = [llm.generate_async(prompt, SamplingParams(ignore_eos=True)) for prompt in PROMPTS[: 2 * is_busy]]
        assert not is_busy or gate.reached.wait(60)
        ranks(mark)[rank].suspend()
        gate.open()
        for request in requests:
            with pytest.raises(RequestError, match="raise step_timeout"):
                request.result(60)
        assert_gone(mark)
        assert "raise step_timeout" in llm._executor.status().stopped_because


@pytest.mark.slow
def test_shutdown_ends_a_rank_that_hangs(mark):
    with LLM(TARGET, tensor_parallel_size=2, step_timeout=None) as llm:
        ranks(mark)[1].suspend()
        request = llm.generate_async([1])
    assert request.result(60).outputs[0].finish_reason == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_when_a_launched_rank_hangs_the_job_ends(mark, rank):
    script = ENDLESS.replace("size=2", "size=2, step_timeout=3")
    with running(*launcher(2), sys.executable, "-c", script) as job:
        assert job.stdout.readline() == "ready\n"
        ranks(mark)[rank].suspend()
        assert job.wait(90) != 0


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], launcher(2)], ids=["spawn", "launch"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("is_loading", [False, True])
def test_an_interrupted_script_leaves_nothing_behind(mark, start, number, is_loading):
    with running(*start, sys.executable, "-c", ENDLESS) as job:
        wait_until(lambda: len(ranks(mark)) == 2 and ranks(mark)[0].children())
        assert is_loading or job.stdout.readline() == "ready\n"
        job.send_signal(number)
        assert job.wait(30) != 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_ranks(mark):
    with LLM(TARGET, tensor_parallel_size=2) as llm:
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])).start()
        mpiexec = parts(llm).batch_io.runner._job._mpiexec
        assert llm.generate([1]).outputs[0].token_ids
    child.kill()
    assert mpiexec.returncode == 0


@pytest.mark.slow
def test_a_checkpoint_that_fails_to_load_is_the_same_error_as_on_one_rank(tmp_path):
    with pytest.raises(CheckpointError, match=r"config\.json implies"):
        LLM(copy_model(TARGET, tmp_path / "model", intermediate_size=10), tensor_parallel_size=2)


def test_one_rank_that_fails_to_load_ends_the_job():
    code = "from spec_exec.models.causal_lm import CausalLM\nCausalLM.__init__ = lambda *_, **__: 1 / 0"
    result = finish(*altered_second_rank(code, SCRIPTS / "spec-exec", "serve", TARGET, "--tp_size", 2, "--port", 0))
    assert result.returncode == 1
    assert "error: Rank 1 failed: ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        (
            [SCRIPTS / "spec-exec", "serve", TARGET, "--tp_size", 4, "--port", 0],
            1,
            "is 4, but spec-exec-launch runs on 2",
        ),
        (["no-such-command"], 1, "error: Cannot run no-such-command"),
        (["sh", "-c", "sleep 600 & echo ${PMI_RANK:-stripped} >&2; exit 7"], 7, "stripped"),
    ],
)
def test_the_job_ends_as_its_command_does(command, code, message):
    result = finish(*launcher(2), *command)
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("Loading ")]
    assert (result.returncode, line.count(message)) == (code, 1)
