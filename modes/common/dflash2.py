"""What DFlash2 adds to DFlash: convolutions along the block, and a candidate selector.

DFlash's drafts know little of one another. DFlash2 ties neighbours together in two cheap ways. Within the backbone,
each block position is mixed with those just before it, on the way into and out of every attention and MLP. After the
backbone, the selector scores each draft's best tokens again, by how well they follow the draft before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.dflash2 import SELECTOR_NAME, ConvolutionSpec, SelectorSpec
from spec_exec.kernels import UNQUANTISED, KvCache
from spec_exec.models.layers.attention import Attention
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.linear import Linear
from spec_exec.models.layers.loader import WeightLoader

# The two convolutions around an attention or an MLP, in the order in which their weights are stored.
_INPUT_SIDE = 0
_OUTPUT_SIDE = 1


class ConvolvedLayer:
    """A decoder layer with convolutions around its attention and its MLP. Its rows are whole blocks, end to end.

    The context meets no convolution. The layer may be a part of a fused pass.
    """

    def __init__(
        self, load: WeightLoader, name: str, layer: DecoderLayer, spec: ConvolutionSpec, hidden_size: int, width: int
    ) -> None:
        """Loads the convolutions of `layer`, which is stored as `name`, for blocks of `width` positions."""
        self.kernels = load.kernels
        assert isinstance(layer.attention, Attention)
        assert layer.attention_norm is not None
        assert layer.mlp_norm is not None
        self.rope = layer.rope
        self.attention_norm = layer.attention_norm
        self.attention = layer.attention
        self.mlp_norm = layer.mlp_norm
        self.mlp = layer.mlp
        self.attention_conv = _ConvolutionPair(load, f"{name}.attention_conv", spec, hidden_size, width)
        self.mlp_conv = _ConvolutionPair(load, f"{name}.mlp_conv", spec, hidden_size, width)

    def run(self, x: Tensor, caches: Sequence[KvCache], shared: LayerPass) -> Tensor:
        """Runs the layer, in place of `DecoderLayer.run`."""
        (cache,) = caches
        mixed, coefficients = self.attention_conv.before(self.kernels.rms_norm(x, self.attention_norm))
        attended = self.attention(mixed, shared.rotary(self.rope), cache, shared.layout, norm=None, residual=None)
        x = self.attention_conv.after(attended, coefficients, residual=x)

        mixed, coefficients = self.mlp_conv.before(self.kernels.rms_norm(x, self.mlp_norm))
        output = self.mlp(mixed, norm=None, residual=None)
        return self.mlp_conv.after(output, coefficients, residual=x)


class _ConvolutionPair:
    """The causal convolutions of the input and of the output of an attention or an MLP.

    At block position s, each yields the sum over lags t <= s of `(base_kernel[t] + dynamic[s, t]) * x[s - t]`. The
    base kernel has a value for each feature, and the dynamic coefficients have one for each group of features. Both
    convolutions' coefficients are projected from the input at position s.
    """

    def __init__(self, load: WeightLoader, name: str, spec: ConvolutionSpec, hidden_size: int, width: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        self.width = width
        stored = load.tensor(f"{name}.base_kernel", 2, spec.conv_kernel_size, hidden_size)
        self.base_kernel = torch.unflatten(stored, 2, (-1, spec.conv_group_size))  # [sides, lags, groups, group size]
        num_coefficients = 2 * spec.num_coefficients(hidden_size)
        self.kernel_projection = load.linear(f"{name}.kernel_projection", hidden_size, num_coefficients)

    def before(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the convolved input, and the coefficients to hand to `after`."""
        coefficients = self.kernel_projection(normed)
        return self.kernels.torch_call(self._convolve_input, normed, coefficients), coefficients

    def after(self, output: Tensor, coefficients: Tensor, *, residual: Tensor) -> Tensor:
        """Returns `residual` plus the convolved output."""
        return self.kernels.torch_call(self._add_convolved_output, output, coefficients, residual)

    def _convolve_input(self, normed: Tensor, coefficients: Tensor) -> Tensor:
        return self._convolve(normed, coefficients, _INPUT_SIDE)

    def _add_convolved_output(self, output: Tensor, coefficients: Tensor, residual: Tensor) -> Tensor:
        return residual + self._convolve(output, coefficients, _OUTPUT_SIDE)

    def _convolve(self, x: Tensor, coefficients: Tensor, side: int) -> Tensor:
        num_sides, num_lags, num_groups, group_size = self.base_kernel.shape
        blocks = x.reshape(-1, self.width, num_groups, group_size)
        dynamic = coefficients.reshape(-1, self.width, num_sides, num_lags, num_groups, 1)[:, :, side]
        kernel = self.base_kernel[side] + dynamic  # [requests, block positions, lags, groups, group size]

        mixed = kernel[:, :, 0] * blocks
        for lag in range(1, min(num_lags, self.width)):
            mixed[:, lag:].addcmul_(kernel[:, lag:, lag], blocks[:, :-lag])
        return mixed.reshape(x.shape)


class Candidates(NamedTuple):
    """The best tokens for one draft of each request, with all of their scoring that needs no earlier draft."""

    tokens: Tensor  # [requests, top_k]
    base_logits: Tensor  # [requests, top_k]
    features: Tensor  # [requests, top_k, rank]: each token's successor code, times the projected state


class CandidateSelector:
    """The head that ties DFlash2's drafts to one another. A draft can only be one of its `selector_top_k` candidates.

    With h the backbone's state, a candidate c after the token p has this logit:

        base_logits[c] + sum(predecessor_codebook[p] * hidden_projection(h) * successor_codebook[c])
    """

    def __init__(self, load: WeightLoader, spec: SelectorSpec, decoder: DecoderSpec) -> None:
        rank = spec.selector_rank
        self.top_k = spec.selector_top_k
        self.vocab_size = decoder.vocab_size
        self.predecessor_codebook = _load_codebook(load, "predecessor_codebook", decoder.vocab_size, rank)
        self.successor_codebook = _load_codebook(load, "successor_codebook", decoder.vocab_size, rank)
        self.hidden_projection = load.unquantised.linear(
            f"{SELECTOR_NAME}.hidden_projection", decoder.hidden_size, rank
        )

    def candidates(self, hidden: Tensor, base_logits: Tensor, num_drafts: int) -> list[Candidates]:
        """Returns each draft's candidates. The rows of both tensors are all requests' first drafts, and so on."""
        best_logits, tokens = base_logits.topk(self.top_k, dim=1)
        successors = torch.unflatten(self.successor_codebook.look_up(tokens.flatten()), 0, tokens.shape)
        features = successors * self.hidden_projection(hidden)[:, None]
        by_draft = zip(tokens.chunk(num_drafts), best_logits.chunk(num_drafts), features.chunk(num_drafts), strict=True)
        return [Candidates(*parts) for parts in by_draft]

    def logits(self, candidates: Candidates, previous_tokens: Tensor) -> Tensor:
        """Returns a draft's `[requests, vocab]` logits, with -inf for the tokens that are not its candidates."""
        predecessors = self.predecessor_codebook.look_up(previous_tokens)
        scores = candidates.base_logits + (candidates.features * predecessors[:, None]).sum(dim=2)
        logits = scores.new_full((len(scores), self.vocab_size), -torch.inf)
        return logits.scatter_(1, candidates.tokens, scores)


def _load_codebook(load: WeightLoader, codebook: str, vocab_size: int, rank: int) -> Linear:
    """Loads a table with a row for each token. Exporters store it with or without `.weight` after its name."""
    name = f"{SELECTOR_NAME}.{codebook}"
    key = f"{name}.weight" if f"{name}.weight" in load.weights else name
    return Linear(load.kernels, [name], load.weights.read_matrix(key, vocab_size, rank), UNQUANTISED)
