"""Reads a checkpoint's tensors into layers for one back end. Of a sharded matrix, it reads only this rank's part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import ALL, Weights
from spec_exec.distributed.group import Group
from spec_exec.kernels import UNQUANTISED, Kernels, Norm, WeightFormat
from spec_exec.models.layers.linear import GroupedLinear, Linear, RowParallelLinear
from spec_exec.models.layers.parallel import AllReduce, head_features


@dataclass(frozen=True)
class Projection:
    """The outputs that a `Linear` takes from one stored matrix."""

    name: str  # of the module, without `.weight`
    out_features: int  # as stored
    shard: slice  # this rank's outputs; `ALL` if every rank holds them all
    order: Tensor | None = None  # indices that then pick or permute among those

    def reorder(self, outputs: Tensor) -> Tensor:
        return outputs if self.order is None else outputs[self.order]


@dataclass(frozen=True, kw_only=True)
class WeightLoader:
    """An open checkpoint, and the settings that all layers read from it share. Layers call it `load`."""

    weights: Weights
    kernels: Kernels
    group: Group  # the ranks over which attention, MLPs and embeddings are sharded
    weight_format: WeightFormat
    norm_eps: float
    norm_offset: float  # a norm's gain is its stored weight plus this

    @classmethod
    def open(
        cls, checkpoint: Checkpoint, spec: DecoderSpec, kernels: Kernels, group: Group, weight_format: WeightFormat
    ) -> Self:
        return cls(
            weights=Weights(checkpoint),
            kernels=kernels,
            group=group,
            weight_format=weight_format,
            norm_eps=spec.norm_eps,
            norm_offset=spec.norm_offset,
        )

    @property
    def unquantised(self) -> Self:
        """The same loader without quantisation, for tables that are looked up and small matrices that decide much."""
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
        return self.column_parallel_linear([Projection(name, out_features, ALL)], in_features, bias=bias)

    def column_parallel_linear(
        self, projections: Sequence[Projection], in_features: int, *, bias: bool = False, gated: bool = False
    ) -> Linear:
        """Loads this rank's outputs of matrices that share an input, merged into one."""
        matrices = [self._read_weight(projection, in_features) for projection in projections]
        weight = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        merged_bias = torch.cat([self._read_bias(projection) for projection in projections]) if bias else None
        names = [projection.name for projection in projections]
        return Linear(self.kernels, names, weight, self.weight_format, bias=merged_bias, gated=gated)

    def row_parallel_linear(
        self, name: str, in_features: int, out_features: int, shard: slice, *, bias: bool = False
    ) -> RowParallelLinear:
        """Loads the columns of a matrix for this rank's `shard` of the inputs. Only rank 0 adds the bias."""
        all_reduce = AllReduce(self.kernels, self.group)
        weight = self.weights.read(f"{name}.weight", out_features, in_features, columns=shard)
        stored_bias = self.weights.read_vector(f"{name}.bias", out_features) if bias else None
        linear = Linear(self.kernels, [name], weight, self.weight_format, bias=all_reduce.once(stored_bias))
        return RowParallelLinear(linear, all_reduce)

    def grouped_linear(
        self, name: str, count: int, read: Callable[[int], Tensor], *, gated: bool = False
    ) -> GroupedLinear:
        """Packs the `count` matrices that `read(index)` takes from the module `name`."""
        return GroupedLinear(self.kernels, name, count, read, self.weight_format, gated=gated)

    def _read_weight(self, projection: Projection, in_features: int) -> Tensor:
        name = f"{projection.name}.weight"
        return projection.reorder(self.weights.read(name, projection.out_features, in_features, rows=projection.shard))

    def _read_bias(self, projection: Projection) -> Tensor:
        stored = self.weights.read_vector(f"{projection.name}.bias", projection.out_features)
        return projection.reorder(stored[projection.shard])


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
