"""The gated DeltaNet, which `kernels/recurrence.py` explains. Ranks divide the key heads, each with its value heads."""

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import DeltaNetSpec
from spec_exec.kernels import AttentionLayout, Norm, StateCache
from spec_exec.kernels.recurrence import DeltaWeights
from spec_exec.models.layers.loader import Projection, WeightLoader, heads_projection
from spec_exec.models.layers.parallel import head_features


class GatedDeltaNet:
    """A linear attention, from a layer's input to its output projection."""

    def __init__(self, load: WeightLoader, name: str, spec: DeltaNetSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        num_heads = spec.num_attention_heads
        heads = load.group.shard(num_heads)
        key_heads = load.group.shard(spec.num_key_value_heads)
        value_features = head_features(heads, spec.value_head_dim)

        # The convolution's channels are all the queries, then all the keys, and then all the values.
        num_channels = spec.state_shape(ranks=1).num_channels
        key_size = spec.num_key_value_heads * spec.head_dim
        queries = Projection(f"{name}.in_proj_qkv", num_channels, head_features(key_heads, spec.head_dim))
        values = Projection(queries.name, num_channels, value_features).shifted(2 * key_size)
        channels = [queries, queries.shifted(key_size), values]
        taps = load.tensor(f"{name}.conv1d.weight", num_channels, 1, spec.conv_kernel_size)
        self.taps = torch.cat([taps[part.shard, 0] for part in channels]).T.contiguous()

        if spec.is_fused:
            group = num_heads // spec.num_key_value_heads
            widths = [spec.head_dim] * 2 + [group * spec.value_head_dim] * 2
            projections = _parts_by_key_head(f"{name}.in_proj_qkvz", spec, key_heads, widths)
            strengths = _parts_by_key_head(f"{name}.in_proj_ba", spec, key_heads, [group, group])
        else:
            projections = [*channels, Projection(f"{name}.in_proj_z", num_heads * spec.value_head_dim, value_features)]
            strengths = [Projection(f"{name}.in_proj_{part}", num_heads, heads) for part in "ba"]
        self.qkvz_proj = load.column_parallel_linear(projections, hidden_size)
        self.ba_proj = load.unquantised.column_parallel_linear(strengths, hidden_size)

        self.weights = DeltaWeights(
            decay_rates=load.tensor(f"{name}.A_log", num_heads)[heads].exp(),
            decay_biases=load.tensor(f"{name}.dt_bias", num_heads)[heads].clone(),
            output_gain=load.tensor(f"{name}.norm.weight", spec.value_head_dim),  # the one gain without an offset
            output_eps=load.norm_eps,
        )
        self.out_proj = load.row_parallel_linear(
            f"{name}.out_proj", num_heads * spec.value_head_dim, hidden_size, shard=value_features
        )

    def __call__(
        self, x: Tensor, cache: StateCache, layout: AttentionLayout, *, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        """Returns `residual + delta_net(norm(x))`, and moves the states on."""
        projected = self.qkvz_proj(x, norm=norm)
        strengths = self.ba_proj(x, norm=norm)
        convolved = self.kernels.delta_net.short_convolution(projected, self.taps, cache, layout)
        outputs = self.kernels.delta_net.delta_rule(convolved, projected, strengths, self.weights, cache, layout)
        return self.out_proj(outputs, residual=residual)


def _parts_by_key_head(name: str, spec: DeltaNetSpec, key_heads: slice, widths: list[int]) -> list[Projection]:
    """Returns the projections in a matrix that has, for each key head, one part of each of these `widths`."""
    features = torch.arange(sum(widths)).split(widths)
    return [heads_projection(name, spec.num_key_value_heads, sum(widths), key_heads, part) for part in features]
