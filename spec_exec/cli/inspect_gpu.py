"""Start-up as it would go on a GPU, for `spec-exec inspect --device-gb` on a machine that need not have one."""

import logging
from dataclasses import replace
from typing import Self

import torch

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError
from spec_exec.executor.startup import devices
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.kernels import Kernels
from spec_exec.modes.registry import ModeChoice

logger = logging.getLogger(__name__)

_NO_MEMORY = torch.device("meta")


def may_use_gpu(args: LlmArgs) -> bool:
    """Returns whether a machine with a GPU would run these options on it."""
    return "cpu" not in (args.device, args.backend_kernels)


def with_gpu_defaults(args: LlmArgs) -> LlmArgs:
    """Returns the options as `devices.resolve_device` would if it found a GPU."""
    stated = args.model_dump(include=set(devices._GPU_DEFAULTS), exclude_unset=True, exclude_none=True)
    fixed = {"device": "cuda", "num_threads": 1, "disable_overlap_scheduler": bool(args.disable_overlap_scheduler)}
    return args.model_copy(update=devices._GPU_DEFAULTS | stated | fixed)


class PlannedConfig(ResolvedConfig):
    """A `ResolvedConfig` for a GPU that is not here. Its kernels give names and sizes, and cannot run."""

    @classmethod
    def plan(cls, args: LlmArgs, checkpoint: Checkpoint, choice: ModeChoice) -> Self:
        """Does as `resolve`, for the options that `with_gpu_defaults` returns."""
        # The target is resolved on the reference kernels, which need no device and have the GPU's types.
        stand_ins = {"device": "cpu", "backend_kernels": "reference", "batch_invariant": False}
        plain = cls.resolve(args.model_copy(update=stand_ins), checkpoint, choice=None)
        if args.batch_invariant and (args.backend_kernels == "reference" or not plain.target.is_native):
            raise ConfigError("batch_invariant: needs a native model on the C++ or Triton kernels. Remove it.")

        as_given = {key: getattr(args, key) for key in stand_ins}
        kernels = plain.kernels if args.backend_kernels == "reference" else _triton_kernels_like(plain.kernels)
        on_gpu = replace(plain, args=plain.args.model_copy(update=as_given), kernels=kernels)
        return on_gpu._with_mode(choice)


def _triton_kernels_like(reference: Kernels) -> Kernels:
    """Returns the GPU's kernels with the types of `reference`, or `reference` itself if triton is not installed."""
    try:
        from spec_exec.kernels.triton import TritonKernels
    except ImportError:
        logger.warning(
            "triton is not installed, so this plan is for the reference kernels, which may need more memory."
        )
        return reference
    return TritonKernels(reference.dtype, _NO_MEMORY, num_processors=1, has_fp8_cache=reference.has_fp8_cache)
