"""`Checkpoint`: a model's config, tokenizer and tensors in the transformers format, and the base of other formats."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.quantised.detection import (
    check_unquantised,
    find_settings,
    read_scheme,
    warn_of_unused_settings,
)
from spec_exec.checkpoints.quantised.scheme import Scheme
from spec_exec.checkpoints.quantised.settings import Settings
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.checkpoints.tensor_files import open_tensor_file
from spec_exec.checkpoints.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from spec_exec.kernels.formats import UNQUANTISED, WeightFormat

_WEIGHTS = "model.safetensors"
_PICKLED_WEIGHTS = "pytorch_model.bin"
# By `model_type`: the start of the keys that transformers misnames when it saves a model, and their published start.
_MISNAMED_PREFIXES = {"kimi_k25": ("language_model.model.blocks.", "language_model.model.layers.")}


def has_whole_weights(files: ModelFiles) -> bool:
    """Returns whether there are a whole model's weights among these files, without fetching any."""
    return any(files.has(name) or files.has(f"{name}.index.json") for name in (_WEIGHTS, _PICKLED_WEIGHTS))


class Checkpoint:
    """A model's config, tokenizer and tensors, in a local folder or on the Hugging Face hub.

    Opening one reads only its config.json, so that a refusal never waits for a download. `open_checkpoint` picks the
    class. A subclass for another format sets `name`, `files` and `config` itself, and overrides the public methods.
    """

    is_gguf = False
    config_name = "config.json"  # what an error calls the place that `config` comes from

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.files = ModelFiles(name, revision)
        self.config = self._read_config()

    @property
    def revision(self) -> str | None:
        """The branch, tag or commit that was asked for."""
        return self.files.revision

    @property
    def folder(self) -> Path | None:
        """The folder that holds the files, or None if they are on the hub."""
        return self.files.folder

    def open_partner(self, name: str) -> "Checkpoint":
        """Opens the checkpoint of this target's drafter. If `name` leads here, that is this one, revision and all."""
        from spec_exec.checkpoints.opening import open_checkpoint  # which imports this class and its subclasses

        return self if self.is_named(name) else open_checkpoint(name)

    def is_named(self, name: str) -> bool:
        """Returns whether `name` is this checkpoint's, or another path to the same file or folder."""
        own_path = Path(self.name).expanduser()
        path = Path(name).expanduser()
        return name == self.name or (own_path.exists() and path.exists() and path.samefile(own_path))

    def check_readable(self) -> None:
        """Refuses a weight format, bit width or layout that cannot be read, without fetching any weights."""
        if self._scheme is None:
            check_unquantised(self.name, self.listed_tensors() or [])
        else:
            self._scheme.check_keys(self.listed_tensors() or [])

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """The rows and columns of a matrix that share a scale, or None unless the weights are FP8 in blocks.

        It is kept for plug-ins. `stored_format` describes every format.
        """
        match self.config.get("quantization_config"):
            case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
                return rows, columns
        return None

    def quantisation(self) -> str | None:
        """Returns the name of the quantised format that the weights are in, or None if they are plain floats."""
        return None if self._settings is None else self._settings.format_name

    def stored_format(self, module: str) -> WeightFormat:
        """Returns the format in which a module's matrix will be held, without fetching any weights.

        `module` is spelt as "layers.3.mlp.down_proj", "embed_tokens" or "lm_head". Floats are `UNQUANTISED`.
        """
        return UNQUANTISED if self._scheme is None else self._scheme.stored_format(module)

    def tensors(self) -> dict[str, StoredTensor]:
        """Returns every tensor by its key, as transformers spells it. This fetches the weight files."""
        scheme = self._scheme  # so that a refusal comes before the download
        tensors: dict[str, StoredTensor] = {}
        for path in self.weight_files():
            tensors.update({self._published_key(key): tensor for key, tensor in open_tensor_file(path).items()})
        if scheme is None:
            return tensors
        warn_of_unused_settings(scheme)
        return scheme.gather(tensors)

    def stored_name(self, name: str) -> str:
        """Returns what the files call a tensor such as "layers.3.mlp.down_proj.weight", for an error to name it."""
        return name

    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.files)

    def load_tokenizer(self, *, use_fast: bool = True) -> Tokenizer:
        """Loads the checkpoint's own tokenizer, with its chat template."""
        return load_tokenizer(self.files, use_fast=use_fast)

    def find(self, filename: str) -> Path | None:
        """Returns the local path of one file, which is downloaded if need be, or None if there is no such file."""
        return self.files.find(filename)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """Returns the object in one of the checkpoint's JSON files, or None if there is no such file."""
        return self.files.read_json(filename)

    def weight_files(self) -> list[Path]:
        """Returns the local paths of all the weight files, downloaded if need be. Safetensors come before pickles."""
        for filename in (_WEIGHTS, _PICKLED_WEIGHTS):
            is_whole = self.find(filename) is not None
            names = [filename] if is_whole else sorted(set(self._read_index(filename).values()))
            if names:
                return self.files.fetch_weights(names, "Its index lists it; download the checkpoint again.")
        raise self.files.missing_error(_WEIGHTS, "Save the model with transformers, or download it again.")

    def listed_tensors(self) -> list[str] | None:
        """Returns the tensors' names, from an index or a local file's header, or None if that would need a download."""
        names = list(self._read_index(_WEIGHTS))
        whole = None if self.folder is None else self.find(_WEIGHTS)
        if whole is not None:
            with suppress(OSError, SafetensorError), safe_open(whole, "pt") as file:  # loading reports any damage
                names = file.offset_keys()
        if not names:
            return None
        return [self._published_key(name).removeprefix("model.") for name in names]

    @cached_property
    def _settings(self) -> Settings | None:
        return find_settings(self.name, self.config, self.read_json)

    @cached_property
    def _scheme(self) -> Scheme | None:
        return None if self._settings is None else read_scheme(self._settings, self.config)

    def _published_key(self, key: str) -> str:
        """Returns a key of the files as the family's published checkpoints spell it."""
        match _MISNAMED_PREFIXES.get(str(self.config.get("model_type"))):
            case (saved, published) if key.startswith(saved):
                return published + key.removeprefix(saved)
        return key

    def _read_index(self, filename: str) -> dict[str, str]:
        """Returns the shard that holds each tensor, if the weights of `filename` are split over several files."""
        index = self.read_json(f"{filename}.index.json") or {}
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict):
            return {}
        return {name: str(shard) for name, shard in weight_map.items()}

    def _read_config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if config is None:
            raise self.files.missing_error(
                "config.json", "Name a checkpoint in the transformers format, or a GGUF file."
            )
        return config
