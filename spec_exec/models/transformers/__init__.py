"""The target for families without native code: a transformers model behind the same executor."""
