"""`HashRouter`: routing by a stored table, which gives each token its experts. The scores only weigh them."""

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import MoeSpec
from spec_exec.errors import CheckpointError
from spec_exec.models.layers.loader import WeightLoader


class HashRouter:
    """The router of DeepSeek-V4's first layers."""

    def __init__(self, load: WeightLoader, name: str, spec: MoeSpec) -> None:
        self._kernels = load.kernels
        self._router = spec.router
        table = load.weights.read_integers(name, load.vocab_size, spec.router.top_k).sort().values
        if table.min() < 0 or table.max() >= spec.num_experts:
            raise CheckpointError(
                f"The {name} of {load.weights.name} names experts beyond the {spec.num_experts} that there are. "
                "Check that its weights suit its config."
            )

        # A table may name an expert twice for one token, but the kernel needs distinct experts. So such a row is
        # filled up with other experts, and each weight is multiplied by how often the table names its expert:
        # [3, 3, 5] becomes the experts [0, 3, 5] with the repeats [0, 2, 1].
        self._repeats = None
        if (table.diff() == 0).any():
            counts = torch.zeros(len(table), spec.num_experts).scatter_add(1, table, torch.ones(table.shape))
            table = counts.topk(spec.router.top_k).indices.sort().values
            self._repeats = counts.gather(1, table).to(load.kernels.device)
        self._table = table.to(load.kernels.device)

    def __call__(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what `Kernels.route` does."""
        shape = (len(tokens), self._router.top_k)
        given = self._kernels.torch_call(self._table.__getitem__, tokens, shape=shape, dtype=torch.int64)
        choices, weights = self._kernels.route(logits, self._router, given)
        if self._repeats is not None:
            weights = self._kernels.torch_call(self._count_repeats, weights, tokens)
        return choices, weights

    def _count_repeats(self, weights: Tensor, tokens: Tensor) -> Tensor:
        assert self._repeats is not None
        counted = weights * self._repeats[tokens]
        return counted / counted.sum(1, keepdim=True) * self._router.scale
