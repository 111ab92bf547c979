"""A gated DeltaNet's two kernels on random inputs, with the bookkeeping that a step would do for them."""

import torch

from spec_exec.kernels import AttentionLayout, StateShape
from spec_exec.kernels.recurrence import DeltaWeights, Recurrence

SLOTS = (2, 0)
MAX_UNSETTLED = 3


class RecurrentLayer:
    """Two sequences, each of which has a text of inputs, and another for the drafts that will be rejected."""

    def __init__(self, kernels, key_dim=8, value_dim=20, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def noise(*shape):
            return torch.randn(shape, generator=generator).to(device)

        self.kernels, self.device = kernels, device
        shape = StateShape(num_key_heads=1, num_value_heads=2, key_dim=key_dim, value_dim=value_dim, kernel_size=4)
        self.cache = kernels.allocate_states(shape, 3, MAX_UNSETTLED, 2)
        for table in self.cache.states, self.cache.updates, self.cache.inputs:
            table.fill_(torch.nan)  # what an earlier request may have left
        self.taps = noise(4, shape.num_channels)
        self.weights = DeltaWeights(noise(2).exp() / 4, noise(2), noise(value_dim), 1e-6)
        self.projected = noise(2, 2, 40, shape.num_channels + 2 * value_dim)  # [right or wrong, sequences, positions]
        self.strengths = noise(2, 2, 40, 4)
        self.num_settled = [0, 0]

    def run(self, *runs, snapshot_at=(0, 0)):
        """Each run is its start, its settled rows, its right drafts and its wrong ones. A row of padding follows."""
        rows = [
            (int(offset >= settled + right), sequence, start + offset)
            for sequence, (start, settled, right, wrong) in enumerate(runs)
            for offset in range(settled + right + wrong)
        ]
        kinds, sequence, positions = torch.tensor([*rows, (0, 1, 0)], device=self.device).T.contiguous()
        key_end = positions + 1
        key_end[-1] = 0
        before = self.num_settled
        self.num_settled = [run[0] + run[1] if run[1] else old for run, old in zip(runs, before, strict=True)]
        columns = (SLOTS, before, self.num_settled, snapshot_at, (1, 0))
        recurrence = Recurrence(*(torch.tensor(column, device=self.device) for column in columns))
        page_table = positions.new_zeros(2, 1)
        layout = AttentionLayout(page_table, sequence, positions, key_end - 1, key_end, recurrence=recurrence)

        projected, strengths = self.projected[kinds, sequence, positions], self.strengths[kinds, sequence, positions]
        convolved = self.kernels.delta_net.short_convolution(projected, self.taps, self.cache, layout)
        outputs = self.kernels.delta_net.delta_rule(convolved, projected, strengths, self.weights, self.cache, layout)
        assert not outputs[-1].any()
        return {row[1:]: output.cpu() for row, output in zip(rows, outputs, strict=False) if not row[0]}

    def resume(self, sequence, snapshot, position):
        self.cache.restore(SLOTS[sequence], snapshot, position)
        self.num_settled[sequence] = position


def at_once(layer):
    return layer.run((0, 30, 0, 0), (0, 30, 0, 0))


def with_drafts_and_snapshots(layer):
    """Returns the same rows as `at_once`, after rounds that accept none, some and all, and a drafter's passes."""
    outputs = layer.run((0, 2, 0, 0), (0, 18, 0, 0), snapshot_at=(0, 2))
    outputs |= layer.run((2, 1, 0, 3), (18, 1, 3, 0))
    outputs |= layer.run((3, 1, 2, 1), (22, 0, 0, 0))
    outputs |= layer.run((6, 1, 1, 0), (22, 1, 0, 0), snapshot_at=(5, 0))  # within the drafts that were accepted
    outputs |= layer.run((8, 0, 1, 0), (23, 0, 0, 1))
    outputs |= layer.run((9, 21, 0, 0), (23, 7, 0, 0))
    layer.resume(0, snapshot=1, position=5)
    layer.resume(1, snapshot=0, position=2)
    for key, output in layer.run((5, 3, 0, 0), (2, 3, 0, 0)).items():
        assert torch.allclose(output, outputs[key], atol=1e-5)
        outputs[key] = output
    return outputs


def stacked(outputs):
    return torch.stack([outputs[key] for key in sorted(outputs)])
