"""`DeltaNetKernels`: the two kernels of a gated DeltaNet. `recurrence.py` explains its state.

The kernels here are plain torch, and state what the other back ends compute. They take one row at a time, and mask
where other back ends would branch, so that they can be traced.
"""

from typing import TYPE_CHECKING, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.kernels.recurrence import L2_NORM_EPS, DeltaWeights, StateCache

if TYPE_CHECKING:
    from spec_exec.kernels.interface import AttentionLayout


class _Runs(NamedTuple):
    """Each sequence's rows in a pass, and what they do to its state. All tensors are `[sequences]`."""

    slots: Tensor  # padding's, for a sequence without rows
    first_row: Tensor
    start: Tensor  # the position of that row
    end: Tensor
    state_at: Tensor  # the position of the stored state before the pass
    settle_end: Tensor
    snapshot_positions: Tensor
    snapshots: Tensor  # padding's, unless this pass takes one

    @classmethod
    def of(cls, layout: "AttentionLayout", cache: StateCache) -> Self:
        recurrence = layout.recurrence
        assert recurrence is not None
        sequences = torch.arange(len(recurrence.slots), device=recurrence.slots.device)
        is_own = (layout.sequence == sequences[:, None]) & (layout.key_end > 0)  # [sequences, rows]
        has_rows = is_own.any(1)
        first_row = is_own.int().argmax(1)
        start = layout.positions[first_row]
        state_at = recurrence.num_settled.where(start < recurrence.settle_end, recurrence.settle_end)
        wanted = recurrence.snapshot_positions
        takes_snapshot = has_rows & (state_at < wanted) & (wanted <= recurrence.settle_end)
        return cls(
            slots=recurrence.slots.where(has_rows, len(cache.states) - 1),
            first_row=first_row,
            start=start,
            end=start + is_own.sum(1),
            state_at=state_at,
            settle_end=recurrence.settle_end,
            snapshot_positions=wanted,
            snapshots=recurrence.snapshots.where(takes_snapshot, len(cache.snapshot_states) - 1),
        )


class DeltaNetKernels:
    """The kernels of a recurrent layer."""

    def short_convolution(
        self, projected: Tensor, taps: Tensor, cache: StateCache, layout: "AttentionLayout"
    ) -> Tensor:
        """Returns the SiLU of a causal convolution along each of the leading channels of `projected`.

        `taps` is `[kernel_size, channels]`, and its last row multiplies a row's own input. Padding rows yield zeros.
        """
        runs = _Runs.of(layout, cache)
        kernel_size, num_channels = taps.shape
        ring_size = cache.inputs.shape[1]
        own_inputs = projected[:, :num_channels]

        def inputs_at(sequence: Tensor, positions: Tensor) -> Tensor:
            """Returns the inputs at `[entries, count]` positions, each row of which is in one sequence."""
            sequence = sequence[:, None]
            offsets = positions - runs.start[sequence]
            from_rows = own_inputs[(runs.first_row[sequence] + offsets).clamp(0, len(own_inputs) - 1)]
            from_ring = cache.inputs[runs.slots[sequence], positions % ring_size]
            return from_rows.where(offsets[..., None] >= 0, from_ring).where(positions[..., None] >= 0, 0)

        def latest(count: int, end: Tensor) -> Tensor:
            return end[:, None] + torch.arange(-count, 0, device=end.device)

        convolved = (inputs_at(layout.sequence, latest(kernel_size, layout.positions + 1)) * taps).sum(1)
        sequences = torch.arange(len(runs.slots), device=taps.device)
        cache.snapshot_inputs[runs.snapshots] = inputs_at(sequences, latest(kernel_size - 1, runs.snapshot_positions))
        kept = latest(ring_size, runs.end)
        is_new = kept >= runs.start[:, None]
        cache.inputs[runs.slots[:, None].where(is_new, -1), kept % ring_size] = inputs_at(sequences, kept)
        return F.silu(convolved).where(layout.key_end[:, None] > 0, 0)

    def delta_rule(
        self,
        convolved: Tensor,
        projected: Tensor,
        strengths: Tensor,
        weights: DeltaWeights,
        cache: StateCache,
        layout: "AttentionLayout",
    ) -> Tensor:
        """Runs the gated delta rule over the `convolved` queries, keys and values, and returns `[rows, values]`.

        `strengths` has each value head's `b`, whose sigmoid is beta, and then each one's `a`. A head's output is
        normalised, and multiplied by the SiLU of its gate. The gates are what follows the channels in `projected`.
        """
        runs = _Runs.of(layout, cache)
        shape = cache.shape
        key_size = shape.num_key_heads * shape.key_dim
        max_unsettled = cache.updates.shape[2]

        def by_value_head(features: Tensor) -> Tensor:
            heads = features.reshape(-1, shape.num_key_heads, shape.key_dim)
            normalised = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_NORM_EPS)
            return normalised.repeat_interleave(shape.num_value_heads // shape.num_key_heads, dim=1)

        # Everything from here on is [rows or sequences, value heads, ...].
        queries = by_value_head(convolved[:, :key_size]) * shape.key_dim**-0.5
        keys = by_value_head(convolved[:, key_size : 2 * key_size])
        values = convolved[:, 2 * key_size :].unflatten(1, (-1, shape.value_dim))
        b, a = strengths.chunk(2, dim=1)
        betas = b.sigmoid()[..., None]
        decays = torch.exp(-weights.decay_rates * F.softplus(a + weights.decay_biases))[..., None]

        def keep(states: Tensor, sequence: Tensor, position: Tensor, is_live: Tensor) -> None:
            """Stores the states that have just reached `position`, if that is where they settle or leave a snapshot."""
            settles = is_live & (position == runs.settle_end[sequence])
            cache.states[runs.slots[sequence].where(settles, -1)] = states
            is_wanted = is_live & (position == runs.snapshot_positions[sequence])
            cache.snapshot_states[runs.snapshots[sequence].where(is_wanted, -1)] = states

        # First come the updates that earlier passes have left, up to this one's first row.
        sequences = torch.arange(len(runs.slots), device=convolved.device)
        states = cache.states[runs.slots].where(runs.state_at[:, None, None, None] > 0, 0)
        for index in range(max_unsettled):
            update = cache.updates[runs.slots, :, index]
            key, delta, decay = update.split([shape.key_dim, shape.value_dim, 1], dim=-1)
            is_live = runs.state_at + index < runs.start
            states = _updated(states, key, delta, decay).where(is_live[:, None, None, None], states)
            keep(states, sequences, runs.state_at + index + 1, is_live)

        outputs = []
        for index in range(len(convolved)):
            row = slice(index, index + 1)
            sequence = layout.sequence[row]
            position = layout.positions[row]
            is_live = layout.key_end[row] > 0
            before = states[sequence]
            delta = betas[row] * (values[row] - decays[row] * (keys[row][..., None] * before).sum(2))
            after = _updated(before, keys[row], delta, decays[row])
            outputs.append((queries[row][..., None] * after).sum(2))

            states[sequence] = after.where(is_live[:, None, None, None], before)
            keep(after, sequence, position + 1, is_live)
            place = position - runs.settle_end[sequence]
            slot = runs.slots[sequence].where(is_live & (place >= 0), -1)
            cache.updates[slot, :, place.clamp(0, max_unsettled - 1)] = torch.cat(
                [keys[row], delta, decays[row]], dim=-1
            )

        normalised = F.rms_norm(torch.cat(outputs), (shape.value_dim,), weights.output_gain, weights.output_eps)
        gated = normalised.flatten(1) * F.silu(projected[:, shape.num_channels :])
        return gated.where(layout.key_end[:, None] > 0, 0)


def _updated(states: Tensor, key: Tensor, delta: Tensor, decay: Tensor) -> Tensor:
    return decay[..., None] * states + key[..., :, None] * delta[..., None, :]
