"""The layer of DeepSeek-V4 and of its drafters, whose residual is the several streams of `kernels/streams.py`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import HyperConnectionSpec, LayerSpec, MoeSpec
from spec_exec.checkpoints.sparse_spec import SharedKvSpec
from spec_exec.kernels import Cache
from spec_exec.kernels.streams import StreamProjection
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.moe import MixtureOfExperts
from spec_exec.models.layers.shared_kv_attention import SharedKvAttention


class HyperConnectionLayer:
    """A decoder layer of shared-KV attention and experts, with a hyper-connection around each."""

    def __init__(self, load: WeightLoader, name: str, spec: LayerSpec, hidden_size: int) -> None:
        assert isinstance(spec.attention, SharedKvSpec)
        assert isinstance(spec.mlp, MoeSpec)
        assert spec.hyper_connections is not None
        self.kernels = load.kernels
        names = spec.names
        self.attention = SharedKvAttention(load, f"{name}.{names.attention}", spec.attention, hidden_size)
        self.mlp = MixtureOfExperts(load, f"{name}.{names.mlp}", spec.mlp, hidden_size)
        self.attention_norm = load.norm(f"{name}.{names.attention_norm}", hidden_size)
        self.mlp_norm = load.norm(f"{name}.{names.mlp_norm}", hidden_size)
        self.around_attention = _HyperConnection(load, f"{name}.hc_attn", spec.hyper_connections, hidden_size)
        self.around_mlp = _HyperConnection(load, f"{name}.hc_ffn", spec.hyper_connections, hidden_size)

    def run(self, streams: Tensor, caches: Sequence[Cache], shared: LayerPass) -> Tensor:
        """Returns the `[rows, hc_mult * hidden]` streams after the layer."""

        def attend(x: Tensor) -> Tensor:
            return self.attention(self.kernels.rms_norm(x, self.attention_norm), caches, shared)

        def feed_forward(x: Tensor) -> Tensor:
            return self.mlp(x, norm=self.mlp_norm, residual=None, tokens=shared.tokens)

        return self.around_mlp(self.around_attention(streams, attend), feed_forward)


class HyperHead:
    """The weighted sum that makes one hidden state of the streams, after the last layer."""

    def __init__(self, load: WeightLoader, name: str, spec: HyperConnectionSpec, hidden_size: int) -> None:
        self._kernels = load.kernels.streams
        self._spec = spec
        self._projection = _load_projection(load, name, spec.hc_mult * hidden_size, [spec.hc_mult])

    def __call__(self, streams: Tensor) -> Tensor:
        logits = self._kernels.project(streams, self._projection)
        return self._kernels.read(streams, logits, self._spec.hc_mult, self._spec.hc_eps)


class _HyperConnection:
    """What takes the place of the residual connection around one sublayer."""

    def __init__(self, load: WeightLoader, name: str, spec: HyperConnectionSpec, hidden_size: int) -> None:
        self._kernels = load.kernels.streams
        self._spec = spec
        count = spec.hc_mult
        self._projection = _load_projection(load, name, count * hidden_size, [count, count, count * count])

    def __call__(self, streams: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs `sublayer` on a sum of the streams, and returns the new streams."""
        spec = self._spec
        logits = self._kernels.project(streams, self._projection)
        output = sublayer(self._kernels.read(streams, logits, spec.hc_mult, spec.hc_eps))
        return self._kernels.write(streams, logits, output, spec.hc_sinkhorn_iters, spec.hc_eps)


def _load_projection(load: WeightLoader, name: str, in_features: int, group_sizes: list[int]) -> StreamProjection:
    """Loads the projection onto groups of logits, for each of which the checkpoint has one scale."""
    out_features = sum(group_sizes)
    scales = load.tensor(f"{name}_scale", len(group_sizes))
    return StreamProjection(
        matrix=load.tensor(f"{name}_fn", out_features, in_features),
        scales=torch.cat([scale.expand(size) for scale, size in zip(scales, group_sizes, strict=True)]),
        biases=load.tensor(f"{name}_base", out_features),
        norm_eps=load.norm_eps,
    )
