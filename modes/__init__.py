"""Speculative modes. Each is a plug-in behind the interface exported here; see docs/architecture.md."""

from spec_exec.modes.interface import DraftBatch, Drafter, Drafts, HostDrafter, Mode, ModeNeeds, ModeSetup

__all__ = ["DraftBatch", "Drafter", "Drafts", "HostDrafter", "Mode", "ModeNeeds", "ModeSetup"]
