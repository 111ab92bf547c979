"""The interface of speculative modes: everything that a plug-in imports. See docs/writing-a-mode.md."""

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.kernels import KvShape, Ragged
from spec_exec.models.batch import Batch, Sequences
from spec_exec.models.target import Target
from spec_exec.modes.interface import (
    DraftBatch,
    Drafter,
    Drafts,
    GoOn,
    HostDrafter,
    Leaves,
    Mode,
    ModeNeeds,
    ModeSetup,
    chain_length,
)
from spec_exec.samplers import DraftDraw, RelaxedAcceptance, SpecSampler

__all__ = [
    "Batch",
    "Checkpoint",
    "DraftBatch",
    "DraftDraw",
    "Drafter",
    "Drafts",
    "GoOn",
    "HostDrafter",
    "KvShape",
    "Leaves",
    "Mode",
    "ModeNeeds",
    "ModeSetup",
    "Ragged",
    "RelaxedAcceptance",
    "Sequences",
    "SpecSampler",
    "Target",
    "Weights",
    "chain_length",
]
