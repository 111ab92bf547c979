"""`DecoderStack`: a language model's layers, from its embedded tokens to the input of its final norm."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from tqdm.auto import tqdm

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.kernels import AttentionLayout, Cache
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.hyper_connections import HyperConnectionLayer, HyperHead
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.per_layer_input import PerLayerInput
from spec_exec.models.layers.rotary import RotaryEmbedding


class DecoderStack:
    """The stack of decoder layers, as a fused pass.

    The back end may only queue the kernels of such a pass, so no torch operation may touch their results.
    """

    def __init__(self, load: WeightLoader, spec: DecoderSpec, activity: str = "Loading") -> None:
        """Loads the layers, and counts as read what the checkpoint holds for other uses than a language model's."""
        self._kernels = load.kernels
        self._rope = RotaryEmbedding(load.kernels, spec.layers)
        self._cache_slices = spec.cache_slices()
        self._num_streams = spec.streams
        self._layers: list[DecoderLayer | HyperConnectionLayer] = []
        self._inputs = {}  # by the index of each layer that has one
        with tqdm(spec.layers, f"{activity} {load.weights.name}", unit="layer", leave=False, disable=None) as progress:
            for index, layer in enumerate(progress):
                layer_class = DecoderLayer if layer.hyper_connections is None else HyperConnectionLayer
                self._layers.append(layer_class(load, f"layers.{index}", layer, spec.hidden_size))
                if layer.per_layer_input_size:
                    self._inputs[index] = PerLayerInput(load, spec, index)

        self._hyper_head = None
        if hyper_connections := spec.layers[-1].hyper_connections:
            self._hyper_head = HyperHead(load, "hc_head", hyper_connections, spec.hidden_size)
        mtp_layers = [f"layers.{spec.num_layers + module}." for module in range(spec.num_mtp_layers)]
        load.weights.skip(*mtp_layers, *spec.other_parts)

    def __call__(
        self, embedded: Tensor, tokens: Tensor, layout: AttentionLayout, caches: Sequence[Cache], taps: Sequence[int]
    ) -> tuple[Tensor, ...]:
        """Returns the `[rows, hidden]` states for the final norm, and then the taps."""
        shared = LayerPass(self._kernels, self._rope, layout, tokens)
        x = embedded if self._num_streams == 1 else self._kernels.concat([embedded] * self._num_streams)
        tapped = {0: x}
        for index, layer in enumerate(self._layers):
            own_caches = caches[self._cache_slices[index]]
            if index in self._inputs:
                assert isinstance(layer, DecoderLayer)
                x = layer.run(x, own_caches, shared, partial(self._inputs[index], tokens=tokens, embedded=embedded))
            else:
                x = layer.run(x, own_caches, shared)
            if index + 1 in taps:
                tapped[index + 1] = x
        if self._hyper_head is not None:
            x = self._hyper_head(x)
        return x, *(tapped[tap] for tap in taps)
