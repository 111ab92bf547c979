"""The path of a request for text, on any route: from its body into the executor, and back out as a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from starlette.responses import Response, StreamingResponse

from spec_exec import prompts
from spec_exec.chat.template import ChatTemplate
from spec_exec.checkpoints.tokenizer import encode_text, shorten
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.executor import ExecutorResponse, SpeculativeDecodingStats
from spec_exec.outputs import check_streamable
from spec_exec.serve.encoding import Json
from spec_exec.serve.errors import ContextLengthError
from spec_exec.serve.exchange import Exchange
from spec_exec.serve.protocol import GenerationRequest
from spec_exec.serve.response_queue import ResponseQueue
from spec_exec.serve.sampling import check_limits
from spec_exec.serve.service import Service

BodyT = TypeVar("BodyT", bound=GenerationRequest)

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that proxies hold no event back


class GenerationHandler(ABC, Generic[BodyT]):
    """The handler of one HTTP request to a generating route. It lives until the reply is complete.

    A subclass for each route supplies the prompts, and writes the reply.
    """

    exchange: Exchange  # set by `handle`

    def __init__(self, service: Service, body: BodyT, num_sequences: int) -> None:
        self.service = service
        self.body = body
        self.tokenizer = service.executor.tokenizer
        self.prompt_token_ids: list[list[int]] = []  # for each prompt, after truncation; set by `_enqueue`
        self._num_sequences = num_sequences
        self._max_seq_len = service.executor.args.max_seq_len or 0

    async def handle(self, exchange: Exchange) -> Response:
        """Runs the request, and returns its whole reply or the start of its stream. This runs on the event loop.

        Everything that can be refused is refused before the status goes out.
        """
        self.exchange = exchange
        with self.service.admit(exchange, self._num_sequences) as responses:
            request_ids = await self.service.run_on_worker(exchange, partial(self._enqueue, responses.listeners()))
        responses.cancel_when_abandoned(request_ids)
        exchange.num_prompt_tokens = self.num_prompt_tokens

        if self.body.stream:
            events = self.stream_events(responses)
            return StreamingResponse(events, media_type="text/event-stream", headers=_STREAM_HEADERS)
        return await self.whole_reply(await responses.final_responses())

    @property
    def num_prompt_tokens(self) -> int:
        """The length of all prompts. Each counts once, however many samples it has."""
        return sum(map(len, self.prompt_token_ids))

    # What each route supplies.

    @abstractmethod
    def encode_prompts(self) -> list[list[int]]:
        """Returns the token ids of each prompt. This runs on a worker thread."""

    @abstractmethod
    def sampling_fields(self) -> Json:
        """Returns the arguments of `SamplingParams`. This runs on a worker thread."""

    def request_fields(self) -> Json:
        """Returns the route's own fields of each `ExecutorRequest`. This runs on a worker thread."""
        return {}

    @abstractmethod
    async def whole_reply(self, finals: list[ExecutorResponse]) -> Response:
        """Returns the JSON reply, given each sequence's final response."""

    @abstractmethod
    def stream_events(self, responses: ResponseQueue) -> AsyncIterator[str]:
        """Yields the server-sent events of the reply. The status has gone out, so an error becomes an event too."""

    # The way in. All of this may be slow, so it runs on a worker thread.

    def _enqueue(self, listeners: Sequence[Callable[[ExecutorResponse], None]]) -> list[int]:
        """Turns the body into one `ExecutorRequest` for each sequence, and enqueues those. Returns their ids."""
        body = self.body
        encoded_prompts = self.encode_prompts()

        params = SamplingParams(**self.sampling_fields())
        check_streamable(params, body.stream)

        requests = []
        for token_ids in encoded_prompts:
            kept_ids = prompts.truncate(token_ids, params)
            if len(kept_ids) >= self._max_seq_len:
                raise ContextLengthError(self._max_seq_len, len(kept_ids))
            self.prompt_token_ids.append(kept_ids)
            requests += prompts.sample_requests(
                token_ids, params, streaming=body.stream, cache_salt=body.cache_salt, priority=body.priority
            )
        check_limits(params, self.num_prompt_tokens, self.service.args)
        own_fields = self.request_fields()
        requests = [replace(request, **own_fields) for request in requests]
        self.exchange.check_client()
        return self.service.executor.enqueue_requests(requests, listeners)

    def tokenize(self, text: str, add_special_tokens: bool, template: ChatTemplate | None = None) -> list[int]:
        """Returns the token ids of a prompt, which `template` has rendered if there is one.

        Of a long text, it tokenises no more than it takes to refuse or truncate it.
        """
        self.exchange.check_client()
        tokenizer = self.tokenizer if template is None else template.prompt_tokenizer
        num_kept = self.body.truncate_prompt_tokens
        part = shorten(tokenizer, text, self._max_seq_len, keep_end=num_kept is not None)

        is_too_long = len(part) < len(text)
        fits_once_truncated = bool(num_kept and num_kept < self._max_seq_len)
        if is_too_long and not fits_once_truncated:
            raise ContextLengthError(self._max_seq_len, num_prompt_tokens=None)
        return encode_text(tokenizer, part, "The prompt", add_special_tokens=add_special_tokens)


def speculation_fields(stats: SpeculativeDecodingStats) -> Json:
    """Returns the `speculative_decoding` object of a finished sequence."""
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
