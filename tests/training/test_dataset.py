"""Every form of prompt that `batch` or `bench` reads becomes the tokens that the target's own tokenizer gives."""

import json

import pytest

from spec_exec import ConfigError
from spec_exec.training import TrainArgs
from spec_exec.training.data.dataset import read_dataset
from spec_exec.training.data.prompts import PromptEncoder
from spec_exec.training.target import TargetSetup

from tiny_models import TARGET

TEXT = "write a note : rosa"
USER = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def encoder():
    args = TrainArgs(target=TARGET, out="unused")
    return PromptEncoder(TargetSetup.of(args, default_threads=1), args)


def read(tmp_path, *lines, encoding="utf-8"):
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)), encoding)
    return read_dataset(path).prompts


@pytest.mark.parametrize(
    "line",
    [
        TEXT,
        {"prompt": TEXT, "category": "x"},
        {"turns": [TEXT, "more"]},
        {"messages": USER},
        {"messages": [*USER, {"role": "assistant", "content": "not the target's words"}]},
        {"url": "/v1/chat/completions", "body": {"model": "m", "messages": USER, "temperature": 1}},
        {"url": "/v1/messages", "body": {"model": "m", "messages": USER, "max_tokens": 5}},
        {"url": "/v1/responses", "body": {"model": "m", "input": TEXT}},
    ],
)
def test_a_message_gets_the_template(tmp_path, encoder, line):
    expected = encoder.tokenizer.apply_chat_template(USER, add_generation_prompt=True, return_dict=False)
    assert [encoder.encode(prompt) for prompt in read(tmp_path, line, line)] == [expected]


def test_a_completion_gets_none(tmp_path, encoder):
    tokens = encoder.tokenizer.encode(TEXT)
    for line in (
        {"prompt": TEXT, "output_tokens": 5},
        {"input_ids": tokens, "prompt": "other"},
        {"url": "/v1/completions", "body": {"prompt": TEXT}},
        {"url": "/v1/completions", "body": {"prompt": tokens}},
    ):
        assert [encoder.encode(prompt) for prompt in read(tmp_path, line)] == [tokens]
    assert len(read(tmp_path, {"prompt": TEXT}, encoding="utf-16")) == 1


def test_a_few_bad_lines_are_named_and_many_are_an_error(tmp_path, caplog):
    assert len(read(tmp_path, "a", {"messages": [{"role": "user", "content": 3}]}, "b")) == 2
    assert "line 2: messages.0.content" in caplog.text
    with pytest.raises(ConfigError, match="line 1: has no request"):
        read(tmp_path, {"question": "a"}, "b")
