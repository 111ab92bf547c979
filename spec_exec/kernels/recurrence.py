"""The state of a gated DeltaNet layer (Yang et al., 2024), and how it takes drafts that may be rejected.

In place of a KV cache, each head has one matrix, its *state*, which every token changes by a rank-one *update*:

    state = decay * state + outer(key, delta)        where  delta = beta * (value - key @ (decay * state))
    output = query @ state

A change cannot be undone, so the stored state covers only *settled* positions, which no verification can take back. For
each later position a pass keeps just its update. The next pass starts after the accepted ones, and applies their
updates first. So a rejected draft needs no work, and a state is read once and written once in each pass.

Queries, keys and values first go through a short causal convolution. Its latest inputs are kept in a ring, by position.

A *snapshot* is a copy of the state and of those inputs at one position, from which another request can go on.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

L2_NORM_EPS = 1e-6  # of the queries and the keys


@dataclass(frozen=True, slots=True)
class StateShape:
    """The shape of what one layer keeps for a request. Each key head serves a group of adjacent value heads."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int  # of the convolution

    @property
    def num_channels(self) -> int:
        """The features that are convolved: all queries, then all keys, then all values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    def slot_shapes(self, max_unsettled: int) -> list[tuple[int, ...]]:
        """Returns the shapes of one slot's `states`, `updates` and `inputs` in a `StateCache`."""
        heads = self.num_value_heads
        return [
            (heads, self.key_dim, self.value_dim),
            (heads, max_unsettled, self.key_dim + self.value_dim + 1),
            (max_unsettled + self.kernel_size - 1, self.num_channels),
        ]

    def snapshot_shapes(self) -> list[tuple[int, ...]]:
        """Returns the shapes of one snapshot's state and inputs."""
        states, _, inputs = self.slot_shapes(max_unsettled=0)
        return [states, inputs]

    def slot_bytes(self, max_unsettled: int) -> int:
        return torch.float32.itemsize * sum(map(math.prod, self.slot_shapes(max_unsettled)))

    @property
    def snapshot_bytes(self) -> int:
        return self.slot_bytes(max_unsettled=0)


@dataclass(frozen=True, slots=True, eq=False)
class StateCache:
    """One layer's states, in float32 on every back end. The last slot and the last snapshot belong to padding."""

    shape: StateShape
    states: Tensor  # [slots, value heads, key_dim, value_dim]
    updates: Tensor  # [slots, value heads, max_unsettled, key_dim + value_dim + 1]: the key, the delta and the decay
    inputs: Tensor  # [slots, ring size, channels]: position p is at p % ring size
    snapshot_states: Tensor  # [snapshots, value heads, key_dim, value_dim]
    snapshot_inputs: Tensor  # [snapshots, kernel_size - 1, channels], oldest first

    def restore(self, slot: int, snapshot: int, position: int) -> None:
        """Starts a slot from a snapshot that was taken at `position`."""
        self.states[slot] = self.snapshot_states[snapshot]
        ring_size = self.inputs.shape[1]
        first = position - self.snapshot_inputs.shape[1]
        for offset, inputs in enumerate(self.snapshot_inputs[snapshot]):
            self.inputs[slot, (first + offset) % ring_size] = inputs

    def copy_of(self, slots: Tensor) -> Self:
        """Returns a cache with copies of these slots alone, for a check that must leave this one as it is."""
        padding = len(self.states) - 1
        kept = torch.cat([slots.clamp(max=padding), slots.new_full((1,), padding)])
        return replace(
            self,
            states=self.states[kept],
            updates=self.updates[kept],
            inputs=self.inputs[kept],
            snapshot_states=self.snapshot_states[-1:].clone(),
            snapshot_inputs=self.snapshot_inputs[-1:].clone(),
        )


@dataclass(frozen=True, slots=True)
class Recurrence:
    """Where each sequence's state stands, and how far it is to move. All tensors are `[sequences]`.

    A pass whose first row is before `settle_end` moves the state there from `num_settled`, and must have rows up to
    there. A pass that starts later finds it there already. A state at position 0 is zeros, whatever its slot holds.
    """

    slots: Tensor
    num_settled: Tensor
    settle_end: Tensor
    snapshot_positions: Tensor  # a state that moves to or past this position leaves a snapshot of it; 0 for none
    snapshots: Tensor  # the index of that snapshot


class DeltaWeights(NamedTuple):
    """The small weights of the delta rule."""

    decay_rates: Tensor  # [value heads]: a row's decay is `exp(-rate * softplus(a + bias))`
    decay_biases: Tensor  # [value heads]
    output_gain: Tensor  # [value_dim]: of the RMS norm on each head's output
    output_eps: float
