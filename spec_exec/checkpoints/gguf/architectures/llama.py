"""Llama, and the architectures that store their tensors as it does: Mistral, Mixtral, Granite and SmolLM3."""

from spec_exec.checkpoints.gguf.architectures.common import (
    Config,
    has_tensor,
    read_count,
    read_dense_layer,
    read_layer_flags,
)
from spec_exec.checkpoints.gguf.header import Header, TensorEntry
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.sources import InterleavedHeads, PlainTensor, TensorSource
from spec_exec.checkpoints.gguf.tensors import TensorMapper


def read_llama(settings: Metadata, header: Header) -> Config:
    """Reads Llama, and Mistral and Mixtral, which have the same name in GGUF."""
    config = read_dense_layer(settings, header)
    window = settings.get("attention.sliding_window", int) or None
    num_experts = settings.get("expert_count", int)
    if num_experts:
        return config | {
            "model_type": "mixtral",
            "sliding_window": window,
            "num_local_experts": num_experts,
            "num_experts_per_tok": settings.require("expert_used_count", int),
        }
    if window:
        return config | {"model_type": "mistral", "sliding_window": window}
    return config | {"model_type": "llama", "mlp_bias": has_tensor(header, "ffn_up.bias")}


def read_mistral3(settings: Metadata, header: Header) -> Config:
    """Reads the language model of Mistral 3, and Ministral 3, whose queries grow with their position."""
    config: Config = read_dense_layer(settings, header) | {"model_type": "mistral", "sliding_window": None}
    rope = config["rope_parameters"]
    log_multiplier = settings.get("rope.scaling.yarn_log_multiplier", float)
    if log_multiplier and rope["rope_type"] == "yarn":
        rope |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}  # whole, where DeepSeek's files hold a tenth

    growth = settings.get("attention.temperature_scale", float)
    if growth:
        config["model_type"] = "ministral3"
        rope["llama_4_scaling_beta"] = growth
        rope["original_max_position_embeddings"] = read_count(settings, "rope.scaling.original_context_length")
    return config


def read_granite(settings: Metadata, header: Header) -> Config:
    """Reads Granite. A multiplier that is zero stands for none."""
    if not settings.get("rope.scaling.finetuned", bool, True):  # in this architecture alone, that turns RoPE off
        raise settings.unsupported("rope.scaling.finetuned")
    config = read_dense_layer(settings, header)
    return config | {
        "model_type": "granite",
        "mlp_bias": has_tensor(header, "ffn_up.bias"),
        "attention_multiplier": settings.get("attention.scale", float) or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale", float) or 1.0,
        "residual_multiplier": settings.get("residual_scale", float) or 1.0,
        "logits_scaling": settings.require("logit_scale", float),
    }


def read_smollm3(settings: Metadata, header: Header) -> Config:
    """Reads SmolLM3. Older files do not say which layers lack RoPE: every fourth does."""
    has_rope = read_layer_flags(settings, "attention.rope_pattern", default_period=4)
    return read_dense_layer(settings, header) | {
        "model_type": "smollm3",
        "mlp_bias": has_tensor(header, "ffn_up.bias"),
        "no_rope_layers": [int(flag) for flag in has_rope],  # despite its name, 1 means RoPE
    }


class LlamaMapper(TensorMapper):
    """Puts the rows of the query and key heads back in their order, and gives Mixtral's experts their names."""

    def __init__(self, header: Header, config: Config) -> None:
        super().__init__(header, config)
        if config["model_type"] == "mixtral":
            self.modules = {**self.modules, "ffn_gate_inp": "block_sparse_moe.gate"}
            self.experts_module = "block_sparse_moe.experts"
            self.expert_projections = ("w1", "w3", "w2")

    def convert(self, layer: int | None, module: str, entry: TensorEntry) -> TensorSource:
        if layer is None or module not in ("attn_q", "attn_k"):
            return PlainTensor(entry)
        self.check_shape(entry, self.fused_parts(layer)["attn_qkv"][module], *entry.shape[1:])
        return InterleavedHeads(entry, self.config["head_dim"])
