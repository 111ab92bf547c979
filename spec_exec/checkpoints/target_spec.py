"""What a drafter or the executor may know of a target, whichever code runs it."""

from dataclasses import dataclass

import torch

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    vocab_size: int
    hidden_size: int
    windows: tuple[int | None, ...]  # one per layer; None for full attention
    max_positions: int
    dtype: torch.dtype
    streams: int = 1  # of the residual, each `hidden_size` wide. A tap holds them all, end to end

    @property
    def num_layers(self) -> int:
        return len(self.windows)
