"""Rotary position embeddings (RoPE): the cosines and sines of a pass, and the order of the features they rotate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import LayerSpec, RopeSpec
from spec_exec.kernels import Kernels


class RotaryEmbedding:
    """The RoPE frequencies of a stack of layers, on the device. Layers get their `rotary` from a `LayerPass`."""

    def __init__(self, kernels: Kernels, layers: Sequence[LayerSpec]) -> None:
        self._kernels = kernels
        distinct = dict.fromkeys(rope for layer in layers for rope in layer.attention.ropes())
        self._inv_freqs = {
            rope: torch.tensor(rope.inv_freq, dtype=torch.float32).to(kernels.device) for rope in distinct
        }

    def at(self, positions: Tensor, rope: RopeSpec) -> Tensor:
        """Returns the `rotary` of one of the layers' embeddings: for every position, its cosines and then its sines."""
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
