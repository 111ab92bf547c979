"""The decoder layer that targets and drafters share, built from a `LayerSpec`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from spec_exec.checkpoints.layer_spec import DeltaNetSpec, GqaSpec, LayerSpec, MlaSpec, MoeSpec
from spec_exec.checkpoints.sparse_spec import SparseMlaSpec
from spec_exec.kernels import Cache, KvCache, Norm, StateCache
from spec_exec.kernels.combinations import Combination, Formula
from spec_exec.models.layers.attention import Attention
from spec_exec.models.layers.delta_net import GatedDeltaNet
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.mla import LatentAttention
from spec_exec.models.layers.mlp import Mlp
from spec_exec.models.layers.moe import MixtureOfExperts, ParallelExperts
from spec_exec.models.layers.sparse_mla import SparseLatentAttention


class DecoderLayer:
    """Attention and then an MLP or experts, each added to the residual stream."""

    attention: Attention | LatentAttention | SparseLatentAttention | GatedDeltaNet
    mlp: Mlp | MixtureOfExperts

    def __init__(
        self, load: WeightLoader, name: str, spec: LayerSpec, hidden_size: int, *, in_features: int | None = None
    ) -> None:
        """Loads the layer that is stored as `name`. `in_features` is for attention with a wider input, as in Eagle3."""
        self.kernels = load.kernels
        self.rope = spec.attention.rope
        names = spec.names

        def norm_if(exists: bool, norm_name: str) -> Norm | None:
            return load.norm(f"{name}.{norm_name}", hidden_size) if exists else None

        self.attention_norm = norm_if(spec.input_norms, names.attention_norm)
        attention_name = f"{name}.{names.attention}"
        if isinstance(spec.attention, SparseMlaSpec):
            self.attention = SparseLatentAttention(load, attention_name, spec.attention, hidden_size)
        elif isinstance(spec.attention, MlaSpec):
            self.attention = LatentAttention(load, attention_name, spec.attention, hidden_size)
        elif isinstance(spec.attention, DeltaNetSpec):
            self.attention = GatedDeltaNet(load, attention_name, spec.attention, hidden_size)
        else:
            assert isinstance(spec.attention, GqaSpec)
            self.attention = Attention(load, attention_name, spec.attention, in_features or hidden_size, hidden_size)

        self.mlp_norm = norm_if(spec.input_norms, names.mlp_norm)
        if isinstance(spec.mlp, MoeSpec):
            self.mlp = MixtureOfExperts(load, f"{name}.{names.mlp}", spec.mlp, hidden_size)
        else:
            self.mlp = Mlp(load, f"{name}.{names.mlp}", spec.mlp, hidden_size)
        self.parallel_experts = None
        if spec.parallel_experts is not None:
            self.parallel_experts = ParallelExperts(load, name, spec.parallel_experts, hidden_size)

        self.attention_output_norm = norm_if(spec.output_norms, "post_attention_layernorm")
        self.mlp_output_norm = norm_if(spec.output_norms, "post_feedforward_layernorm")
        self._add_scaled = Combination(Formula.ADD, spec.residual_scale)
        self._adds_in_matmul = not spec.output_norms and spec.residual_scale == 1
        self._scale_output = None
        if spec.layer_scalar:
            self._scale_output = Combination(Formula.SCALE, load.weights.read(f"{name}.layer_scalar", 1).item())

    def run(
        self, x: Tensor, caches: Sequence[Cache], shared: LayerPass, add_input: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Runs the layer, whatever its attention. `caches` are the layer's own, and `add_input` is as below."""
        if isinstance(self.attention, SparseLatentAttention):
            assert self.attention_norm is not None
            x = self.attention(self.kernels.rms_norm(x, self.attention_norm), caches, shared, residual=x)
        else:
            x = self.attend(x, caches, shared, norm=self.attention_norm, residual=x)
        return self.feed_forward(x, add_input)

    def attend(
        self, x: Tensor, caches: Sequence[Cache], shared: LayerPass, *, norm: Norm | None, residual: Tensor
    ) -> Tensor:
        """Runs the first half of a layer that has one cache. Eagle3 calls it with an input that is not the residual."""
        (cache,) = caches
        layout = shared.layout_for(cache)
        added_in_matmul = residual if self._adds_in_matmul else None
        if isinstance(self.attention, GatedDeltaNet):
            assert isinstance(cache, StateCache)
            output = self.attention(x, cache, layout, norm=norm, residual=added_in_matmul)
        else:
            assert isinstance(cache, KvCache)
            assert not isinstance(self.attention, SparseLatentAttention)
            output = self.attention(x, shared.rotary(self.rope), cache, layout, norm=norm, residual=added_in_matmul)
        return self._add(residual, output, self.attention_output_norm)

    def feed_forward(self, x: Tensor, add_input: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Runs the second half of the layer. `add_input` is for a layer that has a `PerLayerInput`."""
        output = self.mlp(x, norm=self.mlp_norm, residual=x if self._adds_in_matmul else None)
        if self.parallel_experts is not None:
            output = self.parallel_experts(x, output)
        x = self._add(x, output, self.mlp_output_norm)
        if add_input is not None:
            x = add_input(x)
        return x if self._scale_output is None else self.kernels.combine(self._scale_output, x)

    def _add(self, residual: Tensor, output: Tensor, norm: Norm | None) -> Tensor:
        """Returns the residual plus one half's output, unless its last matmul has added the two already."""
        if self._adds_in_matmul:
            return output
        if norm is not None:
            return self.kernels.rms_norm(output, norm, residual)
        return self.kernels.combine(self._add_scaled, residual, output)
