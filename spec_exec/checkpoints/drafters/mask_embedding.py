"""Some DFlash drafters train the mask's embedding, and keep it in a file of its own."""

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import load_pickled
from spec_exec.errors import CheckpointError


def read_mask_embedding(checkpoint: Checkpoint, block: BlockSpec) -> Tensor | None:
    if (path := checkpoint.find("mask_embedding.pt")) is None:
        return None
    stored = load_pickled(path)
    fields = stored if isinstance(stored, dict) else {"embedding": stored}
    mask = fields.get("embedding")
    token = fields.get("mask_token_id", block.mask_token)
    if not isinstance(mask, Tensor) or mask.numel() != block.layers.hidden_size or token != block.mask_token:
        raise CheckpointError(
            f"{path} should hold one embedding of hidden_size ({block.layers.hidden_size}) for mask_token_id "
            f"{block.mask_token}, but is for {token} or of another size. Check that it belongs to this drafter."
        )
    return mask.to(torch.float32, copy=True)
