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
from spec_exec.config.sampling_params import GuidedDecodingParams
from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar import Grammar, Preamble, failure_reason

# Enough for any indentation. Without a limit, a model that is unsure writes whitespace until it runs out of tokens.
_JSON_DEFAULTS: Any = {"whitespace_pattern": r"[ \t]?(\r?\n[ \t]{0,40})?", "coerce_one_of": True}
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """Any thread may call it. The vocabulary is indexed when the first grammar comes."""

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._matcher = lru_cache(_CACHED_GRAMMARS)(self._new_matcher)

    def compile(self, guided: GuidedDecodingParams, end_ids: Collection[int], preamble: Preamble | None) -> Grammar:
        if self._tokenizer is None or not self._eos_ids:
            raise ConfigError("guided_decoding: needs a tokenizer with an EOS token; unset skip_tokenizer_init.")
        try:
            source = self._source(guided, self._tokenizer)
            source.encode()
        except Exception as error:  # llguidance's converters raise errors of many kinds
            raise ConfigError(f"guided_decoding: cannot be read: {error!s:.300}") from None
        return Grammar(self._matcher(source), self._vocab_size, self._eos_ids, end_ids or self._eos_ids, preamble)

    def _source(self, guided: GuidedDecodingParams, tokenizer: Tokenizer) -> str:
        if guided.regex is not None:
            return LLMatcher.grammar_from_regex(guided.regex)
        if guided.grammar is not None:
            return llguidance.grammar_from("grammar", guided.grammar)
        if guided.structural_tag is not None:
            return _structural_tags(guided.structural_tag, tokenizer)
        schema = {"type": "object"} if guided.json_schema is None else guided.json_schema
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return LLMatcher.grammar_from_json_schema(_known_formats(schema), defaults=_JSON_DEFAULTS)

    def _new_matcher(self, source: str) -> LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._indexed(), source, log_level=0, limits=limits)
        if matcher.is_error():
            raise ConfigError(f"guided_decoding: cannot be compiled: {failure_reason(matcher)}")
        return matcher

    def _indexed(self) -> LLTokenizer:
        tokenizer: Any = self._tokenizer
        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, len(tokenizer))
                try:
                    self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, size, self._eos_ids[0])
                except ValueError:  # it knows only byte-level and SentencePiece vocabularies
                    spelt = llguidance.TokenizerWrapper(_SpeltOut(tokenizer, size, self._eos_ids[0]))
                    self._vocabulary = LLTokenizer(spelt)
            return self._vocabulary


class _SpeltOut:
    """Any vocabulary, in the shape that `llguidance.TokenizerWrapper` takes.

    llguidance must be able to spell any bytes, so single ones follow the real tokens. They are cut from every mask.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        self.tokens = [token_bytes(tokenizer, token) for token in range(size)] + [bytes([byte]) for byte in range(256)]
        self.eos_token_id = eos_id
        self.bos_token_id = None
        self.special_token_ids = tokenizer.all_special_ids
        self._ids = {spelling: token for token, spelling in reversed([*enumerate(self.tokens)])}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        while text:
            length = next(
                length for length in range(min(self._longest, len(text)), 0, -1) if text[:length] in self._ids
            )
            tokens.append(self._ids[text[:length]])
            text = text[length:]
        return tokens


def lark_literal(text: str, tokenizer: Tokenizer) -> str:
    """Added tokens, such as `<tool_call>`, match only by id."""
    added = tokenizer.get_added_vocab()
    parts = []
    for piece in filter(None, re.split("(<[^<>]+>)", text)):
        parts.append(f"<[{added[piece]}]>" if piece in added else json.dumps(piece, ensure_ascii=False))
    return " ".join(parts)


def lark_json(schema: dict[str, Any]) -> str:
    options = {"x-guidance": _JSON_DEFAULTS | schema.get("x-guidance", {})}
    return f"%json {json.dumps(_known_formats(schema) | options, ensure_ascii=False)}"


def _known_formats(schema: Any) -> Any:
    """To JSON Schema, a format that a validator does not know is an annotation. To llguidance it is an error."""
    if isinstance(schema, list):
        return list(map(_known_formats, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value if key in ("const", "enum") else _known_formats(value) for key, value in schema.items()}
    if isinstance(name := kept.get("format"), str) and (name := re.sub(r"^uuid\d$", "uuid", name)) in _FORMATS:
        return kept | {"format": name}
    return {key: value for key, value in kept.items() if key != "format" or not isinstance(value, str)}


def lark_tagged(begin: str, schema: dict[str, Any], end: str, tokenizer: Tokenizer) -> str:
    return f"{lark_literal(begin, tokenizer)} {lark_json(schema)} {lark_literal(end, tokenizer)}"


def _structural_tags(given: dict[str, Any] | str, tokenizer: Tokenizer) -> str:
    """Free text, in which each trigger must go on as one of the structures that begin with it."""
    tags = json.loads(given) if isinstance(given, str) else given
    structures = tags.get("structures")
    rules = []
    branches = []
    if not (
        structures and tags.get("triggers") and all({"begin", "schema", "end"} <= tag.keys() for tag in structures)
    ):
        raise ValueError("a structural tag needs triggers, and structures that each have a begin, a schema and an end")
    if stray := [tag["begin"] for tag in structures if not tag["begin"].startswith(tuple(tags["triggers"]))]:
        raise ValueError(f"{stray[0]!r} begins with none of the triggers")
    for number, trigger in enumerate(tags["triggers"]):
        own = (tag for tag in structures if tag["begin"].startswith(trigger))
        rests = [lark_tagged(tag["begin"][len(trigger) :], tag["schema"], tag["end"], tokenizer) for tag in own]
        literal = lark_literal(trigger, tokenizer)
        rules.append(f"lead_{number}{'' if literal.startswith('<[') else '[lazy]'}: TEXT {literal}")
        branches.append(f"lead_{number} ({' | '.join(rests)})")
    return "\n".join([f"start: ({' | '.join(branches)})* TEXT", "TEXT: /(?s:.*)/", *rules])
