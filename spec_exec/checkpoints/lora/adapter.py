"""`Adapter`: a LoRA adapter's tensors, sorted by what each does to which tensor of the base model."""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.checkpoints.families import deepseek_v4
from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.lora.settings import ADAPTER_CONFIG, LoraSettings
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.checkpoints.target_spec import MODEL_DTYPES
from spec_exec.checkpoints.tensor_files import open_tensor_file
from spec_exec.checkpoints.weights import respell
from spec_exec.errors import CheckpointError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PEFT_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")
# The key of one of an update's tensors, and that of a whole tensor, which peft may have moved into an inner module.
_UPDATE_KEY = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_(embedding_)?[AB]|lora_B\.bias|lora_magnitude_vector)(\.weight)?"
)
_WHOLE_KEY = re.compile(r"(?P<module>.+?)(\.(?P<inner>base_layer|original_module|modules_to_save))?\.(?P<leaf>[^.]+)")
# The families that store their layers' matrices as [in, out], which peft calls fan_in_fan_out.
_TRANSPOSED_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt")


def bare_name(key: str) -> str:
    """Returns the name of a tensor or a module without the outer modules, which vary with the class that saved it."""
    return _WRAPPERS.sub("", key)


@dataclass(frozen=True, kw_only=True)
class Update:
    """A low-rank change to one matrix W, which becomes `W + scaling * up @ down`."""

    down: StoredTensor  # [rank, in], peft's A
    up: StoredTensor  # [out, rank], peft's B
    scaling: float
    is_transposed: bool  # whether W is stored as [in, out], as an embedding is
    magnitudes: StoredTensor | None  # [out]; DoRA then scales each output's weights to this length
    bias: StoredTensor | None  # [out]; times `scaling`, it is added to the module's bias

    @property
    def shape(self) -> tuple[int, int]:
        """The shape in which W is stored."""
        out_features = self.up.shape[0]
        in_features = self.down.shape[1]
        return (in_features, out_features) if self.is_transposed else (out_features, in_features)

    def merge(self, weight: StoredTensor) -> Tensor:
        """Returns the changed matrix in float32, so that it is rounded only once, by whoever packs it."""
        merged = read_floats(weight)
        by_output = merged.T if self.is_transposed else merged  # a view, [out, in]
        by_output.addmm_(read_floats(self.up), read_floats(self.down), alpha=self.scaling)
        if self.magnitudes is not None:
            lengths = torch.linalg.vector_norm(by_output, dim=1)
            by_output *= (read_floats(self.magnitudes) / lengths)[:, None]
        return merged

    def merge_bias(self, bias: StoredTensor) -> Tensor:
        """Returns the module's changed bias in float32."""
        assert self.bias is not None
        return read_floats(bias) + self.scaling * read_floats(self.bias)


def read_floats(stored: StoredTensor) -> Tensor:
    """Returns a float32 copy of a tensor, which is dequantised if need be."""
    tensor = stored.read()
    if not isinstance(tensor, Tensor):
        return tensor.dequantise()
    if tensor.dtype not in MODEL_DTYPES:
        raise CheckpointError(
            f"An adapter cannot be merged with {tensor.dtype} codes that no config explains. Use 16-bit checkpoints."
        )
    return tensor.to(torch.float32, copy=True)


class Adapter:
    """An adapter's changes to a base model of some `family`, by `common_name`. Opening it fetches its weights."""

    def __init__(self, files: ModelFiles, settings: LoraSettings, family: str) -> None:
        self.name = files.name
        self._settings = settings
        self._family = family
        # Whole tensors. The *frozen* ones are the base model's own, saved in case its vocabulary was resized.
        self.frozen: dict[str, StoredTensor] = {}
        self.trained: dict[str, StoredTensor] = {}

        parts_by_module = defaultdict[str, dict[str, StoredTensor]](dict)
        for key, tensor in _open_weights(files).items():
            name = key.removeprefix(_PEFT_PREFIX)
            if update_key := _UPDATE_KEY.fullmatch(name):
                parts_by_module[update_key["module"]][update_key["part"]] = tensor
            elif whole_key := _WHOLE_KEY.fullmatch(name):
                whole = self.frozen if whole_key["inner"] in ("base_layer", "original_module") else self.trained
                whole[self.common_name(f"{whole_key['module']}.{whole_key['leaf']}")] = tensor
            else:
                raise CheckpointError(
                    f"The adapter {self.name} holds {key}, which belongs to no module. Save it again."
                )
        self.updates = {
            self._common_module(module): self._update(module, parts) for module, parts in parts_by_module.items()
        }

    def common_name(self, key: str) -> str:
        """Returns the one name for a tensor, whether the key is the adapter's or the base model's.

        peft spells a layer's tensors as transformers does, and DeepSeek-V4's published files do not.
        """
        name = bare_name(key)
        if self._family in deepseek_v4.MODEL_TYPES and name.startswith("layers."):
            return respell(name, deepseek_v4.RESPELLINGS)
        return name

    def whole_tensors(self) -> dict[str, StoredTensor]:
        """Returns the tensors that take the place of the base model's, before any update."""
        return self.frozen | self.trained

    def changes(self, module: str) -> bool:
        """Returns whether a module's matrix is updated or replaced."""
        weight = f"{module}.weight"
        return module in self.updates or weight in self.frozen or weight in self.trained

    def _common_module(self, module: str) -> str:
        return self.common_name(f"{module}.weight").removesuffix(".weight")

    def _update(self, module: str, parts: dict[str, StoredTensor]) -> Update:
        """Returns the update that a module's tensors form, if they are just those that the settings imply."""
        is_embedding = any(part.startswith("lora_embedding") for part in parts)
        down, up = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A", "lora_B")
        rank = self._settings.rank(module)
        out_features = parts[up].shape[:1] if up in parts else ()
        in_features = parts[down].shape[-1:] if down in parts else ()

        expected = {down: (rank, *in_features), up: (*out_features, rank)}
        if self._settings.use_dora:
            expected["lora_magnitude_vector"] = out_features
        if self._settings.lora_bias:
            expected["lora_B.bias"] = out_features
        for part in sorted(expected.keys() | parts.keys()):
            found = parts[part].shape if part in parts else None
            if found != expected.get(part):
                raise CheckpointError(
                    f"The adapter {self.name} {_describe_mismatch(f'{module}.{part}', found, expected.get(part))}. "
                    f"Check that its weights and its {ADAPTER_CONFIG} belong together."
                )
            if not read_floats(parts[part]).isfinite().all():
                raise CheckpointError(
                    f"The adapter {self.name} has NaN or infinite values in {module}.{part}, as when training has "
                    "diverged. Use an earlier checkpoint of it."
                )

        is_transposed_layer = self._family in _TRANSPOSED_FAMILIES and module != "lm_head"
        return Update(
            down=parts[down],
            up=parts[up],
            scaling=self._settings.scaling(module),
            is_transposed=is_embedding or is_transposed_layer,
            magnitudes=parts.get("lora_magnitude_vector"),
            bias=parts.get("lora_B.bias"),
        )


def _open_weights(files: ModelFiles) -> dict[str, StoredTensor]:
    for filename in _WEIGHT_FILES:
        if files.find(filename) is None:
            continue
        (path,) = files.fetch_weights([filename], "Download the adapter again.")
        tensors = open_tensor_file(path)
        if not tensors:
            raise CheckpointError(f"{path} holds no tensors. Save the adapter again, with all its shards gathered.")
        return tensors
    raise files.missing_error(_WEIGHT_FILES[0], "Save the adapter with peft, or download it again.")


def _describe_mismatch(name: str, found: tuple[int, ...] | None, expected: tuple[int, ...] | None) -> str:
    if found is None:
        return f"lacks the tensor {name}"
    if expected is None:
        return f"holds {name}, which its settings leave unused"
    return f"stores {name} as {list(found)}, but its settings imply {list(expected)}"
