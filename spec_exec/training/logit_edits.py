"""`LogitEdits`: what a target does to its head's output, and so to the distribution that a drafter learns."""

from typing import NamedTuple, Self

from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.checkpoints.transformers_config import parse_config


class LogitEdits(NamedTuple):
    """A scale, as Granite has, and then a soft cap, as Gemma has. The defaults change nothing."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, spec: TargetSpec) -> Self:
        """Returns a target's edits. For one on transformers, it knows Cohere's, Granite's and Gemma's config keys."""
        if isinstance(spec, DecoderSpec):
            return cls(spec.logit_scale or 1.0, spec.logit_cap)
        config = parse_config(checkpoint.config).get_text_config(decoder=True)
        scale = 1.0
        if config.model_type.startswith("cohere"):
            scale = getattr(config, "logit_scale", None) or 1.0
        elif config.model_type.startswith("granite"):
            scale = 1 / getattr(config, "logits_scaling", 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply(self, head_output: Tensor) -> Tensor:
        """Returns the target's logits."""
        logits = head_output if self.scale == 1 else head_output * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits
