"""Checks a request on its sender's thread, so that a bad one never reaches the loop."""

import copy
import logging
import numbers
import operator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import Tokenizer, encode_text, shorten
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.executor.messages import DEFAULT_PRIORITY, ExecutorRequest
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.prediction import Prediction
from spec_exec.executor.requests.reasoning import text_preamble, thought_preamble
from spec_exec.executor.requests.request import Request
from spec_exec.samplers import SpecSampler
from spec_exec.samplers.grammar import Preamble
from spec_exec.samplers.logits_processing import EditTables, LogitEditor
from spec_exec.samplers.noise import sample_seed

if TYPE_CHECKING:
    from spec_exec.samplers.grammar_compiler import GrammarCompiler

logger = logging.getLogger(__name__)

_MAX_BAD_WORD_TOKENS = 64
_MAX_PREDICTION_CONTEXTS = 4
_DEFAULTABLE = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the checkpoint's generation_config.json recommends."""
    stored = checkpoint.read_json("generation_config.json") or {}
    try:
        return SamplingParams(**{key: stored[key] for key in _DEFAULTABLE if key in stored}).model_dump(
            exclude_unset=True
        )
    except ConfigError as error:
        raise CheckpointError(f"The generation_config.json of {checkpoint.name} cannot be used: {error}") from None


class Prepared(NamedTuple):
    """What all sequences with the same `SamplingParams` share."""

    params: SamplingParams
    tables: EditTables | None
    prediction: Prediction | None


class InputProcessor:
    def __init__(
        self,
        args: LlmArgs,
        sampler: SpecSampler,
        vocab_size: int,
        tokenizer: "Tokenizer | None",
        eos_ids: frozenset[int],
        defaults: dict[str, Any],
        takes_drafts: bool,
    ) -> None:
        self._takes_drafts = takes_drafts
        self.args = args
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.defaults = defaults
        self._sampler = sampler
        self._eos_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from spec_exec.samplers.grammar_compiler import GrammarCompiler  # nothing else needs llguidance

        return GrammarCompiler(self.tokenizer, self.vocab_size, self._eos_ids)

    def prepare(self, given: SamplingParams) -> Prepared:
        params = SamplingParams.coerce(given).snapshot()
        unset = {key: value for key, value in self.defaults.items() if getattr(params, key) is None}
        params = params.model_copy(update=unset)
        self._sampler.validate_params(params)
        tables = EditTables.of(params, self._bad_words(params)) if LogitEditor.is_needed(params) else None
        return Prepared(params, tables, self._prediction(params))

    def accept(self, request_id: int, given: ExecutorRequest, prepared: Prepared) -> Request:
        params = prepared.params
        tokens = self._prompt(given, params)
        self._check_options(given, params)
        room = self._sampler.args.max_seq_len - len(tokens)
        if params.max_tokens is not None and 0 < room < params.max_tokens:
            logger.warning("max_tokens (%d) was cut to %d, the room left under max_seq_len.", params.max_tokens, room)
        max_tokens = min(params.max_tokens or room, room)
        end_ids = self._eos_ids if params.end_id is None else frozenset({params.end_id} - {-1})
        request = Request(
            id=request_id,
            tokens=tokens,
            prompt_len=len(tokens),
            max_len=len(tokens) + max_tokens,
            max_draft_len=self._max_draft_len(params),
            params=params,
            seed=sample_seed(params.seed, given.sample_index),
            completion=OutputProcessor(params, max_tokens, end_ids, self.tokenizer),
            priority=given.priority,
            cache_salt=given.cache_salt,
            streaming=given.streaming,
            drafts_shape_output=self._sampler.drafts_shape_output(params),
        )
        self._sampler.validate_request(request)
        request.prediction = copy.copy(prepared.prediction)  # its own place, in a shared index
        if prepared.tables is not None:
            stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else end_ids)}
            guided = params.guided_decoding
            grammar = self._grammars.compile(guided, end_ids, self._preamble(guided.after, tokens)) if guided else None
            request.editor = LogitEditor(request_id, tokens, params, prepared.tables, stop_ids, grammar)
        return request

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
        most = self._sampler.args.max_draft_len
        if params.max_draft_len and not most and not params.prediction:
            logger.warning("max_draft_len has no effect: this LLM has no speculative_config.")
        return most if params.max_draft_len is None else min(params.max_draft_len, most)

    def _prediction(self, params: SamplingParams) -> Prediction | None:
        expected = params.prediction
        most = self.args.max_prediction_len
        if not expected or params.max_draft_len == 0:
            return None
        if not self._takes_drafts:
            raise ConfigError("prediction: this model's cache cannot forget rejected tokens. Leave it out.")
        longest = _MAX_PREDICTION_CONTEXTS * self._sampler.args.max_seq_len
        if isinstance(expected, str):
            expected = encode_text(self.tokenizer, shorten(self.tokenizer, expected, longest), "prediction")
        if len(expected) > longest:
            raise ConfigError(f"prediction: has more than {longest} tokens, far more than can be generated. Cut it.")
        known = [token for token in expected if token < self.vocab_size]
        return Prediction(known, min(params.max_draft_len or most, most))

    def _bad_words(self, params: SamplingParams) -> set[tuple[int, ...]]:
        """A word is banned as it starts a text, and as it follows a space."""
        words: set[tuple[int, ...]] = {(token,) for token in params.bad_token_ids or ()}
        for word in [params.bad] if isinstance(params.bad, str) else params.bad or ():
            for spelling in {word, f" {word.lstrip()}"} if word.strip() else {word}:
                tokens = encode_text(
                    self.tokenizer, shorten(self.tokenizer, spelling, _MAX_BAD_WORD_TOKENS), "A bad word"
                )
                if not 0 < len(tokens) <= _MAX_BAD_WORD_TOKENS or max(tokens) >= self.vocab_size:
                    raise ConfigError(
                        f"bad: {word!r:.80} should be from 1 to {_MAX_BAD_WORD_TOKENS} of the model's tokens."
                    )
                words.add(tuple(tokens))
        return words

    def _preamble(self, marker: str | int | None, prompt: list[int]) -> Preamble | None:
        if isinstance(marker, int):
            if marker >= self.vocab_size:
                raise ConfigError(f"guided_decoding.after: {marker} is not a token id of this model.")
            return Preamble(lambda output: output[-1] == marker)
        if self.tokenizer is not None and marker:
            return text_preamble(self.tokenizer, marker)
        return thought_preamble(self.tokenizer, prompt) if self.tokenizer and self.args.reasoning_parser else None
