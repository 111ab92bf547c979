"""Builds the tokenizer that a GGUF file describes: byte-level BPE, or SentencePiece's BPE by scores or by merges."""

import re
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from spec_exec.checkpoints.gguf.metadata import Metadata, StringArray
from spec_exec.checkpoints.gguf.splitters import SPLITTERS
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.errors import CheckpointError

_REMEDY = "Use the model's safetensors checkpoint or, for a target, name its original tokenizer with --tokenizer."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells one
_FILLER = re.compile(r"\[PAD\d+\]")  # it stands for a row of the embedding that has no token
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_UNSUPPORTED_FLAGS = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED_TYPES = (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
# These are special in Gemma 4's own tokenizer. The converter makes them ordinary, for the sake of llama.cpp's parser.
_GEMMA4_MARKERS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def has_tokenizer(metadata: Metadata) -> bool:
    return metadata.get("tokenizer.ggml.tokens", StringArray) is not None


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    """Returns the file's tokenizer, with its special tokens and chat templates, ready to be used from any thread."""
    from transformers import PreTrainedTokenizerFast  # slow to import, so only once a model is loaded

    if not has_tokenizer(metadata):
        raise CheckpointError(f"{metadata.model_name} holds no tokenizer. {_REMEDY}")
    vocabulary = _Vocabulary(metadata)
    # It starts empty and is filled in place, since transformers copies what it is given, through JSON. It gets no
    # `name_or_path`, which transformers would look up on the hub.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(models.BPE()),
        chat_template=_read_chat_templates(metadata),
        clean_up_tokenization_spaces=False,
    )
    try:
        vocabulary.fill(tokenizer.backend_tokenizer)
        tokenizer.add_special_tokens(dict(vocabulary.pieces_by_role))
        tokenizer.encode("")  # the first call fixes its truncation settings; later ones are safe on any thread
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises bare exceptions
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(f"The tokenizer in {metadata.model_name} is damaged ({reason}). {_REMEDY}") from None
    return tokenizer


def read_token_types(settings: Metadata, num_tokens: int) -> list[int]:
    """Returns the `TokenType` of each token. `settings` are those under `tokenizer.ggml`."""
    types = _read_for_each_token(settings, "token_type", num_tokens, default=TokenType.NORMAL)
    if settings.get("model", str) == "gemma4":
        for token, piece in enumerate(settings.require("tokens", StringArray)):
            if piece in _GEMMA4_MARKERS:
                types[token] = TokenType.CONTROL
    return types


def _read_for_each_token(settings: Metadata, key: str, num_tokens: int, default: float) -> list[Any]:
    values = settings.get(key, np.ndarray)
    if values is None:
        return [default] * num_tokens
    if len(values) != num_tokens:
        raise CheckpointError(
            f"{settings.model_name} has {num_tokens} tokens, but {len(values)} values under {settings.prefix}{key}. "
            "Convert the model again."
        )
    return list(values.tolist())


def _read_chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    """Returns the one template, or all of them by name."""
    default = metadata.get("tokenizer.chat_template", str)
    names = metadata.get("tokenizer.chat_templates", StringArray)
    if names is None:
        return default
    templates = {name: metadata.require(f"tokenizer.chat_template.{name}", str) for name in names}
    if default is not None:
        templates["default"] = default
    return templates


class _Vocabulary:
    """The tokens of a file, and the settings that say how a text becomes them. A *piece* is a token's spelling."""

    def __init__(self, metadata: Metadata) -> None:
        settings = metadata.under("tokenizer.ggml")
        self._settings = settings
        is_sentencepiece = settings.get("model", str) == "llama"
        # No key says so, but Phi-3 drops the white space after its markers, and then starts a text anew.
        self._is_phi3 = is_sentencepiece and metadata.get("general.architecture", str) == "phi3"

        self._pieces = list(settings.require("tokens", StringArray))
        self._types = read_token_types(settings, len(self._pieces))
        if is_sentencepiece:  # the converter spells Gemma 3's runs of spaces plainly, and the original does not
            self._pieces = [piece if piece.strip(" ") else piece.replace(" ", _SPACE) for piece in self._pieces]
        self._ids: dict[str, int] = {}
        for token, piece in enumerate(self._pieces):
            is_filler = self._types[token] != TokenType.NORMAL and _FILLER.fullmatch(piece)
            if not is_filler:
                self._ids.setdefault(piece, token)

        self.pieces_by_role: dict[str, str] = {}  # as the keywords of a transformers tokenizer
        for role, name in _ROLES.items():
            role_token = settings.get(f"{name}_token_id", int, -1)
            if 0 <= role_token < len(self._pieces) and self._pieces[role_token] in self._ids:
                self.pieces_by_role[role] = self._pieces[role_token]

    def fill(self, tokenizer: tokenizers.Tokenizer) -> None:
        """Gives an empty tokenizer these tokens, and all the steps between them and a text."""
        for key in _UNSUPPORTED_FLAGS:
            if self._settings.get(key, bool):
                raise self._settings.unsupported(key, _REMEDY)
        if self._settings.get("precompiled_charsmap", object) is not None:
            raise self._settings.unsupported("precompiled_charsmap", _REMEDY)

        match self._settings.get("model", str):
            case "gpt2":
                self._fill_byte_level(tokenizer)
            case "llama":
                self._fill_characters(tokenizer, self._merges_by_score(), adds_space_by_default=True)
            case "gemma4":
                self._fill_characters(tokenizer, self._listed_merges(), adds_space_by_default=False)
            case _:
                raise self._settings.unsupported("model", _REMEDY)

        added = [self._added_token(token) for token in self._ids.values() if self._types[token] in _ADDED_TYPES]
        tokenizer.add_tokens(added)

    def _added_token(self, token: int) -> AddedToken:
        """Returns a token that is matched before a text is cut into words. A special one is left out of an output."""
        piece = self._pieces[token]
        return AddedToken(
            piece,
            special=self._types[token] in _SPECIAL_TYPES,
            normalized=not piece.strip(_SPACE),  # a run of spaces is matched once the text's are respelt
            rstrip=self._is_phi3 and piece not in _PHI3_KEEPS_SPACE_AFTER,
        )

    def _fill_byte_level(self, tokenizer: tokenizers.Tokenizer) -> None:
        splitter = SPLITTERS.get(self._settings.get("pre", str, ""))
        if splitter is None:
            raise self._settings.unsupported("pre", _REMEDY)
        if self._settings.get("add_space_prefix", bool):
            raise self._settings.unsupported("add_space_prefix", _REMEDY)

        tokenizer.model = models.BPE(self._ids, self._listed_merges(), ignore_merges=splitter.prefers_whole_words)
        if self._settings.get("normalizer.nfc", bool, splitter.composes):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in splitter.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = self._ends(adds_bos_by_default=splitter.adds_bos)

    def _fill_characters(
        self, tokenizer: tokenizers.Tokenizer, merges: list[tuple[str, str]], *, adds_space_by_default: bool
    ) -> None:
        """Fills in SentencePiece's kind, which merges characters, and spells in bytes those that have no token."""
        unknown = self.pieces_by_role.get("unk_token")
        tokenizer.model = models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        normalising = [normalizers.NFC()] if self._settings.get("normalizer.nfc", bool) else []
        tokenizer.normalizer = normalizers.Sequence([*normalising, normalizers.Replace(" ", _SPACE)])

        scheme = self._settings.get("metaspace.prepend_scheme", str)  # it is there if the original was a Metaspace
        adds_space = self._settings.get("add_space_prefix", bool, adds_space_by_default)
        if scheme is not None:
            adds_space = scheme != "never"
        splits = [pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme or "never", split=False)]
        if scheme is None and adds_space:
            # SentencePiece puts a space before a text even if one is there, which Metaspace never does. So this step
            # adds a plain space, of which none is left, and the next respells it.
            where = "always" if self._is_phi3 else "first"  # the former is after each special token too
            splits.insert(0, pre_tokenizers.Metaspace(" ", prepend_scheme=where, split=False))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)

        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if adds_space:
            steps.append(decoders.Strip(" ", left=1))
        tokenizer.decoder = decoders.Sequence(steps)
        tokenizer.post_processor = self._ends(adds_bos_by_default=True)

    def _listed_merges(self) -> list[tuple[str, str]]:
        pieces = {piece: piece for piece in self._ids}  # the merges share these strings, which saves much memory
        pairs = (merge.split(" ") for merge in self._settings.require("merges", StringArray))
        return [(pieces[left], pieces[right]) for left, right in pairs]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """Returns SentencePiece's rule as merges: of all adjacent pairs, join the one whose piece scores highest."""
        scores = _read_for_each_token(self._settings, "scores", len(self._pieces), default=0.0)
        ordinary = {piece: token for piece, token in self._ids.items() if self._types[token] == TokenType.NORMAL}
        merges = []
        for piece in sorted(ordinary, key=lambda each: -scores[ordinary[each]]):
            pairs = ((piece[:cut], piece[cut:]) for cut in range(len(piece) - 1, 0, -1))
            merges += [(left, right) for left, right in pairs if left in ordinary and right in ordinary]
        return merges

    def _ends(self, *, adds_bos_by_default: bool) -> processors.TemplateProcessing:
        """Returns the step that puts BOS before a text and EOS after it, where the file asks for them."""
        template = ["$A"]
        if self._settings.get("add_bos_token", bool, adds_bos_by_default):
            template.insert(0, "bos_token")
        if self._settings.get("add_eos_token", bool):
            template.append("eos_token")

        added = []
        for role in set(template) & _ROLES.keys():
            if role not in self.pieces_by_role:
                raise self._settings.unsupported(f"{role}_id", _REMEDY)
            piece = self.pieces_by_role[role]
            added.append({"id": role, "ids": [self._ids[piece]], "tokens": [piece]})
        return processors.TemplateProcessing(single=template, special_tokens=added)
