"""The options of a request, at the place where TensorRT-LLM scripts import them from, and the base of processors."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.config.sampling_params import SamplingParams

if TYPE_CHECKING:
    import torch

__all__ = ["GuidedDecodingParams", "LogitsProcessor", "SamplingParams"]


class LogitsProcessor(ABC):
    """A base class for `SamplingParams.logits_processor`. A plain function with the same arguments serves as well."""

    @abstractmethod
    def __call__(
        self,
        req_id: int,
        logits: "torch.Tensor",
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> "torch.Tensor | None":
        """Edits `logits`, of shape `[1, 1, vocab]`, in place, or returns new ones.

        `token_ids` holds one list, with the prompt and the output so far. The last two arguments are always None.
        It is also called for drafts that are then rejected, so it must depend on its arguments alone.
        """
