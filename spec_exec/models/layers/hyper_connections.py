"""Manifold-constrained hyper-connections, and the layer of DeepSeek-V4's drafters that is built on them.

The residual is several streams, `[rows, hc_mult, hidden]`. A sublayer reads a weighted sum of them, and its output is
added to each while they are mixed. All the weights are computed from the streams themselves, in torch.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.layer_spec import ClampedMoeSpec, HyperConnectionSpec, LayerSpec, SharedKvSpec
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.moe import ClampedMixtureOfExperts
from spec_exec.models.layers.shared_kv_attention import SharedKvAttention, Window


class _StreamProjection:
    """Projects a row's normalised streams onto groups of logits, side by side. Each group has a learned scale."""

    def __init__(self, load: WeightLoader, name: str, in_features: int, group_sizes: list[int]) -> None:
        out_features = sum(group_sizes)
        self._kernels = load.kernels
        self._norm_eps = load.norm_eps
        self._matrix = load.tensor(f"{name}_fn", out_features, in_features)
        self._base = load.tensor(f"{name}_base", out_features)
        scales = load.tensor(f"{name}_scale", len(group_sizes))
        self._scales = torch.cat([scale.expand(size) for scale, size in zip(scales, group_sizes, strict=True)])

    def __call__(self, streams: Tensor) -> Tensor:
        return self._kernels.torch_call(self._logits, streams, shape=(len(streams), len(self._matrix)))

    def _logits(self, streams: Tensor) -> Tensor:
        flat = streams.flatten(1)
        normed = F.rms_norm(flat, flat.shape[1:], eps=self._norm_eps)
        return normed @ self._matrix.T * self._scales + self._base


class HyperConnection:
    """What takes the place of the residual connection around one sublayer.

    Each row has three groups of logits: `pre` weighs the streams into the sublayer's input, `post` weighs its output
    into each stream, and `combine` mixes the streams with each other.
    """

    def __init__(self, load: WeightLoader, name: str, spec: HyperConnectionSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        count = spec.hc_mult
        self._group_sizes = [count, count, count * count]
        self._project = _StreamProjection(load, name, count * hidden_size, self._group_sizes)

    def __call__(self, streams: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs `sublayer` on a sum of the streams, and returns the new streams."""
        rows, _, hidden_size = streams.shape
        logits = self._project(streams)
        x = self.kernels.torch_call(self._sublayer_input, streams, logits, shape=(rows, hidden_size))
        return self.kernels.torch_call(self._add_output, streams, logits, sublayer(x))

    def _sublayer_input(self, streams: Tensor, logits: Tensor) -> Tensor:
        pre, _, _ = torch.split(logits, self._group_sizes, dim=1)
        return _collapse(streams, pre, self.spec.hc_eps)

    def _add_output(self, streams: Tensor, logits: Tensor, output: Tensor) -> Tensor:
        """Returns the mixed streams, each with its weight of the sublayer's `output` added."""
        _, post, combine = torch.split(logits, self._group_sizes, dim=1)
        mixing = self._sinkhorn(combine.unflatten(1, (self.spec.hc_mult, -1)))
        mixed = mixing.transpose(1, 2) @ streams
        return torch.addcmul(mixed, post.sigmoid()[..., None], output[:, None], value=2)

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        """Returns `[rows, hc_mult, hc_mult]` matrices whose columns sum to 1, and whose rows nearly do."""
        eps = self.spec.hc_eps
        matrices = logits.softmax(2) + eps  # this is the first iteration's normalisation of the rows
        for iteration in range(self.spec.hc_sinkhorn_iters):
            if iteration > 0:
                matrices = matrices / (matrices.sum(2, keepdim=True) + eps)
            matrices = matrices / (matrices.sum(1, keepdim=True) + eps)
        return matrices


class HyperHead:
    """The weighted sum that makes one hidden state of the streams, after the last layer."""

    def __init__(self, load: WeightLoader, name: str, spec: HyperConnectionSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        self._project = _StreamProjection(load, name, spec.hc_mult * hidden_size, [spec.hc_mult])

    def __call__(self, streams: Tensor) -> Tensor:
        rows, _, hidden_size = streams.shape
        collapse = partial(_collapse, eps=self.spec.hc_eps)
        return self.kernels.torch_call(collapse, streams, self._project(streams), shape=(rows, hidden_size))


class HyperConnectionLayer:
    """A decoder layer of shared-KV attention and clamped experts, with a hyper-connection around each."""

    def __init__(self, load: WeightLoader, name: str, spec: LayerSpec, hidden_size: int) -> None:
        assert isinstance(spec.attention, SharedKvSpec)
        assert isinstance(spec.mlp, ClampedMoeSpec)
        assert spec.hyper_connections is not None
        names = spec.names
        self.attention = SharedKvAttention(load, f"{name}.{names.attention}", spec.attention, hidden_size)
        self.mlp = ClampedMixtureOfExperts(load, f"{name}.{names.mlp}", spec.mlp, hidden_size)
        self.attention_norm = load.norm(f"{name}.{names.attention_norm}", hidden_size)
        self.mlp_norm = load.norm(f"{name}.{names.mlp_norm}", hidden_size)
        self.around_attention = HyperConnection(load, f"{name}.hc_attn", spec.hyper_connections, hidden_size)
        self.around_mlp = HyperConnection(load, f"{name}.hc_ffn", spec.hyper_connections, hidden_size)

    def __call__(self, streams: Tensor, window: Window) -> Tensor:
        streams = self.around_attention(streams, lambda x: self.attention(x, window, norm=self.attention_norm))
        return self.around_mlp(streams, lambda x: self.mlp(x, norm=self.mlp_norm))


def _collapse(streams: Tensor, logits: Tensor, eps: float) -> Tensor:
    """Returns the `[rows, hidden]` sum of the streams, each weighted by the sigmoid of its logit."""
    weights = logits.sigmoid() + eps
    return (weights[..., None] * streams).sum(1)
