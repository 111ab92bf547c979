"""Reads a checkpoint's tensors into layers for one back end. Of a sharded matrix, it keeps only this rank's part."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import ALL, Weights
from spec_exec.distributed.group import Group
from spec_exec.kernels import UNQUANTISED, Kernels, Norm, WeightFormat
from spec_exec.kernels.quantised import Matrix
from spec_exec.models.layers import matrices
from spec_exec.models.layers.linear import GroupedLinear, Linear, RowParallelLinear, SplitGroupedLinear, SplitLinear
from spec_exec.models.layers.parallel import AllReduce, head_features

logger = logging.getLogger(__name__)

Outputs = TypeVar("Outputs", Tensor, Matrix)  # a bias or a matrix


@dataclass(frozen=True)
class Projection:
    """The outputs that a `Linear` takes from one stored matrix."""

    name: str  # of the module, without `.weight`
    out_features: int  # as stored
    shard: slice  # this rank's outputs; `ALL` if every rank holds them all
    order: Tensor | None = None  # indices that then pick or permute among those

    def reorder(self, outputs: Outputs) -> Outputs:
        return outputs if self.order is None else outputs[self.order]

    def shifted(self, num_outputs: int) -> Self:
        """Returns the same outputs of a projection that is stored so much further on, in a matrix of several."""
        return replace(self, shard=slice(self.shard.start + num_outputs, self.shard.stop + num_outputs))


class _ReadProjection(NamedTuple):
    """This rank's outputs of a `Projection`, which have yet to be packed."""

    name: str
    matrix: Matrix
    bias: Tensor | None


@dataclass(frozen=True, kw_only=True)
class WeightLoader:
    """An open checkpoint, and the settings that all layers read from it share. Layers call it `load`."""

    weights: Weights
    kernels: Kernels
    group: Group  # the ranks over which attention, MLPs and embeddings are sharded
    weight_format: WeightFormat  # to which floats are rounded; a matrix that is stored quantised stays as it is
    norm_eps: float
    norm_offset: float  # a norm's gain is its stored weight plus this
    vocab_size: int
    expert_parallel_size: int = 1  # into how many sets the experts are divided, each on ranks of its own

    @classmethod
    def open(
        cls, checkpoint: Checkpoint, spec: DecoderSpec, kernels: Kernels, group: Group, weight_format: WeightFormat
    ) -> Self:
        return cls(
            weights=Weights(checkpoint, spec.respellings),
            kernels=kernels,
            group=group,
            weight_format=weight_format,
            norm_eps=spec.norm_eps,
            norm_offset=spec.norm_offset,
            vocab_size=spec.vocab_size,
        )

    @property
    def unquantised(self) -> Self:
        """The same loader without rounding, for tables that are looked up and small matrices that decide much."""
        return replace(self, weight_format=UNQUANTISED)

    def norm(self, name: str, size: int, order: Tensor | None = None) -> Norm:
        """Loads an RMS norm. `order` permutes its features, to match a `Projection` with that order."""
        gain = self.weights.read_vector(f"{name}.weight", size) + self.norm_offset
        if order is not None:
            gain = gain[order]
        return Norm(gain.to(self.kernels.device), self.norm_eps)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Loads a small tensor in float32, as it is stored, for torch's own operations."""
        return self.weights.read(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def linear(self, name: str, in_features: int, out_features: int, *, bias: bool = False) -> Linear:
        """Loads one matrix, which every rank holds whole."""
        projection = self._read(Projection(name, out_features, ALL), in_features, bias=bias)
        return self._pack([projection])

    def column_parallel_linear(
        self, projections: Sequence[Projection], in_features: int, *, bias: bool = False, gated: bool = False
    ) -> Linear | SplitLinear:
        """Loads this rank's outputs of matrices that share an input. Neighbours of one format are merged."""
        runs: list[list[_ReadProjection]] = []
        for projection in projections:
            read = self._read(projection, in_features, bias=bias)
            if runs and matrices.can_join(runs[-1][0].matrix, read.matrix):
                runs[-1].append(read)
            else:
                runs.append([read])

        if len(runs) == 1:
            return self._pack(runs[0], gated=gated)
        return SplitLinear(self.kernels, [self._pack(run) for run in runs], gated=gated)

    def row_parallel_linear(
        self, name: str, in_features: int, out_features: int, shard: slice, *, bias: bool = False
    ) -> RowParallelLinear:
        """Loads the columns of a matrix for this rank's `shard` of the inputs."""
        weight = self.weights.read_matrix(f"{name}.weight", out_features, in_features, columns=shard)
        return self.pack_row_parallel(name, weight, bias=bias)

    def pack_row_parallel(self, name: str, weight: Matrix, *, bias: bool = False) -> RowParallelLinear:
        """Packs `weight`, which is this rank's columns of the module `name`. Only rank 0 adds the bias."""
        all_reduce = AllReduce(self.kernels, self.group)
        stored_bias = self.weights.read_vector(f"{name}.bias", len(weight)) if bias else None
        linear = Linear(self.kernels, [name], weight, self.weight_format, bias=all_reduce.once(stored_bias))
        return RowParallelLinear(linear, all_reduce)

    def grouped_linear(self, name: str, count: int, read: Callable[[int], Matrix]) -> GroupedLinear:
        """Packs the `count` matrices that `read(index)` takes from the module `name`.

        A grouped GEMM has one format. If theirs differ, which shows only as they are read, all are held as floats.
        """
        try:
            return GroupedLinear(self.kernels, name, count, matrices.insist_on_one_format(read), self.weight_format)
        except matrices.UnlikeMatricesError:
            logger.warning(
                "The experts in %s of %s differ in format, so they are held as floats, in more memory than planned.",
                name,
                self.weights.name,
            )
        return GroupedLinear(self.kernels, name, count, lambda index: matrices.widen(read(index)).float(), UNQUANTISED)

    def gated_grouped_linear(
        self, name: str, count: int, read_gate: Callable[[int], Matrix], read_up: Callable[[int], Matrix]
    ) -> GroupedLinear | SplitGroupedLinear:
        """Packs `count` gates and up projections, for their SwiGLU. Each pair is merged, if all pairs can be."""
        read_pair = matrices.insist_on_one_format(lambda index: matrices.join([read_gate(index), read_up(index)]))
        try:
            return GroupedLinear(self.kernels, name, count, read_pair, self.weight_format, gated=True)
        except matrices.UnlikeMatricesError:
            gate = self.grouped_linear(name, count, read_gate)
            up = self.grouped_linear(name, count, read_up)
            return SplitGroupedLinear(gate, up)

    def _read(self, projection: Projection, in_features: int, *, bias: bool) -> _ReadProjection:
        name = projection.name
        matrix = self.weights.read_matrix(f"{name}.weight", projection.out_features, in_features, rows=projection.shard)
        own_bias = None
        if bias:
            stored_bias = self.weights.read_vector(f"{name}.bias", projection.out_features)
            own_bias = projection.reorder(stored_bias[projection.shard])
        return _ReadProjection(name, projection.reorder(matrix), own_bias)

    def _pack(self, parts: Sequence[_ReadProjection], *, gated: bool = False) -> Linear:
        """Packs projections of one format as one matrix."""
        names = [part.name for part in parts]
        weight = matrices.join([part.matrix for part in parts])
        biases = [part.bias for part in parts if part.bias is not None]
        bias = torch.cat(biases) if biases else None
        return Linear(self.kernels, names, weight, self.weight_format, bias=bias, gated=gated)


def heads_projection(name: str, num_heads: int, width: int, heads: slice, features: Tensor | None = None) -> Projection:
    """Returns the outputs of this rank's `heads`, from a matrix that has `width` outputs for each of `num_heads`.

    `features` picks or permutes the outputs within each head.
    """
    shard = head_features(heads, width)
    order = None
    if features is not None and not torch.equal(features, torch.arange(width)):  # reordering costs a copy
        by_head = torch.arange(shard.stop - shard.start).view(-1, width)
        order = by_head[:, features].flatten()
    return Projection(name, num_heads * width, shard, order)
