"""The path of a request for text: from its body into the executor, and from the responses to JSON or events."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from typing import ClassVar, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from spec_exec import prompts
from spec_exec.checkpoints.tokenizer import encode_text, shorten
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.executor import ExecutorResponse, SpeculativeDecodingStats
from spec_exec.outputs import check_streamable, keep_best
from spec_exec.serve.encoding import AsciiJsonResponse, Json, server_sent_event
from spec_exec.serve.errors import HttpError
from spec_exec.serve.protocol import GenerationRequest
from spec_exec.serve.response_queue import ResponseQueue
from spec_exec.serve.sampling import check_limits
from spec_exec.serve.service import Service

BodyT = TypeVar("BodyT", bound=GenerationRequest)

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that proxies hold no event back
_END_OF_STREAM = "data: [DONE]\n\n"


class GenerationHandler(ABC, Generic[BodyT]):
    """The handler of one HTTP request to a generating route. It lives until the reply is complete.

    A subclass for each route supplies the prompts and the route's own fields. A whole reply's choice is built as a
    stream of one response, by the same code, so that the two cannot differ.

    Sequences are numbered prompt by prompt: sample `s` of prompt `p` has the index `p * num_samples + s`.
    """

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]  # the `object` field of a whole reply
    chunk_object: ClassVar[str]  # the `object` field of a streamed chunk

    def __init__(self, service: Service, body: BodyT, num_prompts: int) -> None:
        self.service = service
        self.body = body
        self.tokenizer = service.executor.tokenizer
        self.prompt_token_ids: list[list[int]] = []  # for each prompt, after truncation; set by `_enqueue`

        self._num_prompts = num_prompts
        self._num_samples = max(body.n, body.best_of or 1)  # of each prompt
        self._reply_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._latest_responses: dict[int, ExecutorResponse] = {}  # by sequence index

    async def handle(self, http_request: Request) -> Response:
        """Runs the request, and returns its whole reply or the start of its stream. This runs on the event loop.

        Everything that can be refused is refused before the status goes out.
        """
        loop = asyncio.get_running_loop()
        pool = self.service.worker_pool(http_request.state.body_bytes)
        with self.service.admit(self._num_prompts * self._num_samples) as responses:
            request_ids = await loop.run_in_executor(pool, self._enqueue, responses.listeners())
        responses.cancel_when_abandoned(request_ids, http_request.receive)

        if self.body.stream:
            events = self._stream_events(responses)
            return StreamingResponse(events, media_type="text/event-stream", headers=_STREAM_HEADERS)

        finals = await responses.final_responses()
        if any(final.logprobs or final.prompt_logprobs for final in finals):
            return await asyncio.to_thread(self._whole_reply, finals)  # logprobs are slow to format
        return self._whole_reply(finals)

    # What each route supplies.

    @abstractmethod
    def encode_prompts(self) -> list[list[int]]:
        """Returns the token ids of each prompt. This runs on a worker thread."""

    @abstractmethod
    def sampling_fields(self) -> Json:
        """Returns the arguments of `SamplingParams`. This runs on a worker thread."""

    @abstractmethod
    def choice_fields(self, choice_index: int, response: ExecutorResponse) -> Json:
        """Returns the route's own fields of a choice, for what is new in `response`. They outrank the shared ones."""

    def opening_choices(self) -> list[Json]:
        """Returns the choices that a stream sends, one to a chunk, before any token."""
        return []

    def num_completion_tokens(self, response: ExecutorResponse) -> int:
        """Returns how many tokens of a sequence count in the usage, given its latest response."""
        return response.num_output_tokens

    def completion_tokens_details(self) -> Json:
        """Returns the route's own entries of the usage's `completion_tokens_details`."""
        return {}

    # The way in. All of this may be slow, so it runs on a worker thread.

    def _enqueue(self, listeners: Sequence[Callable[[ExecutorResponse], None]]) -> list[int]:
        """Turns the body into one `ExecutorRequest` for each sequence, and enqueues those. Returns their ids."""
        body = self.body
        encoded_prompts = self.encode_prompts()

        params = SamplingParams(**self.sampling_fields())
        check_streamable(params, body.stream)
        check_limits(params, self.service.args)

        requests = []
        for token_ids in encoded_prompts:
            self.prompt_token_ids.append(prompts.truncate(token_ids, params))
            requests += prompts.sample_requests(token_ids, params, streaming=body.stream, cache_salt=body.cache_salt)
        return self.service.executor.enqueue_requests(requests, listeners)

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """Returns a prompt's token ids. Of a long text, it tokenises no more than it takes to refuse or truncate it."""
        max_seq_len = self.service.executor.args.max_seq_len or 0
        num_kept = self.body.truncate_prompt_tokens
        part = shorten(self.tokenizer, text, max_seq_len, keep_end=num_kept is not None)

        is_too_long = len(part) < len(text)
        fits_once_truncated = bool(num_kept and num_kept < max_seq_len)
        if is_too_long and not fits_once_truncated:
            raise ConfigError(
                f"The prompt is longer than max_seq_len ({max_seq_len}). Shorten it, or set truncate_prompt_tokens."
            )
        return encode_text(self.tokenizer, part, "The prompt", add_special_tokens=add_special_tokens)

    # The way out.

    def _whole_reply(self, finals: list[ExecutorResponse]) -> Response:
        """Returns the JSON reply, given each sequence's final response. Each prompt keeps its `n` best samples."""
        self._latest_responses = dict(enumerate(finals))
        kept = []
        for start in range(0, len(finals), self._num_samples):
            samples = finals[start : start + self._num_samples]
            kept += keep_best(samples, self.body.n)
        choices = [self._choice(choice_index, final) for choice_index, final in enumerate(kept)]
        return AsciiJsonResponse(self._envelope(self.reply_object, choices, usage=self._usage()))

    async def _stream_events(self, responses: ResponseQueue) -> AsyncIterator[str]:
        """Yields a server-sent event for each response. A stream drops no sample, so a sequence is a choice."""
        options = self.body.stream_options
        ends_with_usage = options is not None and options.include_usage
        always_has_usage = options is not None and options.include_usage and options.continuous_usage_stats

        for choice in self.opening_choices():
            yield self._chunk([choice], with_usage=always_has_usage)
        try:
            async for sequence_index, response in responses:
                self._latest_responses[sequence_index] = response
                choice = self._choice(sequence_index, response)
                yield self._chunk([choice], with_usage=always_has_usage)
                await asyncio.sleep(0)  # a backlog must not keep the event loop from other clients
            if ends_with_usage:
                yield self._chunk([], with_usage=True)
        except SpecExecError as error:  # the status has gone out, so the error becomes an event
            yield server_sent_event(HttpError.from_exception(error).body)
        yield _END_OF_STREAM

    def _chunk(self, choices: list[Json], *, with_usage: bool) -> str:
        usage = self._usage() if with_usage else None
        return server_sent_event(self._envelope(self.chunk_object, choices, usage))

    def _envelope(self, object_name: str, choices: list[Json], usage: Json | None) -> Json:
        """Returns the top-level JSON object of a whole reply or of a chunk."""
        return {
            "id": self._reply_id,
            "created": self._created,
            "model": self.body.model,
            "object": object_name,
            "choices": choices,
            "usage": usage,
        }

    def _choice(self, choice_index: int, response: ExecutorResponse) -> Json:
        choice: Json = {
            "index": choice_index,
            "finish_reason": response.finish_reason,
            "stop_reason": response.stop_reason,
            "avg_decoded_tokens_per_iter": response.num_output_tokens / (response.decoding_iter or 1),
        }
        if response.is_final:
            choice["speculative_decoding"] = _speculation_fields(response.speculative_decoding)
        return choice | self.choice_fields(choice_index, response)

    def _usage(self) -> Json:
        """Returns the token counts so far.

        A prompt counts once, however many samples it has. Samples that `best_of` dropped count too.
        """
        prompt_tokens = sum(map(len, self.prompt_token_ids))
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


def _speculation_fields(stats: SpeculativeDecodingStats) -> Json:
    """Returns the `speculative_decoding` object of a finished choice."""
    return {
        "num_spec_steps": stats.num_spec_steps,
        "total_draft_tokens": stats.total_draft_tokens,
        "total_accepted_draft_tokens": stats.total_accepted_draft_tokens,
        "acceptance_rate": stats.acceptance_rate,
        "acceptance_length": stats.acceptance_length,
        "acceptance_histogram": stats.acceptance_histogram,
        "mean_draft_length": stats.mean_draft_length,
        "draftless_steps": stats.draftless_steps,
        "num_spec_tokens": len(stats.drafted_by_position),  # the deepest that any step drafted
    }
