"""How each family of byte-level BPE tokenizers cuts a text into words, within which it then merges bytes.

A GGUF file gives only a name for this, under `tokenizer.ggml.pre`. The patterns are part of each model's definition:
any other would yield ids that the model was not trained on.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """The rules of one family, and its defaults for what a file leaves unsaid."""

    patterns: tuple[str, ...]  # each in turn cuts its matches out of the pieces that the one before has left
    composes: bool = False  # the text is first put in Unicode's composed form, NFC
    prefers_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False


def _any_of(*alternatives: str) -> str:
    return "|".join(alternatives)


_CONTRACTION = r"'(?:s|t|re|ve|m|ll|d)"
_ANY_CASE_CONTRACTION = f"(?i:{_CONTRACTION})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the one space or sign that may start a word
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_LINE_ENDS = r"\s*[\r\n]+"
_SPACES = r"\s+(?!\S)|\s+"  # the last space before a word is left to that word
_CJK = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"

_GPT2_WORDS = _any_of(_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES)
_DEEPSEEK_V3_WORDS = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+",  # an ASCII sign, and then letters
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _LINE_ENDS,
    _SPACES,
)
_QWEN35_WORDS = _any_of(  # Qwen2's, but a combining mark counts as a letter
    _ANY_CASE_CONTRACTION,
    _LEAD + r"[\p{L}\p{M}]+",
    _DIGIT,
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _LINE_ENDS,
    _SPACES,
)
_KIMI_UPPER = rf"[{_UPPER}&&[^\p{{Han}}]]"
_KIMI_LOWER = rf"[{_LOWER}&&[^\p{{Han}}]]"
_KIMI_WORDS = _any_of(
    r"\p{Han}+",
    f"{_LEAD}{_KIMI_UPPER}*{_KIMI_LOWER}+{_ANY_CASE_CONTRACTION}?",
    f"{_LEAD}{_KIMI_UPPER}+{_KIMI_LOWER}*{_ANY_CASE_CONTRACTION}?",
    _THREE_DIGITS,
    _SIGNS + r"[\r\n]*",
    _LINE_ENDS,
    _SPACES,
)


def _gpt4_words(number: str) -> str:
    return _any_of(_ANY_CASE_CONTRACTION, _LEAD + r"\p{L}+", number, _SIGNS + r"[\r\n]*", _LINE_ENDS, _SPACES)


def _cased_words(word: str, number: str) -> str:
    return _any_of(word, number, _SIGNS + r"[\r\n/]*", _LINE_ENDS, _SPACES)


_LLAMA3 = Splitter(patterns=(_gpt4_words(_THREE_DIGITS),), prefers_whole_words=True, adds_bos=True)
_QWEN2 = Splitter(patterns=(_gpt4_words(_DIGIT),), composes=True)
_STARCODER = Splitter(patterns=(_DIGIT, _GPT2_WORDS))
_GPT4 = Splitter(patterns=(_gpt4_words(_THREE_DIGITS),))
_TEKKEN = Splitter(patterns=(_cased_words(_CASED_WORD, _DIGIT),), prefers_whole_words=True, adds_bos=True)

SPLITTERS = {
    "dbrx": _GPT4,
    "deepseek-coder": Splitter(
        patterns=(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", _DIGIT)
    ),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": Splitter(patterns=(_THREE_DIGITS, _CJK, _DEEPSEEK_V3_WORDS)),
    "glm4": Splitter(patterns=_GPT4.patterns, prefers_whole_words=True),
    "gpt-2": Splitter(patterns=(_GPT2_WORDS,)),
    "gpt-4o": Splitter(patterns=(_cased_words(f"(?:{_CASED_WORD}){_ANY_CASE_CONTRACTION}?", _THREE_DIGITS),)),
    "kimi-k2": Splitter(patterns=(_KIMI_WORDS,), prefers_whole_words=True),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,
    "qwen35": Splitter(patterns=(_QWEN35_WORDS,), composes=True),
    "refact": _STARCODER,
    "smaug-bpe": _GPT4,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": _TEKKEN,
}
