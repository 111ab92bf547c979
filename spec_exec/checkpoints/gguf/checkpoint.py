"""`GgufCheckpoint`: a GGUF model, presented as a checkpoint in the transformers format."""

from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gguf import LlamaFileType

from spec_exec.checkpoints.gguf import tokenizer
from spec_exec.checkpoints.gguf.architectures import architecture_of
from spec_exec.checkpoints.gguf.blocks import BLOCK_TYPES
from spec_exec.checkpoints.gguf.config import read_config
from spec_exec.checkpoints.gguf.file_names import locate
from spec_exec.checkpoints.gguf.generation_config import read_generation_config
from spec_exec.checkpoints.gguf.header import read_header
from spec_exec.checkpoints.gguf.sources import Paths, TensorSource, WideTable
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.kernels.formats import UNQUANTISED, WeightFormat


class GgufCheckpoint(Checkpoint):
    """A model in one GGUF file, or split over several. No other file beside them is read.

    Opening it reads only the headers, so that a refusal never waits for a download.
    """

    is_gguf = True
    config_name = "metadata"

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.files, self._parts = locate(name, revision)
        self._header = read_header(name, self.files, self._parts)
        architecture = architecture_of(self._header.metadata)
        self.config = read_config(self._header, architecture)
        self._mapper = architecture.mapper(self._header, self.config)
        self._sources = self._mapper.map_tensors()

    def check_readable(self) -> None:
        """Does nothing, since opening the model has refused every type that cannot be read."""

    def quantisation(self) -> str | None:
        """Returns a name such as "GGUF Q4_K_M", or None if all the tensors are floats."""
        counts = Counter(entry.type for entry in self._header.tensors.values() if entry.type in BLOCK_TYPES)
        if not counts:
            return None
        ((commonest_type, _),) = counts.most_common(1)
        mixture_names = {each.value: each.name.removeprefix("MOSTLY_") for each in LlamaFileType}
        mixture = self._header.metadata.get("general.file_type", int, -1)
        return f"GGUF {mixture_names.get(mixture, commonest_type.name)}"

    def stored_format(self, module: str) -> WeightFormat:
        if module == "lm_head":
            key = "model.embed_tokens.weight" if self.config["tie_word_embeddings"] else "lm_head.weight"
        else:
            key = f"model.{module}.weight"
        return self._sources[key].format if key in self._sources else UNQUANTISED

    def stored_name(self, name: str) -> str:
        return self._mapper.stored_name(name)

    def tensors(self) -> dict[str, StoredTensor]:
        paths = dict(zip(self._parts, self.weight_files(), strict=True))
        return {key: _stored_tensor(source, paths) for key, source in self._sources.items()}

    def listed_tensors(self) -> list[str]:
        return [key.removeprefix("model.") for key in self._sources]

    def weight_files(self) -> list[Path]:
        return self.files.fetch_weights(self._parts, "Download the model again.")

    def has_tokenizer(self) -> bool:
        return tokenizer.has_tokenizer(self._header.metadata)

    def load_tokenizer(self, *, use_fast: bool = True) -> Tokenizer:
        """Builds the file's own tokenizer. There is only a fast one."""
        return tokenizer.build_tokenizer(self._header.metadata)

    def find(self, filename: str) -> None:
        """Returns None: a file that lies beside the model may well be another model's."""

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if filename == "config.json":
            return self.config
        if filename == "generation_config.json":
            return self._generation_config
        return None

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return read_generation_config(self._header.metadata)


def _stored_tensor(source: TensorSource, paths: Paths) -> StoredTensor:
    read_shard = partial(source.read_shard, paths) if isinstance(source, WideTable) else None
    return StoredTensor(source.shape, partial(source.read, paths), read_shard=read_shard)
