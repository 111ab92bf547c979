"""`POST /v1/chat/completions`."""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from spec_exec import prompts
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.sampling_params import GuidedDecodingParams
from spec_exec.errors import ConfigError
from spec_exec.executor import ExecutorResponse
from spec_exec.executor.requests.reasoning import THINK_END, THINK_START, opens_a_thought, thought_length
from spec_exec.serve.handler import GenerationHandler, Json
from spec_exec.serve.parsers import CALL_START, Parsed, ReasoningParser, ToolParser
from spec_exec.serve.protocol import ChatRequest, Message, text_of
from spec_exec.serve.service import Service
from spec_exec.serve.tools import Tools


@dataclass
class _Reply:
    """One choice, as far as it has come."""

    reasoning: ReasoningParser | None
    tools: ToolParser | None
    echo: str
    num_calls: int = 0
    tokens: list[int] = field(default_factory=list)


class ChatHandler(GenerationHandler[ChatRequest]):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body)
        if self.tokenizer is None:
            raise ConfigError("Chat needs a tokenizer. Use /v1/completions, or unset skip_tokenizer_init.")
        if body.chat_template is not None and not service.args.allow_request_chat_template:
            raise ConfigError("chat_template: a request may bring one only with --allow_request_chat_template.")
        self._tokenizer = self.tokenizer
        self._template = (
            body.chat_template or service.args.chat_template or _own_template(self._tokenizer, bool(body.tools))
        )
        self._tools = Tools(body, self._tokenizer, self._template, service.args.tool_parser)
        self._reasons = service.executor.args.reasoning_parser is not None
        self._replies: dict[int, _Reply] = {}
        self._reasoning_tokens = 0

    def prepare(self) -> tuple[list[list[int]], Json]:
        body = self.body
        markers = [CALL_START] * bool(body.tools) + [THINK_START, THINK_END] * self._reasons
        hidden = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        own = {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs or 0 if body.logprobs else None,
            "skip_special_tokens": body.skip_special_tokens and hidden.isdisjoint(markers),  # the parsers need them
        }
        return [self._render() if body.prompt_token_ids is None else body.prompt_token_ids], own

    def guide(self, asked: GuidedDecodingParams | None) -> GuidedDecodingParams | None:
        return self._tools.guide(asked)

    def opening_choices(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index} | opening for index in range(self.body.n)]

    def choice(self, index: int, response: ExecutorResponse) -> Json:
        body = self.body
        reply = self._reply(index)
        is_last = response.is_final
        reasoning, answer = reply.reasoning.feed(response.text, is_last) if reply.reasoning else ("", response.text)
        parsed = reply.tools.feed(answer, is_last) if reply.tools else Parsed(answer)
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            | ({"index": number} if body.stream else {})
            for number, call in enumerate(parsed.calls, reply.num_calls)
            if number == 0 or body.parallel_tool_calls
        ]
        content, reply.echo, reply.num_calls = reply.echo + parsed.content, "", reply.num_calls + len(calls)
        parts = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
        message = {key: value for key, value in parts.items() if value}
        whole = {"role": "assistant", "content": None if calls else ""}
        choice: Json = {"delta": message} if body.stream else {"message": whole | message}

        writer = self.service.logprobs
        entries = response.logprobs
        choice["logprobs"] = (
            None if entries is None else writer.for_chat(response.token_ids, entries, body.top_logprobs or 0)
        )
        if response.prompt_logprobs:
            choice["prompt_logprobs"] = writer.for_prompt(response.prompt_logprobs)
        if reply.num_calls and response.finish_reason == "stop" and not self._tools.is_named:
            choice["finish_reason"] = "tool_calls"
        if reply.reasoning is not None:
            reply.tokens += response.token_ids
            if is_last and reply.reasoning.has_thought:
                self._reasoning_tokens += thought_length(self._tokenizer, reply.tokens)
        return choice

    def completion_details(self) -> Json:
        return {"reasoning_tokens": self._reasoning_tokens}

    def _reply(self, index: int) -> _Reply:
        if index not in self._replies:
            is_open = self._reasons and opens_a_thought(self._tokenizer, self.prompts[0])
            echo = text_of(self.body.messages[-1].content, "\n") if self.body.echo else ""
            self._replies[index] = _Reply(
                ReasoningParser(is_open) if self._reasons else None, self._tools.parser(), echo
            )
        return self._replies[index]

    def _render(self) -> list[int]:
        body = self.body
        template = self._template
        if not template:
            raise ConfigError("This model has no chat template. Use /v1/completions, or start with --chat_template.")
        variables = dict(body.chat_template_kwargs or {})
        if "chat_template" in variables:
            raise ConfigError("chat_template_kwargs: cannot hold a chat_template.")
        for name, value in {"documents": body.documents, "reasoning_effort": body.reasoning_effort}.items():
            if value and not _mentions(template, name):
                raise ConfigError(f"{name}: this model's chat template has no use for it; remove it.")
            variables |= {name: value} if value else {}

        messages = [self._for_template(message, template) for message in body.messages]
        if body.tools and _mentions(template, "tools"):
            variables["tools"] = self._tools.offered
        elif body.tools and messages:
            system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": f"{system}\n\n{self._tools.instructions()}".lstrip()})
        variables = {"add_generation_prompt": body.add_generation_prompt} | variables
        return self.encode(
            prompts.apply_template(messages, self._tokenizer, template, variables), body.add_special_tokens
        )

    def _for_template(self, message: Message, template: str) -> dict[str, Any]:
        """Templates take text content, and a call's arguments as an object."""
        fields = message.model_dump(exclude_none=True) | {"content": text_of(message.content, "\n")}
        if message.role == "developer" and not _mentions(template, "developer"):
            fields["role"] = "system"
        calls: Any = fields.pop("tool_calls", [])
        for call in calls:
            with suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if calls and _mentions(template, "tool_calls"):
            return fields | {"tool_calls": calls}
        spelt = [self._tools.spell(**call["function"]) for call in calls]
        return fields | {"content": "\n".join(filter(None, [fields["content"], *spelt]))}


def _own_template(tokenizer: Tokenizer, has_tools: bool) -> str:
    stored: Any = tokenizer.chat_template
    if isinstance(stored, dict):  # several, by name
        stored = (has_tools and stored.get("tool_use")) or stored.get("default")
    return stored or ""


def _mentions(template: str, name: str) -> bool:
    return re.search(rf"\b{name}\b", template) is not None
