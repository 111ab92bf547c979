"""The readers of quantised safetensors checkpoints, which unpack each matrix into a `QuantisedMatrix` unchanged.

`detection.py` finds a checkpoint's settings, and picks its `Scheme`. The scheme knows each module's `Layout`, and the
layout reads the module's `Parts`, which are its tensors in the files. Each format has a file of its own.
"""
