"""Phi-3 and Phi-4, whose projections are fused in GGUF just as they are in transformers."""

from collections.abc import Mapping

from spec_exec.checkpoints.gguf.architectures.common import Config, read_count, read_dense_layer, take_rope_divisors
from spec_exec.checkpoints.gguf.header import Header
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.tensors import TensorMapper

_LONGROPE_TENSORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def read_phi3(settings: Metadata, header: Header) -> Config:
    config = read_dense_layer(settings, header, partial_rope=True)
    original_length = read_count(
        settings, "rope.scaling.original_context_length", settings.require("context_length", int)
    )
    rope = config["rope_parameters"]
    if header.rope_tensors.keys() & set(_LONGROPE_TENSORS.values()):
        if rope["rope_type"] != "default":
            raise settings.unsupported("rope.scaling.type", "The tensors of LongRoPE scale RoPE already.")
        rope_dim = settings.get("rope.dimension_count", int, config["head_dim"])
        rope |= {key: take_rope_divisors(header, name, rope_dim) for key, name in _LONGROPE_TENSORS.items()}
        rope |= {
            "rope_type": "longrope",
            "factor": settings.require("context_length", int) / original_length,
            "attention_factor": settings.get("rope.scaling.attn_factor", float, 1.0),
            "original_max_position_embeddings": original_length,
        }
    return config | {
        "model_type": "phi3",
        "original_max_position_embeddings": original_length,
        "sliding_window": settings.get("attention.sliding_window", int) or None,
    }


class PhiMapper(TensorMapper):
    """Leaves the fused projections whole. GGUF calls the MLP's after its second half."""

    modules: Mapping[str, str] = {
        **TensorMapper.modules,
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }
    rope_tensors = (*TensorMapper.rope_tensors, *_LONGROPE_TENSORS.values())

    def fused_parts(self, layer: int) -> dict[str, dict[str, int]]:
        return {}
