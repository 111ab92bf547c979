"""Loads tokenizers, and checks that a drafter's agrees with its target's."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_CUT_MARGIN = 256  # tokens next to a cut, which may differ from those of the whole text
# Byte-level BPE spells printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}


def load_tokenizer(name: str, revision: str | None = None, *, use_fast: bool = True) -> Tokenizer:
    from transformers import AutoTokenizer  # slow to import, so only once a model is loaded

    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
            str(Path(name).expanduser()), revision=revision, use_fast=use_fast, trust_remote_code=False
        )
        tokenizer.encode("")  # the first call settles truncation settings; later ones are safe on any thread
    except Exception as error:  # the tokenizers library raises bare exceptions
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"Cannot load the tokenizer of {name}: {reason} Download it again, or name another with `tokenizer`."
        ) from None
    return tokenizer


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.find(filename) for filename in _VOCABULARY_FILES)


def end_of_sequence_ids(checkpoint: Checkpoint, tokenizer: "Tokenizer | None") -> frozenset[int]:
    """Chat models often end a turn with a token that only generation_config.json lists."""
    listed = (checkpoint.read_json("generation_config.json") or checkpoint.config).get("eos_token_id")
    ids = [*(listed if isinstance(listed, list) else [listed]), None if tokenizer is None else tokenizer.eos_token_id]
    return frozenset(token for token in ids if isinstance(token, int))


def encode_text(tokenizer: "Tokenizer | None", text: str, what: str, *, add_special_tokens: bool = False) -> list[int]:
    if tokenizer is None:
        raise ConfigError(f"{what} is text, which needs a tokenizer. Send token ids, or unset skip_tokenizer_init.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"{what} is not valid Unicode at character {error.start}. Send it as UTF-8.") from None
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def shorten(tokenizer: "Tokenizer | None", text: str, count: int, *, keep_end: bool = False) -> str:
    """A start or an end of the text that has well over `count` tokens, or else all of it.

    Tokenising megabytes takes seconds and gigabytes, which a text that cannot fit must not cost.
    """
    length = 8 * (count + _CUT_MARGIN)
    while length < len(text):
        part = text[-length:] if keep_end else text[:length]
        if len(encode_text(tokenizer, part, "The text")) > count + _CUT_MARGIN:
            return part
        length *= 2
    return text


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token adds in the middle of a text, even if that is only a part of a character."""
    once, twice = (
        str(tokenizer.decode([token] * count, skip_special_tokens=False, clean_up_tokenization_spaces=False))
        for count in (1, 2)
    )
    if "\N{REPLACEMENT CHARACTER}" in once:
        piece = str(tokenizer.convert_ids_to_tokens(token))
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if all(character in _BYTE_BY_CHARACTER for character in piece):
            return bytes(_BYTE_BY_CHARACTER[character] for character in piece)
    return twice[len(once) :].encode()  # some decoders drop the space before a text's first token


def check_same_tokens(target: Tokenizer, drafter: Tokenizer, drafter_name: str) -> None:
    """Every id must mean the same to both. Only added tokens, such as chat markers, may exist on one side alone."""
    ours, theirs = ({index: token for token, index in side.get_vocab().items()} for side in (target, drafter))
    added = {*target.get_added_vocab().values(), *drafter.get_added_vocab().values()}
    for index in sorted(ours.keys() | theirs.keys()):
        if ours.get(index) != theirs.get(index) and (index not in added or (index in ours and index in theirs)):
            raise CheckpointError(
                f"{drafter_name} has a different tokenizer from the target: id {index} is {theirs.get(index)!r} "
                f"there and {ours.get(index)!r} in the target. Pick a drafter of the target's family, "
                "or decoding_type SA, which needs none."
            )
