"""A QuaRot target carries h Q on its residual stream, while its drafter was trained on h."""

import logging
from collections.abc import Container
from pathlib import PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.source import MODELSLIM, Checkpoint
from spec_exec.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_PATH_KEY = "optional.quarot.rotation_map.global_rotation"
_OWN_TENSORS = ("embed_tokens.weight", "lm_head.weight", "fc.weight")


def is_rotated(target: Checkpoint) -> bool:
    return (target.read_json(MODELSLIM) or {}).get("is_rot_used") is True


def warn_if_rotated(target: Checkpoint, remedy: str) -> None:
    if is_rotated(target):
        logger.warning(
            "%s is rotated by QuaRot. Unless the drafter was converted for that, few drafts will be accepted. %s",
            *(target.name, remedy),
        )


def check_pair(target: Checkpoint, drafter: Checkpoint, sizes: tuple[int, int]) -> None:
    """`sizes` are their hidden sizes."""
    if not is_rotated(target):
        raise ConfigError(
            f"speculative_config.quarot is set, but {target.name} has no {MODELSLIM} with is_rot_used. Remove it."
        )
    if quantisation := drafter.quantisation():
        raise CheckpointError(
            f"speculative_config.quarot needs the drafter as it was trained, but {drafter.name} is already quantised "
            f"({quantisation}). Use its unquantised checkpoint; draft_quantization then applies after the rotation."
        )
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"speculative_config.quarot needs a drafter of the target's hidden_size ({sizes[0]}), but that of "
            f"{drafter.name} is {sizes[1]}. Use another drafter."
        )
    if (names := drafter.listed_tensors()) is not None:
        check_own_tensors(drafter.name, names)


def check_own_tensors(drafter: str, names: Container[str]) -> None:
    """The target's tables are rotated, and everything after `fc` is not."""
    if missing := [name for name in _OWN_TENSORS if name not in names]:
        raise CheckpointError(
            f"With speculative_config.quarot, {drafter} cannot borrow from the target, and lacks {', '.join(missing)}. "
            "Add each from the drafter's training run or the unrotated target."
        )


def read_rotation(target: Checkpoint, size: int) -> Tensor:
    name = DrafterConfig(target.read_json(MODELSLIM) or {}, target.name).get(_PATH_KEY, str, "")
    is_inside = name and not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
    if not is_inside or (path := target.find(name)) is None:
        raise CheckpointError(
            f"In the {MODELSLIM} of {target.name}, {_PATH_KEY} should name a file of that checkpoint, but is {name!r}. "
            "Correct it, or download the checkpoint again."
        )
    try:
        with safe_open(path, "pt") as file:
            rotation: Tensor = file.get_tensor("global_rotation")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot read global_rotation from {path} ({error}). Download it again.") from None
    if rotation.shape != (size, size) or not (rotation.is_floating_point() and rotation.float().isfinite().all()):
        raise CheckpointError(
            f"global_rotation in {path} should be {size} by {size} finite floats, but is {list(rotation.shape)} of "
            f"{rotation.dtype}, or is not finite. Download it again."
        )
    return rotation.to(torch.float32, copy=True)


def fold(fc: Tensor, rotation: Tensor) -> Tensor:
    """A new matrix, whose block for each tap is F Q. Q may be only roughly orthogonal, and is taken as it is."""
    folded = torch.cat([(block.float() @ rotation).to(fc.dtype) for block in fc.split(len(rotation), dim=1)], dim=1)
    if not folded.isfinite().all():
        raise CheckpointError(
            f"Once rotated, the drafter's fc.weight is not finite in {fc.dtype}. Check both checkpoints."
        )
    return folded
