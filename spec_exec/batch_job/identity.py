"""`JobIdentity`: what the results of a batch depend on, so that a run never adds to those of another."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError

_DIGEST_LENGTH = 12
# The options of `LlmArgs` that choose other tokens. The drafter is not among them, so it may change between runs.
_MODEL_OPTIONS = (
    "revision",
    "dtype",
    "quantization",
    "tokenizer_revision",
    "generation_config",
    "reasoning_parser",
    "max_seq_len",
    "allow_special_tokens_in_messages",
)
_MODEL_FILES = ("*.safetensors", "*.bin", "*.gguf", "*config.json", "tokenizer.json", "*.jinja")
_NUM_SAMPLES = 16  # places in a file, since reading all of the weights would delay the start
_SAMPLE_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class JobIdentity:
    """A short digest each of the input, the model and the settings. Every result carries them."""

    input: str
    model: str
    settings: str

    @classmethod
    def of(cls, input_digest: str, args: LlmArgs, settings: Mapping[str, Any]) -> Self:
        """Returns a job's identity. `settings` are the values of the flags that go into its requests."""
        sources = [_describe_source(name) for name in (args.model, args.lora, args.tokenizer)]
        options = {name: getattr(args, name) for name in _MODEL_OPTIONS}
        return cls(input=input_digest[:_DIGEST_LENGTH], model=_digest([sources, options]), settings=_digest(settings))

    @property
    def digest(self) -> str:
        """One short digest of all three parts."""
        return _digest([self.input, self.model, self.settings])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def _describe_source(name: str | None) -> object:
    """Returns what identifies a model, an adapter or a tokenizer: a hub id, or else the contents of local files.

    So a folder may move between runs, but may not be trained further.
    """
    if name is None:
        return None
    path = Path(name).expanduser()
    try:
        if path.is_file():
            return _sample(path)
        files = sorted(file for pattern in _MODEL_FILES for file in path.glob(pattern))
        return {file.name: _sample(file) for file in files} or name
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}. Check the model's files.") from None


def _sample(path: Path) -> str:
    """Returns a digest of a file's size, and of pieces that are spread evenly over it."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for index in range(_NUM_SAMPLES):
            file.seek(size * index // _NUM_SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
