"""A tokenizer's vocabulary, indexed for llguidance."""

import re
from collections.abc import Collection
from typing import Any

import llguidance.hf
from llguidance import LLTokenizer, TokenizerWrapper

from spec_exec.checkpoints.tokenizer import Tokenizer, token_bytes

MARK = "\x1f"  # a control character, so that JSON strings cannot hold it
_SPECIAL_PREFIX = b"\xff"  # llguidance matches no text against a token whose bytes begin with this
_MARKUP = re.compile(r"[<\[|\uff5c].+[>\]|\uff5c]")  # as in `<tool_call>`, but not an added word or run of spaces


def index_vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_id: int) -> LLTokenizer:
    """Returns llguidance's own index of a vocabulary, in which no text matches a special token."""
    size = max(vocab_size, len(tokenizer))
    fast_tokenizer: Any = tokenizer
    try:
        index = llguidance.hf.from_tokenizer(fast_tokenizer, size, eos_id)
    except ValueError:  # it knows only byte-level and SentencePiece vocabularies
        spellings = [token_bytes(tokenizer, token) for token in range(size)]
        return LLTokenizer(TokenizerWrapper(_Spellings(spellings, eos_id, tokenizer.all_special_ids)))
    return LLTokenizer(TokenizerWrapper(_TextOnly(index)))


class MarkedVocabulary:
    """A vocabulary for structural tags, in which each markup token is spelt as `MARK` and then its text.

    In llguidance's own index, a special token cannot be part of a regular expression. Here it can, so "any text up to
    this mixture of tokens and text" is one expression. No other token holds the mark, so only the token itself matches
    its marked spelling.
    """

    def __init__(self, tokenizer: Tokenizer, plain: LLTokenizer, eos_ids: Collection[int]) -> None:
        spellings = []
        for token in range(plain.vocab_size):
            spelling = plain.decode_bytes([token])
            is_text = spelling and MARK.encode() not in spelling and not plain.is_special_token(token)
            spellings.append(spelling if is_text else _unmatchable(token))

        special_ids = set(tokenizer.all_special_ids)
        self._eos_texts = set()
        markup = []
        for text, token in tokenizer.get_added_vocab().items():
            if token in special_ids or plain.is_special_token(token) or _MARKUP.fullmatch(text):
                markup.append(text)
                spellings[token] = (MARK + text).encode()
                if token in eos_ids:
                    self._eos_texts.add(text)
        for token in eos_ids:
            spellings[token] = _unmatchable(token)

        longest_first = sorted(markup, key=len, reverse=True)
        self._markup_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.index = LLTokenizer(TokenizerWrapper(_Spellings(spellings, plain.eos_token, special_ids=[])))

    def spell(self, text: str, start: int = 0) -> tuple[str, bool]:
        """Returns `text[start:]` with its markup tokens marked, and whether it was cut short at an EOS token."""
        if MARK in text:
            raise ValueError(f"the texts of a structural tag cannot hold the control character {MARK!r}")
        spelling = ""
        for found in self._markup_pattern.finditer(text):
            if found.start() < start:
                continue
            spelling += text[start : found.start()]
            if found[0] in self._eos_texts:
                return spelling, True
            spelling += MARK + found[0]
            start = found.end()
        return spelling + text[start:], False


def _unmatchable(token: int) -> bytes:
    return _SPECIAL_PREFIX + f"<[{token}]>".encode()


class _TextOnly:
    """An index of llguidance's, changed so that a text never becomes a special token.

    Where a grammar leaves only one text, llguidance allows only that text's own tokens. For a fixed `<think>` that
    would be the special token, which the same grammar then refuses.
    """

    def __init__(self, index: LLTokenizer) -> None:
        self._index = index
        self.tokens = [index.decode_bytes([token]) for token in range(index.vocab_size)]
        self.eos_token_id = index.eos_token
        self.bos_token_id = None
        self.special_token_ids = [token for token in range(index.vocab_size) if index.is_special_token(token)]

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._index.tokenize_bytes(text):
            spelling = self.tokens[token]
            if self._index.is_special_token(token) and len(spelling) > 1:
                tokens += self(spelling[:1]) + self(spelling[1:])
            else:
                tokens.append(token)
        return tokens


class _Spellings:
    """The bytes of each token, in the shape that `llguidance.TokenizerWrapper` takes.

    llguidance must be able to spell any bytes, so 256 single-byte tokens follow the real ones. They lie past the
    model's vocabulary, and so are cut from every mask.
    """

    def __init__(self, spellings: list[bytes], eos_id: int, special_ids: list[int]) -> None:
        self.tokens = spellings + [bytes([byte]) for byte in range(256)]
        self.eos_token_id = eos_id
        self.bos_token_id = None
        self.special_token_ids = special_ids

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
