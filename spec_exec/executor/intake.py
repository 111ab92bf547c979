"""Checks a request on its sender's thread, so that a bad one never reaches the loop."""

import logging
import numbers
import operator
from dataclasses import dataclass

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError
from spec_exec.executor.completion import Completion
from spec_exec.executor.messages import DEFAULT_PRIORITY, ExecutorRequest
from spec_exec.executor.request import Request
from spec_exec.samplers import SpecSampler
from spec_exec.samplers.noise import sample_seed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Intake:
    args: LlmArgs
    limits: SpecSampler.Args
    vocab_size: int
    tokenizer: "Tokenizer | None"
    eos_ids: frozenset[int]

    def accept(self, request_id: int, given: ExecutorRequest) -> Request:
        params = SamplingParams.coerce(given.sampling_params).model_copy(deep=True)  # its owner may change it later
        tokens = self._prompt(given, params)
        self._check_options(given, params)
        room = self.limits.max_seq_len - len(tokens)
        if params.max_tokens is not None and 0 < room < params.max_tokens:
            logger.warning("max_tokens (%d) was cut to %d, the room left under max_seq_len.", params.max_tokens, room)
        max_tokens = min(params.max_tokens or room, room)
        return Request(
            id=request_id,
            tokens=tokens,
            prompt_len=len(tokens),
            max_len=len(tokens) + max_tokens,
            max_draft_len=self._max_draft_len(params),
            params=params,
            seed=sample_seed(params.seed, given.sample_index),
            completion=Completion(params, max_tokens, self.eos_ids, self.tokenizer),
            priority=given.priority,
            cache_salt=given.cache_salt,
            streaming=given.streaming,
        )

    def _prompt(self, given: ExecutorRequest, params: SamplingParams) -> list[int]:
        try:
            tokens = list(map(operator.index, given.prompt_token_ids))[-(params.truncate_prompt_tokens or 0) :]
        except TypeError:
            raise ConfigError(f"Token ids should be a list of integers, not {given.prompt_token_ids!r:.80}.") from None
        if not tokens:
            raise ConfigError("The prompt is empty. Give at least one token.")
        if wrong := [token for token in tokens if not 0 <= token < self.vocab_size]:
            raise ConfigError(
                f"The prompt holds the token id {wrong[0]}, but this model's ids run from 0 to {self.vocab_size - 1}. "
                "Encode it with the model's own tokenizer."
            )
        if not self.args.enable_chunked_prefill and len(tokens) > self.args.token_budget:
            raise ConfigError(
                f"The prompt has {len(tokens)} tokens, more than max_num_tokens ({self.args.token_budget}). "
                "Set enable_chunked_prefill, or raise max_num_tokens."
            )
        return tokens

    def _check_options(self, given: ExecutorRequest, params: SamplingParams) -> None:
        if params.stop_strings and self.tokenizer is None:
            raise ConfigError("stop: stop strings need a tokenizer; use stop_token_ids, or unset skip_tokenizer_init.")
        if given.cache_salt is not None and not (isinstance(given.cache_salt, str) and given.cache_salt):
            raise ConfigError(f"cache_salt: should be a non-empty string, but is {given.cache_salt!r:.80}.")
        if not (isinstance(given.priority, numbers.Real) and 0 <= float(given.priority) <= 1):
            raise ConfigError(f"priority: should be a number from 0 to 1, but is {given.priority!r:.80}.")
        if given.priority != DEFAULT_PRIORITY and self.args.scheduler_config.waiting_queue_policy == "fcfs":
            logger.warning("priority has no effect while scheduler_config.waiting_queue_policy is fcfs.")

    def _max_draft_len(self, params: SamplingParams) -> int:
        most = self.limits.max_draft_len
        if params.max_draft_len and not most:
            logger.warning("max_draft_len has no effect: this LLM has no speculative_config.")
        return most if params.max_draft_len is None else min(params.max_draft_len, most)
