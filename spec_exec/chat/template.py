"""A chat template that renders any conversation with nothing missing, and knows the formats of its model's replies."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from spec_exec.chat import probes, rewrites
from spec_exec.chat.call_formats import CALL_FORMATS, HERMES
from spec_exec.chat.call_syntax import CallFormat
from spec_exec.chat.conversation import Call, Conversation, Function
from spec_exec.chat.dialect import Dialect
from spec_exec.chat.format_names import call_formats_named, thought_format_named
from spec_exec.chat.markers import MarkerGuard, breaking_tokenizer
from spec_exec.chat.notices import notice_once
from spec_exec.chat.rewrites import Messages
from spec_exec.chat.thought_formats import THINK, ThoughtFormat
from spec_exec.checkpoints.tokenizer import Tokenizer, encode_text
from spec_exec.errors import ConfigError

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn reasoning on and off
_EFFORTS = ("none", "low", "medium", "high", "max")
_DOCUMENTS = [{"title": "A title", "text": "A text."}]


def stored_template(tokenizer: Tokenizer, *, for_tools: bool = False) -> str:
    """Returns the source of the model's own template, which is empty if it has none."""
    stored: Any = tokenizer.chat_template
    if not isinstance(stored, dict):
        return stored or ""
    # The model has several templates, by name.
    name = "tool_use" if for_tools and "tool_use" in stored else "default"
    return stored.get(name) or ""


class ChatTemplate:
    """A Jinja chat template, with what probes have found out about it. Any thread may use it.

    `tool_parser` and `reasoning_parser` name the formats of replies. Under `auto`, the template decides.
    Without `allow_special_tokens`, one that a user's or a tool's message spells stays text.
    """

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        tool_parser: str = "auto",
        reasoning_parser: str = "auto",
        *,
        allow_special_tokens: bool = False,
    ) -> None:
        self.prompt_tokenizer = breaking_tokenizer(tokenizer)  # the one to encode what `render` returns
        self._tokenizer = tokenizer
        self._guard = None if allow_special_tokens else MarkerGuard(tokenizer, source)
        self._spelling = probes.find_spelling(source, tokenizer.special_tokens_map)
        self._tool_parser = tool_parser
        self._reasoning_parser = reasoning_parser

    @cached_property
    def found_call_format(self) -> CallFormat | None:
        """The format of calls that is named or that the template teaches, or `None` if there is none that we know."""
        if self._tool_parser != "auto":
            candidates = call_formats_named(self._tool_parser)
            return probes.find_call_format(self._spelling, candidates) or candidates[0]
        written = probes.find_call_format(self._spelling, CALL_FORMATS)
        return written or probes.guess_call_format(self._spelling, self._tokenizer.get_added_vocab())

    @property
    def call_format(self) -> CallFormat:
        return self.found_call_format or HERMES

    @cached_property
    def thought_format(self) -> ThoughtFormat:
        if self._reasoning_parser != "auto":
            return thought_format_named(self._reasoning_parser)
        return probes.find_thought_format(self._spelling) or THINK

    @cached_property
    def shows_functions(self) -> bool:
        """Whether the template has a place for functions. If it has none, an instruction describes them."""
        return probes.shows_functions(self._spelling)

    def encode(self, conversation: Conversation) -> list[int]:
        """Returns the token ids of the prompt."""
        return encode_text(self.prompt_tokenizer, self.render(conversation), "The prompt")

    def render(self, conversation: Conversation) -> str:
        """Returns the text of the prompt, which may have the breaks of `markers.py`.

        Raises `ConfigError` if the template refuses the conversation in any form.
        """
        if not self._spelling.source:
            raise ConfigError("This model has no chat template. Use /v1/completions, or start with --chat_template.")
        if not conversation.messages:
            raise ConfigError("The conversation is empty. Send at least one message.")
        if conversation.functions and self.found_call_format is None:
            notice_once(
                "The chat template shows no format of tool calls that is known here, so calls are expected as JSON in "
                "<tool_call> tags. If the model has another format, name it with --tool_parser."
            )
        if self._guard is not None:
            conversation = self._guard.break_markers(conversation)
        inputs = self._inputs(conversation)

        refusals = []
        incomplete = []
        for dialect, messages, functions in self._attempts(conversation):
            try:
                text = dialect.render(messages, functions, inputs)
            except ConfigError as error:
                refusals.append(error)
                continue
            if dialect.shows_all(messages, functions, inputs):
                return text
            incomplete.append(text)
        if not incomplete:
            raise refusals[0]
        notice_once("The chat template leaves a message or a call out of the prompt. Try another --chat_template.")
        return incomplete[0]

    def _attempts(self, conversation: Conversation) -> Iterator[tuple[Dialect, Messages, Sequence[Function]]]:
        """Yields the forms in which a conversation may be rendered, from the template's own to the plainest.

        No probe can foresee every conversation, nor every schema that a template fails on.
        """
        for dialect in self._dialect, self._plain_dialect:
            if self.shows_functions or not conversation.functions:
                yield dialect, conversation.messages, conversation.functions
            if conversation.functions:
                description = self._describe(conversation.functions)
                yield dialect, rewrites.with_instruction(conversation.messages, description), ()
        yield self._spelling, conversation.messages, conversation.functions  # for a template that refuses the probes

    @cached_property
    def _dialect(self) -> Dialect:
        return probes.with_rewrites(self._spelling, self.call_format)

    @cached_property
    def _plain_dialect(self) -> Dialect:
        """The dialect that any template takes: texts of the user and of the assistant, in turns."""
        plain = (
            partial(rewrites.calls_as_text, self.call_format),
            rewrites.results_as_user,
            rewrites.other_roles_as_user,
            rewrites.join_same_roles,
            rewrites.user_speaks_first,
        )
        return replace(self._spelling, rewrites=plain)

    def _describe(self, functions: Sequence[Function]) -> str:
        definitions = "\n".join(json.dumps(function.definition, ensure_ascii=False) for function in functions)
        example = self.call_format.write([Call("call00000", "NAME", '{"KEY": "VALUE"}')])
        return f"You can call these functions:\n{definitions}\nTo call one, reply with:\n{example}"

    def _inputs(self, conversation: Conversation) -> dict[str, Any]:
        """Returns the template's variables, other than the messages and the functions."""
        inputs: dict[str, Any] = {}
        thinks = conversation.thinks
        effort = conversation.reasoning_effort
        if thinks is None and effort == "none":
            thinks = False
        if thinks is not None:
            inputs |= dict.fromkeys(self._thinking_switches, thinks)
            if not self._thinking_switches:
                notice_once("The chat template has no switch for reasoning, so requests cannot turn that on or off.")
        if effort is not None and self._uses_effort:
            inputs["reasoning_effort"] = effort
        elif effort not in (None, "none"):
            notice_once("The chat template has no use for a reasoning effort, so that has no effect.")

        inputs |= conversation.template_inputs
        if conversation.continues_last_message:
            inputs |= {"continue_final_message": True, "add_generation_prompt": False}
        if "chat_template" in inputs:
            raise ConfigError("chat_template_kwargs: cannot hold a chat_template.")
        if inputs.get("documents") and not probes.uses_input(self._spelling, "documents", [_DOCUMENTS]):
            raise ConfigError("documents: this model's chat template has no use for it; remove it.")
        return inputs

    @cached_property
    def _thinking_switches(self) -> list[str]:
        return [name for name in _THINKING_SWITCHES if probes.uses_input(self._spelling, name, (True, False))]

    @cached_property
    def _uses_effort(self) -> bool:
        thinking = replace(self._spelling, constants={**self._spelling.constants, "enable_thinking": True})
        return probes.uses_input(thinking, "reasoning_effort", _EFFORTS)
