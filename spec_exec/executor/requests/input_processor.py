"""A request's way in: it is checked and prepared on its sender's thread, so that a bad one never reaches the loop."""

import copy
import logging
import numbers
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from spec_exec.chat.thought_formats import ThoughtFormat
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import Tokenizer, encode_text, shorten
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import CheckpointError, ConfigError, naming_item
from spec_exec.executor.messages import DEFAULT_PRIORITY, ExecutorRequest
from spec_exec.executor.requests.detokenizer import prompt_context
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.prediction import Prediction
from spec_exec.executor.requests.reasoning import text_preamble, thought_budget, thought_preamble
from spec_exec.executor.requests.request import Request
from spec_exec.samplers import SpecSampler
from spec_exec.samplers.grammar import CompiledGrammar, Preamble
from spec_exec.samplers.grammar_limits import check_grammar_size
from spec_exec.samplers.logits_processing import EditTables, LogitEditor
from spec_exec.samplers.logprobs import TokenLogprobs
from spec_exec.samplers.noise import sample_seed
from spec_exec.samplers.step_options import StepOptions, num_step_scores, step_edits

if TYPE_CHECKING:
    from spec_exec.samplers.grammar_compiler import GrammarCompiler

logger = logging.getLogger(__name__)

_MAX_BAD_WORD_TOKENS = 64
_MAX_PREDICTION_CONTEXTS = 4  # a prediction may be so many times `max_seq_len` long
_DEFAULTABLE_PARAMS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NO_END_ID = -1  # as `end_id`, it turns the end-of-sequence token off


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the sampling settings that the checkpoint's generation_config.json recommends."""
    stored = checkpoint.read_json("generation_config.json") or {}
    recommended = {key: stored[key] for key in _DEFAULTABLE_PARAMS if key in stored}
    try:
        return SamplingParams(**recommended).model_dump(exclude_unset=True)
    except ConfigError as error:
        raise CheckpointError(f"The generation_config.json of {checkpoint.name} cannot be used: {error}") from None


class PreparedParams(NamedTuple):
    """Checked `SamplingParams`, with what is built from them once for all the sequences that share them."""

    params: SamplingParams
    edit_tables: EditTables | None
    prediction: Prediction | None
    grammar: CompiledGrammar | None


class PreparedPrompt(NamedTuple):
    """A checked prompt, with what its samples share."""

    tokens: list[int]
    context: list[int]  # its last tokens that have text, which the output's text continues
    logprobs: list[TokenLogprobs] | None  # whichever sample runs first fills them in for all


class InputProcessor:
    """The maker of `Request`s from what callers send. It raises `ConfigError` for whatever cannot be served."""

    def __init__(
        self,
        args: LlmArgs,
        sampler: SpecSampler,
        *,
        tokenizer: "Tokenizer | None",
        vocab_size: int,
        eos_ids: frozenset[int],
        defaults: dict[str, Any],
        takes_drafts: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.defaults = defaults  # for the sampling settings that a request leaves unset
        self._args = args
        self._sampler = sampler
        self._eos_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        self._takes_drafts = takes_drafts

    def make_requests(self, sequences: Sequence[ExecutorRequest], request_ids: Iterator[int]) -> list[Request]:
        """Checks some sequences, and returns the records that the loop will serve. An error names the prompt at fault.

        Work is done once for each `SamplingParams` object, and once for all the samples of a prompt.
        """
        num_prompts = len([given for given in sequences if given.sample_index == 0])
        prompt_index = -1
        params_by_identity: dict[int, PreparedParams] = {}
        requests = []
        for index, given in enumerate(sequences):
            if given.sample_index == 0:
                prompt_index += 1
            with naming_item("Prompt", prompt_index, num_prompts):
                identity = id(given.sampling_params)
                if identity not in params_by_identity:
                    params_by_identity[identity] = self._prepare_params(given.sampling_params)
                prepared = params_by_identity[identity]
                if index == 0 or not _is_further_sample(given, sequences[index - 1]):
                    prompt = self._prepare_prompt(given, prepared.params)
                requests.append(self._make_request(next(request_ids), given, prepared, prompt))
        return requests

    def _prepare_params(self, given: SamplingParams) -> PreparedParams:
        """Checks a copy of the parameters, with the defaults filled in, and builds what depends on them alone."""
        params = SamplingParams.coerce(given)
        if params.guided_decoding and not self._args.allow_large_grammars:
            check_grammar_size(params.guided_decoding)
        params = params.snapshot()
        unset = {key: value for key, value in self.defaults.items() if getattr(params, key) is None}
        params = params.model_copy(update=unset)
        self._sampler.validate_params(params)
        edit_tables = EditTables.of(params, self._bad_words(params)) if LogitEditor.is_needed(params) else None
        grammar = self.grammars.compile(params.guided_decoding) if params.guided_decoding else None
        return PreparedParams(params, edit_tables, self._prediction(params), grammar)

    def _prepare_prompt(self, given: ExecutorRequest, params: SamplingParams) -> PreparedPrompt:
        tokens = self._prompt(given, params)
        context = []
        has_text = params.detokenize or params.stop_strings
        if self.tokenizer is not None and has_text and not given.starts_new_text:
            context = prompt_context(self.tokenizer, tokens, params.skip_special_tokens, given.shown_special_ids)
        # Nothing predicts the prompt's first token, so its entry is empty.
        return PreparedPrompt(tokens, context, logprobs=None if params.prompt_logprobs is None else [{}])

    def _make_request(
        self, request_id: int, given: ExecutorRequest, prepared: PreparedParams, prompt: PreparedPrompt
    ) -> Request:
        """Checks one sequence, and returns the record that the loop will serve."""
        params = prepared.params
        prompt_len = len(prompt.tokens)
        self._check_options(given, params)
        max_tokens = self._max_tokens(params, prompt_len)
        end_ids = self._eos_ids if params.end_id is None else frozenset({params.end_id} - {_NO_END_ID})
        output = OutputProcessor(
            params,
            max_tokens,
            end_ids,
            self.tokenizer,
            prompt=prompt.context,
            prompt_logprobs=prompt.logprobs,
            shown_special_ids=given.shown_special_ids,
        )
        request = Request(
            id=request_id,
            tokens=prompt.tokens.copy(),
            prompt_len=prompt_len,
            max_len=prompt_len + max_tokens,
            max_draft_len=self._max_draft_len(params),
            params=params,
            seed=sample_seed(params.seed, given.sample_index),
            output=output,
            prediction=copy.copy(prepared.prediction),  # a cursor of its own, over the shared index
            priority=given.priority,
            cache_salt=given.cache_salt,
            streaming=given.streaming,
            drafts_shape_output=self._sampler.drafts_shape_output(params),
        )
        self._sampler.validate_request(request)
        if prepared.edit_tables is not None:
            self._add_edits(request, prepared, end_ids, given.thought_format)
        if output.wants_logprobs and request.editor is None:  # after the host's edits, the device has no originals
            request.step_options = request.step_options._replace(num_scores=num_step_scores(params, self.vocab_size))
        return request

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        """The compiler of every request's `guided_decoding`."""
        from spec_exec.samplers.grammar_compiler import GrammarCompiler  # nothing else needs llguidance

        return GrammarCompiler(self.tokenizer, self.vocab_size, self._eos_ids)

    def _prompt(self, given: ExecutorRequest, params: SamplingParams) -> list[int]:
        """Returns the prompt's tokens, truncated if the request asks for that."""
        try:
            tokens = [operator.index(token) for token in given.prompt_token_ids]
        except TypeError:
            raise ConfigError(f"Token ids should be a list of integers, not {given.prompt_token_ids!r:.80}.") from None
        if params.truncate_prompt_tokens:
            tokens = tokens[-params.truncate_prompt_tokens :]
        if not tokens:
            raise ConfigError("The prompt is empty. Give at least one token.")
        unknown = [token for token in tokens if not 0 <= token < self.vocab_size]
        if unknown:
            raise ConfigError(
                f"The prompt holds the token id {unknown[0]}, but this model's ids run from 0 to "
                f"{self.vocab_size - 1}. Encode it with the model's own tokenizer."
            )
        if not self._args.enable_chunked_prefill and len(tokens) > self._args.token_budget:
            raise ConfigError(
                f"The prompt has {len(tokens)} tokens, more than max_num_tokens ({self._args.token_budget}). "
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
        if given.priority != DEFAULT_PRIORITY and self._args.scheduler_config.waiting_queue_policy == "fcfs":
            logger.warning("priority has no effect while scheduler_config.waiting_queue_policy is fcfs.")

    def _max_tokens(self, params: SamplingParams, prompt_len: int) -> int:
        """Returns the request's `max_tokens`, cut to the room that its prompt leaves."""
        room = self._sampler.args.max_seq_len - prompt_len
        if params.max_tokens is not None and 0 < room < params.max_tokens:
            logger.warning("max_tokens (%d) was cut to %d, the room left under max_seq_len.", params.max_tokens, room)
        return min(params.max_tokens or room, room)

    def _max_draft_len(self, params: SamplingParams) -> int:
        """Returns the request's `max_draft_len`, cut to the mode's."""
        of_mode = self._sampler.args.max_draft_len
        if params.max_draft_len and not of_mode and not params.prediction:
            logger.warning("max_draft_len has no effect: this LLM has no speculative_config.")
        return of_mode if params.max_draft_len is None else min(params.max_draft_len, of_mode)

    def _prediction(self, params: SamplingParams) -> Prediction | None:
        expected = params.prediction
        if not expected or params.max_draft_len == 0:
            return None
        if not self._takes_drafts:
            raise ConfigError("prediction: this model's cache cannot forget rejected tokens. Leave it out.")
        longest = _MAX_PREDICTION_CONTEXTS * self._sampler.args.max_seq_len
        if isinstance(expected, str):
            expected = self._encode(expected, longest, "prediction")
        if len(expected) > longest:
            raise ConfigError(f"prediction: has more than {longest} tokens, far more than can be generated. Cut it.")
        known = [token for token in expected if token < self.vocab_size]
        max_drafts = self._args.max_prediction_len
        return Prediction(known, min(params.max_draft_len or max_drafts, max_drafts))

    def _bad_words(self, params: SamplingParams) -> set[tuple[int, ...]]:
        """Returns the token sequences to ban. A word is banned both as it starts a text and as it follows a space."""
        banned: set[tuple[int, ...]] = {(token,) for token in params.bad_token_ids or ()}
        words = [params.bad] if isinstance(params.bad, str) else params.bad
        for word in words or ():
            spellings = {word, f" {word.lstrip()}"} if word.strip() else {word}
            for spelling in spellings:
                tokens = self._encode(spelling, _MAX_BAD_WORD_TOKENS, "A bad word")
                if not 0 < len(tokens) <= _MAX_BAD_WORD_TOKENS or max(tokens) >= self.vocab_size:
                    raise ConfigError(
                        f"bad: {word!r:.80} should be from 1 to {_MAX_BAD_WORD_TOKENS} of the model's tokens."
                    )
                banned.add(tuple(tokens))
        return banned

    def _encode(self, text: str, max_tokens: int, what: str) -> list[int]:
        """Returns a text's tokens. Of a text that is far too long, it encodes only enough to show that."""
        return encode_text(self.tokenizer, shorten(self.tokenizer, text, max_tokens), what)

    def _add_edits(
        self, request: Request, prepared: PreparedParams, end_ids: frozenset[int], thought_format: ThoughtFormat | None
    ) -> None:
        """Gives a request its edits: as options for the step if those can express them, and otherwise as an editor."""
        params = request.params
        tables = prepared.edit_tables
        assert tables is not None
        stop_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= end_ids
        has_budget = params.thinking_token_budget is not None
        if thought_format is None and (self._args.reasoning_parser or has_budget):
            thought_format = self._thought_format

        grammar = None
        if params.guided_decoding and prepared.grammar:
            preamble = self._preamble(params.guided_decoding, thought_format, request.tokens)
            grammar = self.grammars.start(prepared.grammar, end_ids, preamble)

        edits = step_edits(params, tables, prompt_len=request.prompt_len, stop_ids=stop_ids, vocab_size=self.vocab_size)
        if edits is not None:
            request.step_options = StepOptions(edits)
            request.grammar = grammar
            return

        budget = None
        if params.thinking_token_budget is not None:
            if self.tokenizer is None or thought_format is None:
                raise ConfigError("thinking_token_budget: needs a tokenizer; unset skip_tokenizer_init.")
            budget = thought_budget(self.tokenizer, thought_format, request.tokens, params.thinking_token_budget)
        request.editor = LogitEditor(
            request.id, request.prompt_len, params, tables=tables, stop_ids=stop_ids, grammar=grammar, budget=budget
        )

    @cached_property
    def _thought_format(self) -> ThoughtFormat | None:
        """The markers of a thought that `reasoning_parser` names, or else that the model's chat template has."""
        from spec_exec.chat.template import ChatTemplate, stored_template  # few programs need Jinja

        if self.tokenizer is None:
            return None
        name = self._args.reasoning_parser or "auto"
        return ChatTemplate(stored_template(self.tokenizer), self.tokenizer, reasoning_parser=name).thought_format

    def _preamble(
        self, guided: GuidedDecodingParams, thought_format: ThoughtFormat | None, prompt: list[int]
    ) -> Preamble | None:
        """Returns the free text that may come before the grammar: up to the request's marker, or else a thought."""
        marker = guided.after
        if isinstance(marker, int):
            if marker >= self.vocab_size:
                raise ConfigError(f"guided_decoding.after: {marker} is not a token id of this model.")
            return Preamble(lambda output: output[-1] == marker)
        if self.tokenizer is None:
            return None
        if marker:
            return text_preamble(self.tokenizer, marker)
        if thought_format is None:
            return None
        if thought_format.frames is not None and guided.structural_tag is not None:
            return None  # such tags describe the whole reply, with its frames
        return thought_preamble(self.tokenizer, thought_format, prompt)


def _is_further_sample(given: ExecutorRequest, previous: ExecutorRequest) -> bool:
    """Returns whether a sequence has the very prompt and parameters of the one before it, and reads text alike."""
    return (
        given.sample_index > 0
        and given.prompt_token_ids is previous.prompt_token_ids
        and given.sampling_params is previous.sampling_params
        and given.starts_new_text == previous.starts_new_text
        and given.shown_special_ids == previous.shown_special_ids
    )
