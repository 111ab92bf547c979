"""Qwen3-Next, Qwen3.5 and Qwen3.6, with their MTP layers. GGUF names a DeltaNet's parts after Mamba's, as `ssm`.

Qwen3-Next is presented as Qwen3.5-MoE, which has the same maths. The original fuses two projections that GGUF stores
apart, often in different types, so they could be fused again only as floats.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.gguf.architectures.common import (
    FULL,
    Config,
    read_count,
    read_gqa,
    read_layer_flags,
)
from spec_exec.checkpoints.gguf.architectures.qwen import accept_image_settings
from spec_exec.checkpoints.gguf.header import Header, TensorEntry
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.sources import (
    ConvertedFloats,
    PermutedInputs,
    PickedRows,
    PlainTensor,
    TensorSource,
    without_one,
)
from spec_exec.checkpoints.gguf.tensors import Sources, TensorMapper, qkv_rows

_LINEAR = "linear_attention"
_MTP_LAYER_KEY = re.compile(r"mtp\.layers\.(?P<layer>\d+)\.(?P<rest>.+)")
_MTP_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
    "embed_tokens": "embed_tokens",
    "shared_head_head": "lm_head",
}


def read_dense(settings: Metadata, header: Header) -> Config:
    width = settings.require("feed_forward_length", int)
    return _read_attention(settings, header) | {"model_type": "qwen3_5_text", "intermediate_size": width}


def read_moe(settings: Metadata, header: Header) -> Config:
    settings.get("feed_forward_length", int)  # no layer is dense
    if not settings.get("expert_weights_norm", bool, True):
        raise settings.unsupported("expert_weights_norm")
    return _read_attention(settings, header) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": settings.require("expert_count", int),
        "num_experts_per_tok": settings.require("expert_used_count", int),
        "moe_intermediate_size": settings.require("expert_feed_forward_length", int),
        "shared_expert_intermediate_size": settings.require("expert_shared_feed_forward_length", int),
    }


def _read_attention(settings: Metadata, header: Header) -> Config:
    """Returns the settings of both types of layer, and which is where. GGUF counts the MTP layers among the blocks."""
    accept_image_settings(settings)
    config = read_gqa(settings, header, partial_rope=True)

    num_blocks = settings.require("block_count", int)
    num_mtp_layers = settings.get("nextn_predict_layers", int, 0)
    if not 0 <= num_mtp_layers < num_blocks:
        raise settings.unsupported("nextn_predict_layers")
    num_layers = num_blocks - num_mtp_layers
    interval = read_count(settings, "full_attention_interval", 4)
    is_recurrent = read_layer_flags(settings, "attention.recurrent_layers", interval)[:num_layers]

    num_key_heads = read_count(settings, "ssm.group_count")
    num_value_heads = read_count(settings, "ssm.time_step_rank")
    value_size = read_count(settings, "ssm.inner_size")
    if num_value_heads % num_key_heads != 0 or value_size % num_value_heads != 0:
        raise settings.unsupported("ssm.time_step_rank")
    return config | {
        "num_hidden_layers": num_layers,
        "mtp_num_hidden_layers": num_mtp_layers,
        "layer_types": [_LINEAR if flag else FULL for flag in is_recurrent],
        "attention_bias": any(name.endswith(".attn_output.bias") for name in header.tensors),
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": read_count(settings, "ssm.state_size"),
        "linear_value_head_dim": value_size // num_value_heads,
        "linear_conv_kernel_dim": read_count(settings, "ssm.conv_kernel"),
    }


class Qwen35Mapper(TensorMapper):
    """Undoes what the converter does to the norms, to a DeltaNet's decay rates, and to the order of its value heads.

    In transformers, the value heads that share a key head are adjacent. In GGUF, the first of every key head's come
    first, then the second ones, and so on.
    """

    modules: Mapping[str, str] = {
        **TensorMapper.modules,
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }
    parameters: Mapping[str, str] = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}

    def __init__(self, header: Header, config: Config) -> None:
        super().__init__(header, config)
        self.num_layers: int = config["num_hidden_layers"]
        self.num_key_heads: int = config["linear_num_key_heads"]
        self.num_value_heads: int = config["linear_num_value_heads"]
        self.value_head_dim: int = config["linear_value_head_dim"]
        self.key_size: int = self.num_key_heads * config["linear_key_head_dim"]
        self.value_size = self.num_value_heads * self.value_head_dim
        self.num_channels = 2 * self.key_size + self.value_size  # the queries, the keys and the values
        # What the MTP layers share is stored with the first of them.
        prefix = f"blk.{self.num_layers}.nextn"
        shared = {f"{prefix}.{name}.weight": f"model.mtp.{key}.weight" for name, key in _MTP_MODULES.items()}
        self.outer_keys = {**self.outer_keys, **shared}

    def key(self, layer: int, name: str) -> str:
        if layer < self.num_layers:
            return super().key(layer, name)
        return f"model.mtp.layers.{layer - self.num_layers}.{name}"

    def stored_name(self, name: str) -> str:
        in_mtp_layer = _MTP_LAYER_KEY.fullmatch(name)
        if in_mtp_layer is not None:
            name = f"layers.{self.num_layers + int(in_mtp_layer['layer'])}.{in_mtp_layer['rest']}"
        return super().stored_name(name)

    def fused_parts(self, layer: int) -> dict[str, dict[str, int]]:
        if layer < self.num_layers and self.config["layer_types"][layer] == _LINEAR:
            return {
                "attn_qkv_gate": {"attn_qkv": self.num_channels, "attn_gate": self.value_size},
                "ssm_beta_alpha": {"ssm_beta": self.num_value_heads, "ssm_alpha": self.num_value_heads},
            }
        rows = qkv_rows(self.config)
        return {"attn_qkv": rows | {"attn_q": 2 * rows["attn_q"]}}  # a gate follows each head's query

    def convert(self, layer: int | None, module: str, entry: TensorEntry) -> TensorSource:
        hidden_size = self.config["hidden_size"]
        match module:
            case "attn_qkv":
                self.check_shape(entry, self.num_channels, hidden_size)
                return PickedRows(entry, self._stored_channels())
            case "attn_gate":
                self.check_shape(entry, self.value_size, hidden_size)
                return PickedRows(entry, self._stored_values())
            case "ssm_beta" | "ssm_alpha":
                self.check_shape(entry, self.num_value_heads, hidden_size)
                return PickedRows(entry, self.stored_heads())
            case "ssm_dt":
                self.check_shape(entry, self.num_value_heads)
                return PickedRows(entry, self.stored_heads())
            case "ssm_a":  # the file holds `-exp(A_log)`
                self.check_shape(entry, self.num_value_heads)
                return ConvertedFloats(entry, entry.shape, lambda rates: (-rates[self.stored_heads()]).log())
            case "ssm_conv1d":
                kernel_size = self.config["linear_conv_kernel_dim"]
                self.check_shape(entry, self.num_channels, kernel_size)
                shape = (self.num_channels, 1, kernel_size)
                return ConvertedFloats(entry, shape, lambda taps: taps[self._stored_channels()])
            case "ssm_out":
                self.check_shape(entry, hidden_size, self.value_size)
                return PermutedInputs(entry, self.stored_heads())
            case "ffn_gate_inp_shexp" if len(entry.shape) == 1:  # a matrix of one row may be stored as a vector
                return PlainTensor(replace(entry, shape=(1, *entry.shape)))
        has_offset = module.endswith("norm") and module != "ssm_norm"
        return without_one(entry) if has_offset else PlainTensor(entry)

    def stored_heads(self) -> Tensor:
        """Returns where the file has each value head."""
        return torch.arange(self.num_value_heads).view(-1, self.num_key_heads).T.flatten()

    def _stored_values(self) -> Tensor:
        """Returns where the file has each feature of the values."""
        return torch.arange(self.value_size).view(-1, self.value_head_dim)[self.stored_heads()].flatten()

    def _stored_channels(self) -> Tensor:
        """Returns where the file has each feature of the queries, the keys and the values."""
        return torch.cat([torch.arange(2 * self.key_size), 2 * self.key_size + self._stored_values()])


class Qwen3NextMapper(Qwen35Mapper):
    """Takes apart the projections that have a part for each key head. The value heads are in their original order."""

    def stored_heads(self) -> Tensor:
        return torch.arange(self.num_value_heads)

    def layer_sources(self, layer: int, module: str, kind: str, entry: TensorEntry) -> Sources:
        if module == "ssm_ba":
            betas, alphas = self._rows_by_key_head(entry, [self.num_value_heads] * 2)
            parts = {"ssm_beta": betas, "ssm_alpha": alphas}
        elif module == "ssm_in":  # only older files have kept this one whole
            *channels, gates = self._rows_by_key_head(entry, [self.key_size] * 2 + [self.value_size] * 2)
            parts = {"attn_qkv": torch.cat(channels), "attn_gate": gates}
        else:
            yield from super().layer_sources(layer, module, kind, entry)
            return
        for part, rows in parts.items():
            yield self.key(layer, self.modules[part] + kind), PickedRows(entry, rows)

    def _rows_by_key_head(self, entry: TensorEntry, sizes: list[int]) -> list[Tensor]:
        """Returns the rows of projections of these sizes, in a matrix that has a share of each for each key head."""
        self.check_shape(entry, sum(sizes), self.config["hidden_size"])
        rows = torch.arange(sum(sizes)).view(self.num_key_heads, -1)
        shares = [size // self.num_key_heads for size in sizes]
        return [part.flatten() for part in rows.split(shares, dim=1)]
