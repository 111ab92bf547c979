"""Chooses a chat request's template, and renders its messages and tools into the text of a prompt."""

import json
import re
from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError

from spec_exec import prompts
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError
from spec_exec.serve.protocol import ChatRequest, Message, text_of
from spec_exec.serve.tools import ToolSet


def check_template_syntax(template: str | None, tokenizer: "Tokenizer | None") -> None:
    """Raises `ConfigError` if the server's `--chat_template` is not valid Jinja."""
    if template is None or tokenizer is None:
        return
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template, tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"--chat_template, line {error.lineno}, is not valid Jinja: {error.message}") from None
    except Exception:  # a valid template may rightly want another conversation
        return


def choose_template(body: ChatRequest, args: ServerArgs, tokenizer: Tokenizer) -> str:
    """Returns the request's template, or else the server's, or else the model's. It is empty if there is none."""
    if body.chat_template is not None and not args.allow_request_chat_template:
        raise ConfigError("chat_template: a request may bring one only with --allow_request_chat_template.")
    if body.chat_template:
        return body.chat_template
    if args.chat_template:
        return args.chat_template

    stored: Any = tokenizer.chat_template
    if not isinstance(stored, dict):
        return stored or ""
    # The model has several templates, by name.
    if body.tools and stored.get("tool_use"):
        return str(stored["tool_use"])
    return stored.get("default") or ""


def render_prompt(body: ChatRequest, template: str, tools: ToolSet, tokenizer: Tokenizer) -> str:
    """Returns the text of the prompt. Where the template has no place for tools, a system message describes them."""
    if not template:
        raise ConfigError("This model has no chat template. Use /v1/completions, or start with --chat_template.")
    variables = _template_variables(body, template)
    messages = [_template_message(message, template, tools) for message in body.messages]
    if body.tools:
        if _mentions(template, "tools"):
            variables["tools"] = tools.definitions
        elif messages:
            messages = _with_system_text(messages, tools.instructions())
    return prompts.apply_template(messages, tokenizer, template, variables)


def _template_variables(body: ChatRequest, template: str) -> dict[str, Any]:
    """Returns the template's inputs, other than the messages and the tools."""
    variables: dict[str, Any] = {"add_generation_prompt": body.add_generation_prompt}
    variables.update(body.chat_template_kwargs or {})
    if "chat_template" in variables:
        raise ConfigError("chat_template_kwargs: cannot hold a chat_template.")

    optional_inputs = {"documents": body.documents, "reasoning_effort": body.reasoning_effort}
    for name, value in optional_inputs.items():
        if not value:
            continue
        if not _mentions(template, name):
            raise ConfigError(f"{name}: this model's chat template has no use for it; remove it.")
        variables[name] = value
    return variables


def _template_message(message: Message, template: str, tools: ToolSet) -> dict[str, Any]:
    """Returns a message as templates take it: its content as one text, and each call's arguments as an object."""
    fields = message.model_dump(exclude_none=True)
    fields["content"] = text_of(message.content, separator="\n")
    if message.role == "developer" and not _mentions(template, "developer"):
        fields["role"] = "system"

    calls = fields.pop("tool_calls", [])
    if not calls:
        return fields
    functions = [call["function"] for call in calls]
    for function in functions:
        with suppress(ValueError, RecursionError):  # arguments that are not JSON stay a string
            function["arguments"] = json.loads(function["arguments"])

    if _mentions(template, "tool_calls"):
        fields["tool_calls"] = calls
    else:
        # The template would drop the calls, so they go into the content, as the model would have written them.
        lines = [tools.format_call(function["name"], function["arguments"]) for function in functions]
        if fields["content"]:
            lines.insert(0, fields["content"])
        fields["content"] = "\n".join(lines)
    return fields


def _with_system_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Returns the messages with `text` at the end of the opening system message, which is added if there is none."""
    if messages[0]["role"] == "system":
        text = f"{messages[0]['content']}\n\n{text}".lstrip()
        messages = messages[1:]
    return [{"role": "system", "content": text}, *messages]


def _mentions(template: str, name: str) -> bool:
    """Returns whether the template's source has this word, which is taken to mean that it handles such an input."""
    return re.search(rf"\b{name}\b", template) is not None
