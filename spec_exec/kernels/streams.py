"""`StreamKernels`: manifold-constrained hyper-connections, which keep several residual *streams* in place of one.

A row's streams lie side by side, as `[rows, streams * hidden]`. A sublayer reads a weighted sum of them, and its output
is added to each while they are mixed. All the weights are computed from the streams themselves, as three groups of
logits: one for each stream's part in the sum, one for its share of the output, and a matrix for the mixing.

The kernels here are plain torch, and state what the other back ends compute.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class StreamProjection(NamedTuple):
    """The weights that make a row's logits. They stay in float32, as every later layer depends on them."""

    matrix: Tensor  # [logits, streams * hidden]
    scales: Tensor  # [logits]
    biases: Tensor  # [logits]
    norm_eps: float


class StreamKernels:
    """The kernels around a sublayer."""

    def project(self, streams: Tensor, projection: StreamProjection) -> Tensor:
        """Returns the logits of each row's streams, which are first normalised together."""
        normed = F.rms_norm(streams, streams.shape[1:], eps=projection.norm_eps)
        return normed @ projection.matrix.T * projection.scales + projection.biases

    def read(self, streams: Tensor, logits: Tensor, count: int, eps: float) -> Tensor:
        """Returns the `[rows, hidden]` sum of the `count` streams, under the sigmoids of the first logits."""
        weights = logits[:, :count].sigmoid() + eps
        return (weights[..., None] * streams.view(len(streams), count, -1)).sum(1)

    def write(self, streams: Tensor, logits: Tensor, output: Tensor, iterations: int, eps: float) -> Tensor:
        """Returns the mixed streams, each with its share of a sublayer's `output` added.

        Sinkhorn's `iterations` make the mixing matrix's columns sum to 1, and its rows nearly so.
        """
        count = streams.shape[1] // output.shape[1]
        shares = 2 * logits[:, count : 2 * count].sigmoid()
        mixing = logits[:, 2 * count :].reshape(-1, count, count).softmax(2) + eps  # [rows, from, to]
        for iteration in range(iterations):
            if iteration > 0:  # the softmax has done this for the first
                mixing = mixing / (mixing.sum(2, keepdim=True) + eps)
            mixing = mixing / (mixing.sum(1, keepdim=True) + eps)
        mixed = mixing.transpose(1, 2) @ streams.view(len(streams), count, -1)
        return torch.addcmul(mixed, shares[..., None], output[:, None]).flatten(1)
