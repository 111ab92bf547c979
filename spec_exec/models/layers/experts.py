"""`Experts`: the MLPs that a router chooses among, as grouped GEMMs, from any of the ways in which they are stored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.layer_spec import MoeSpec
from spec_exec.checkpoints.weights import ALL, Weights
from spec_exec.distributed.group import Group
from spec_exec.kernels.combinations import ADD, SWIGLU
from spec_exec.kernels.quantised import Matrix
from spec_exec.models.layers.linear import GroupedLinear, SplitGroupedLinear
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.matrices import take_inputs
from spec_exec.models.layers.parallel import mlp_shard, take_mlp_shard

_GATE = 0
_UP = 1


class Experts:
    """This rank's part of the experts.

    By default that is a shard of each, so all ranks have equal work whichever are chosen. Under *expert parallelism*,
    the experts are divided into sets, and each set is sharded over ranks of its own. Every rank sees every row in any
    case, and yields zeros for another set's experts. So one all-reduce ends the layer either way.
    """

    gate_up_proj: GroupedLinear | SplitGroupedLinear  # only the gate, if `up_proj` is apart

    def __init__(self, load: WeightLoader, name: str, spec: MoeSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self._activation = spec.activation
        ranks_per_set = load.group.size // load.expert_parallel_size
        own_set, rank_in_set = divmod(load.group.rank, ranks_per_set)
        count = spec.num_experts // load.expert_parallel_size
        own = range(own_set * count, (own_set + 1) * count)
        stored = _StoredExperts(load.weights, name, spec, hidden_size, Group(rank_in_set, ranks_per_set), own)

        self._own_indices = None  # each expert's index among this rank's, or `count` if it is another's
        if count < spec.num_experts:
            indices = [own.index(expert) if expert in own else count for expert in range(spec.num_experts)]
            self._own_indices = torch.tensor(indices, device=load.kernels.device)
            load.weights.skip(*(f"{name}.{expert}." for expert in range(spec.num_experts) if expert not in own))

        self.up_proj = None
        if spec.activation == SWIGLU and not spec.bias:  # that much the matmul's kernel does itself
            self.gate_up_proj = load.gated_grouped_linear(name, count, stored.gate, stored.up)
        else:
            self.gate_up_proj = load.grouped_linear(name, count, stored.gate)
            self.up_proj = load.grouped_linear(name, count, stored.up)
        self.down_proj = load.grouped_linear(name, count, stored.down)

        self._gate_bias = None
        self._up_bias = None
        self._down_bias = None
        if spec.bias:

            def read_biases(projection: str, width: int) -> Tensor:
                biases = load.tensor(f"{name}.{projection}_bias", spec.num_experts, width)
                return F.pad(biases[own.start : own.stop], (0, 0, 0, 1))  # another set's experts take the last row

            both = read_biases("gate_up_proj", 2 * spec.moe_intermediate_size)
            self._gate_bias = both[:, stored.stacked_rows(_GATE)].contiguous()
            self._up_bias = both[:, stored.stacked_rows(_UP)].contiguous()
            down_bias = read_biases("down_proj", hidden_size)
            self._down_bias = down_bias if rank_in_set == 0 else None

    def __call__(self, x: Tensor, choices: Tensor) -> Tensor:
        """Returns this rank's part of each chosen expert's output, as `[rows, top_k * hidden]`."""
        may_skip = self._own_indices is not None
        if self._own_indices is not None:
            choices = self.kernels.torch_call(self._own_indices.__getitem__, choices, dtype=torch.int64)
        activated = self.gate_up_proj(x, choices, may_skip)
        if self.up_proj is not None:
            gate = self._with_bias(activated, self._gate_bias, choices)
            up = self._with_bias(self.up_proj(x, choices, may_skip), self._up_bias, choices)
            activated = self.kernels.combine(self._activation, gate, up)
        return self._with_bias(self.down_proj(activated, choices, may_skip), self._down_bias, choices)

    def _with_bias(self, outputs: Tensor, biases: Tensor | None, choices: Tensor) -> Tensor:
        if biases is None:
            return outputs
        return self.kernels.combine(ADD, outputs, self.kernels.take_rows(biases, choices))


class _StoredExperts:
    """A checkpoint's routed experts, of which it reads this rank's shard, one expert at a time.

    Each expert has tensors of its own, or all are *stacked* in `gate_up_proj` and `down_proj`. An `index` counts
    within the rank's `own` experts, which are sharded over `group`.
    """

    def __init__(self, weights: Weights, name: str, spec: MoeSpec, hidden_size: int, group: Group, own: range) -> None:
        self._name = name
        self._own = own
        self._weights = weights
        self._spec = spec
        self._size = spec.moe_intermediate_size
        self._hidden_size = hidden_size
        self._is_stacked = f"{name}.gate_up_proj" in weights
        self._is_transposed = False
        if self._is_stacked:  # families differ in which way round they lie, and one of the two is never square
            shapes = [weights.shape(f"{name}.{stack}")[1:] for stack in ("gate_up_proj", "down_proj")]
            self._is_transposed = shapes == [(hidden_size, 2 * self._size), (self._size, hidden_size)]

        # The shards of all experts must have one shape, so the first decides where they are cut.
        first_down = self._read_down(0)
        self._shard = mlp_shard(group, first_down)
        _, features = take_mlp_shard(first_down, self._shard)
        self._sorts_features = features is not None

    def gate(self, index: int) -> Matrix:
        return self._half(index, _GATE)

    def up(self, index: int) -> Matrix:
        return self._half(index, _UP)

    def down(self, index: int) -> Matrix:
        if not self._sorts_features:
            return self._read_down(index, self._shard)
        down, _ = take_mlp_shard(self._read_down(index), self._shard)
        return down

    def stacked_rows(self, half: int) -> slice:
        """Returns this rank's rows of the gate or of the up projection, within a stack's matrix of both."""
        if self._spec.interleaves_gate_up:
            return slice(2 * self._shard.start + half, 2 * self._shard.stop, 2)
        return slice(half * self._size + self._shard.start, half * self._size + self._shard.stop)

    def _half(self, index: int, half: int) -> Matrix:
        """Returns the rows of an expert's gate or up projection that make this rank's features."""
        if self._is_stacked:
            return self._from_stack("gate_up_proj", index, 2 * self._size, self._hidden_size)[self.stacked_rows(half)]

        name = f"{self._name}.{self._own[index]}.{self._spec.projections[half]}.weight"
        if self._sorts_features:
            _, features = take_mlp_shard(self._read_down(index), self._shard)
            if features is not None:
                return self._weights.read_matrix(name, self._size, self._hidden_size)[features]
        return self._weights.read_matrix(name, self._size, self._hidden_size, rows=self._shard)

    def _read_down(self, index: int, columns: slice = ALL) -> Matrix:
        if self._is_stacked:
            return take_inputs(self._from_stack("down_proj", index, self._hidden_size, self._size), columns)
        name = f"{self._name}.{self._own[index]}.{self._spec.projections[-1]}.weight"
        return self._weights.read_matrix(name, self._hidden_size, self._size, columns=columns)

    def _from_stack(self, stack: str, index: int, out_features: int, in_features: int) -> Matrix:
        rows, columns = (in_features, out_features) if self._is_transposed else (out_features, in_features)
        shape = (self._spec.num_experts, rows, columns)
        return self._weights.read_expert(
            f"{self._name}.{stack}", shape, self._own[index], is_transposed=self._is_transposed
        )
