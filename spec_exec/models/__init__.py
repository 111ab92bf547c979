"""Targets, the layers that drafters reuse, and the batch that both read."""
