"""The handler of `POST /v1/chat/completions`: its prompt, and its choices with their reasoning and tool calls."""

import uuid
from dataclasses import dataclass, field

from spec_exec.errors import ConfigError
from spec_exec.executor import ExecutorResponse
from spec_exec.executor.requests.reasoning import THINK_END, THINK_START, opens_a_thought, thought_length
from spec_exec.serve.chat_template import choose_template, render_prompt
from spec_exec.serve.encoding import Json
from spec_exec.serve.handler import GenerationHandler
from spec_exec.serve.protocol import ChatRequest, text_of
from spec_exec.serve.reasoning_parser import ReasoningParser
from spec_exec.serve.sampling import shared_sampling_fields
from spec_exec.serve.service import Service
from spec_exec.serve.tool_parsers import CALL_START, Call, ToolParser
from spec_exec.serve.tools import ToolSet


@dataclass
class _ChoiceState:
    """What one choice carries from one response to the next."""

    reasoning_parser: ReasoningParser | None
    tool_parser: ToolParser | None
    unsent_echo: str  # the text that `echo` puts before the first content
    num_calls: int = 0  # the tool calls sent so far
    token_ids: list[int] = field(default_factory=list)  # kept only to count the reasoning tokens


class ChatHandler(GenerationHandler[ChatRequest]):
    """The handler of one chat request, which has a single prompt."""

    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body, num_prompts=1)
        if self.tokenizer is None:
            raise ConfigError("Chat needs a tokenizer. Use /v1/completions, or unset skip_tokenizer_init.")
        self._tokenizer = self.tokenizer  # the same, but typed as present
        self._template = choose_template(body, service.args, self._tokenizer)
        self._tools = ToolSet(body, self._tokenizer, self._template, service.args.tool_parser)
        self._parses_reasoning = service.executor.args.reasoning_parser is not None

        self._choice_states: dict[int, _ChoiceState] = {}  # by choice index
        self._num_reasoning_tokens = 0  # of the choices that have finished

    def encode_prompts(self) -> list[list[int]]:
        body = self.body
        if body.prompt_token_ids is not None:
            return [body.prompt_token_ids]
        text = render_prompt(body, self._template, self._tools, self._tokenizer)
        return [self.tokenize(text, body.add_special_tokens)]

    def sampling_fields(self) -> Json:
        body = self.body
        num_top_logprobs = body.top_logprobs or 0
        fields = shared_sampling_fields(body, self.service)
        fields["guided_decoding"] = self._tools.guided_decoding(fields["guided_decoding"])
        fields["max_tokens"] = body.max_completion_tokens or body.max_tokens
        fields["logprobs"] = num_top_logprobs if body.logprobs else None
        if self._parsers_need_special_tokens():
            fields["skip_special_tokens"] = False
        return fields

    def opening_choices(self) -> list[Json]:
        return [
            {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            for index in range(self.body.n)
        ]

    def choice_fields(self, choice_index: int, response: ExecutorResponse) -> Json:
        body = self.body
        if choice_index not in self._choice_states:
            self._choice_states[choice_index] = self._new_choice_state()
        state = self._choice_states[choice_index]

        choice: Json = {}
        delta = self._parse_delta(state, response)
        if body.stream:
            choice["delta"] = delta
        else:
            empty_content = None if "tool_calls" in delta else ""
            choice["message"] = {"role": "assistant", "content": empty_content, **delta}

        formatter = self.service.logprob_formatter
        choice["logprobs"] = None
        if response.logprobs is not None:
            choice["logprobs"] = formatter.for_chat(response.token_ids, response.logprobs, top_k=body.top_logprobs or 0)
        if response.prompt_logprobs:
            choice["prompt_logprobs"] = formatter.for_prompt(response.prompt_logprobs)

        if state.num_calls > 0 and response.finish_reason == "stop" and not self._tools.names_a_function:
            choice["finish_reason"] = "tool_calls"
        self._count_reasoning_tokens(state, response)
        return choice

    def completion_tokens_details(self) -> Json:
        return {"reasoning_tokens": self._num_reasoning_tokens}

    def _parsers_need_special_tokens(self) -> bool:
        """Returns whether a marker that a parser looks for is a special token, which detokenising would hide."""
        markers = set()
        if self.body.tools:
            markers.add(CALL_START)
        if self._parses_reasoning:
            markers.update([THINK_START, THINK_END])
        added_tokens = self._tokenizer.added_tokens_decoder.values()
        return any(token.special and token.content in markers for token in added_tokens)

    def _new_choice_state(self) -> _ChoiceState:
        reasoning_parser = None
        if self._parses_reasoning:
            reasoning_parser = ReasoningParser(opens_a_thought(self._tokenizer, self.prompt_token_ids[0]))
        echo = ""
        if self.body.echo:
            echo = text_of(self.body.messages[-1].content, separator="\n")
        return _ChoiceState(reasoning_parser, self._tools.new_parser(), unsent_echo=echo)

    def _parse_delta(self, state: _ChoiceState, response: ExecutorResponse) -> Json:
        """Splits a response's text into `content`, `reasoning_content` and `tool_calls`, less those that are empty."""
        content = response.text
        reasoning = ""
        if state.reasoning_parser is not None:
            reasoning, content = state.reasoning_parser.feed(content, response.is_final)

        tool_calls = []
        if state.tool_parser is not None:
            parsed = state.tool_parser.feed(content, response.is_final)
            content = parsed.content
            for call in parsed.calls:
                if state.num_calls == 0 or self.body.parallel_tool_calls:
                    tool_calls.append(self._tool_call(call, call_index=state.num_calls))
                    state.num_calls += 1

        content = state.unsent_echo + content
        state.unsent_echo = ""
        parts = {"content": content, "reasoning_content": reasoning, "tool_calls": tool_calls}
        return {name: part for name, part in parts.items() if part}

    def _tool_call(self, call: Call, call_index: int) -> Json:
        """Returns an entry of `tool_calls`."""
        entry: Json = {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        if self.body.stream:
            entry["index"] = call_index
        return entry

    def _count_reasoning_tokens(self, state: _ChoiceState, response: ExecutorResponse) -> None:
        """Collects a choice's tokens and, at its end, adds those of its thought to the usage."""
        if state.reasoning_parser is None:
            return
        state.token_ids += response.token_ids
        if response.is_final and state.reasoning_parser.has_thought:
            self._num_reasoning_tokens += thought_length(self._tokenizer, state.token_ids)
