"""The one sampler that serves plain decoding and every speculative mode."""

from spec_exec.samplers.interface import DraftDraw, SampledRequest, SampleState, SlotSettings, Verification
from spec_exec.samplers.relaxed import RelaxedAcceptance
from spec_exec.samplers.spec_sampler import AcceptanceBoundError, SpecSampler

__all__ = [
    "AcceptanceBoundError",
    "DraftDraw",
    "RelaxedAcceptance",
    "SampleState",
    "SampledRequest",
    "SlotSettings",
    "SpecSampler",
    "Verification",
]
