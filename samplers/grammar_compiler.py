"""Turns schemas, regular expressions and tags into grammars, with llguidance."""

import json
import threading
from collections.abc import Collection
from functools import lru_cache

import llguidance
from llguidance import LLMatcher, LLTokenizer

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar import CompiledGrammar, Grammar, Preamble
from spec_exec.samplers.grammar_formats import read_structural_tag
from spec_exec.samplers.grammar_schemas import enforceable_schema
from spec_exec.samplers.grammar_tags import tag_grammar
from spec_exec.samplers.grammar_vocabulary import MarkedVocabulary, index_vocabulary

_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """Compiles each request's `guided_decoding` for one vocabulary, and caches the most recent grammars.

    Any thread may call it. The vocabulary is indexed when the first grammar comes, and again for the first tag.
    """

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        self._plain: LLTokenizer | None = None
        self._marked: MarkedVocabulary | None = None
        self._vocabulary_lock = threading.RLock()
        self._cached_grammar = lru_cache(_CACHED_GRAMMARS)(self._new_grammar)

    def compile(self, guided: GuidedDecodingParams) -> CompiledGrammar:
        """Returns the grammar of a constraint that has passed `check_grammar_size`. All of its samples can share it."""
        if self._tokenizer is None or not self._eos_ids:
            raise ConfigError("guided_decoding: needs a tokenizer with an EOS token; unset skip_tokenizer_init.")
        try:
            source = self._source(guided)
            source.encode()  # raises for a lone surrogate, which llguidance cannot take
        except ConfigError:
            raise
        except Exception as error:  # llguidance's converters raise errors of many kinds
            raise ConfigError(f"guided_decoding: cannot be read: {error!s:.600}") from None
        return self._cached_grammar(source, is_tag=guided.structural_tag is not None)

    def start(self, compiled: CompiledGrammar, end_ids: Collection[int], preamble: Preamble | None) -> Grammar:
        """Returns one sequence's place at a grammar's beginning. Without `end_ids`, the model's EOS tokens end it."""
        return Grammar(
            compiled,
            vocab_size=self._vocab_size,
            eos_ids=self._eos_ids,
            end_ids=end_ids or self._eos_ids,
            preamble=preamble,
        )

    def index_vocabulary(self) -> None:
        """Builds the indexes now, which the first grammar and the first tag would otherwise wait for."""
        if self._tokenizer is not None and self._eos_ids:
            self._marked_vocabulary()

    def _source(self, guided: GuidedDecodingParams) -> str:
        """Returns whichever constraint a request sets, as the text of an llguidance grammar."""
        if guided.regex is not None:
            return LLMatcher.grammar_from_regex(guided.regex)
        if guided.grammar is not None:
            return llguidance.grammar_from("grammar", guided.grammar)
        if guided.structural_tag is not None:
            return tag_grammar(read_structural_tag(guided.structural_tag), self._marked_vocabulary(), guided.strict)

        schema = guided.json_schema
        if schema is None:
            schema = {"type": "object"}
        elif isinstance(schema, str):
            schema = json.loads(schema)
        return LLMatcher.grammar_from_json_schema(enforceable_schema(schema, guided.strict))

    def _new_grammar(self, source: str, is_tag: bool) -> CompiledGrammar:
        return CompiledGrammar(source, self._marked_vocabulary().index if is_tag else self._plain_vocabulary())

    def _plain_vocabulary(self) -> LLTokenizer:
        assert self._tokenizer is not None
        with self._vocabulary_lock:
            if self._plain is None:
                self._plain = index_vocabulary(self._tokenizer, self._vocab_size, self._eos_ids[0])
            return self._plain

    def _marked_vocabulary(self) -> MarkedVocabulary:
        assert self._tokenizer is not None
        with self._vocabulary_lock:
            if self._marked is None:
                self._marked = MarkedVocabulary(self._tokenizer, self._plain_vocabulary(), self._eos_ids)
            return self._marked
