"""Finds a checkpoint's files, in a folder or on the hub, and fetches weights only when asked."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from spec_exec.errors import CheckpointError

MODELSLIM = "quant_model_description.json"
_WEIGHTS = "model.safetensors"
_PICKLED_WEIGHTS = "pytorch_model.bin"


class Checkpoint:
    """Opening one reads only its config, so that a refusal never waits for a download."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        path = Path(name).expanduser()
        self.folder = path if path.is_dir() else None
        if name.endswith(".gguf"):
            raise self._quantised("GGUF")
        if path.is_file():
            raise CheckpointError(f"{name} is a file. Name the folder that holds config.json and the weights.")
        if self.folder is None and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise CheckpointError(f"The folder {name} does not exist. Give a checkpoint folder, or a hub id.")
        if self.folder is not None and revision is not None:
            raise CheckpointError(f"{name} is a folder, so it has no revision {revision}. Remove the revision.")
        self.config = self._read_config()

    def open_partner(self, name: str) -> "Checkpoint":
        """A drafter's checkpoint. It is this very one, revision and all, if the name leads here."""
        path = Path(name).expanduser()
        is_same = path.is_dir() and path.samefile(self.folder) if self.folder else name == self.name
        return self if is_same else Checkpoint(name)

    def check_readable(self) -> None:
        """Refuses a weight format that cannot be read."""
        if self.fp8_block is None and (quantisation := self.quantisation()):
            raise self._quantised(quantisation)

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """The outputs and inputs that share a scale, if the weights are FP8 in blocks."""
        match self.config.get("quantization_config"):
            case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
                return rows, columns
        return None

    def find(self, filename: str) -> Path | None:
        """The local path of one file, downloaded if need be; `None` if the checkpoint has no such file."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except hub_errors.LocalEntryNotFoundError:
            return None  # offline, and not in the cache
        except hub_errors.EntryNotFoundError:
            return None
        except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
            raise CheckpointError(self._explain(error, filename)) from None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {path}: {error}. Repair it, or download it again.") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} should hold a JSON object. Repair it, or download it again.")
        return content

    def weight_files(self) -> list[Path]:
        for filename in _WEIGHTS, _PICKLED_WEIGHTS:
            if (whole := self.find(filename)) is not None:
                return [whole]
            if shards := self._shard_by_tensor(filename):
                return [self._find_shard(shard) for shard in sorted(set(shards.values()))]
        raise self._missing(_WEIGHTS, "Save the model with transformers, or download it again.")

    def listed_tensors(self) -> list[str] | None:
        """The tensors' names, if they can be had without fetching any: from an index, or a local file's header."""
        names = list(self._shard_by_tensor(_WEIGHTS))
        if self.folder is not None and (whole := self.find(_WEIGHTS)) is not None:
            with suppress(OSError, SafetensorError), safe_open(whole, "pt") as file:  # loading reports any damage
                names = file.offset_keys()
        return [name.removeprefix("model.") for name in names] or None

    def _shard_by_tensor(self, filename: str) -> dict[str, str]:
        shards = (self.read_json(f"{filename}.index.json") or {}).get("weight_map")
        return {name: str(shard) for name, shard in shards.items()} if isinstance(shards, dict) else {}

    def _find_shard(self, shard: str) -> Path:
        if (path := self.find(shard)) is None:
            raise self._missing(shard, "Its index lists it; download the checkpoint again.")
        return path

    def _read_config(self) -> dict[str, Any]:
        if (config := self.read_json("config.json")) is not None:
            return config
        if "gguf" in self.name.lower() or (self.folder is not None and any(self.folder.glob("*.gguf"))):
            raise self._quantised("GGUF")
        raise self._missing("config.json", "Name a checkpoint in the transformers format.")

    def quantisation(self) -> str | None:
        for key in ("quantization_config", "compression_config", "quantization"):
            if settings := self.config.get(key):
                named = isinstance(settings, dict) and (settings.get("quant_method") or settings.get("quant_algo"))
                return str(named or ("MLX" if "quantization" in self.config else key))
        if (modelopt := self.read_json("hf_quant_config.json")) is not None:
            return f"ModelOpt {modelopt.get('quantization', {}).get('quant_algo', '')}".strip()
        described = (self.read_json(MODELSLIM) or {}).values()
        if kinds := sorted({kind for kind in described if isinstance(kind, str) and re.match(r"W\d+A\d", kind)}):
            return f"ModelSlim {kinds[0]}"
        return None

    def _quantised(self, format_name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is in the quantised format {format_name}, which cannot be read. "
            "Use the model's bfloat16 or float16 safetensors checkpoint."
        )

    def _missing(self, filename: str, remedy: str) -> CheckpointError:
        if self.folder is not None:
            return CheckpointError(f"{self.name} has no {filename}. {remedy}")
        if hub.is_offline_mode():
            return CheckpointError(
                f"{filename} of {self.name} is not in the local cache, and HF_HUB_OFFLINE is set. "
                "Unset it for one run, or name a folder."
            )
        return CheckpointError(
            f"{filename} of {self.name} could not be fetched: the hub has no such file, or cannot be reached. "
            f"Check the name and the connection. {remedy}"
        )

    def _explain(self, error: Exception, filename: str) -> str:
        if isinstance(error, hub_errors.GatedRepoError):
            return (
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision}. Name one of its branches, tags or commits."
        if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            return (
                f"{self.name} is neither a folder nor a model on the hub. "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            )
        reason = str(error).strip().partition("\n")[0]
        return f"Cannot fetch {filename} of {self.name}: {reason} Check the name, the connection and the disk."
