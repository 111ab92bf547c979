"""Checks a checkpoint's tensors against its config in seconds, before the minutes that a large model takes to load.

It goes through the real loading code, with tensors that have shapes and no values. So it cannot disagree with that.
"""

from dataclasses import replace
from functools import partial

import torch

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.checkpoints.weights import Weights
from spec_exec.distributed.group import ALONE
from spec_exec.kernels import UNQUANTISED
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.models.decoder_stack import DecoderStack
from spec_exec.models.layers.loader import WeightLoader

_NO_VALUES = torch.device("meta")


def check_tensors(checkpoint: Checkpoint, spec: DecoderSpec) -> None:
    """Raises the error that loading would, if a layer's tensor is missing, misshapen or unexplained."""
    load = open_shapes(checkpoint, spec)
    DecoderStack(load, spec, activity="Checking")
    # Loading starts with these three, so a fault in one shows at once anyway.
    load.weights.skip(f"{spec.embedding_name}.weight", f"{spec.head_name}.weight", "norm.weight")
    if not spec.allows_surplus:
        load.weights.check_all_read()


def open_shapes(checkpoint: Checkpoint, spec: DecoderSpec) -> WeightLoader:
    """Returns a loader that finds and measures each tensor as the real one does, and reads no matrix."""
    kernels = ReferenceKernels(torch.float32, num_threads=1, device=_NO_VALUES)
    weights = _ShapesOnly(checkpoint, spec.respellings)
    return replace(WeightLoader.open(checkpoint, spec, kernels, ALONE, UNQUANTISED), weights=weights)


class _ShapesOnly(Weights):
    """A checkpoint whose matrices have no values. Vectors and tables of indices do, as loading looks at some."""

    def _stored(self, name: str) -> StoredTensor:
        stored = super()._stored(name)
        if len(stored.shape) < 2 or name.endswith("tid2eid"):
            return stored
        read = partial(torch.empty, stored.shape, dtype=stored.dtype, device=_NO_VALUES)
        return replace(stored, read=read, read_expert=None, read_shard=None)
