"""Reads checkpoints into normalised specs, tokenizers and checked tensors. Code in a checkpoint is never run."""
