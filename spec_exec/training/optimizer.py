"""The optimisers: Muon for the backbone's matrices, and AdamW for the tables, the norms and the confidence head."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from spec_exec.training.drafter.model import TrainableDrafter

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the quintic that Muon's authors found
_NEWTON_SCHULZ_STEPS = 4
_ADAM_UPDATE_SIZE = 0.2  # the usual RMS of AdamW's update, which Muon's is scaled to, so that one rate suits both
_WEIGHT_DECAY = 0.1
_MARKOV_RATE_FACTOR = 4  # a row of the Markov tables is used rarely, and has far to go
_WARM_UP = 0.03  # these two are shares of the training
_COOL_DOWN = 0.7


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised. torch's own always works in bfloat16, which most CPUs multiply very slowly."""

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
                momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                direction = _orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype))
                matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY)
                matrix.add_(direction, alpha=-group["lr"] * _ADAM_UPDATE_SIZE * math.sqrt(max(matrix.shape)))


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Returns the matrix with all of its singular values brought near to 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / (x.norm() + 1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x


class Optimizers:
    """Both optimisers as one, with the schedule of their learning rate."""

    def __init__(self, drafter: TrainableDrafter, learning_rate: float, dtype: torch.dtype) -> None:
        self._parameters = dict(drafter.named_parameters())
        matrices = []
        markov_tables = []
        others = []
        for name, parameter in self._parameters.items():
            if name.startswith(("fc.", "layers.")) and parameter.ndim == 2:
                matrices.append(parameter)
            elif name.startswith("markov_head.markov_w"):
                markov_tables.append(parameter)
            else:
                others.append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": others},
            {"params": markov_tables, "lr": _MARKOV_RATE_FACTOR * learning_rate},
        ]
        adamw = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
        self._optimizers = (Muon(matrices, learning_rate, dtype), adamw)
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._peak_rates = [group["lr"] for group in self._groups]

    def step(self, progress: float) -> None:
        """Applies the gradients and clears them. `progress` is the share of the training that is done."""
        factor = min(0.1 + progress / _WARM_UP, 1, (1 - progress) / _COOL_DOWN)
        for group, peak_rate in zip(self._groups, self._peak_rates, strict=True):
            group["lr"] = factor * peak_rate
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_tensors(self) -> dict[str, Tensor]:
        """Returns all that the optimisers remember, under names such as `fc.weight/momentum`."""
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for optimizer in self._optimizers
            for key, value in optimizer.state.get(parameter, {}).items()
        }

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        muon, adamw = self._optimizers
        for full_name, value in tensors.items():
            name, _, key = full_name.partition("/")
            parameter = self._parameters[name]
            optimizer = muon if key == "momentum" else adamw
            optimizer.state[parameter][key] = value.to(parameter.device, copy=True)
