"""Reads the trained embedding of the mask token, which some DFlash drafters keep in a file of its own."""

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tensor_files import load_pickled
from spec_exec.errors import CheckpointError


def read_mask_embedding(checkpoint: Checkpoint, block: BlockSpec) -> Tensor | None:
    """Returns the mask's embedding in float32, or None if the drafter has no such file.

    The file holds the bare tensor, or a dict with its `embedding` and perhaps the `mask_token_id` that it is for.
    """
    path = checkpoint.find("mask_embedding.pt")
    if path is None:
        return None
    stored = load_pickled(path)
    fields = stored if isinstance(stored, dict) else {"embedding": stored}
    embedding = fields.get("embedding")
    token = fields.get("mask_token_id", block.mask_token)

    hidden_size = block.decoder.hidden_size
    if not isinstance(embedding, Tensor) or embedding.numel() != hidden_size or token != block.mask_token:
        raise CheckpointError(
            f"{path} should hold one embedding of hidden_size ({hidden_size}) for mask_token_id "
            f"{block.mask_token}, but is for {token} or of another size. Check that it belongs to this drafter."
        )
    return embedding.to(torch.float32, copy=True)
