"""Loads tokenizers, turns text into tokens and tokens into bytes, and checks that two vocabularies agree."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeAlias

from spec_exec.checkpoints.chat_templates import named_template_files, read_chat_templates
from spec_exec.checkpoints.files import ModelFiles
from spec_exec.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from spec_exec.checkpoints.source import Checkpoint

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# Patterns for the other files that one of transformers' tokenizers may read.
_OTHER_FILES = (
    "*.model",
    "*.spm",
    "*.tiktoken",
    "added_tokens.json",
    "bpe.codes",
    "config.json",
    "dict.txt",
    "emoji.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.*",
    "vocab.*",
)
_LANGUAGE_MODEL_SECTIONS = ("text_config", "decoder", "generator")  # where transformers looks for it
_CUT_MARGIN = 256  # tokens next to a cut, which may differ from those of the whole text
_CHARACTERS_PER_TOKEN = 8  # a generous first guess
_BYTE_FALLBACK_PIECE = re.compile("<0x([0-9A-F]{2})>")  # how SentencePiece spells a single byte


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character of a byte-level BPE vocabulary stands for.

    Printable bytes are spelt as themselves, and the others in order from U+0100.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for index, byte in enumerate(others):
        alphabet[chr(0x100 + index)] = byte
    return alphabet


_BYTE_BY_CHARACTER = _byte_level_alphabet()


def load_tokenizer(files: ModelFiles, *, use_fast: bool = True) -> Tokenizer:
    """Loads a tokenizer from a folder or the hub, ready to be used from any thread.

    A tokenizer.json is used as it is written. transformers' class for a family would keep only its vocabulary, and
    replace the rules around that with its own, which are wrong for many a checkpoint that names the class.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # slow to import, so only once a model is loaded

    location = _fetch_tokenizer(files)
    is_as_written = use_fast and files.has("tokenizer.json")
    loader = PreTrainedTokenizerFast if is_as_written else AutoTokenizer
    try:
        tokenizer: Tokenizer = loader.from_pretrained(
            location, revision=files.commit or "main", local_files_only=True, trust_remote_code=False
        )
        tokenizer.encode("")  # the first call fixes its truncation settings; later ones are safe on any thread
    except Exception as error:  # the tokenizers library raises bare exceptions
        _check_no_byte_order_mark(files, reads_config=not is_as_written)
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"Cannot load the tokenizer of {files.name}: {reason} Download it again, or name another with `tokenizer`."
        ) from None
    if is_as_written:
        _name_end_tokens(tokenizer, files.read_json("config.json") or {})
    tokenizer.chat_template = read_chat_templates(files)
    return tokenizer


def _check_no_byte_order_mark(files: ModelFiles, *, reads_config: bool) -> None:
    """Raises `CheckpointError` for a JSON file that begins with the mark, which transformers cannot read."""
    for path in sorted(files.local_folder.glob("*.json")):
        is_read = any(fnmatchcase(path.name, each) for each in (*_USUAL_FILES, *_OTHER_FILES))
        if not is_read or (path.name == "config.json" and not reads_config):
            continue
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                raise CheckpointError(
                    f"The {path.name} of {files.name} begins with a byte order mark (BOM), which transformers cannot "
                    "read. Save it as UTF-8 without one."
                ) from None


def _name_end_tokens(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    """Takes BOS and EOS from the model's config if the tokenizer's files leave them to its class, as GPT-2's do."""
    for role in ("bos_token", "eos_token"):
        token = config.get(f"{role}_id")
        if role not in tokenizer.init_kwargs and isinstance(token, int):
            added = tokenizer.added_tokens_decoder.get(token)
            if added is not None and added.special:
                setattr(tokenizer, role, added)


def _fetch_tokenizer(files: ModelFiles) -> str:
    """Fetches a tokenizer's files, and returns the name under which transformers finds them without the hub.

    Left to fetch them itself, it would take a failed request for a file that does not exist.
    """
    if files.folder is not None:
        return str(files.folder)
    names = files.names()
    templates = named_template_files(files)
    others = [name for name in names if "/" not in name and any(fnmatchcase(name, each) for each in _OTHER_FILES)]
    for name in (*_USUAL_FILES, *templates, *others):
        files.find(name)

    # transformers picks some tokenizers' classes by the repository's name, but finds unusual files only in a folder.
    is_usual = "tokenizer.json" in names and not templates
    return files.name if is_usual else str(files.local_folder)


def has_tokenizer(files: ModelFiles) -> bool:
    return any(files.find(filename) for filename in _VOCABULARY_FILES)


def end_of_sequence_ids(checkpoint: "Checkpoint", tokenizer: "Tokenizer | None") -> frozenset[int]:
    """Returns the tokens that end a sequence: those that the checkpoint lists, and the tokenizer's own.

    Chat models often end a turn with a token that only generation_config.json lists. Where that lists none, config.json
    does, or in a multimodal model the section of it that describes the language model.
    """
    sections = [checkpoint.config.get(key) for key in _LANGUAGE_MODEL_SECTIONS]
    configs = [checkpoint.read_json("generation_config.json"), checkpoint.config, *sections]
    listed = (_token_ids(config.get("eos_token_id")) for config in configs if isinstance(config, dict))
    ids = next(filter(None, listed), frozenset[int]())
    return ids if tokenizer is None else ids | _token_ids(tokenizer.eos_token_id)


def _token_ids(setting: object) -> frozenset[int]:
    """Returns the ids in a setting that may be one id, a list of them, or null."""
    values = setting if isinstance(setting, list) else [setting]
    return frozenset(token for token in values if isinstance(token, int))


def encode_text(tokenizer: "Tokenizer | None", text: str, what: str, *, add_special_tokens: bool = False) -> list[int]:
    """Returns the tokens of a text that a user sent. `what` names the text in an error, as in "The prompt"."""
    if tokenizer is None:
        raise ConfigError(f"{what} is text, which needs a tokenizer. Send token ids, or unset skip_tokenizer_init.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"{what} is not valid Unicode at character {error.start}. Send it as UTF-8.") from None
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def shorten(
    tokenizer: "Tokenizer | None",
    text: str,
    count: int,
    *,
    keep_end: bool = False,
    chars_per_token: int = _CHARACTERS_PER_TOKEN,
) -> str:
    """Returns a start or an end of the text that has well over `count` tokens, or else all of it.

    Tokenising megabytes takes seconds and gigabytes, which a text that cannot fit must not cost. It tries
    `chars_per_token` first, and then twice as many each time: a low guess saves memory, and a high one time.
    """
    length = chars_per_token * (count + _CUT_MARGIN)
    while length < len(text):
        part = text[-length:] if keep_end else text[:length]
        if len(encode_text(tokenizer, part, "The text")) > count + _CUT_MARGIN:
            return part
        length *= 2
    return text


def token_spelling(tokenizer: Tokenizer, token: int) -> str | None:
    """Returns a token as the vocabulary spells it, or None if the vocabulary has no such id."""
    if not hasattr(tokenizer, "convert_ids_to_tokens"):  # a caller's own tokenizer need only encode and decode
        return decode(tokenizer, [token])
    piece = tokenizer.convert_ids_to_tokens(token)
    return None if piece is None else str(piece)


def is_special(tokenizer: Tokenizer, token: int) -> bool:
    """Returns whether `skip_special_tokens` leaves a token out. `all_special_ids` lists only some of those."""
    if decode(tokenizer, [token], skip_special_tokens=True):
        return False
    return bool(decode(tokenizer, [token]))  # a lone space has no text either, at the start of a text


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Returns the bytes that a token adds in the middle of a text, even if they are only a part of a character."""
    once = decode(tokenizer, [token])
    if "\N{REPLACEMENT CHARACTER}" in once:  # decoding lost the bytes, but the vocabulary's own spelling has them
        piece = token_spelling(tokenizer, token) or ""
        single_byte = _BYTE_FALLBACK_PIECE.fullmatch(piece)
        if single_byte is not None:
            return bytes.fromhex(single_byte[1])
        if all(character in _BYTE_BY_CHARACTER for character in piece):
            return bytes(_BYTE_BY_CHARACTER[character] for character in piece)

    # Some decoders drop the space before a text's first token, so the token is decoded after a copy of itself.
    twice = decode(tokenizer, [token, token])
    return twice[len(once) :].encode()


def decode(tokenizer: Tokenizer, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
    """Returns the text of these tokens, with every space that they spell."""
    return str(tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False))


def check_same_tokens(target: Tokenizer, drafter: Tokenizer, drafter_name: str) -> None:
    """Refuses a drafter's tokenizer unless every id means the same as in the target's.

    Only added tokens, such as chat markers, may exist on one side alone.
    """
    target_pieces = {token: piece for piece, token in target.get_vocab().items()}
    drafter_pieces = {token: piece for piece, token in drafter.get_vocab().items()}
    added_tokens = {*target.get_added_vocab().values(), *drafter.get_added_vocab().values()}

    for token in sorted(target_pieces.keys() | drafter_pieces.keys()):
        in_target = target_pieces.get(token)
        in_drafter = drafter_pieces.get(token)
        if in_target == in_drafter:
            continue
        is_on_one_side = in_target is None or in_drafter is None
        if is_on_one_side and token in added_tokens:
            continue
        raise CheckpointError(
            f"{drafter_name} has a different tokenizer from the target: id {token} is {in_drafter!r} "
            f"there and {in_target!r} in the target. Pick a drafter of the target's family, "
            "or decoding_type SA, which needs none."
        )
