"""The embedding of the token that each layer of a small Gemma 4 has for itself, and adds after its MLP."""

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.kernels.combinations import GEGLU, Combination, Formula
from spec_exec.models.layers.linear import Linear
from spec_exec.models.layers.loader import Projection, WeightLoader
from spec_exec.models.layers.parallel import head_features

_TABLE = "embed_tokens_per_layer"


class PerLayerInput:
    """One layer's slice of the model's second embedding, and the gate through which it joins the residual stream.

    Every rank holds all of it.
    """

    def __init__(self, load: WeightLoader, spec: DecoderSpec, index: int) -> None:
        self.kernels = load.kernels
        hidden_size = spec.hidden_size
        size = spec.layers[index].per_layer_input_size
        width = spec.num_layers * size
        features = head_features(slice(index, index + 1), size)

        rows = load.weights.read_matrix(f"{_TABLE}.weight", spec.vocab_size, width, columns=features)
        self.table = Linear(load.kernels, [_TABLE], rows, load.unquantised.weight_format)
        self.from_embedding = load.column_parallel_linear(
            [Projection("per_layer_model_projection", width, features)], hidden_size
        )
        self.norm = load.norm("per_layer_projection_norm", size)
        self._scale_projected = Combination(Formula.SCALE, hidden_size**-0.5)
        self._add_looked_up = Combination(Formula.ADD, torch.tensor(size**0.5, dtype=load.kernels.dtype).item())

        self.gate_proj = load.linear(f"layers.{index}.per_layer_input_gate", hidden_size, size)
        self.out_proj = load.linear(f"layers.{index}.per_layer_projection", size, hidden_size)
        self.output_norm = load.norm(f"layers.{index}.post_per_layer_input_norm", hidden_size)

    def __call__(self, x: Tensor, *, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Returns the residual stream `x` with this layer's input added. `embedded` is what the first layer read."""
        kernels = self.kernels
        projected = kernels.rms_norm(kernels.combine(self._scale_projected, self.from_embedding(embedded)), self.norm)
        total = kernels.combine(self._add_looked_up, projected, self.table.look_up(tokens))
        own_input = kernels.combine(Combination(Formula.SCALE, 0.5**0.5), total)
        gated = kernels.combine(GEGLU, self.gate_proj(x), own_input)
        return kernels.rms_norm(self.out_proj(gated), self.output_norm, residual=x)
