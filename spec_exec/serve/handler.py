"""What the two generating routes share: from a body to sequences, and from their responses to a reply or a stream."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from spec_exec.checkpoints.tokenizer import encode_text, shorten
from spec_exec.config.sampling_params import GuidedDecodingParams, SamplingParams
from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.executor import ExecutorRequest, ExecutorResponse
from spec_exec.outputs import check_streamable, keep_best
from spec_exec.serve.errors import AsciiJsonResponse, HttpError, to_json
from spec_exec.serve.protocol import GenerationRequest, Sampling, text_of
from spec_exec.serve.service import Generation, Service

Json = dict[str, Any]
Asked = TypeVar("Asked", bound=GenerationRequest)

_SPECULATION_KEYS = (
    *("num_spec_steps", "total_draft_tokens", "total_accepted_draft_tokens"),
    *("acceptance_rate", "acceptance_length", "acceptance_histogram", "mean_draft_length", "draftless_steps"),
)


class GenerationHandler(ABC, Generic[Asked]):
    """One request and its reply. A whole reply is built as a stream of one response, so that the two cannot differ."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Asked, num_prompts: int = 1) -> None:
        self.service = service
        self.body = body
        self.tokenizer = service.executor.tokenizer
        self.prompts: list[list[int]] = []
        self._num_prompts = num_prompts
        self._num_samples = max(body.n, body.best_of or 1)
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model}
        self._latest: dict[int, ExecutorResponse] = {}  # by sequence

    @abstractmethod
    def prepare(self) -> tuple[list[list[int]], Json]:
        """The prompts, and the route's own `SamplingParams` fields. Runs on a thread."""

    @abstractmethod
    def choice(self, index: int, response: ExecutorResponse) -> Json:
        """The route's own fields of a choice, for what is new in `response`."""

    def guide(self, asked: GuidedDecodingParams | None) -> GuidedDecodingParams | None:
        return asked

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenises no more of a long text than it takes to refuse it, or to truncate it."""
        room = self.service.executor.args.max_seq_len or 0
        kept = self.body.truncate_prompt_tokens
        part = shorten(self.tokenizer, text, room, keep_end=kept is not None)
        if len(part) < len(text) and not (kept and kept < room):
            raise ConfigError(
                f"The prompt is longer than max_seq_len ({room}). Shorten it, or set truncate_prompt_tokens."
            )
        return encode_text(self.tokenizer, part, "The prompt", add_special_tokens=add_special_tokens)

    def opening_choices(self) -> list[Json]:
        return []

    def completion_details(self) -> Json:
        return {}

    def num_returned(self, response: ExecutorResponse) -> int:
        return response.num_output_tokens

    async def run(self, request: Request) -> Response:
        """Everything that can be refused is refused before the status goes out."""
        generation = await self.service.start(self._num_prompts * self._num_samples, self._sequences, request)
        if self.body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(generation), media_type="text/event-stream", headers=headers)
        finals = await generation.finals()
        has_logprobs = any(final.logprobs or final.prompt_logprobs for final in finals)  # slow to spell out
        return await asyncio.to_thread(self._whole, finals) if has_logprobs else self._whole(finals)

    def _sequences(self) -> list[ExecutorRequest]:
        prompts, own = self.prepare()
        params = self._sampling_params(own)
        self.prompts = [prompt[-(params.truncate_prompt_tokens or 0) :] for prompt in prompts]
        return [
            ExecutorRequest(prompt, params, self.body.stream, cache_salt=self.body.cache_salt, sample_index=sample)
            for prompt in prompts
            for sample in range(self._num_samples)
        ]

    def _sampling_params(self, own: Json) -> SamplingParams:
        body = self.body
        limits = self.service.args
        fields = {name: getattr(body, name) for name in Sampling.model_fields}
        if body.temperature is None:  # unlike the Python API, HTTP samples by default
            fields["temperature"] = self.service.executor.sampling_defaults.get("temperature", 1.0)
        if body.top_k == -1:  # vLLM's way to say that there is no limit
            fields["top_k"] = 0
        if body.bad_words:
            fields["bad"] = [*([body.bad] if isinstance(body.bad, str) else body.bad or ()), *body.bad_words]
        if unknown := [name for name in body.logits_processors or () if name not in limits.logits_processors]:
            raise ConfigError(
                f"logits_processors: the server has no {unknown[0]!r:.80}; add it with --logits_processor."
            )
        fields.update(
            logits_processor=[limits.logits_processors[name] for name in body.logits_processors or ()],
            guided_decoding=self.guide(body.response_format.guided() if body.response_format else None),
            prediction=body.prediction and text_of(body.prediction.content, ""),
        )
        params = SamplingParams(**fields | own)
        check_streamable(params, body.stream)
        amounts = {
            "max_stop_strings": ("stop: the number of strings", len(params.stop_strings)),
            "max_stop_length": ("stop: a string's length", max(map(len, params.stop_strings), default=0)),
            "max_bad_words": ("bad: the number of words", len(params.bad) if isinstance(params.bad, list) else 1),
            "max_logprobs": (
                "logprobs: the number of alternatives",
                max(params.logprobs or 0, params.prompt_logprobs or 0),
            ),
        }
        for limit, (what, amount) in amounts.items():
            if amount > getattr(limits, limit):
                raise ConfigError(f"{what} is above {getattr(limits, limit)}. Lower it, or raise --{limit}.")
        return params

    def _whole(self, finals: list[ExecutorResponse]) -> Response:
        self._latest, size = dict(enumerate(finals)), self._num_samples
        kept = [
            final
            for first in range(0, len(finals), size)
            for final in keep_best(finals[first : first + size], self.body.n)
        ]
        choices = [self._choice(index, final) for index, final in enumerate(kept)]
        return AsciiJsonResponse(self._head | {"object": self.reply_object, "choices": choices, "usage": self._usage()})

    async def _events(self, generation: Generation) -> AsyncIterator[str]:
        options = self.body.stream_options
        is_continuous = options is not None and options.include_usage and options.continuous_usage_stats

        def event(choices: Sequence[Json], with_usage: bool = is_continuous) -> str:
            chunk = self._head | {
                "object": self.chunk_object,
                "choices": choices,
                "usage": self._usage() if with_usage else None,
            }
            return f"data: {to_json(chunk)}\n\n"

        for choice in self.opening_choices():
            yield event([choice])
        try:
            async for index, response in generation:
                self._latest[index] = response
                yield event([self._choice(index, response)])
                await asyncio.sleep(0)  # a backlog must not keep the loop from other clients
            if options is not None and options.include_usage:
                yield event([], with_usage=True)
        except SpecExecError as error:
            yield f"data: {to_json(HttpError.of(error).body)}\n\n"
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, response: ExecutorResponse) -> Json:
        choice: Json = {"index": index, "finish_reason": response.finish_reason, "stop_reason": response.stop_reason}
        choice["avg_decoded_tokens_per_iter"] = response.num_output_tokens / (response.decoding_iter or 1)
        if response.is_final:
            stats = response.speculative_decoding
            figures = {key: getattr(stats, key) for key in _SPECULATION_KEYS}
            choice["speculative_decoding"] = figures | {"num_spec_tokens": len(stats.drafted_by_position)}
        return choice | self.choice(index, response)

    def _usage(self) -> Json:
        """A prompt counts once, however many samples it has. Samples that `best_of` dropped count too."""
        responses = self._latest.values()
        stats = [each.speculative_decoding for each in self._latest.values()]
        prompt = sum(map(len, self.prompts))
        completion = sum(map(self.num_returned, responses))
        cached = sum(each.cached_tokens for index, each in self._latest.items() if index % self._num_samples == 0)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(each.accepted_prediction_tokens for each in stats),
                "rejected_prediction_tokens": sum(each.rejected_prediction_tokens for each in stats),
                **self.completion_details(),
            },
        }
