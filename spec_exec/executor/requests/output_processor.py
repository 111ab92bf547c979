"""A request's output: where it stops, its text, and what speculation did for it."""

import itertools
import time
from collections import Counter

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import RequestError
from spec_exec.executor.messages import (
    DraftlessReason,
    ExecutorResponse,
    FinishReason,
    RequestPerfMetrics,
    SpeculativeDecodingStats,
)
from spec_exec.executor.requests.detokenizer import Detokenizer, find_stop, safe_length
from spec_exec.samplers.logprobs import TokenLogprobs


class OutputProcessor:
    """Judges tokens one at a time, so that a block of accepted drafts stops exactly where plain decoding would."""

    def __init__(
        self, params: SamplingParams, max_tokens: int, eos_ids: frozenset[int], tokenizer: "Tokenizer | None"
    ) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.cached_tokens = 0
        self.num_steps = 0
        self.num_drafted = 0
        self.num_accepted = 0
        self.draftless_steps = Counter[DraftlessReason]()
        self.metrics = RequestPerfMetrics(arrival_time=time.monotonic())
        self.wants_logprobs = params.logprobs is not None or params.num_samples > params.n
        self.prompt_logprobs: list[TokenLogprobs] | None = None if params.prompt_logprobs is None else [{}]

        self._params = params
        self._max_tokens = max_tokens
        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._stops = params.stop_strings
        self._detokenizer = None
        if tokenizer is not None and (params.detokenize or self._stops):
            self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens)
        self._text = ""
        self._stop_reason: str | int | None = None
        self._histogram: list[int] = []
        self._steps_by_depth = Counter[int]()
        self._unsent_spans: list[tuple[int, int]] = []
        self._tokens_sent = self._text_sent = 0
        self._unsent_logprobs: list[TokenLogprobs] = []
        self._cumulative_logprob = 0.0
        self._num_predicted = self._num_predicted_accepted = 0

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def add_step(self, tokens: list[int], num_drafts: int, max_depth: int, are_predicted: bool = False) -> list[int]:
        """Takes a step's accepted drafts and the token after them. Returns those that are delivered."""
        self.num_steps += 1
        for delivered, token in enumerate(tokens, 1):
            if token < 0:
                self.error = RequestError("The logits are NaN or infinite. Check the checkpoint, or try float32.")
                return tokens[: delivered - 1]
            start = len(self._text)
            self._add_token(token)
            if self.is_finished:
                break
            if delivered < len(tokens) and len(self._text) > start:
                self._unsent_spans.append((start, len(self._text)))
        self.metrics.last_token_time = time.monotonic()
        self.metrics.first_token_time = self.metrics.first_token_time or self.metrics.last_token_time
        if num_drafts:
            depth = num_drafts if are_predicted else min(num_drafts, max_depth)
            self._histogram += [0] * (max(depth + 1, delivered) - len(self._histogram))
            self._steps_by_depth[depth if delivered == len(tokens) else delivered - 1] += 1
            self._histogram[delivered - 1] += 1
            self.num_accepted += delivered - 1
            self.num_drafted += (judged := num_drafts if delivered == len(tokens) else delivered - 1)
            self._num_predicted += judged * are_predicted
            self._num_predicted_accepted += (delivered - 1) * are_predicted
        return tokens[:delivered]

    def add_logprobs(self, entries: list[TokenLogprobs]) -> None:
        """For the tokens that the last step delivered."""
        for token, entry in zip(self.token_ids[-len(entries) :], entries, strict=True):
            self._cumulative_logprob += entry[token].logprob
        if self._params.logprobs is not None:
            self._unsent_logprobs += entries

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        self.finish_reason = reason
        self._stop_reason = stop_reason
        if self._detokenizer is not None and not isinstance(stop_reason, str):
            self._text += self._detokenizer.flush()

    def take_response(self, request_id: int, prompt_len: int) -> ExecutorResponse:
        """What has not been sent yet."""
        safe = len(self._text) if self.is_finished else safe_length(self._text, self._stops)
        end = safe if self._params.detokenize else 0
        response = ExecutorResponse(
            request_id=request_id,
            token_ids=self.token_ids[self._tokens_sent :],
            text=self._text[self._text_sent : end],
            draft_spans=[(start, min(stop, end)) for start, stop in self._unsent_spans if start < end],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            error=self.error,
            num_prompt_tokens=prompt_len,
            num_output_tokens=len(self.token_ids),
            cached_tokens=self.cached_tokens,
            decoding_iter=self.num_steps,
            speculative_decoding=self._speculation_stats(),
            logprobs=None if self._params.logprobs is None else self._unsent_logprobs,
            prompt_logprobs=None if self._tokens_sent else self.prompt_logprobs,
            cumulative_logprob=self._cumulative_logprob if self.wants_logprobs else None,
            perf_metrics=self.metrics,
        )
        self._unsent_spans = [(max(start, end), stop) for start, stop in self._unsent_spans if stop > end]
        self._tokens_sent = len(self.token_ids)
        self._text_sent = end
        self._unsent_logprobs = []
        return response

    def _speculation_stats(self) -> SpeculativeDecodingStats:
        deepest_first = (self._steps_by_depth[depth] for depth in range(len(self._histogram) - 1, 0, -1))
        return SpeculativeDecodingStats(
            total_draft_tokens=self.num_drafted,
            acceptance_histogram=tuple(self._histogram),
            drafted_by_position=tuple(itertools.accumulate(deepest_first))[::-1],
            accepted_prediction_tokens=self._num_predicted_accepted,
            rejected_prediction_tokens=self._num_predicted - self._num_predicted_accepted,
            draftless_steps=dict(self.draftless_steps),
        )

    def _add_token(self, token: int) -> None:
        self.token_ids.append(token)
        keep_stop = self._params.include_stop_str_in_output
        is_stop = token in self._stop_ids or token in self._eos_ids
        if self._detokenizer is not None and (keep_stop or not is_stop):
            num_checked = len(self._text)
            self._text += self._detokenizer.add(token)
            may_stop = len(self.token_ids) >= (self._params.min_tokens or 0)
            if may_stop and (found := find_stop(self._text, num_checked, self._stops)):
                start, stop = found
                self._text = self._text[: start + len(stop) * keep_stop]
                self.finish("stop", stop)
                return
        if is_stop:
            self.finish("stop", token if token in self._stop_ids else None)
        elif len(self.token_ids) >= self._max_tokens:
            self.finish("length")
