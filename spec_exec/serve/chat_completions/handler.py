"""The handler of `POST /v1/chat/completions`: its choices, with their reasoning and their tool calls."""

import uuid
from functools import cached_property

from spec_exec.chat.reply_parser import Part
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.body import text_of
from spec_exec.serve.chat_completions.protocol import ChatRequest, NamedTool
from spec_exec.serve.chat_turn import ChatTurn, ReplyReader
from spec_exec.serve.choices_handler import ChoicesHandler
from spec_exec.serve.encoding import EncodedText, Json
from spec_exec.serve.sampling import shared_sampling_fields
from spec_exec.serve.service import Service


class ChatHandler(ChoicesHandler[ChatRequest]):
    """The handler of one chat request, which has a single prompt."""

    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    _turn: ChatTurn  # set by `encode_prompts`

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body, num_prompts=1)
        self._readers: dict[int, ReplyReader] = {}  # by choice index
        self._owes_prompt_ids = body.return_token_ids

    def encode_prompts(self) -> list[list[int]]:
        body = self.body
        templates = self.service.templates
        conversation = body.conversation()
        template = templates.choose(conversation, body.chat_template)
        prompt = body.prompt_token_ids
        if prompt is None:
            prompt = self.tokenize(template.render(conversation), body.add_special_tokens, template)
        has_no_parser = self.service.executor.args.reasoning_parser is None
        self._turn = ChatTurn(
            templates, template, conversation, prompt, body.answer_grammar(), leaves_think_in_text=has_no_parser
        )
        return [prompt]

    def sampling_fields(self) -> Json:
        body = self.body
        num_top_logprobs = body.top_logprobs or 0
        fields = shared_sampling_fields(body, self.service)
        fields["guided_decoding"] = self._turn.guided_decoding()
        fields["max_tokens"] = body.max_completion_tokens or body.max_tokens
        fields["logprobs"] = num_top_logprobs if body.logprobs else None
        return fields

    def request_fields(self) -> Json:
        return self._turn.request_fields()

    def opening_choices(self) -> list[Json]:
        return [
            {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            for index in range(self.body.n)
        ]

    def envelope_fields(self) -> Json:
        if not self._owes_prompt_ids:
            return {}
        self._owes_prompt_ids = False
        return {"prompt_token_ids": self.encoded_prompt_ids(0)}

    def choice_fields(self, choice_index: int, response: ExecutorResponse) -> Json:
        body = self.body
        is_first = choice_index not in self._readers
        if is_first:
            self._readers[choice_index] = ReplyReader(self._turn)
        reader = self._readers[choice_index]

        choice: Json = {}
        delta = self._delta(reader, response)
        if is_first and self._echo is not None:
            delta["content"] = self._echo + EncodedText.of(delta.get("content", ""))
        if body.stream:
            choice["delta"] = delta
        else:
            empty_content = None if "tool_calls" in delta else ""
            choice["message"] = {"role": "assistant", "content": empty_content, **delta}

        formatter = self.service.logprob_formatter
        choice["logprobs"] = None
        if response.logprobs is not None:
            choice["logprobs"] = formatter.for_chat(response.token_ids, response.logprobs, top_k=body.top_logprobs or 0)

        # As at OpenAI, a call that the request has named ends with "stop".
        if reader.call_numbers and response.finish_reason == "stop" and not isinstance(body.tool_choice, NamedTool):
            choice["finish_reason"] = "tool_calls"
        return choice

    def completion_tokens_details(self) -> Json:
        return {"reasoning_tokens": sum(reader.num_reasoning_tokens for reader in self._readers.values())}

    @cached_property
    def _echo(self) -> EncodedText | None:
        """The text with which `echo` starts every choice, if there is any."""
        text = text_of(self.body.messages[-1].content, separator="\n") if self.body.echo else ""
        return EncodedText.of(text) if text else None

    def _delta(self, reader: ReplyReader, response: ExecutorResponse) -> Json:
        """Splits a response's text into `content`, `reasoning_content` and `tool_calls`, less those that are empty."""
        num_begun_calls = len(reader.call_numbers)
        parts = reader.feed(response)
        tool_calls = []
        for part in parts:
            if part.kind == "call":
                number = reader.call_numbers[part.index]
                tool_calls.append(self._tool_call(part, number, is_new=number >= num_begun_calls))
        fields = {
            "content": "".join(part.text for part in parts if part.kind == "text"),
            "reasoning_content": "".join(part.text for part in parts if part.kind == "thought"),
            "tool_calls": tool_calls,
        }
        return {name: value for name, value in fields.items() if value}

    def _tool_call(self, part: Part, number: int, *, is_new: bool) -> Json:
        """Returns an entry of `tool_calls`. In a stream, the later entries of a call only add to its arguments."""
        entry: Json = {"function": {"arguments": part.text}}
        if is_new:
            function = {"name": part.name, "arguments": part.text}
            entry = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        if self.body.stream:
            entry["index"] = number
        return entry
