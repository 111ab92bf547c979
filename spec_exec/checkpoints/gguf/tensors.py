"""Presents the tensors of a GGUF model with the names and the layouts that transformers gives them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spec_exec.checkpoints.gguf import blocks
from spec_exec.checkpoints.gguf.header import Header, TensorEntry
from spec_exec.errors import CheckpointError
from spec_exec.kernels.formats import UNQUANTISED, WeightFormat
from spec_exec.kernels.quantised import Matrix, QuantisedMatrix

_LAYER_TENSOR = re.compile(r"blk\.(?P<layer>\d+)\.(?P<module>.+)\.(?P<kind>weight|bias)")
_LAYER_KEY = re.compile(r"layers\.(?P<layer>\d+)\.(?P<module>.+)\.(?P<kind>weight|bias)")
_EXPERT_MODULE = re.compile(r"mlp\.experts\.\d+\.(?P<projection>\w+)_proj")
_OUTER_KEYS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",  # GLM's name for it
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.eh_proj": "eh_proj",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}
# Each of these holds all of a layer's experts, and these projections of each, one after the other.
_STACKED_EXPERTS = {
    "ffn_gate_exps": ("gate_proj",),
    "ffn_up_exps": ("up_proj",),
    "ffn_down_exps": ("down_proj",),
    "ffn_gate_up_exps": ("gate_proj", "up_proj"),
}

Paths = Mapping[str, Path]
"""The local path of each part of the model, by its filename."""


@dataclass(frozen=True, slots=True)
class PlainTensor:
    """A tensor that the file holds just as transformers would."""

    entry: TensorEntry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def format(self) -> WeightFormat:
        return UNQUANTISED if self.entry.type in blocks.FLOAT_TYPES else blocks.format_of(self.entry.type)

    def read(self, paths: Paths) -> Matrix:
        return _read_entry(self.entry, paths)


@dataclass(frozen=True, slots=True)
class InterleavedHeads(PlainTensor):
    """Llama's query or key projection. In GGUF, the rows of the two halves of each head alternate."""

    head_dim: int

    def read(self, paths: Paths) -> Matrix:
        stored_rows = torch.arange(self.shape[0]).view(-1, self.head_dim // 2, 2)  # [heads, pairs, halves]
        return _read_entry(self.entry, paths)[stored_rows.transpose(1, 2).flatten()]


@dataclass(frozen=True, slots=True)
class LatentExpansion:
    """MLA's `kv_b_proj`, of which GGUF holds the keys' half transposed.

    The two halves are then quantised along different axes, so they can be joined only as floats. They are small.
    """

    keys: TensorEntry  # [heads, kv_lora_rank, qk_nope_head_dim]
    values: TensorEntry  # [heads, v_head_dim, kv_lora_rank]

    @property
    def shape(self) -> tuple[int, ...]:
        num_heads, rank, key_dim = self.keys.shape
        return num_heads * (key_dim + self.values.shape[1]), rank

    @property
    def format(self) -> WeightFormat:
        return UNQUANTISED

    def read(self, paths: Paths) -> Matrix:
        keys = _read_floats(self.keys, paths)
        values = _read_floats(self.values, paths)
        return torch.cat([keys.transpose(1, 2), values], dim=1).view(self.shape)


TensorSource = PlainTensor | LatentExpansion


def map_tensors(header: Header, config: dict[str, Any]) -> dict[str, TensorSource]:
    """Returns how to read each tensor, by the key that transformers has for it. It refuses one that it cannot place."""
    mapper = _Mapper(header, config)
    return {key: source for entry in header.tensors.values() for key, source in mapper.sources(entry)}


def gguf_name(name: str, header: Header) -> str:
    """Returns GGUF's name for a tensor that transformers has under `model.`, whether or not the file holds it."""
    in_layer = _LAYER_KEY.fullmatch(name)
    if in_layer is None:
        return next((stored for stored, key in _OUTER_KEYS.items() if key.removeprefix("model.") == name), name)
    modules = [stored for stored, module in _LAYER_MODULES.items() if module == in_layer["module"]]
    expert = _EXPERT_MODULE.fullmatch(in_layer["module"])
    if expert is not None:
        modules = [f"ffn_{expert['projection']}_exps"]
    spellings = [f"blk.{in_layer['layer']}.{module}.{in_layer['kind']}" for module in modules] or [name]
    return next((spelling for spelling in spellings if spelling in header.tensors), spellings[0])


class _Mapper:
    """Finds the tensors of transformers that each tensor of a file holds."""

    def __init__(self, header: Header, config: dict[str, Any]) -> None:
        self._model_name = header.metadata.model_name
        self._tensors = header.tensors
        self._config = config
        self._interleaves_heads = header.metadata.require("general.architecture", str) == "llama"

    def sources(self, entry: TensorEntry) -> Iterator[tuple[str, TensorSource]]:
        in_layer = _LAYER_TENSOR.fullmatch(entry.name)
        if in_layer is not None:
            for key, source in self._layer_sources(entry, in_layer["module"], in_layer["kind"]):
                yield f"model.layers.{in_layer['layer']}.{key}", source
        elif entry.name in _OUTER_KEYS:
            yield _OUTER_KEYS[entry.name], PlainTensor(entry)
        else:
            raise self._unknown_error(entry)

    def _layer_sources(self, entry: TensorEntry, module: str, kind: str) -> Iterator[tuple[str, TensorSource]]:
        """Yields the keys within a layer. `kind` is "weight" or "bias"."""
        if module in ("attn_q", "attn_k") and self._interleaves_heads:
            self._check_shape(entry, self._rows_of(module), *entry.shape[1:])
            yield f"{_LAYER_MODULES[module]}.{kind}", InterleavedHeads(entry, self._config["head_dim"])
        elif module in _LAYER_MODULES:
            yield f"{_LAYER_MODULES[module]}.{kind}", PlainTensor(entry)
        elif module == "attn_qkv" and "head_dim" in self._config:
            yield from self._fused_qkv(entry, kind)
        elif module in _STACKED_EXPERTS and "moe_intermediate_size" in self._config:
            yield from self._experts(entry, _STACKED_EXPERTS[module], kind)
        elif module == "exp_probs_b":
            yield "mlp.gate.e_score_correction_bias", PlainTensor(entry)
        elif module in ("attn_k_b", "attn_v_b") and "kv_lora_rank" in self._config:
            yield f"self_attn.kv_b_proj.{kind}", self._latent_expansion(entry.name.replace(module, "{}"))
        else:
            raise self._unknown_error(entry)

    def _rows_of(self, module: str) -> int:
        heads_key = "num_attention_heads" if module == "attn_q" else "num_key_value_heads"
        return int(self._config[heads_key] * self._config["head_dim"])

    def _fused_qkv(self, entry: TensorEntry, kind: str) -> Iterator[tuple[str, TensorSource]]:
        modules = ("attn_q", "attn_k", "attn_v")
        sizes = [self._rows_of(module) for module in modules]
        self._check_shape(entry, sum(sizes), *entry.shape[1:])
        for module, rows in zip(modules, entry.split(sizes), strict=True):
            yield from self._layer_sources(rows, module, kind)

    def _experts(
        self, entry: TensorEntry, projections: tuple[str, ...], kind: str
    ) -> Iterator[tuple[str, PlainTensor]]:
        num_experts = self._config.get("n_routed_experts") or self._config["num_experts"]
        shape = (self._config["moe_intermediate_size"], self._config["hidden_size"])
        num_rows, num_columns = reversed(shape) if "down_proj" in projections else shape
        self._check_shape(entry, num_experts, len(projections) * num_rows, num_columns)
        for index, expert in enumerate(entry.unstack()):
            for projection, rows in zip(projections, expert.split([num_rows] * len(projections)), strict=True):
                yield f"mlp.experts.{index}.{projection}.{kind}", PlainTensor(rows)

    def _latent_expansion(self, name_pattern: str) -> LatentExpansion:
        names = [name_pattern.format(module) for module in ("attn_k_b", "attn_v_b")]
        for name in names:
            if name not in self._tensors:
                raise CheckpointError(f"{self._model_name} lacks the tensor {name}. Convert the model again.")
        keys, values = (self._tensors[name] for name in names)
        num_heads = self._config["num_attention_heads"]
        self._check_shape(keys, num_heads, self._config["kv_lora_rank"], self._config["qk_nope_head_dim"])
        self._check_shape(values, num_heads, self._config["v_head_dim"], self._config["kv_lora_rank"])
        return LatentExpansion(keys, values)

    def _check_shape(self, entry: TensorEntry, *shape: int) -> None:
        if entry.shape != shape:
            raise CheckpointError(
                f"{self._model_name} stores {entry.name} as {list(entry.shape)}, but its metadata implies "
                f"{list(shape)}. Convert the model again."
            )

    def _unknown_error(self, entry: TensorEntry) -> CheckpointError:
        return CheckpointError(
            f"{self._model_name} holds the tensor {entry.name}, for which {self._config['model_type']} has no use. "
            "Use the model's safetensors checkpoint."
        )


def _read_entry(entry: TensorEntry, paths: Paths) -> Matrix:
    """Returns floats as a view with a memory mapping of its own, or quantised rows as one matrix."""
    path = paths[entry.filename]
    if path.stat().st_size < entry.end:
        raise CheckpointError(f"{path} is truncated within its tensor {entry.name}. Delete it and download it again.")
    if entry.type in blocks.FLOAT_TYPES:
        mapped = np.memmap(path, np.uint8, mode="c", offset=entry.start, shape=(entry.num_bytes,))
        return torch.from_numpy(mapped).view(blocks.FLOAT_TYPES[entry.type]).view(entry.shape)
    with path.open("rb") as file:
        file.seek(entry.start)
        matrix = blocks.read_matrix(file, entry.type, math.prod(entry.shape[:-1]), entry.shape[-1])
    if not blocks.has_finite_scales(matrix):
        raise CheckpointError(
            f"{path} is damaged: its tensor {entry.name} has a scale that is infinite or NaN. "
            "Download it again, or use another file of the model."
        )
    return matrix


def _read_floats(entry: TensorEntry, paths: Paths) -> Tensor:
    stored = _read_entry(entry, paths)
    return stored.dequantise().view(entry.shape) if isinstance(stored, QuantisedMatrix) else stored
