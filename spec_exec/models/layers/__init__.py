"""The layers that native targets and drafters are built from.

Every layer may be part of a fused pass (`Kernels.fuse`), so any torch work between its kernels is a small function that
it hands to `Kernels.torch_call`. The exception is a sharded `VocabParallelEmbedding`, which stays outside.
"""
