"""Reads a dataset's prompts: any file that `spec-exec batch` or `spec-exec bench` reads."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from spec_exec import request_file
from spec_exec.bench import workload
from spec_exec.chat.conversation import Conversation
from spec_exec.errors import ConfigError
from spec_exec.request_file import BadLine, Line, PlainLine, RequestLine
from spec_exec.serve.chat_completions.protocol import ChatPrompt
from spec_exec.serve.messages.protocol import MessagesRequest
from spec_exec.serve.responses import items
from spec_exec.serve.responses.protocol import ResponsesRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UserText:
    """A text that becomes a user's message, or is sent as it is to a target that has no chat template."""

    text: str


Prompt: TypeAlias = UserText | Conversation | str | tuple[int, ...]  # a plain string gets no template


@dataclass(frozen=True)
class Dataset:
    """The distinct prompts of a file, and a digest of that file."""

    prompts: list[Prompt]
    digest: str


def read_dataset(path: Path) -> Dataset:
    """Reads a file. A few bad lines are left out with a warning, and many are a `ConfigError`."""
    prompts, problems = _read_as_batch(path)
    if problems:
        try:
            prompts = [_from_bench_item(item) for item in workload.from_file(path, raw=False).items]
        except ConfigError:
            if len(problems) >= len(prompts):
                raise ConfigError(problems[0]) from None
            logger.warning("%d lines of the dataset are left out. The first: %s", len(problems), problems[0])
    distinct = {repr(prompt): prompt for prompt in prompts}
    return Dataset(list(distinct.values()), hashlib.sha256(path.read_bytes()).hexdigest())


def _read_as_batch(path: Path) -> tuple[list[Prompt], list[str]]:
    """Returns the prompts of the lines that have one, and what is wrong with each of the others."""
    try:
        lines = request_file.read_request_file(path).lines
    except ConfigError as error:
        return [], [str(error)]
    prompts = []
    problems = []
    for line in lines:
        try:
            prompts.append(_from_line(line))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            problems.append(f"{path}, line {line.number}: {place:.80}: {first['msg']:.200}.")
        except ValueError as error:
            problems.append(f"{path}, line {line.number}: {error}.")
    return prompts, problems


def _from_bench_item(item: workload.Item) -> Prompt:
    return UserText(item.prompt) if item.is_chat and isinstance(item.prompt, str) else item.prompt


def _from_line(line: Line) -> Prompt:
    if isinstance(line, BadLine):
        raise ValueError(line.problem)
    if isinstance(line, RequestLine):
        return _BODY_READERS[line.url](line.body)
    assert isinstance(line, PlainLine)
    if "input_ids" in line.other_fields:
        raise ValueError("has input_ids, which needs every line to be in trtllm-bench's form")
    if isinstance(line.prompt, str):
        is_raw = "output_tokens" in line.other_fields  # as in trtllm-bench
        return line.prompt if is_raw else UserText(line.prompt)
    return _from_chat(line.other_fields | {"messages": line.prompt})


def _from_chat(body: dict[str, Any]) -> Conversation:
    """Returns a conversation up to the assistant's last turn, which the target is to write in its own words."""
    fields = {name: value for name, value in body.items() if name in ChatPrompt.model_fields}
    if fields.get("chat_template"):
        raise ValueError("has a chat_template of its own, and only the model's is used; remove it")
    conversation = ChatPrompt.model_validate(fields).conversation()
    messages = list(conversation.messages)
    while messages and messages[-1].role == "assistant" and not conversation.continues_last_message:
        messages.pop()
    if not messages:
        raise ValueError("has no message to answer")
    return replace(conversation, messages=messages)


def _from_completion(body: dict[str, Any]) -> Prompt:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
        return tuple(prompt)
    if not (isinstance(prompt, str) and prompt):
        raise ValueError("should have one prompt, as a text or as token ids")
    return prompt


def _from_messages(body: dict[str, Any]) -> Conversation:
    return MessagesRequest.model_validate({"model": "", "max_tokens": 1} | body).conversation()


def _from_responses(body: dict[str, Any]) -> Conversation:
    request = ResponsesRequest.model_validate({"model": ""} | body)
    given = [items.MessageItem(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    whole = [item for item in given if not isinstance(item, items.ItemReference)]
    if request.previous_response_id or len(whole) < len(given):
        raise ValueError("refers to a stored response; write the whole conversation out")
    return request.conversation(items.translate(whole))


_BODY_READERS: dict[str, Callable[[dict[str, Any]], Prompt]] = {
    request_file.CHAT_URL: _from_chat,
    request_file.COMPLETIONS_URL: _from_completion,
    request_file.MESSAGES_URL: _from_messages,
    request_file.RESPONSES_URL: _from_responses,
}
