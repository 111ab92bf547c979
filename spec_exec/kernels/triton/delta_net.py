"""The convolution and the delta rule of a gated DeltaNet. `kernels/recurrence.py` explains the state.

A program takes all the rows of one sequence, for a block of channels or for one value head. So no other program reads
what it writes. The delta rule holds the head's state in registers and takes one position at a time, with one body for
kept updates and new ones, which makes it row-invariant.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.delta_net import DeltaNetKernels
from spec_exec.kernels.interface import AttentionLayout
from spec_exec.kernels.recurrence import L2_NORM_EPS, DeltaWeights, StateCache
from spec_exec.kernels.triton.launch import (
    block_of,
    contiguous,
    follow_last_kernel,
    kernel,
    launched,
    next_power_of_two,
)
from spec_exec.kernels.triton.pointwise import softplus

_BLOCK_ROWS = tl.constexpr(16)
_BLOCK_CHANNELS = tl.constexpr(64)
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


class Runs(NamedTuple):
    """Each sequence's live rows in a pass, and its `Recurrence`. All tensors are `[sequences]`."""

    first_rows: Tensor
    lengths: Tensor
    starts: Tensor  # the position of the first row
    slots: Tensor
    num_settled: Tensor
    settle_end: Tensor
    snapshot_positions: Tensor
    snapshots: Tensor

    @classmethod
    def of(cls, layout: AttentionLayout, first_rows: Tensor) -> "Runs":
        """Finds the runs, given each sequence's first row and then the number of rows. Padding follows live rows."""
        recurrence = layout.recurrence
        assert recurrence is not None
        first_rows = first_rows[:-1]
        lengths = torch.zeros_like(first_rows).index_add_(0, layout.sequence, (layout.key_end > 0).long())
        starts = layout.positions[first_rows.clamp(max=len(layout.positions) - 1)]
        states = (recurrence.slots, recurrence.num_settled, recurrence.settle_end)
        snapshots = (recurrence.snapshot_positions, recurrence.snapshots)
        return cls(*contiguous(first_rows, lengths, starts, *states, *snapshots))


class TritonDeltaNetKernels(DeltaNetKernels):
    """The kernels of a recurrent layer on Triton."""

    def __init__(self, find_first_rows: Callable[[Tensor, int], Tensor]) -> None:
        """`find_first_rows(sequence, count)` gives what `Runs.of` takes. Attention shares it, and so its result."""
        self._find_first_rows = find_first_rows
        self._latest_runs: tuple[AttentionLayout, Runs] | None = None

    def short_convolution(self, projected: Tensor, taps: Tensor, cache: StateCache, layout: AttentionLayout) -> Tensor:
        projected = projected.contiguous()
        runs = self._runs_of(layout)
        kernel_size, num_channels = taps.shape
        ring_size = cache.inputs.shape[1]
        out = projected.new_zeros(len(projected), num_channels)
        _convolve[len(runs.slots), ceil_div(num_channels, _BLOCK_CHANNELS.value)](
            projected,
            taps,
            out,
            cache.inputs,
            cache.snapshot_inputs,
            runs,
            WIDTH=projected.shape[1],
            CHANNELS=num_channels,
            HISTORY=kernel_size - 1,
            RING_SIZE=ring_size,
            BLOCK_HISTORY=next_power_of_two(kernel_size - 1),
            BLOCK_RING=next_power_of_two(ring_size),
        )
        return out

    def delta_rule(
        self,
        convolved: Tensor,
        projected: Tensor,
        strengths: Tensor,
        weights: DeltaWeights,
        cache: StateCache,
        layout: AttentionLayout,
    ) -> Tensor:
        convolved, projected, strengths = contiguous(convolved, projected, strengths)
        runs = self._runs_of(layout)
        shape = cache.shape
        out = convolved.new_zeros(len(convolved), shape.num_value_heads * shape.value_dim)
        _delta_rule[len(runs.slots), shape.num_value_heads](
            convolved,
            projected,
            strengths,
            weights.decay_rates,
            weights.decay_biases,
            weights.output_gain,
            out,
            cache.states,
            cache.updates,
            cache.snapshot_states,
            runs,
            output_eps=weights.output_eps,
            query_scale=shape.key_dim**-0.5,
            MAX_UNSETTLED=cache.updates.shape[2],
            KEY_HEADS=shape.num_key_heads,
            HEADS=shape.num_value_heads,
            KEY_DIM=shape.key_dim,
            VALUE_DIM=shape.value_dim,
            BLOCK_KEY=next_power_of_two(shape.key_dim),
            BLOCK_VALUE=next_power_of_two(shape.value_dim),
            num_warps=8,
            enable_fp_fusion=False,
        )
        return out

    def _runs_of(self, layout: AttentionLayout) -> Runs:
        """Returns the runs of a pass, which are found only once for all its layers."""
        if self._latest_runs is None or self._latest_runs[0] is not layout:
            first_rows = self._find_first_rows(layout.sequence, len(layout.page_table))
            self._latest_runs = (layout, Runs.of(layout, first_rows))
        return self._latest_runs[1]


@kernel
def _own_run(runs: Runs) -> tuple[tl.tensor, ...]:
    """Returns the start and the end of this program's run, and what to add to a position to get its row."""
    sequence = tl.program_id(0)
    start = tl.load(runs.starts + sequence)
    return start, start + tl.load(runs.lengths + sequence), tl.load(runs.first_rows + sequence) - start


@kernel
def _own_state(runs: Runs, start: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns where this program's state stands, where it settles, and where it leaves a snapshot, or else -1."""
    sequence = tl.program_id(0)
    settle_end = tl.load(runs.settle_end + sequence)
    state_at = tl.where(start < settle_end, tl.load(runs.num_settled + sequence), settle_end)
    wanted = tl.load(runs.snapshot_positions + sequence)
    return state_at, settle_end, tl.where((state_at < wanted) & (wanted <= settle_end), wanted, -1)


@kernel
def _inputs_at(
    positions: tl.tensor,  # [count, 1]
    is_wanted: tl.tensor,  # [count, channels]
    start: tl.tensor,
    own_ptrs: tl.tensor,  # [1, channels] to where position 0 would be among the pass's rows
    ring_ptrs: tl.tensor,  # [1, channels]
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns the convolution's inputs at some positions: from the pass's rows, from the ring, or else zeros."""
    pointers = tl.where(positions >= start, own_ptrs + positions * WIDTH, ring_ptrs + positions % RING_SIZE * CHANNELS)
    return tl.load(pointers, is_wanted & (positions >= 0), 0)


@launched
def _convolve(
    projected: tl.tensor,  # [rows, WIDTH], which starts with the channels
    taps: tl.tensor,  # [HISTORY + 1, CHANNELS]
    out: tl.tensor,  # out: [rows, CHANNELS]
    rings: tl.tensor,  # [slots, RING_SIZE, CHANNELS]
    snapshot_inputs: tl.tensor,  # [snapshots, HISTORY, CHANNELS]
    runs: Runs,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    RING_SIZE: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    BLOCK_RING: tl.constexpr,
) -> None:
    """Convolves a block of one sequence's channels, and keeps their latest inputs."""
    follow_last_kernel()
    start, end, row_shift = _own_run(runs)
    if start == end:
        return
    channels = block_of(1, _BLOCK_CHANNELS)[None, :]
    exists = channels < CHANNELS
    own_ptrs = projected + row_shift * WIDTH + channels
    ring_ptrs = rings + tl.load(runs.slots + tl.program_id(0)) * RING_SIZE * CHANNELS + channels

    for first in range(start, end, _BLOCK_ROWS):
        positions = tl.arange(0, _BLOCK_ROWS).to(tl.int64)[:, None] + first
        is_live = exists & (positions < end)
        sums = tl.zeros([_BLOCK_ROWS, _BLOCK_CHANNELS], tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            earlier = positions - HISTORY + tap
            inputs = _inputs_at(earlier, is_live, start, own_ptrs, ring_ptrs, WIDTH, CHANNELS, RING_SIZE)
            sums += inputs * tl.load(taps + channels + tap * CHANNELS, exists, 0)
        tl.store(out + (positions + row_shift) * CHANNELS + channels, sums * tl.sigmoid(sums), is_live)

    _, _, snapshot_position = _own_state(runs, start)
    if snapshot_position > 0:
        places = tl.arange(0, BLOCK_HISTORY)[:, None]
        is_kept = exists & (places < HISTORY)
        latest = snapshot_position - HISTORY + places
        kept = _inputs_at(latest, is_kept, start, own_ptrs, ring_ptrs, WIDTH, CHANNELS, RING_SIZE)
        snapshot = tl.load(runs.snapshots + tl.program_id(0))
        tl.store(snapshot_inputs + (snapshot * HISTORY + places) * CHANNELS + channels, kept, is_kept)

    tl.debug_barrier()  # all threads have read the ring before any writes to it
    newest = tl.maximum(start, end - RING_SIZE) + tl.arange(0, BLOCK_RING)[:, None]
    is_new = exists & (newest < end)
    tl.store(ring_ptrs + newest % RING_SIZE * CHANNELS, tl.load(own_ptrs + newest * WIDTH, is_new), is_new)


@kernel
def _unit_vector(pointers: tl.tensor, exists: tl.tensor) -> tl.tensor:
    vector = tl.load(pointers, exists, 0)
    return vector * tl.rsqrt(tl.sum(vector * vector) + _L2_NORM_EPS)


@launched
def _delta_rule(
    convolved: tl.tensor,  # [rows, channels]: the queries, the keys, then the values
    projected: tl.tensor,  # [rows, channels + HEADS * VALUE_DIM], which ends with the gates
    strengths: tl.tensor,  # [rows, 2, HEADS]
    decay_rates: tl.tensor,  # [HEADS]
    decay_biases: tl.tensor,  # [HEADS]
    output_gain: tl.tensor,  # [VALUE_DIM]
    out: tl.tensor,  # out: [rows, HEADS, VALUE_DIM]
    states: tl.tensor,  # these three are as in `StateCache`
    updates: tl.tensor,
    snapshot_states: tl.tensor,
    runs: Runs,
    output_eps: float,
    query_scale: float,
    MAX_UNSETTLED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Takes one value head through the updates that were kept, and then through its sequence's rows."""
    follow_last_kernel()
    start, end, row_shift = _own_run(runs)
    if start == end:
        return
    state_at, settle_end, snapshot_position = _own_state(runs, start)
    KEY_SIZE: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_SIZE: tl.constexpr = HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    UPDATE_SIZE: tl.constexpr = KEY_DIM + VALUE_DIM + 1

    head = tl.program_id(1)
    ks = tl.arange(0, BLOCK_KEY)
    vs = tl.arange(0, BLOCK_VALUE)
    is_k = ks < KEY_DIM
    is_v = vs < VALUE_DIM
    key_features = head // (HEADS // KEY_HEADS) * KEY_DIM + ks
    value_features = head * VALUE_DIM + vs
    entries = (head * KEY_DIM + ks[:, None]) * VALUE_DIM + vs[None, :]
    is_entry = is_k[:, None] & is_v[None, :]
    slot = tl.load(runs.slots + tl.program_id(0))
    state_ptr = states + slot * VALUE_SIZE * KEY_DIM
    snapshot_ptr = snapshot_states + tl.load(runs.snapshots + tl.program_id(0)) * VALUE_SIZE * KEY_DIM
    own_updates = updates + (slot * HEADS + head) * MAX_UNSETTLED * UPDATE_SIZE

    state = tl.load(state_ptr + entries, is_entry & (state_at > 0), 0)
    for position in range(state_at, end):
        row = row_shift + position
        if start > position:
            kept = own_updates + (-state_at + position) * UPDATE_SIZE
            key = tl.load(kept + ks, is_k, 0)
            delta = tl.load(kept + KEY_DIM + vs, is_v, 0)
            decay = tl.load(kept + KEY_DIM + VALUE_DIM)
        else:
            key = _unit_vector(convolved + row * CHANNELS + KEY_SIZE + key_features, is_k)
            value = tl.load(convolved + row * CHANNELS + 2 * KEY_SIZE + value_features, is_v, 0)
            beta = tl.sigmoid(tl.load(strengths + 2 * row * HEADS + head))
            a = tl.load(strengths + (2 * row + 1) * HEADS + head) + tl.load(decay_biases + head)
            decay = tl.exp(-tl.load(decay_rates + head) * softplus(a))
            delta = beta * (value - decay * tl.sum(key[:, None] * state, 0))
        state = decay * state + key[:, None] * delta[None, :]

        if settle_end == position + 1:
            tl.store(state_ptr + entries, state, is_entry)
        if snapshot_position == position + 1:
            tl.store(snapshot_ptr + entries, state, is_entry)
        if start <= position:
            query = _unit_vector(convolved + row * CHANNELS + key_features, is_k) * query_scale
            output = tl.sum(query[:, None] * state, 0)
            output *= tl.rsqrt(tl.sum(output * output) / VALUE_DIM + output_eps) * tl.load(output_gain + vs, is_v, 0)
            gate = tl.load(projected + row * (CHANNELS + VALUE_SIZE) + CHANNELS + value_features, is_v, 0)
            tl.store(out + row * VALUE_SIZE + value_features, output * gate * tl.sigmoid(gate), is_v)
            place = -settle_end + position
            if (place >= 0) & (place < MAX_UNSETTLED):
                tl.debug_barrier()  # all threads have read the kept updates before any is overwritten
                tl.store(own_updates + place * UPDATE_SIZE + ks, key, is_k)
                tl.store(own_updates + place * UPDATE_SIZE + KEY_DIM + vs, delta, is_v)
                tl.store(own_updates + place * UPDATE_SIZE + KEY_DIM + VALUE_DIM, decay)
