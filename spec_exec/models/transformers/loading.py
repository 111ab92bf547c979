"""Builds a transformers model from a checkpoint's tensors, which are handed over so that it opens no file itself.

transformers' own FP8 reader infers the blocks from the scales' shape, which is wrong wherever the last block is short.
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
class _LazyTensor:
    """A tensor that is read only when it is indexed, like the safetensors slices that transformers usually gets."""

    weights: Weights
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.weights.read_any(self.name)[index].clone()


def load_model(
    model_class: Any, config: Any, checkpoint: Checkpoint, dtype: torch.dtype, placement: dict[str, Any]
) -> Any:
    """Returns a `model_class` with the checkpoint's weights, ready for inference. `placement` says where they go."""
    state_dict = _lazy_state_dict(checkpoint, config)
    offload_folder = tempfile.TemporaryDirectory(prefix="spec-exec-")  # for the layers that are placed on disk
    try:
        model, report = model_class.from_pretrained(
            pretrained_model_name_or_path=None,
            config=config,
            state_dict=state_dict,
            dtype=dtype,
            offload_folder=offload_folder.name,
            ignore_mismatched_sizes=True,  # `_check_report` refuses them
            output_loading_info=True,
            **placement,
        )
    except (SpecExecError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        remedy = "Check that its weights suit its config.json"
        if placement["device_map"]:
            remedy += ", and check device_map"
        raise CheckpointError(f"transformers cannot load {checkpoint.name}: {reason} {remedy}.") from error

    weakref.finalize(model, offload_folder.cleanup)
    _check_report(report, checkpoint.name)
    return model.eval().requires_grad_(False)


def _lazy_state_dict(checkpoint: Checkpoint, config: Any) -> dict[str, _LazyTensor]:
    """Returns the target's tensors under their stored keys, without those of any drafter that ships with it."""
    weights = Weights(checkpoint)

    # Such a drafter lies under `mtp.`, or is numbered on from the target's own layers.
    num_layers = config.get_text_config(decoder=True).num_hidden_layers
    num_mtp_layers = count_mtp_layers(DrafterConfig(checkpoint.config, checkpoint.name))
    mtp_layers = [f"layers.{num_layers + index}." for index in range(num_mtp_layers)]
    drafter_prefixes = ("mtp.", *mtp_layers)

    state_dict = {}
    for name, key in weights.stored_keys().items():
        if not name.startswith(drafter_prefixes):
            state_dict[key] = _LazyTensor(weights, name)
    return state_dict


def _check_report(report: dict[str, Any], name: str) -> None:
    """Refuses a model whose tensors transformers found missing or misshapen, and warns of any that it did not use."""
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    wrong = sorted([*report["missing_keys"], *misshapen])
    if wrong:
        raise CheckpointError(
            f"{name} lacks {len(wrong)} tensors in the shapes that its config.json implies "
            f"({', '.join(wrong[:3])}). Check that the two belong together."
        )
    unused = sorted(report["unexpected_keys"])
    if unused:
        logger.warning("%s holds %d tensors that are not used (%s).", name, len(unused), ", ".join(unused[:3]))
