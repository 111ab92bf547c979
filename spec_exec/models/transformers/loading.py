"""Hands transformers a checkpoint's tensors, so that it opens no file itself.

Its own reader of FP8 infers the blocks from the scales' shape, which is wrong wherever the last block is short.
"""

import logging
import tempfile
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.routing import count_mtp_layers
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.errors import CheckpointError, SpecExecError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Lazy:
    """Like the slices of safetensors that transformers usually gets, it is read when it is indexed."""

    weights: Weights
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.weights.read_any(self.name)[index].clone()


def load_model(
    model_class: Any, config: Any, checkpoint: Checkpoint, dtype: torch.dtype, placement: dict[str, Any]
) -> Any:
    weights = Weights(checkpoint)
    depth = config.get_text_config(decoder=True).num_hidden_layers
    num_modules = count_mtp_layers(DrafterConfig(checkpoint.config, checkpoint.name))
    drafters = "mtp.", *(f"layers.{depth + module}." for module in range(num_modules))
    state = {key: _Lazy(weights, name) for name, key in weights.stored_keys().items() if not name.startswith(drafters)}
    offloaded = tempfile.TemporaryDirectory(prefix="spec-exec-")
    try:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            offload_folder=offloaded.name,
            ignore_mismatched_sizes=True,  # they are refused below
            output_loading_info=True,
            **placement,
        )
    except (SpecExecError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot load {checkpoint.name}: {' '.join(str(error).split())[:400]} "
            f"Check that its weights suit its config.json{', and check device_map' * bool(placement['device_map'])}."
        ) from error
    weakref.finalize(model, offloaded.cleanup)
    if wrong := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise CheckpointError(
            f"{checkpoint.name} lacks {len(wrong)} tensors in the shapes that its config.json implies "
            f"({', '.join(wrong[:3])}). Check that the two belong together."
        )
    if unused := sorted(report["unexpected_keys"]):
        logger.warning(
            "%s holds %d tensors that are not used (%s).", checkpoint.name, len(unused), ", ".join(unused[:3])
        )
    return model.eval().requires_grad_(False)
