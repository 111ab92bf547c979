"""The kernels of a gated DeltaNet, over the C++ library. `kernels/delta_net.py` says what they compute."""

from torch import Tensor, float32, int64

from spec_exec.kernels.cpu import commands
from spec_exec.kernels.cpu.library import Runtime
from spec_exec.kernels.delta_net import DeltaNetKernels
from spec_exec.kernels.interface import AttentionLayout
from spec_exec.kernels.recurrence import DeltaWeights, StateCache


class CpuDeltaNetKernels(DeltaNetKernels):
    """Each kernel allocates its output, and submits one command that fills it."""

    def __init__(self, runtime: Runtime) -> None:
        self._allocate = runtime.allocate
        self._address = runtime.address
        self._checked = runtime.checked_address
        self._submit = runtime.submit

    def short_convolution(self, projected: Tensor, taps: Tensor, cache: StateCache, layout: AttentionLayout) -> Tensor:
        rows, width = projected.shape
        channels = cache.shape.num_channels
        output = self._allocate((rows, channels))
        command = commands.ShortConvolution(
            projected=self._checked(projected, float32, rows, max(width, channels)),
            taps=self._checked(taps, float32, cache.shape.kernel_size, channels),
            output=self._address(output),
            width=width,
            channels=channels,
            cache=self._describe_states(cache),
            layout=self._describe_runs(layout, rows),
        )
        self._submit(command)
        return output

    def delta_rule(
        self,
        convolved: Tensor,
        projected: Tensor,
        strengths: Tensor,
        weights: DeltaWeights,
        cache: StateCache,
        layout: AttentionLayout,
    ) -> Tensor:
        rows = convolved.shape[0]
        shape = cache.shape
        heads = shape.num_value_heads
        width = shape.num_channels + heads * shape.value_dim
        output = self._allocate((rows, heads * shape.value_dim))
        command = commands.DeltaRule(
            convolved=self._checked(convolved, float32, rows, shape.num_channels),
            projected=self._checked(projected, float32, rows, width),
            strengths=self._checked(strengths, float32, rows, 2 * heads),
            decay_rates=self._checked(weights.decay_rates, float32, heads),
            decay_biases=self._checked(weights.decay_biases, float32, heads),
            output_gain=self._checked(weights.output_gain, float32, shape.value_dim),
            output=self._address(output),
            width=width,
            channels=shape.num_channels,
            output_eps=weights.output_eps,
            cache=self._describe_states(cache),
            layout=self._describe_runs(layout, rows),
        )
        self._submit(command)
        return output

    def _describe_states(self, cache: StateCache) -> commands.StateCache:
        return commands.StateCache(
            states=self._address(cache.states),
            updates=self._address(cache.updates),
            inputs=self._address(cache.inputs),
            snapshot_states=self._address(cache.snapshot_states),
            snapshot_inputs=self._address(cache.snapshot_inputs),
            slots=len(cache.states),
            snapshots=len(cache.snapshot_states),
            max_unsettled=cache.updates.shape[2],
            key_heads=cache.shape.num_key_heads,
            value_heads=cache.shape.num_value_heads,
            key_dim=cache.shape.key_dim,
            value_dim=cache.shape.value_dim,
            kernel_size=cache.shape.kernel_size,
        )

    def _describe_runs(self, layout: AttentionLayout, rows: int) -> commands.RecurrentRows:
        recurrence = layout.recurrence
        assert recurrence is not None
        sequences = recurrence.slots.shape[0]
        return commands.RecurrentRows(
            sequence=self._checked(layout.sequence, int64, rows),
            positions=self._checked(layout.positions, int64, rows),
            key_end=self._checked(layout.key_end, int64, rows),
            slots=self._checked(recurrence.slots, int64, sequences),
            num_settled=self._checked(recurrence.num_settled, int64, sequences),
            settle_end=self._checked(recurrence.settle_end, int64, sequences),
            snapshot_positions=self._checked(recurrence.snapshot_positions, int64, sequences),
            snapshots=self._checked(recurrence.snapshots, int64, sequences),
            rows=rows,
            sequences=sequences,
        )
