"""`spec-exec batch` as a process that is killed and interrupted."""

import json
import signal
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from serving import wait_until
from tiny_models import PROMPTS, TARGET

NUM_LINES = 1000


def input_line(index, text):
    """Returns a line of one of several kinds: broken, refused, plain, or sampled with a seed or without."""
    if index % 97 == 0:
        return '{"custom_id": "torn'
    if index % 3 == 0:
        return json.dumps({"prompt": text})
    body = {"messages": [{"role": "user", "content": text}], "temperature": -1 if index % 89 == 0 else 2}
    if index % 3 == 1:
        body |= {"seed": index, "logprobs": True}
    return json.dumps({"custom_id": f"request-{index}", "method": "POST", "url": "/v1/chat/completions", "body": body})


def start(source, output):
    command = [sys.executable, "-m", "spec_exec.cli.main", "batch", source, output, "--model", TARGET]
    return subprocess.Popen(
        [*command, "--draft", "lookup", "--max-tokens", "24", "--num-threads", "1"],
        stderr=subprocess.PIPE,
        text=True,
    )


def run(source, output, stop_signal=None, after_lines=0):
    """Runs the batch to its end, or until the output has so many lines. Returns the exit code and the notices."""
    with start(source, output) as process:
        try:
            if stop_signal is not None:
                wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= after_lines, seconds=200)
                process.send_signal(stop_signal)
            _, notices = process.communicate(timeout=200)
        finally:
            process.kill()
    assert "Traceback" not in notices
    return process.returncode, notices


def outcomes(output):
    """Returns the results in the input's order, without what depends on the time: reply ids, and counts of drafts."""
    records = [json.loads(row) for row in output.read_text().splitlines()]
    for record in records:
        response = record["response"]
        if response is not None:
            del response["request_id"]
        if record["error"] is None:
            body = response["body"]
            [choice] = body["choices"]
            kept = [choice["message"], choice["logprobs"], choice["finish_reason"], body["usage"]["total_tokens"]]
            response["body"] = kept
    return sorted(records, key=lambda record: record["spec_exec"]["line"])


@pytest.mark.timeout(600)
def test_a_batch_that_is_killed_twice_and_interrupted_equals_one_run(tmp_path):
    texts = AutoTokenizer.from_pretrained(TARGET).batch_decode(PROMPTS, skip_special_tokens=True)
    source = tmp_path / "in.jsonl"
    source.write_text("".join(input_line(index, texts[index % len(texts)]) + "\n" for index in range(NUM_LINES)))
    straight = tmp_path / "straight.jsonl"
    assert run(source, straight)[0] == 0

    resumed = tmp_path / "resumed.jsonl"
    assert run(source, resumed, signal.SIGKILL, after_lines=100)[0] == -signal.SIGKILL
    resumed.write_bytes(resumed.read_bytes()[:-40])  # as if the kill had come in the middle of a write
    assert run(source, resumed, signal.SIGKILL, after_lines=300)[0] == -signal.SIGKILL
    code, notices = run(source, resumed, signal.SIGINT, after_lines=500)
    assert code == 130
    assert "Run the same command to resume" in notices
    earlier = resumed.read_bytes()
    assert earlier.count(b"\n") < NUM_LINES
    code, notices = run(source, resumed)
    assert code == 0
    assert "981 succeeded, 19 failed" in notices

    assert resumed.read_bytes().startswith(earlier)
    expected = outcomes(straight)
    assert [record["spec_exec"]["line"] for record in expected] == list(range(1, NUM_LINES + 1))
    assert len({str(record["response"]) for record in expected}) > NUM_LINES // 4
    assert outcomes(resumed) == expected
