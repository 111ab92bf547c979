"""The whole-model fields that `setup.spec` has for a native target, kept for the plug-ins that read them."""

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import GqaSpec, LayerSpec, MlaSpec, MlpSpec


class ReleasedFields:
    """A base of `DecoderSpec` that reads the fields of release 0.1.0 off the first layer.

    Layers may differ from each other, so this project's own code reads each layer's `LayerSpec` instead.
    """

    layers: tuple[LayerSpec, ...]

    @property
    def num_heads(self) -> int:
        return self.layers[0].attention.num_attention_heads

    @property
    def num_kv_heads(self) -> int:
        return self.layers[0].attention.num_key_value_heads

    @property
    def head_dim(self) -> int:
        return self.layers[0].attention.head_dim

    @property
    def attention_scale(self) -> float:
        return self.layers[0].attention.scale

    @property
    def rope_inv_freq(self) -> Tensor:
        return torch.tensor(self.layers[0].attention.rope.inv_freq, dtype=torch.float32)

    @property
    def rope_scale(self) -> float:
        return self.layers[0].attention.rope.scale

    @property
    def rope_interleaved(self) -> bool:
        return self.layers[0].attention.rope.interleaved

    @property
    def qk_norm(self) -> bool:
        attention = self.layers[0].attention
        return isinstance(attention, GqaSpec) and attention.qk_norm

    @property
    def qkv_bias(self) -> bool:
        attention = self.layers[0].attention
        if isinstance(attention, MlaSpec):
            return attention.bias
        return isinstance(attention, GqaSpec) and attention.qkv_bias

    @property
    def output_bias(self) -> bool:
        attention = self.layers[0].attention
        if isinstance(attention, MlaSpec):
            return attention.bias
        return isinstance(attention, GqaSpec) and attention.output_bias

    @property
    def intermediate_size(self) -> int:
        """The width of a dense MLP, or of an expert if no layer is dense."""
        for layer in self.layers:
            if isinstance(layer.mlp, MlpSpec):
                return layer.mlp.intermediate_size
        experts = self.layers[0].mlp
        assert not isinstance(experts, MlpSpec)
        return experts.moe_intermediate_size

    @property
    def mlp_bias(self) -> bool:
        mlp = self.layers[0].mlp
        return isinstance(mlp, MlpSpec) and mlp.bias

    def window(self, index: int) -> int | None:
        """Returns a layer's sliding window, or `None` if it has none."""
        return self.layers[index].attention.window if index < len(self.layers) else None
