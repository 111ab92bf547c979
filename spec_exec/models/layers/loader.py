"""Turns a checkpoint's tensors into a back end's, and reads only this rank's share of those that are spread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from spec_exec.checkpoints.weights import ALL, Weights
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import Kernels, LinearWeight, Norm


@dataclass(frozen=True)
class WeightLoader:
    weights: Weights
    kernels: Kernels
    norm_eps: float
    int8: bool = False
    group: Group = ALONE  # over which attention, MLPs and tables are spread
    gain_offset: float = 0.0  # added to what a norm stores

    @property
    def unquantised(self) -> Self:
        """For tables that are looked up, and for small matrices that decide much."""
        return replace(self, int8=False)

    def norm(self, name: str, size: int, order: Tensor | None = None) -> Norm:
        gain = self.weights.read_vector(f"{name}.weight", size) + self.gain_offset
        return Norm((gain if order is None else gain[order]).to(self.kernels.device), self.norm_eps)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small one, for torch's own operations."""
        return self.weights.read(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        shares: Sequence[slice] | None = None,
        order: Tensor | None = None,
    ) -> LinearWeight:
        """One matrix from all the named ones, which share an input.

        `shares` gives the outputs to take from each, and `order` then picks or permutes among those.
        """
        named = list(zip(outputs, outputs.values(), shares or [ALL] * len(outputs), strict=True))
        parts = [self.weights.read(f"{name}.weight", size, inputs, rows=share) for name, size, share in named]
        biases = [self.weights.read_vector(f"{name}.bias", size)[share] for name, size, share in named if bias]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        rows = ALL if order is None else order
        return self.kernels.pack(weight[rows], torch.cat(biases)[rows] if bias else None, gated=gated, int8=self.int8)

    def row_parallel_linear(
        self, name: str, outputs: int, inputs: int, share: slice, *, bias: bool = False
    ) -> LinearWeight:
        """Takes this rank's share of the inputs, and so yields a partial sum. Only rank 0 adds the bias."""
        weight = self.weights.read(f"{name}.weight", outputs, inputs, columns=share)
        stored = self.weights.read_vector(f"{name}.bias", outputs) if bias else None
        return self.kernels.pack(weight, None if self.group.rank else stored, int8=self.int8)
