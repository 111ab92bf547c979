"""The target for the families that have no native code: a transformers model behind the same executor."""
