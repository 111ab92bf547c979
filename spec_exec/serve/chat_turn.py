"""One turn of the assistant's, whichever API asked for it: its grammar, and the reading of its reply."""

import json

from spec_exec.chat.conversation import Conversation
from spec_exec.chat.reply_grammar import Format, ReplyGrammar
from spec_exec.chat.reply_parser import Part, ReplyParser, Start
from spec_exec.chat.template import ChatTemplate
from spec_exec.chat.thought_formats import THINK
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.errors import ConfigError
from spec_exec.executor import ExecutorResponse
from spec_exec.executor.requests.reasoning import prompt_end, thought_length
from spec_exec.samplers.grammar_limits import check_schema_size
from spec_exec.serve.encoding import Json
from spec_exec.serve.templates import Templates


class ChatTurn:
    """What a conversation and its template mean for the executor's request, and for the reply.

    `answer` is the grammar that the request sets for an answer without calls.

    With `leaves_think_in_text`, a thought between `<think>` tags is not split off. Other markers always are, since
    they are special tokens, without which the thought could not be told from the answer.
    """

    def __init__(
        self,
        templates: Templates,
        template: ChatTemplate,
        conversation: Conversation,
        prompt: list[int],
        answer: GuidedDecodingParams | None,
        *,
        leaves_think_in_text: bool = False,
    ) -> None:
        self.tokenizer = templates.tokenizer
        self.conversation = conversation
        self.functions = conversation.callable_functions
        _check_tool_choice(conversation)

        self.call_format = template.call_format
        self.thought_format = template.thought_format
        self.splits_thought = self.thought_format != THINK or not leaves_think_in_text
        self._answer = answer
        self._limits_grammar = not templates.llm_args.allow_large_grammars
        self._special_tokens = templates.special_tokens
        self._prompt_end = prompt_end(self.tokenizer, prompt)

    @property
    def start(self) -> Start:
        """Where in the reply the prompt leaves off."""
        if self.splits_thought and self.thought_format.is_opened_by(self._prompt_end):
            return "thought"
        if not self.conversation.continues_last_message:
            return "reply"
        is_thinking = self.thought_format.is_open_after(self.conversation.messages[-1].text)
        return "thought" if is_thinking and self.splits_thought else "answer"

    def guided_decoding(self) -> GuidedDecodingParams | None:
        """Returns the grammar of the whole reply. Calls need one if they are required, strict, or beside `answer`."""
        answer = self._answer
        tool_choice = self.conversation.tool_choice
        has_strict_function = any(function.strict for function in self.functions)
        if not self.functions or not (answer or tool_choice.is_required or has_strict_function):
            return answer

        if self._limits_grammar:  # the executor checks the finished grammar, but building that takes long too
            check_schema_size([function.parameters for function in self.functions])
        grammar = ReplyGrammar(self.call_format, self.functions, tool_choice)
        answer_format = None if answer is None else _as_format(answer)
        frames = self.thought_format.frames
        if frames is None:
            reply_format = grammar.plain(answer_format)
        else:
            reply_format = grammar.framed(answer_format, self.thought_format, frames, self._prompt_end)
        return GuidedDecodingParams(structural_tag={"format": reply_format})

    def request_fields(self) -> Json:
        """Returns the fields of `ExecutorRequest` that make the output a reply that the parser can read."""
        markers = []
        if self.conversation.functions:  # a call that `tool_choice` rules out stays in the text, whole
            markers += self.call_format.markers
        if self.splits_thought:
            markers += self.thought_format.markers
        all_markers = "\n".join(markers)
        shown_ids = frozenset(token_id for token_id, text in self._special_tokens.items() if text in all_markers)

        # A thought that stays in the text would break a format that was asked for.
        is_free_text = self._answer is None and not self.conversation.tool_choice.is_required
        return {
            "shown_special_ids": shown_ids,
            "starts_new_text": not self.conversation.continues_last_message,
            "thought_format": self.thought_format if self.splits_thought or is_free_text else None,
        }


class ReplyReader:
    """The reader of one sequence's responses, which turns them into the parts of a reply."""

    def __init__(self, turn: ChatTurn) -> None:
        self.num_reasoning_tokens = 0  # known once the sequence has ended
        self.call_numbers: dict[int, int] = {}  # for the index of each part that is a call, its number among the calls

        self._turn = turn
        thought_format = turn.thought_format if turn.splits_thought else None
        self._parser = ReplyParser(turn.call_format, turn.functions, thought_format, turn.start)
        self._token_ids: list[int] = []

    def feed(self, response: ExecutorResponse) -> list[Part]:
        """Returns what a response adds to each part. If only one call is allowed, further ones are left out."""
        turn = self._turn
        deltas = []
        for delta in self._parser.feed(response.text, response.is_final):
            if delta.kind == "call" and delta.index not in self.call_numbers:
                if self.call_numbers and not turn.conversation.tool_choice.allows_several:
                    continue
                self.call_numbers[delta.index] = len(self.call_numbers)
            deltas.append(delta)

        self._token_ids += response.token_ids
        if response.is_final and self._parser.has_thought:
            self.num_reasoning_tokens = thought_length(turn.tokenizer, turn.thought_format, self._token_ids)
        return deltas


def _as_format(answer: GuidedDecodingParams) -> Format:
    """Returns a request's grammar as a part of a structural tag."""
    if answer.structural_tag is not None:
        raise ConfigError("A structural_tag describes the calls itself. With tools, set tool_choice to none.")
    if answer.regex is not None:
        return {"type": "regex", "pattern": answer.regex}
    if answer.grammar is not None:
        return {"type": "grammar", "grammar": answer.grammar}
    schema = {"type": "object"} if answer.json_schema is None else answer.json_schema
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"The answer's schema is not valid JSON: {error}") from None
    return {"type": "json_schema", "json_schema": schema, "strict": answer.strict}


def _check_tool_choice(conversation: Conversation) -> None:
    """Refuses a choice that names an unknown function, or that requires a call and leaves nothing to call."""
    choice = conversation.tool_choice
    unknown_names = sorted((choice.names or frozenset()) - {function.name for function in conversation.functions})
    if unknown_names:
        raise ConfigError(f"tool_choice: asks for {unknown_names[0]!a:.130}, which is not among `tools`. Add it there.")
    if choice.is_required and not conversation.functions:
        raise ConfigError("tool_choice: asks for a tool that is not among `tools`. Add it there.")
    if choice.is_required and not conversation.callable_functions:
        raise ConfigError("tool_choice: requires a call, but allows no tool. List one, or set its mode to auto.")
