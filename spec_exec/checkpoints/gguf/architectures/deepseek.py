"""DeepSeek-V3, Kimi K2 and GLM-4.5, which have experts in groups, and MTP layers after the last layer."""

from collections.abc import Mapping

from gguf import ExpertGatingFuncType

from spec_exec.checkpoints.gguf.architectures.common import (
    Config,
    has_tensor,
    read_gqa,
    read_rope,
)
from spec_exec.checkpoints.gguf.header import Header, TensorEntry
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.sources import (
    LatentExpansion,
)
from spec_exec.checkpoints.gguf.tensors import Sources, TensorMapper


def read_glm4_moe(settings: Metadata, header: Header) -> Config:
    attention = read_gqa(settings, header, partial_rope=True)
    experts = _read_grouped_experts(settings, default_gating=ExpertGatingFuncType.SIGMOID)
    return attention | experts | {"model_type": "glm4_moe", "use_qk_norm": has_tensor(header, "attn_q_norm.weight")}


def read_deepseek2(settings: Metadata, header: Header) -> Config:
    """Reads DeepSeek-V3 and Kimi K2. V2 has the same name in GGUF, and is refused for its softmax router."""
    num_heads = settings.require("attention.head_count", int)
    rope_dim = settings.require("rope.dimension_count", int)
    # Where the `_mla` keys are there, the other three describe the cached latent, and follow from them.
    settings.get("attention.head_count_kv", int)
    key_dim = settings.get("attention.key_length_mla", int, settings.require("attention.key_length", int))
    value_dim = settings.get("attention.value_length_mla", int, settings.require("attention.value_length", int))

    rope = read_rope(settings, header, rope_dim)
    log_multiplier = settings.get("rope.scaling.yarn_log_multiplier", float)
    if log_multiplier and rope["rope_type"] == "yarn":
        mscale = round(10 * log_multiplier, ndigits=6)  # the file holds a tenth of it
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    return _read_grouped_experts(settings, default_gating=ExpertGatingFuncType.SOFTMAX) | {
        "model_type": "deepseek_v3",
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_heads,
        "q_lora_rank": settings.get("attention.q_lora_rank", int) or None,
        "kv_lora_rank": settings.require("attention.kv_lora_rank", int),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "attention_bias": has_tensor(header, "attn_kv_a_mqa.bias"),
        "rope_interleave": True,
        "rope_parameters": rope,
    }


def _read_grouped_experts(settings: Metadata, default_gating: ExpertGatingFuncType) -> Config:
    """Returns the experts and the MTP layers of DeepSeek-V3 or GLM-4.5. GGUF counts the MTP layers among the blocks."""
    if settings.get("expert_gating_func", int, default_gating.value) != ExpertGatingFuncType.SIGMOID:
        raise settings.unsupported(
            "expert_gating_func", "Only a sigmoid router (2) runs: use the safetensors checkpoint."
        )
    expert_size = settings.require("expert_feed_forward_length", int)
    num_shared = settings.get("expert_shared_count", int, 0)
    settings.get("expert_shared_feed_forward_length", int)  # it follows from those two, as the tensors' shapes must
    num_mtp_layers = settings.get("nextn_predict_layers", int, 0)
    return {
        "num_hidden_layers": settings.require("block_count", int) - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "intermediate_size": settings.require("feed_forward_length", int),
        "first_k_dense_replace": settings.get("leading_dense_block_count", int, 0),
        "n_routed_experts": settings.require("expert_count", int),
        "n_shared_experts": num_shared,
        "num_experts_per_tok": settings.require("expert_used_count", int),
        "moe_intermediate_size": expert_size,
        "n_group": settings.get("expert_group_count", int) or 1,
        "topk_group": settings.get("expert_group_used_count", int) or 1,
        "norm_topk_prob": settings.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": settings.get("expert_weights_scale", float) or 1.0,
    }


class DeepseekMapper(TensorMapper):
    """Names the tensors of MLA, of the shared experts and of the MTP layers."""

    modules: Mapping[str, str] = {
        **TensorMapper.modules,
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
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
    parameters: Mapping[str, str] = {
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "exp_probs_b.weight": "mlp.gate.e_score_correction_bias",
    }

    def layer_sources(self, layer: int, module: str, kind: str, entry: TensorEntry) -> Sources:
        if module not in ("attn_k_b", "attn_v_b") or "kv_lora_rank" not in self.config:
            yield from super().layer_sources(layer, module, kind, entry)
            return
        num_heads = self.config["num_attention_heads"]
        rank = self.config["kv_lora_rank"]
        keys = self.require(f"blk.{layer}.attn_k_b{kind}", num_heads, rank, self.config["qk_nope_head_dim"])
        values = self.require(f"blk.{layer}.attn_v_b{kind}", num_heads, self.config["v_head_dim"], rank)
        yield self.key(layer, f"self_attn.kv_b_proj{kind}"), LatentExpansion(keys, values)
