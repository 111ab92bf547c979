"""The activations that no kernel computes. Layers run them through `Kernels.torch_call`."""

import torch.nn.functional as F
from torch import Tensor


def geglu(gate_up: Tensor) -> Tensor:
    """Returns `gelu(gate) * up`, for rows that hold the gate's features and then the up projection's."""
    gate, up = gate_up.chunk(2, dim=1)
    return F.gelu(gate, approximate="tanh") * up


def clamped_swiglu(gate_up: Tensor, *, size: int, limit: float) -> Tensor:
    """Returns `silu(gate) * up` with both clamped, for rows that hold `size` features of each, expert by expert."""
    gate, up = gate_up.unflatten(1, (-1, 2, size)).unbind(2)
    activated: Tensor = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return activated.flatten(1)


def scale_by_sigmoid(x: Tensor, logits: Tensor) -> Tensor:
    return x * logits.sigmoid()
