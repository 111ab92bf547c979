import fcntl
import json
import shutil

import pytest
from openai.types.chat import ChatCompletion

from spec_exec.executor.loop import Loop

from tiny_models import TARGET

RECORD = "write a note : quito rosa bell friday six white"
MESSAGES = [{"role": "user", "content": RECORD}]
FLAGS = ["--model", TARGET, "--max-tokens", 4]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(cli, tmp_path, output):
    """Runs `spec-exec batch` on rows, of which a string is written as it is. Returns the exit code and the notices."""

    def run(rows, *args):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        code, out, err = cli("batch", tmp_path / "in.jsonl", output, *args)
        assert out == ""
        return code, err

    return run


def request(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def results(output):
    records = [json.loads(row) for row in output.read_text().splitlines()]
    by_id = {record["custom_id"]: record for record in records}
    assert len(by_id) == len(records)
    return by_id


def choices(output):
    return {key: record["response"]["body"]["choices"] for key, record in results(output).items()}


def test_every_route_and_every_kind_of_error(batch, output):
    rows = [
        request("chat", "/v1/chat/completions", model="gpt-4o", messages=MESSAGES, max_completion_tokens=2, top_k=1),
        request("text", "/v1/completions", prompt=RECORD, n=2),
        request("responses", "/v1/responses", input=RECORD, temperature=0),
        request("messages", "/v1/messages", messages=MESSAGES, temperature=0),
        {"id": "plain", "prompt": RECORD, "max_tokens": 3, "category": "notes"},
        "{broken",
        request("refused", "/v1/messages", messages=MESSAGES, temperature=-1),
        request("long", "/v1/completions", prompt="bell " * 600),
        request("stream", "/v1/completions", prompt=RECORD, stream=True),
    ]
    code, err = batch(rows, *FLAGS)
    assert code == 0
    assert "9/9" in err
    assert "5 succeeded, 4 failed" in err
    assert err.count("note: ") == 1  # and so no line for each request
    assert "'category', first on line 5, is no field of a request" in err

    found = results(output)
    bodies = {key: record["response"]["body"] for key, record in found.items() if record["error"] is None}
    assert ChatCompletion.model_validate(bodies["chat"]).choices[0].message.content == "this is"
    assert len(bodies["text"]["choices"]) == 2
    assert bodies["responses"]["output"][0]["content"][0]["text"] == "this is about rosa"
    assert bodies["messages"]["content"][0]["text"] == "this is about rosa"
    assert bodies["plain"]["choices"][0]["message"]["content"] == "this is about"
    assert list(found["chat"]) == ["id", "custom_id", "response", "error", "spec_exec"]
    assert list(found["chat"]["response"]) == ["status_code", "request_id", "body"]

    errors = {key: record["error"]["code"] for key, record in found.items() if record["error"]}
    assert errors == {
        "line-6": "invalid_line",
        "refused": "invalid_request",
        "long": "context_length_exceeded",
        "stream": "invalid_line",
    }
    assert found["line-6"]["response"] is None
    assert found["refused"]["response"]["status_code"] == 400
    assert found["refused"]["error"]["message"].startswith("Line 7: temperature")


def test_lines_with_many_samples_wait_for_room(batch, output):
    rows = [request(str(index), "/v1/completions", prompt="bell", n=120, max_tokens=1) for index in range(4)]
    assert batch(rows, *FLAGS)[0] == 0
    assert [len(each) for each in choices(output).values()] == [120] * 4


def test_a_torn_file_resumes_to_the_same_samples(batch, output):
    rows = [RECORD] * 5
    flags = [*FLAGS, "--temperature", 5]
    batch(rows, *flags)
    whole = output.read_bytes()
    expected = choices(output)
    assert len({str(each) for each in expected.values()}) > 1

    first_end = whole.index(b"\n") + 1
    for torn in whole[:20], whole[: first_end + 100] + b"\0\0", whole[:-1]:
        output.write_bytes(torn)
        assert batch(rows, *flags)[0] == 0
        assert choices(output) == expected
        assert output.read_bytes().startswith(torn[: torn.rfind(b"\n") + 1])

    complete = output.read_bytes()
    code, err = batch(rows, *flags, "--draft", "lookup")
    assert (code, "Loading" in err, output.read_bytes()) == (0, False, complete)


def test_the_output_of_another_job_is_left_alone(batch, output, tmp_path):
    rows = [RECORD, "bell"]
    batch(rows, *FLAGS)
    ours = output.read_bytes()
    moved = shutil.copytree(TARGET, tmp_path / "moved")
    assert batch(rows, *FLAGS, "--model", moved)[0] == 0
    weights = moved / "model.safetensors"
    data = weights.read_bytes()
    weights.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))

    cases = [
        (ours[:-9], [RECORD, "rosa"], [], "another input"),
        (ours[:-9], rows, ["--model", moved], "another model"),
        (ours, rows, ["--quantization", "int8"], "another model"),
        (ours, rows, ["--seed", 1], "other sampling"),
        (ours[:50], [RECORD], [], "is not the output of spec-exec batch"),
        (b"my notes", rows, [], "is not the output of spec-exec batch"),
        (b'{"prompt": "a"}\n', rows, [], "is not the output of spec-exec batch"),
        (ours.replace(b'"version": 1', b'"version": 2'), rows, [], "is in format 2"),
        (ours.replace(b"\n", b"\n{\n", 1), rows, [], "is damaged at line 2"),
    ]
    for content, other_rows, other_flags, message in cases:
        output.write_bytes(content)
        assert message in batch(other_rows, *FLAGS, *other_flags)[0]
        assert output.read_bytes() == content


def test_two_runs_cannot_share_an_output(batch, output):
    with output.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another run is writing" in batch([RECORD], *FLAGS)[0]


def test_lines_are_not_blamed_for_an_executor_that_stops(batch, output, monkeypatch):
    monkeypatch.setattr(Loop, "step", lambda self: 1 / 0)
    assert "Run the same command to resume" in batch([RECORD] * 3, *FLAGS)[0]
    assert output.read_bytes() == b""


def test_the_lines_may_name_the_model_and_a_run_of_only_errors_fails(batch):
    code, err = batch([request("a", "/v1/completions", model=str(TARGET))], "--max-tokens", 1)
    assert code == 1
    assert "The first error: Line 1: prompt" in err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "No line names a model"),
        ([*FLAGS, "--temperature", -1], "temperature"),
        ([*FLAGS, "--raw", "--system", "a"], "need the chat template"),
    ],
)
def test_bad_flags_create_no_output(batch, output, args, message):
    assert message in batch([RECORD], *args)[0]
    assert not output.exists()
