"""A request's way out: it turns each step's tokens into text, finds where they stop, and makes the responses."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import RequestError
from spec_exec.executor.messages import ExecutorResponse, FinishReason, RequestPerfMetrics
from spec_exec.executor.requests.detokenizer import Detokenizer
from spec_exec.executor.requests.draft_tally import DraftTally
from spec_exec.executor.requests.stop_strings import StopStrings
from spec_exec.samplers.logprobs import TokenLogprobs


class Delivery(NamedTuple):
    """The part of a step's work for a request that reaches the caller. Whatever follows a stop is left out."""

    num_tokens: int = 0
    num_drafted: int = 0
    num_accepted: int = 0


class OutputProcessor:
    """One request's output so far.

    It takes tokens one at a time, so that a run of accepted drafts stops exactly where plain decoding would.
    """

    def __init__(
        self,
        params: SamplingParams,
        max_tokens: int,
        eos_ids: frozenset[int],
        tokenizer: "Tokenizer | None",
        *,
        prompt: Sequence[int] = (),
        prompt_logprobs: list[TokenLogprobs] | None = None,
        shown_special_ids: frozenset[int] = frozenset(),
    ) -> None:
        """Starts an output whose text continues that of `prompt`, of which the end is enough."""
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.num_steps = 0  # that yielded tokens
        self.cached_tokens = 0  # of the prompt, found in the prefix cache
        self.tally = DraftTally()
        self.metrics = RequestPerfMetrics(arrival_time=time.monotonic())
        # `best_of` ranks the samples by their logprobs, even if the caller asked for none.
        self.wants_logprobs = params.logprobs is not None or params.num_samples > params.n
        self.prompt_logprobs = prompt_logprobs  # one list for all the samples of a prompt

        self._params = params
        self._max_tokens = max_tokens
        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._stop_strings = StopStrings(params.stop_strings) if params.stop_strings else None
        self._stop_reason: str | int | None = None
        self._cumulative_logprob = 0.0

        self._num_chars = 0  # of the whole text
        self._detokenizer = None
        if tokenizer is not None and (params.detokenize or params.stop_strings):
            self._detokenizer = Detokenizer(
                tokenizer, params.skip_special_tokens, prompt=prompt, shown_special_ids=shown_special_ids
            )

        # What the responses so far have carried, and what the next one has to.
        self._num_tokens_sent = 0
        self._num_chars_sent = 0
        self._unsent_texts: list[str] = []
        self._unsent_draft_spans: list[tuple[int, int]] = []
        self._unsent_logprobs: list[TokenLogprobs] = []

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def add_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs] = (), logits_error: Exception | None = None
    ) -> int:
        """Takes a step's accepted drafts and the token after them, and returns how many it delivered before any stop.

        A token of -1 fails the request, with `logits_error` if that gives the cause.
        """
        self.num_steps += 1
        num_before = len(self.token_ids)
        for index, token in enumerate(tokens):
            if token < 0:
                not_finite = RequestError("The logits are NaN or infinite. Check the checkpoint, or try float32.")
                self.fail(logits_error or not_finite)
                return index
            text_start = self._num_chars
            self._add_token(token)
            if logprobs:
                self._add_logprobs(token, logprobs[index])
            if self.is_finished:
                break
            is_draft = index < len(tokens) - 1
            if is_draft and self._num_chars > text_start:
                self._unsent_draft_spans.append((text_start, self._num_chars))

        self.metrics.last_token_time = time.monotonic()
        if self.metrics.first_token_time is None:
            self.metrics.first_token_time = self.metrics.last_token_time
        return len(self.token_ids) - num_before

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        """Ends the output. `stop_reason` is the stop string or the stop token that ended it, if one did."""
        self.finish_reason = reason
        self._stop_reason = stop_reason
        if self._detokenizer is not None and not isinstance(stop_reason, str):
            self._append_text(self._detokenizer.held_text())

    def fail(self, error: Exception) -> None:
        """Ends the output with an error, which the final response carries."""
        self.error = error

    def take_response(self, request_id: int, prompt_len: int) -> ExecutorResponse:
        """Returns a response with all that has not been sent yet, and marks that as sent."""
        end = self._sendable_text_length()
        text, held_text = self._split_unsent_text(end)
        spans = self._unsent_draft_spans
        prompt_logprobs = None if self._num_tokens_sent else self.prompt_logprobs
        if prompt_logprobs is not None and len(prompt_logprobs) < prompt_len:
            prompt_logprobs = prompt_logprobs.copy()  # this sample has ended early, and another may go on scoring
        response = ExecutorResponse(
            request_id=request_id,
            token_ids=self.token_ids[self._num_tokens_sent :],
            text=text,
            draft_spans=[(start, min(stop, end)) for start, stop in spans if start < end],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            error=self.error,
            num_prompt_tokens=prompt_len,
            num_output_tokens=len(self.token_ids),
            cached_tokens=self.cached_tokens,
            decoding_iter=self.num_steps,
            speculative_decoding=self.tally.snapshot(),
            logprobs=None if self._params.logprobs is None else self._unsent_logprobs,
            prompt_logprobs=prompt_logprobs,
            cumulative_logprob=self._cumulative_logprob if self.wants_logprobs else None,
            perf_metrics=self.metrics,
        )
        self._num_tokens_sent = len(self.token_ids)
        self._num_chars_sent = end
        self._unsent_texts = [held_text] if self._params.detokenize else []
        self._unsent_draft_spans = [(max(start, end), stop) for start, stop in spans if stop > end]
        self._unsent_logprobs = []
        return response

    def _sendable_text_length(self) -> int:
        """Returns how much of the text the caller may have. An ending that could become a stop string is held back."""
        if not self._params.detokenize:
            return 0
        if self.is_finished or self._stop_strings is None:
            return self._num_chars
        return self._stop_strings.streamable_length()

    def _split_unsent_text(self, position: int) -> tuple[str, str]:
        """Returns the unsent text before and after a position in the whole text."""
        unsent = "".join(self._unsent_texts)
        cut = position - self._num_chars_sent
        return unsent[:cut], unsent[cut:]

    def _add_token(self, token: int) -> None:
        self.token_ids.append(token)
        is_stop_token = token in self._stop_ids or token in self._eos_ids
        if self._detokenizer is not None and (self._params.include_stop_str_in_output or not is_stop_token):
            self._add_text(token, self._detokenizer)
        if self.is_finished:
            return
        if is_stop_token:
            self.finish("stop", token if token in self._stop_ids else None)
        elif len(self.token_ids) >= self._max_tokens:
            self.finish("length")

    def _add_text(self, token: int, detokenizer: Detokenizer) -> None:
        """Appends a token's text, and ends the output if the token completes a stop string."""
        text = detokenizer.add(token)
        self._append_text(text)
        if self._stop_strings is None:
            return
        if text:
            found = self._stop_strings.add_text(text)
        else:
            found = self._stop_strings.add_skipped(detokenizer.skipped_text(token))
        if found is None or len(self.token_ids) < (self._params.min_tokens or 0):
            return

        kept_text, _ = self._split_unsent_text(found.start)
        self._unsent_texts = [kept_text]
        self._num_chars = found.start
        if self._params.include_stop_str_in_output:
            self._append_text(found.stop_string)
        self.finish("stop", found.stop_string)

    def _append_text(self, text: str) -> None:
        self._unsent_texts.append(text)
        self._num_chars += len(text)

    def _add_logprobs(self, token: int, logprobs: TokenLogprobs) -> None:
        self._cumulative_logprob += logprobs[token].logprob
        if self._params.logprobs is not None:
            self._unsent_logprobs.append(logprobs)
