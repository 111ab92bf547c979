"""What a drafter or the executor may know of a target, whichever code runs it."""

from dataclasses import dataclass

import torch

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    """The sizes of a target, read from its config.json."""

    vocab_size: int
    hidden_size: int
    windows: tuple[int | None, ...]  # each layer's sliding window; None for full attention
    max_positions: int
    dtype: torch.dtype
    # The number of residual streams, each `hidden_size` wide. It is above 1 only with hyper-connections, where configs
    # call it `hc_mult`. A tap holds all the streams, end to end.
    streams: int = 1

    @property
    def num_layers(self) -> int:
        return len(self.windows)
