"""Speculative modes. Each is a plug-in behind the interface exported here; see docs/writing-a-mode.md."""

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.modes.interface import (
    DraftBatch,
    Drafter,
    Drafts,
    GoOn,
    HostDrafter,
    Mode,
    ModeNeeds,
    ModeSetup,
    chain_length,
)

__all__ = [
    "Checkpoint",
    "DraftBatch",
    "Drafter",
    "Drafts",
    "GoOn",
    "HostDrafter",
    "Mode",
    "ModeNeeds",
    "ModeSetup",
    "Weights",
    "chain_length",
]
