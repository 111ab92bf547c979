"""Rotary position embeddings (RoPE): the cosines and sines of a pass, and the order of the features they rotate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import LayerSpec, RopeSpec
from spec_exec.kernels import AttentionLayout, Kernels


class RotaryEmbedding:
    """The RoPE of a stack of layers. Layers that have the same `RopeSpec` share one computation."""

    def __init__(self, kernels: Kernels, layers: Sequence[LayerSpec]) -> None:
        self._kernels = kernels
        self._ropes = [layer.attention.rope for layer in layers]
        distinct = dict.fromkeys(rope for layer in layers for rope in layer.attention.ropes())
        self._inv_freqs = {
            rope: torch.tensor(rope.inv_freq, dtype=torch.float32).to(kernels.device) for rope in distinct
        }

    def __call__(self, layout: AttentionLayout) -> list[Tensor]:
        """Returns each layer's `rotary`: for every row, its cosines and then its sines."""
        computed = {rope: self.at(layout.positions, rope) for rope in dict.fromkeys(self._ropes)}
        return [computed[rope] for rope in self._ropes]

    def at(self, positions: Tensor, rope: RopeSpec) -> Tensor:
        """Returns the `rotary` of any one of the layers' embeddings."""
        return self._kernels.rotary(positions, self._inv_freqs[rope], rope.scale)


def rope_feature_order(rope: RopeSpec, dim: int) -> Tensor:
    """Returns the order in which to load the `dim` features of a query head or key head.

    The kernels pair each feature with the one half a head later, so interleaved pairs are loaded as evens and then
    odds. Permuting queries and keys alike changes no score.
    """
    features = torch.arange(dim)
    if rope.interleaved:
        return torch.cat([features[0::2], features[1::2]])
    return features
