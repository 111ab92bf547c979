"""Turns schemas, regular expressions and tags into grammars, with llguidance."""

import json
import re
import threading
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import llguidance
import llguidance.hf
from llguidance import LLMatcher, LLTokenizer

from spec_exec.checkpoints.tokenizer import Tokenizer, token_bytes
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar import Grammar, Preamble, failure_reason

# The whitespace is enough for any indentation. Without a limit, an unsure model writes it until it runs out of tokens.
_JSON_DEFAULTS: Any = {"whitespace_pattern": r"[ \t]?(\r?\n[ \t]{0,40})?", "coerce_one_of": True}
# The values of a JSON schema's "format" that llguidance knows.
_KNOWN_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """Compiles each request's `guided_decoding` for one vocabulary, and caches the most recent grammars.

    Any thread may call it. The vocabulary is indexed when the first grammar comes.
    """

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        self._vocabulary: LLTokenizer | None = None
        self._vocabulary_lock = threading.Lock()
        self._cached_matcher = lru_cache(_CACHED_GRAMMARS)(self._new_matcher)

    def compile(self, guided: GuidedDecodingParams, end_ids: Collection[int], preamble: Preamble | None) -> Grammar:
        """Returns a request's grammar, at its beginning. Without `end_ids`, the model's EOS tokens end the request."""
        if self._tokenizer is None or not self._eos_ids:
            raise ConfigError("guided_decoding: needs a tokenizer with an EOS token; unset skip_tokenizer_init.")
        try:
            source = _grammar_source(guided, self._tokenizer)
            source.encode()  # raises for a lone surrogate, which llguidance cannot take
        except Exception as error:  # llguidance's converters raise errors of many kinds
            raise ConfigError(f"guided_decoding: cannot be read: {error!s:.300}") from None
        return Grammar(
            self._cached_matcher(source),
            vocab_size=self._vocab_size,
            eos_ids=self._eos_ids,
            end_ids=end_ids or self._eos_ids,
            preamble=preamble,
        )

    def _new_matcher(self, source: str) -> LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._indexed_vocabulary(), source, log_level=0, limits=limits)
        if matcher.is_error():
            raise ConfigError(f"guided_decoding: cannot be compiled: {failure_reason(matcher)}")
        return matcher

    def _indexed_vocabulary(self) -> LLTokenizer:
        """Returns llguidance's index of the vocabulary, which the first call builds."""
        tokenizer: Any = self._tokenizer
        with self._vocabulary_lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, len(tokenizer))
                eos_id = self._eos_ids[0]
                try:
                    self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, size, eos_id)
                except ValueError:  # it knows only byte-level and SentencePiece vocabularies
                    adapter = _TokenizerAdapter(tokenizer, size, eos_id)
                    self._vocabulary = LLTokenizer(llguidance.TokenizerWrapper(adapter))
            return self._vocabulary


class _TokenizerAdapter:
    """Any vocabulary, in the shape that `llguidance.TokenizerWrapper` takes.

    llguidance must be able to spell any bytes, so 256 single-byte tokens follow the real ones. They lie past the
    model's vocabulary, and so are cut from every mask.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        real_tokens = [token_bytes(tokenizer, token) for token in range(size)]
        single_bytes = [bytes([byte]) for byte in range(256)]
        self.tokens = real_tokens + single_bytes
        self.eos_token_id = eos_id
        self.bos_token_id = None
        self.special_token_ids = tokenizer.all_special_ids

        self._longest = max(len(spelling) for spelling in self.tokens)
        self._ids: dict[bytes, int] = {}
        for token, spelling in enumerate(self.tokens):
            self._ids.setdefault(spelling, token)  # of tokens that are spelt alike, the lowest id wins

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes `text`, taking the longest token that matches each time."""
        tokens = []
        while text:
            length = min(self._longest, len(text))
            while text[:length] not in self._ids:  # a single byte always is
                length -= 1
            tokens.append(self._ids[text[:length]])
            text = text[length:]
        return tokens


def _grammar_source(guided: GuidedDecodingParams, tokenizer: Tokenizer) -> str:
    """Returns whichever constraint a request sets, as the text of an llguidance grammar."""
    if guided.regex is not None:
        return LLMatcher.grammar_from_regex(guided.regex)
    if guided.grammar is not None:
        return llguidance.grammar_from("grammar", guided.grammar)
    if guided.structural_tag is not None:
        return _structural_tag_grammar(guided.structural_tag, tokenizer)

    schema = guided.json_schema
    if schema is None:
        schema = {"type": "object"}
    elif isinstance(schema, str):
        schema = json.loads(schema)
    return LLMatcher.grammar_from_json_schema(_without_unknown_formats(schema), defaults=_JSON_DEFAULTS)


def _without_unknown_formats(schema: Any) -> Any:
    """Returns a copy of a JSON schema that has only the formats that llguidance knows.

    To JSON Schema, a format that a validator does not know is an annotation. To llguidance it is an error.
    """
    if isinstance(schema, list):
        return [_without_unknown_formats(item) for item in schema]
    if not isinstance(schema, dict):
        return schema

    cleaned = {}
    for key, value in schema.items():
        if key in ("const", "enum"):  # these hold data, not schemas
            cleaned[key] = value
        elif key == "format" and isinstance(value, str):  # a property that is named "format" holds a schema instead
            name = re.sub(r"^uuid\d$", "uuid", value)
            if name in _KNOWN_FORMATS:
                cleaned[key] = name
        else:
            cleaned[key] = _without_unknown_formats(value)
    return cleaned


def _structural_tag_grammar(given: dict[str, Any] | str, tokenizer: Tokenizer) -> str:
    """Returns a Lark grammar of free text, in which each trigger must go on as a structure that begins with it."""
    tags: Any = json.loads(given) if isinstance(given, str) else given
    structures = tags.get("structures")
    triggers = tags.get("triggers")
    _validate_structural_tags(structures, triggers)

    rules = []
    branches = []
    for number, trigger in enumerate(triggers):
        # The lead is free text up to the trigger. Text would swallow a trigger that is text too, unless it is lazy.
        lead = f"lead_{number}"
        literal = lark_literal(trigger, tokenizer)
        is_added_token = literal.startswith("<[")
        attributes = "" if is_added_token else "[lazy]"
        rules.append(f"{lead}{attributes}: TEXT {literal}")

        continuations = []
        for structure in structures:
            if structure["begin"].startswith(trigger):
                rest_of_begin = structure["begin"].removeprefix(trigger)
                continuations.append(lark_tagged(rest_of_begin, structure["schema"], structure["end"], tokenizer))
        branches.append(f"{lead} ({' | '.join(continuations)})")

    return "\n".join([f"start: ({' | '.join(branches)})* TEXT", "TEXT: /(?s:.*)/", *rules])


def _validate_structural_tags(structures: Any, triggers: Any) -> None:
    required = {"begin", "schema", "end"}
    if not (structures and triggers and all(required <= structure.keys() for structure in structures)):
        raise ValueError("a structural tag needs triggers, and structures that each have a begin, a schema and an end")
    for structure in structures:
        if not structure["begin"].startswith(tuple(triggers)):
            raise ValueError(f"{structure['begin']!r} begins with none of the triggers")


def lark_literal(text: str, tokenizer: Tokenizer) -> str:
    """Returns the Lark expression for exactly `text`. Added tokens, such as `<tool_call>`, match only by id."""
    added_tokens = tokenizer.get_added_vocab()
    parts = []
    for piece in re.split("(<[^<>]+>)", text):
        if not piece:
            continue
        if piece in added_tokens:
            parts.append(f"<[{added_tokens[piece]}]>")
        else:
            parts.append(json.dumps(piece, ensure_ascii=False))
    return " ".join(parts)


def lark_json(schema: dict[str, Any]) -> str:
    """Returns the Lark expression for JSON that follows `schema`."""
    options = _JSON_DEFAULTS | schema.get("x-guidance", {})
    guided_schema = _without_unknown_formats(schema) | {"x-guidance": options}
    return f"%json {json.dumps(guided_schema, ensure_ascii=False)}"


def lark_tagged(begin: str, schema: dict[str, Any], end: str, tokenizer: Tokenizer) -> str:
    """Returns the Lark expression for JSON that follows `schema`, between the texts `begin` and `end`."""
    return f"{lark_literal(begin, tokenizer)} {lark_json(schema)} {lark_literal(end, tokenizer)}"
