"""Merges a LoRA adapter, as peft saves one, into its base model while that loads.

`settings.py` reads the adapter's config, `adapter.py` its tensors, and `merged.py` presents the two models as one.
"""
