"""The pre-norm decoder layer that targets and drafters share, built from a `LayerSpec`."""

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import GqaSpec, LayerSpec, MlaSpec, MoeSpec
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.models.layers.attention import Attention
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.mla import LatentAttention
from spec_exec.models.layers.mlp import Mlp
from spec_exec.models.layers.moe import MixtureOfExperts


class DecoderLayer:
    """Attention and then an MLP or experts, each added to the residual stream."""

    attention: Attention | LatentAttention
    mlp: Mlp | MixtureOfExperts

    def __init__(
        self, load: WeightLoader, name: str, spec: LayerSpec, hidden_size: int, *, in_features: int | None = None
    ) -> None:
        """Loads the layer that is stored as `name`. `in_features` is for attention with a wider input, as in Eagle3."""
        self.kernels = load.kernels
        names = spec.names

        self.attention_norm = load.norm(f"{name}.{names.attention_norm}", hidden_size)
        attention_name = f"{name}.{names.attention}"
        if isinstance(spec.attention, MlaSpec):
            self.attention = LatentAttention(load, attention_name, spec.attention, hidden_size)
        else:
            assert isinstance(spec.attention, GqaSpec)
            self.attention = Attention(load, attention_name, spec.attention, in_features or hidden_size, hidden_size)

        self.mlp_norm = load.norm(f"{name}.{names.mlp_norm}", hidden_size)
        if isinstance(spec.mlp, MoeSpec):
            self.mlp = MixtureOfExperts(load, f"{name}.{names.mlp}", spec.mlp, hidden_size)
        else:
            self.mlp = Mlp(load, f"{name}.{names.mlp}", spec.mlp, hidden_size)

        self.attention_output_norm = None
        self.mlp_output_norm = None
        if spec.output_norms:
            self.attention_output_norm = load.norm(f"{name}.post_attention_layernorm", hidden_size)
            self.mlp_output_norm = load.norm(f"{name}.post_feedforward_layernorm", hidden_size)
        self.layer_scalar = load.tensor(f"{name}.layer_scalar", 1) if spec.layer_scalar else None

    def __call__(self, x: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        x = self.attend(x, rotary, cache, layout, norm=self.attention_norm, residual=x)
        return self.feed_forward(x)

    def attend(
        self, x: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout, *, norm: Norm | None, residual: Tensor
    ) -> Tensor:
        """Runs the first half of the layer. Eagle3 calls it with an input that is not the residual."""
        if self.attention_output_norm is None:
            return self.attention(x, rotary, cache, layout, norm=norm, residual=residual)
        output = self.attention(x, rotary, cache, layout, norm=norm, residual=None)
        return self._add_normalised(residual, output, self.attention_output_norm)

    def feed_forward(self, x: Tensor) -> Tensor:
        """Runs the second half of the layer."""
        if self.mlp_output_norm is None:
            x = self.mlp(x, norm=self.mlp_norm, residual=x)
        else:
            output = self.mlp(x, norm=self.mlp_norm, residual=None)
            x = self._add_normalised(x, output, self.mlp_output_norm)
        if self.layer_scalar is not None:
            x = self.kernels.torch_call(torch.mul, x, self.layer_scalar)
        return x

    def _add_normalised(self, residual: Tensor, output: Tensor, norm: Norm) -> Tensor:
        """Returns `residual + norm(output)`."""
        return self.kernels.torch_call(torch.add, residual, self.kernels.rms_norm(output, norm))
