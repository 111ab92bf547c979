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

MODELSLIM = "quant_model_description.json"  # where ModelSlim records how it quantised or rotated a model
_MODELOPT = "hf_quant_config.json"  # where ModelOpt records how it quantised one
_WEIGHTS = "model.safetensors"
_PICKLED_WEIGHTS = "pytorch_model.bin"
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_MODELSLIM_FORMAT = re.compile(r"W\d+A\d")  # the bits of weights and activations, as in W8A8


class Checkpoint:
    """A model's files, in a local folder or on the Hugging Face hub.

    Opening one reads only its config.json, so that a refusal never waits for a download.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        path = Path(name).expanduser()
        self.folder = path if path.is_dir() else None  # None for a checkpoint on the hub

        if name.endswith(".gguf"):
            raise self._quantised_error("GGUF")
        if path.is_file():
            raise CheckpointError(f"{name} is a file. Name the folder that holds config.json and the weights.")
        looks_like_path = name.startswith((".", "/", "~")) or name.count("/") > 1
        if self.folder is None and looks_like_path:
            raise CheckpointError(f"The folder {name} does not exist. Give a checkpoint folder, or a hub id.")
        if self.folder is not None and revision is not None:
            raise CheckpointError(f"{name} is a folder, so it has no revision {revision}. Remove the revision.")

        self.config = self._read_config()

    def open_partner(self, name: str) -> "Checkpoint":
        """Opens the checkpoint of this target's drafter. If `name` leads here, that is this one, revision and all."""
        if self.folder is None:
            is_same = name == self.name
        else:
            path = Path(name).expanduser()
            is_same = path.is_dir() and path.samefile(self.folder)
        return self if is_same else Checkpoint(name)

    def check_readable(self) -> None:
        """Refuses a weight format that cannot be read, which is any quantised one but FP8 in blocks."""
        if self.fp8_block is not None:
            return
        format_name = self.quantisation()
        if format_name is not None:
            raise self._quantised_error(format_name)

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """The rows and columns of a matrix that share a scale, or None unless the weights are FP8 in blocks."""
        match self.config.get("quantization_config"):
            case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
                return rows, columns
        return None

    def quantisation(self) -> str | None:
        """Returns the name of the quantised format that the weights are in, or None if they are plain floats."""
        for key in _QUANTISATION_KEYS:
            settings = self.config.get(key)
            if not settings:
                continue
            if isinstance(settings, dict):
                method = settings.get("quant_method") or settings.get("quant_algo")
                if method:
                    return str(method)
            return "MLX" if "quantization" in self.config else key  # MLX names no method, but has a key of its own

        modelopt = self.read_json(_MODELOPT)
        if modelopt is not None:
            algorithm = modelopt.get("quantization", {}).get("quant_algo", "")
            return f"ModelOpt {algorithm}".strip()

        modelslim = self.read_json(MODELSLIM) or {}
        formats = [value for value in modelslim.values() if isinstance(value, str) and _MODELSLIM_FORMAT.match(value)]
        return f"ModelSlim {min(formats)}" if formats else None

    def find(self, filename: str) -> Path | None:
        """Returns the local path of one file, which is downloaded if need be, or None if there is no such file."""
        if self.folder is not None:
            path = self.folder / filename
            return path if path.is_file() else None
        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except hub_errors.LocalEntryNotFoundError:
            return None  # offline, and not in the cache
        except hub_errors.EntryNotFoundError:
            return None
        except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
            raise CheckpointError(self._explain_hub_error(error, filename)) from None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """Returns the object in one of the checkpoint's JSON files, or None if there is no such file."""
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {path}: {error}. Repair it, or download it again.") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} should hold a JSON object. Repair it, or download it again.")
        return content

    def weight_files(self) -> list[Path]:
        """Returns the local paths of all the weight files, downloaded if need be. Safetensors come before pickles."""
        for filename in (_WEIGHTS, _PICKLED_WEIGHTS):
            whole = self.find(filename)
            if whole is not None:
                return [whole]
            shards = set(self._read_index(filename).values())
            if shards:
                return [self._find_shard(shard) for shard in sorted(shards)]
        raise self._missing_error(_WEIGHTS, "Save the model with transformers, or download it again.")

    def listed_tensors(self) -> list[str] | None:
        """Returns the tensors' names, from an index or a local file's header, or None if that would need a download."""
        names = list(self._read_index(_WEIGHTS))
        whole = None if self.folder is None else self.find(_WEIGHTS)
        if whole is not None:
            with suppress(OSError, SafetensorError), safe_open(whole, "pt") as file:  # loading reports any damage
                names = file.offset_keys()
        if not names:
            return None
        return [name.removeprefix("model.") for name in names]

    def _read_index(self, filename: str) -> dict[str, str]:
        """Returns the shard that holds each tensor, if the weights of `filename` are split over several files."""
        index = self.read_json(f"{filename}.index.json") or {}
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict):
            return {}
        return {name: str(shard) for name, shard in weight_map.items()}

    def _find_shard(self, shard: str) -> Path:
        path = self.find(shard)
        if path is None:
            raise self._missing_error(shard, "Its index lists it; download the checkpoint again.")
        return path

    def _read_config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if config is not None:
            return config
        holds_gguf = self.folder is not None and any(self.folder.glob("*.gguf"))
        if holds_gguf or "gguf" in self.name.lower():
            raise self._quantised_error("GGUF")
        raise self._missing_error("config.json", "Name a checkpoint in the transformers format.")

    def _quantised_error(self, format_name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is in the quantised format {format_name}, which cannot be read. "
            "Use the model's bfloat16 or float16 safetensors checkpoint."
        )

    def _missing_error(self, filename: str, remedy: str) -> CheckpointError:
        """Returns the error for a file that `find` did not find, which depends on where it was looked for."""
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

    def _explain_hub_error(self, error: Exception, filename: str) -> str:
        """Returns the cause and the remedy of a failed download."""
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
