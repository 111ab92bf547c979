"""The replies of the Responses and Messages APIs: one sequence, shown as parts that each open, grow and close."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator
from dataclasses import replace

from starlette.responses import Response

from spec_exec.chat.conversation import Conversation
from spec_exec.chat.reply_parser import Part
from spec_exec.errors import SpecExecError
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.chat_turn import ChatTurn, ReplyReader
from spec_exec.serve.encoding import AsciiJsonResponse, Json, named_event
from spec_exec.serve.errors import HttpError
from spec_exec.serve.handler import BodyT, GenerationHandler
from spec_exec.serve.response_queue import ResponseQueue
from spec_exec.serve.sampling import shared_sampling_fields
from spec_exec.serve.service import Service


class PartsHandler(GenerationHandler[BodyT]):
    """A handler whose reply is a list of thoughts, texts and calls. Each is closed before the next one opens."""

    _turn: ChatTurn  # these two are set by `encode_prompts`
    reader: ReplyReader

    def __init__(self, service: Service, body: BodyT) -> None:
        super().__init__(service, body, num_sequences=1)
        self.parts: list[Part] = []  # the reply so far; a part's `index` is its place here
        self._reader_index = -1  # the last part's index as the reader counts, which skips the calls that it leaves out

    # What each API supplies.

    @abstractmethod
    def conversation(self) -> Conversation:
        """Returns the body's conversation. This runs on a worker thread."""

    @abstractmethod
    def finish(self, final: ExecutorResponse) -> Json:
        """Returns the whole reply, once `parts` is complete."""

    @abstractmethod
    def opening_events(self, first: ExecutorResponse) -> list[Json]: ...

    @abstractmethod
    def part_opening_events(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def part_delta_event(self, part: Part, text: str) -> Json: ...

    @abstractmethod
    def part_closing_events(self, part: Part, *, is_cut_short: bool) -> list[Json]: ...

    @abstractmethod
    def closing_events(self, reply: Json) -> list[Json]: ...

    @abstractmethod
    def error_event(self, error: HttpError) -> Json: ...

    def encode_event(self, event: Json) -> str:
        return named_event(event)

    # The way in.

    def encode_prompts(self) -> list[list[int]]:
        templates = self.service.templates
        conversation = self.conversation()
        template = templates.choose(conversation)
        prompt = self.tokenize(template.render(conversation), add_special_tokens=False, template=template)
        self._turn = ChatTurn(templates, template, conversation, prompt, self.body.answer_grammar())
        self.reader = ReplyReader(self._turn)
        return [prompt]

    def sampling_fields(self) -> Json:
        fields = shared_sampling_fields(self.body, self.service)
        fields["guided_decoding"] = self._turn.guided_decoding()
        return fields

    def request_fields(self) -> Json:
        return self._turn.request_fields()

    # The way out.

    async def whole_reply(self, finals: list[ExecutorResponse]) -> Response:
        (final,) = finals
        self._read(final)
        return AsciiJsonResponse(self.finish(final))

    async def stream_events(self, responses: ResponseQueue) -> AsyncIterator[str]:
        is_first = True
        try:
            async for _, response in responses:
                # The opening waits for the first response, which tells how much of the prompt was cached.
                events = self.opening_events(response) if is_first else []
                is_first = False
                events += self._read(response)
                if response.is_final:
                    events += self.closing_events(self.finish(response))
                if events:
                    yield "".join(map(self.encode_event, events))
                await asyncio.sleep(0)  # a backlog must not keep the event loop from other clients
        except SpecExecError as error:
            yield self.encode_event(self.error_event(self.exchange.fail(error)))

    def _read(self, response: ExecutorResponse) -> list[Json]:
        """Adds a response's text to `parts`, and returns the events that tell of that."""
        events = []
        for delta in self.reader.feed(response):
            if delta.index != self._reader_index:
                events += self._close_last_part(is_cut_short=False)
                self._reader_index = delta.index
                self.parts.append(replace(delta, index=len(self.parts), text=""))
                events += self.part_opening_events(self.parts[-1])
            if delta.text:
                self.parts[-1].text += delta.text
                events.append(self.part_delta_event(self.parts[-1], delta.text))
        if response.is_final:
            events += self._close_last_part(is_cut_short=response.finish_reason != "stop")
        return events

    def _close_last_part(self, *, is_cut_short: bool) -> list[Json]:
        return self.part_closing_events(self.parts[-1], is_cut_short=is_cut_short) if self.parts else []
