"""The activations that no kernel computes. Layers run them through `Kernels.torch_call`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, for a gate and an up projection that cannot share a matrix.

    `F.silu` would not be row-invariant: it rounds the last few elements of a tensor in another way than the rest.
    """
    return gate / (1 + torch.exp(-gate)) * up


def geglu(gate_up: Tensor) -> Tensor:
    """Returns `gelu(gate) * up`, for rows that hold the gate's features and then the up projection's."""
    gate, up = gate_up.chunk(2, dim=1)
    return F.gelu(gate, approximate="tanh") * up


def clamped_swiglu(gate: Tensor, up: Tensor, *, limit: float) -> Tensor:
    """Returns `silu(gate) * up`, with both clamped."""
    activated: Tensor = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return activated


def scale_by_sigmoid(x: Tensor, logits: Tensor) -> Tensor:
    return x * logits.sigmoid()
