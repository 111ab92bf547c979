"""The elementwise operations between a layer's matmuls: gates, activations, scales and caps."""

from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

GPT_OSS_SHARPNESS = 1.702


class Formula(IntEnum):
    """What is computed from each pair of elements `a` and `b`, and from a `constant`."""

    SCALE = 0  # constant * a
    SOFT_CAP = 1  # constant * tanh(a / constant)
    ADD = 2  # a + constant * b
    MULTIPLY = 3  # a * b
    SIGMOID_GATE = 4  # a * sigmoid(b)
    GEGLU = 5  # gelu(a) * b, with the tanh approximation
    # In these two, `a` is first clamped to at most `constant`, and `b` to within `constant` of zero.
    SWIGLU = 6  # silu(a) * b
    SHIFTED_SWIGLU = 7  # a * sigmoid(GPT_OSS_SHARPNESS * a) * (b + 1)


@dataclass(frozen=True, slots=True)
class Combination:
    """A formula with its constant, as `Kernels.combine` takes it."""

    formula: Formula
    constant: float = 1.0


ADD = Combination(Formula.ADD)
MULTIPLY = Combination(Formula.MULTIPLY)
SIGMOID_GATE = Combination(Formula.SIGMOID_GATE)
GEGLU = Combination(Formula.GEGLU)
SWIGLU = Combination(Formula.SWIGLU, torch.inf)


def combine(combination: Combination, a: Tensor, b: Tensor | None) -> Tensor:
    """Returns the combination in plain torch."""
    formula = combination.formula
    constant = combination.constant
    a = a.float()
    if b is None:
        return constant * (torch.tanh(a / constant) if formula is Formula.SOFT_CAP else a)
    if formula is Formula.ADD:
        return a + constant * b
    if formula is Formula.MULTIPLY:
        return a * b
    if formula is Formula.SIGMOID_GATE:
        return a * b.sigmoid()
    if formula is Formula.GEGLU:
        return F.gelu(a, approximate="tanh") * b

    gate = a.clamp(max=constant)
    up = b.clamp(-constant, constant)
    if formula is Formula.SWIGLU:
        return F.silu(gate) * up
    return gate * torch.sigmoid(GPT_OSS_SHARPNESS * gate) * (up + 1)
