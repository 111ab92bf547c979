"""Adapts a drafter to a target that QuaRot has rotated.

Such a target carries h Q on its residual stream, for an orthogonal matrix Q, while its drafter was trained on h. The
drafter reads the target's states only through its `fc` projection, so folding Q into `fc` undoes the rotation.
"""

import logging
from collections.abc import Container
from pathlib import Path, PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.quantised.detection import MODELSLIM
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_PATH_KEY = "optional.quarot.rotation_map.global_rotation"  # in ModelSlim's description: the file that holds Q
_OWN_TENSORS = ("embed_tokens.weight", "lm_head.weight", "fc.weight")


def is_rotated(target: Checkpoint) -> bool:
    """Returns whether ModelSlim's description of the target says that it is rotated."""
    description = target.read_json(MODELSLIM) or {}
    return description.get("is_rot_used") is True


def warn_if_rotated(target: Checkpoint, remedy: str) -> None:
    """Warns of a rotated target, for a drafter that is being loaded without conversion."""
    if is_rotated(target):
        logger.warning(
            "%s is rotated by QuaRot. Unless the drafter was converted for that, few drafts will be accepted. %s",
            target.name,
            remedy,
        )


def check_pair(target: Checkpoint, drafter: Checkpoint, sizes: tuple[int, int]) -> None:
    """Refuses a target and a drafter that cannot be converted. `sizes` are their hidden sizes, in that order."""
    if not is_rotated(target):
        raise ConfigError(
            f"speculative_config.quarot is set, but {target.name} has no {MODELSLIM} with is_rot_used. Remove it."
        )
    quantisation = drafter.quantisation()
    if quantisation is not None:
        raise CheckpointError(
            f"speculative_config.quarot needs the drafter as it was trained, but {drafter.name} is already quantised "
            f"({quantisation}). Use its unquantised checkpoint; draft_quantization then applies after the rotation."
        )
    target_size, drafter_size = sizes
    if drafter_size != target_size:
        raise CheckpointError(
            f"speculative_config.quarot needs a drafter of the target's hidden_size ({target_size}), but that of "
            f"{drafter.name} is {drafter_size}. Use another drafter."
        )
    names = drafter.listed_tensors()
    if names is not None:  # otherwise they can be checked only once the weights are fetched
        check_own_tensors(drafter.name, names)


def check_own_tensors(drafter: str, names: Container[str]) -> None:
    """Refuses a drafter that would have to borrow the target's embedding or head.

    The target's are rotated, whereas everything after the drafter's `fc` is not.
    """
    missing = [name for name in _OWN_TENSORS if name not in names]
    if missing:
        raise CheckpointError(
            f"With speculative_config.quarot, {drafter} cannot borrow from the target, and lacks {', '.join(missing)}. "
            "Add each from the drafter's training run or the unrotated target."
        )


def read_rotation(target: Checkpoint, size: int) -> Tensor:
    """Returns the target's rotation Q, as `[size, size]` in float32."""
    path = _find_rotation_file(target)
    try:
        with safe_open(path, "pt") as file:
            rotation: Tensor = file.get_tensor("global_rotation")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot read global_rotation from {path} ({error}). Download it again.") from None
    if rotation.shape != (size, size) or not rotation.is_floating_point() or not rotation.float().isfinite().all():
        raise CheckpointError(
            f"global_rotation in {path} should be {size} by {size} finite floats, but is {list(rotation.shape)} of "
            f"{rotation.dtype}, or is not finite. Download it again."
        )
    return rotation.to(torch.float32, copy=True)


def _find_rotation_file(target: Checkpoint) -> Path:
    """Returns the file that the target's description names for Q. It must lie within the checkpoint."""
    description = DrafterConfig(target.read_json(MODELSLIM) or {}, target.name)
    name = description.get(_PATH_KEY, str, default="")
    relative = PurePosixPath(name)
    is_inside = name != "" and not relative.is_absolute() and ".." not in relative.parts
    path = target.find(name) if is_inside else None
    if path is None:
        raise CheckpointError(
            f"In the {MODELSLIM} of {target.name}, {_PATH_KEY} should name a file of that checkpoint, but is {name!r}. "
            "Correct it, or download the checkpoint again."
        )
    return path


def fold(fc: Tensor, rotation: Tensor) -> Tensor:
    """Returns a new `fc`, in which each tap's block of columns F has become F Q.

    Q may be only roughly orthogonal, and is taken as it is.
    """
    blocks = fc.split(len(rotation), dim=1)
    rotated = [(block.float() @ rotation).to(fc.dtype) for block in blocks]
    folded = torch.cat(rotated, dim=1)
    if not folded.isfinite().all():
        raise CheckpointError(
            f"Once rotated, the drafter's fc.weight is not finite in {fc.dtype}. Check both checkpoints."
        )
    return folded
