import json

import pytest

from spec_exec import ConfigError
from spec_exec.request_file import BadLine, PlainLine, RequestLine, read_request_file

MESSAGES = [{"role": "user", "content": "Où est\u2028le café ?"}]
ROWS = [
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": MESSAGES}},
    {"id": 7.0, "messages": MESSAGES, "prompt": None},
    {"prompt": "one", "max_tokens": 3},
    {"question_id": 81, "turns": ["two", "unused"]},
    "three",
]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(data, name="in.jsonl"):
        (tmp_path / name).write_bytes(data)
        return read_request_file(tmp_path / name)

    return read


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt"])
@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), TEXT.rstrip().encode("utf-8-sig"), TEXT.replace("\n", " \r\n").encode() + b"\r\n"],
    ids=["clean", "BOM", "CRLF"],
)
def test_every_form_however_it_was_saved(read, data, name):
    requests = read(data, name)
    assert requests.lines == [
        RequestLine(number=1, custom_id="a", url="/v1/chat/completions", body={"messages": MESSAGES}),
        PlainLine(number=2, custom_id="7", prompt=MESSAGES, other_fields={}),
        PlainLine(number=3, custom_id="line-3", prompt="one", other_fields={"max_tokens": 3}),
        PlainLine(number=4, custom_id="81", prompt="two", other_fields={}),
        PlainLine(number=5, custom_id="line-5", prompt="three", other_fields={}),
    ]
    assert requests.digest == read(TEXT.encode()).digest != read(TEXT.replace("one", "One").encode()).digest


def test_text_has_a_prompt_on_each_line(read):
    lines = read(b'[INST] one\n\n{"two": 2}\n"three"', "in.txt").lines
    assert [(line.number, line.prompt) for line in lines] == [(1, "[INST] one"), (3, '{"two": 2}'), (4, '"three"')]
    assert read(b"one\ntwo").lines[1].prompt == "two"


@pytest.mark.parametrize(
    ("row", "custom_id", "problem"),
    [
        ("not json", "line-1", "is not valid JSON"),
        ('{"prompt": "a', "line-1", "Unterminated string starting at column 12"),
        ("[" * 100_000, "line-1", "nests too deep"),
        ("[1]", "line-1", "neither an object nor a string"),
        ('{"custom_id": [], "prompt": "a"}', "line-1", "custom_id should be a string"),
        ('{"custom_id": "x", "text": "a"}', "x", "has no request"),
        ('{"prompt": ""}', "line-1", "should be some text"),
        ('{"messages": "a"}', "line-1", "messages should be a list"),
        ('{"url": "/v1/embeddings", "body": {}}', "line-1", "url should be one of"),
        ('{"method": "GET", "url": "/v1/completions", "body": {}}', "line-1", "should be POST"),
        ('{"method": "POST", "url": "/v1/completions"}', "line-1", "body should be an object"),
    ],
    ids=range(11),
)
def test_a_bad_line_spoils_no_other(read, row, custom_id, problem):
    bad, good = read(f'{row}\n{{"prompt": "a"}}'.encode()).lines
    assert (type(bad), bad.custom_id, type(good)) == (BadLine, custom_id, PlainLine)
    assert problem in bad.problem


def test_an_id_may_be_used_once(read):
    first, second = read(b'{"id": "a", "prompt": "one"}\n{"id": "a", "prompt": "two"}').lines
    assert first.prompt == "one"
    assert "also that of line 1" in second.problem


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b" \n", "in.jsonl", "holds no requests"),
        (b"one\ncaf\xe9", "in.txt", "line 2: is not text in UTF-8"),
        (TEXT.encode("utf-16"), "in.jsonl", "Save the file as UTF-8"),
        (json.dumps(ROWS).encode(), "in.json", "one JSON document"),
        (json.dumps(ROWS[0], indent=2).encode(), "in.txt", "one JSON document"),
        (b"id,prompt\n1,one", "in.csv", "is a table"),
    ],
    ids=range(6),
)
def test_a_fault_of_the_whole_file_is_refused(read, data, name, message):
    with pytest.raises(ConfigError, match=message):
        read(data, name)
