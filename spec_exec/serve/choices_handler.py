"""The replies of completions and chat completions: a list of choices, whole or in chunks, and the usage."""

import asyncio
import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import ClassVar, TypeVar

from starlette.responses import Response

from spec_exec.errors import SpecExecError
from spec_exec.executor import ExecutorResponse
from spec_exec.outputs import keep_best
from spec_exec.samplers.logprobs import TokenLogprobs
from spec_exec.serve.encoding import (
    EncodedArray,
    Json,
    event_pieces,
    json_pieces,
    packets,
    response_of_pieces,
    server_sent_event,
)
from spec_exec.serve.handler import GenerationHandler, speculation_fields
from spec_exec.serve.protocol import ChoicesRequest
from spec_exec.serve.response_queue import ResponseQueue
from spec_exec.serve.service import Service

BodyT = TypeVar("BodyT", bound=ChoicesRequest)

_END_OF_STREAM = "data: [DONE]\n\n"
_MAX_QUICK_VALUES = 2000  # so many tokens and logprobs are written in a few milliseconds


class ChoicesHandler(GenerationHandler[BodyT]):
    """A handler whose reply is a list of choices.

    A whole reply's choice is built as a stream of one response, by the same code, so that the two cannot differ.

    Sequences are numbered prompt by prompt: sample `s` of prompt `p` has the index `p * num_samples + s`.
    """

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]  # the `object` field of a whole reply
    chunk_object: ClassVar[str]  # the `object` field of a streamed chunk

    def __init__(self, service: Service, body: BodyT, num_prompts: int) -> None:
        self._num_samples = max(body.n, body.best_of or 1)  # of each prompt
        super().__init__(service, body, num_sequences=num_prompts * self._num_samples)
        self._reply_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._latest_responses: dict[int, ExecutorResponse] = {}  # by sequence index
        self._begun_choices: set[int] = set()
        self._num_streamed_chars = Counter[int]()  # by sequence index
        # What the choices of a prompt repeat is encoded once. Both are by prompt index.
        self._encoded_prompt_ids: dict[int, EncodedArray] = {}
        self._encoded_prompt_logprobs: dict[int, EncodedArray] = {}

    # What each route supplies.

    @abstractmethod
    def choice_fields(self, choice_index: int, response: ExecutorResponse) -> Json:
        """Returns the route's own fields of a choice, for what is new in `response`. They outrank the shared ones."""

    def opening_choices(self) -> list[Json]:
        """Returns the choices that a stream sends, one to a chunk, before any token."""
        return []

    def envelope_fields(self) -> Json:
        """Returns the route's own top-level fields, of the whole reply or of the next chunk."""
        return {}

    def num_completion_tokens(self, response: ExecutorResponse) -> int:
        """Returns how many tokens of a sequence count in the usage, given its latest response."""
        return response.num_output_tokens

    def completion_tokens_details(self) -> Json:
        """Returns the route's own entries of the usage's `completion_tokens_details`."""
        return {}

    # The way out.

    async def whole_reply(self, finals: list[ExecutorResponse]) -> Response:
        return response_of_pieces(await self._write(partial(self._whole_reply, finals), finals))

    async def _write(self, write: Callable[[], list[str]], responses: Sequence[ExecutorResponse]) -> list[str]:
        """Returns the pieces that `write` makes of some responses. If that may be slow, it runs on a thread."""
        num_values = 0
        for response in responses:
            num_values += len(response.token_ids) + sum(map(len, response.logprobs or ()))
        repeats_prompt = self.body.echo or self.body.return_token_ids or self.body.prompt_logprobs is not None
        begins_choice = len(self._begun_choices) < self._num_sequences
        if num_values > _MAX_QUICK_VALUES or (repeats_prompt and begins_choice):
            return await asyncio.to_thread(write)
        return write()

    def _whole_reply(self, finals: list[ExecutorResponse]) -> list[str]:
        """Returns the JSON reply, given each sequence's final response. Each prompt keeps its `n` best samples."""
        self._latest_responses = dict(enumerate(finals))
        kept = []
        for start in range(0, len(finals), self._num_samples):
            samples = finals[start : start + self._num_samples]
            kept += keep_best(samples, self.body.n)
        choices = [self._choice(choice_index, final) for choice_index, final in enumerate(kept)]
        return json_pieces(self._envelope(self.reply_object, choices, usage=self._usage()))

    async def stream_events(self, responses: ResponseQueue) -> AsyncIterator[str]:
        """Yields a server-sent event for each response. A stream drops no sample, so a sequence is a choice."""
        options = self.body.stream_options
        ends_with_usage = options is not None and options.include_usage
        always_has_usage = options is not None and options.include_usage and options.continuous_usage_stats

        for choice in self.opening_choices():
            yield "".join(self._chunk([choice], with_usage=always_has_usage))
        try:
            async for sequence_index, response in responses:
                write = partial(self._response_chunk, sequence_index, response, with_usage=always_has_usage)
                async for packet in packets(await self._write(write, [response])):
                    yield packet
            if ends_with_usage:
                yield "".join(self._chunk([], with_usage=True))
        except SpecExecError as error:  # the status has gone out, so the error becomes an event
            yield server_sent_event(self.exchange.fail(error).body)
        yield _END_OF_STREAM

    def encoded_prompt_ids(self, prompt_index: int) -> EncodedArray:
        if prompt_index not in self._encoded_prompt_ids:
            self._encoded_prompt_ids[prompt_index] = EncodedArray.of(self.prompt_token_ids[prompt_index])
        return self._encoded_prompt_ids[prompt_index]

    def _prompt_logprobs(self, prompt_index: int, entries: Sequence[TokenLogprobs]) -> EncodedArray:
        if prompt_index not in self._encoded_prompt_logprobs:
            self._encoded_prompt_logprobs[prompt_index] = self.service.logprob_formatter.for_prompt(entries)
        return self._encoded_prompt_logprobs[prompt_index]

    def _response_chunk(self, sequence_index: int, response: ExecutorResponse, *, with_usage: bool) -> list[str]:
        choice = self._choice(sequence_index, response)
        if self.body.return_token_ids:
            choice |= self._accepted_drafts(sequence_index, response)
        self._latest_responses[sequence_index] = response
        return self._chunk([choice], with_usage=with_usage)

    def _accepted_drafts(self, sequence_index: int, response: ExecutorResponse) -> Json:
        """Returns how many of a chunk's first tokens, and of its first characters, were accepted drafts."""
        previous = self._latest_responses.get(sequence_index)
        num_earlier = previous.speculative_decoding.total_accepted_draft_tokens if previous else 0
        text_start = self._num_streamed_chars[sequence_index]
        self._num_streamed_chars[sequence_index] += len(response.text)
        drafts_end = max((end for _, end in response.draft_spans), default=text_start)
        return {
            "num_accepted_drafts": response.speculative_decoding.total_accepted_draft_tokens - num_earlier,
            "accepted_text_length": drafts_end - text_start,
        }

    def _chunk(self, choices: list[Json], *, with_usage: bool) -> list[str]:
        usage = self._usage() if with_usage else None
        return event_pieces(self._envelope(self.chunk_object, choices, usage))

    def _envelope(self, object_name: str, choices: list[Json], usage: Json | None) -> Json:
        """Returns the top-level JSON object of a whole reply or of a chunk."""
        return {
            "id": self._reply_id,
            "created": self._created,
            "model": self.body.model,
            "object": object_name,
            "choices": choices,
            "usage": usage,
            **self.envelope_fields(),
        }

    def _choice(self, choice_index: int, response: ExecutorResponse) -> Json:
        self.exchange.check_client()
        prompt_index = choice_index // self.body.n
        choice: Json = {
            "index": choice_index,
            "finish_reason": response.finish_reason,
            "stop_reason": response.stop_reason,
            "avg_decoded_tokens_per_iter": response.num_output_tokens / (response.decoding_iter or 1),
        }
        if response.is_final:
            choice["speculative_decoding"] = speculation_fields(response.speculative_decoding)
        if self.body.return_token_ids:
            choice["token_ids"] = response.token_ids
            if choice_index not in self._begun_choices:
                choice["prompt_token_ids"] = self.encoded_prompt_ids(prompt_index)
        if self.body.prompt_logprobs is not None and response.prompt_logprobs:
            choice["prompt_logprobs"] = self._prompt_logprobs(prompt_index, response.prompt_logprobs)
        self._begun_choices.add(choice_index)
        return choice | self.choice_fields(choice_index, response)

    def _usage(self) -> Json:
        """Returns the token counts so far.

        A prompt counts once, however many samples it has. Samples that `best_of` dropped count too.
        """
        prompt_tokens = self.num_prompt_tokens
        cached_tokens = 0
        completion_tokens = 0
        accepted_prediction_tokens = 0
        rejected_prediction_tokens = 0
        for sequence_index, response in self._latest_responses.items():
            is_first_sample = sequence_index % self._num_samples == 0
            if is_first_sample:
                cached_tokens += response.cached_tokens
            completion_tokens += self.num_completion_tokens(response)
            accepted_prediction_tokens += response.speculative_decoding.accepted_prediction_tokens
            rejected_prediction_tokens += response.speculative_decoding.rejected_prediction_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted_prediction_tokens,
                "rejected_prediction_tokens": rejected_prediction_tokens,
                **self.completion_tokens_details(),
            },
        }
