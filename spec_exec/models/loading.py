"""Turns a checkpoint's tensors into a back end's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from spec_exec.checkpoints.weights import Weights
from spec_exec.kernels import Kernels, LinearWeight, Norm


@dataclass(frozen=True)
class WeightLoader:
    weights: Weights
    kernels: Kernels
    norm_eps: float
    int8: bool = False

    @property
    def unquantised(self) -> Self:
        """For tables that are looked up, and for small matrices that decide much."""
        return replace(self, int8=False)

    def norm(self, name: str, size: int, order: Tensor | None = None) -> Norm:
        gain = self.weights.read_vector(f"{name}.weight", size)
        return Norm((gain if order is None else gain[order]).to(self.kernels.device), self.norm_eps)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        order: Tensor | None = None,
    ) -> LinearWeight:
        """One matrix from all the named ones, which share an input. `order` picks or permutes its outputs."""
        parts = [self.weights.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.weights.read_vector(f"{name}.bias", size) for name, size in outputs.items() if bias]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        rows = slice(None) if order is None else order
        return self.kernels.pack(weight[rows], torch.cat(biases)[rows] if bias else None, gated=gated, int8=self.int8)
