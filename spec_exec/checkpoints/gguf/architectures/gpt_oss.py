"""gpt-oss. GGUF stores its experts' gates and up projections apart, where the original's rows alternate."""

from collections.abc import Mapping

from spec_exec.checkpoints.gguf.architectures.common import Config, read_dense_layer, read_windows
from spec_exec.checkpoints.gguf.header import Header, TensorEntry
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.sources import InterleavedBiases, PlainTensor, TensorSource
from spec_exec.checkpoints.gguf.tensors import TensorMapper


def read_gpt_oss(settings: Metadata, header: Header) -> Config:
    """Reads gpt-oss. No key has the limit of its SwiGLU, so that is the published models', as in llama.cpp."""
    config = read_dense_layer(settings, header) | read_windows(settings, default_period=2)
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":  # older files lack this key, which is false in the published models
        rope["truncate"] = settings.get("rope.scaling.yarn_truncate", bool, False)
    return config | {
        "model_type": "gpt_oss",
        "intermediate_size": settings.require("expert_feed_forward_length", int),
        "num_local_experts": settings.require("expert_count", int),
        "num_experts_per_tok": settings.require("expert_used_count", int),
        "swiglu_limit": 7.0,
    }


class GptOssMapper(TensorMapper):
    """Presents each expert's matrices by themselves, so that MXFP4 stays as it is stored, and their biases stacked."""

    modules: Mapping[str, str] = {**TensorMapper.modules, "ffn_gate_inp": "mlp.router"}
    parameters: Mapping[str, str] = {
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
        "ffn_gate_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    }

    def convert(self, layer: int | None, module: str, entry: TensorEntry) -> TensorSource:
        if module not in ("ffn_gate_exps", "ffn_up_exps"):
            return PlainTensor(entry)
        shape = (self.config["num_local_experts"], self.config["intermediate_size"])
        gate = self.require(f"blk.{layer}.ffn_gate_exps.bias", *shape)
        up = self.require(f"blk.{layer}.ffn_up_exps.bias", *shape)
        return InterleavedBiases(gate, up)
