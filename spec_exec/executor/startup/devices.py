"""The choice of the device, and of the options whose defaults depend on it."""

import logging
from typing import Any

import torch

from spec_exec import host
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError
from spec_exec.executor.runner.cuda_graphs import CAPTURE_LOCK

logger = logging.getLogger(__name__)

_MIN_CAPABILITY = (8, 0)  # Ampere, the first with bfloat16
_GPU_DEFAULTS = {"max_batch_size": 128, "max_num_tokens": 8192}


def resolve_device(args: LlmArgs, *, assumes_gpu: bool) -> LlmArgs:
    """Returns the options with the device chosen.

    In the result `device` is not `auto`, and `cuda_graph_config` and `disable_overlap_scheduler` say what will be done.
    """
    on_gpu = _uses_gpu(args, assumes_gpu=assumes_gpu)
    resolved: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu"}

    if args.disable_overlap_scheduler is None:
        resolved["disable_overlap_scheduler"] = not on_gpu
    elif not on_gpu and not args.disable_overlap_scheduler:
        logger.warning("The overlap scheduler gains nothing on a CPU. For speed, remove disable_overlap_scheduler.")

    if on_gpu:
        for key, default in _GPU_DEFAULTS.items():
            if key not in args.model_fields_set or getattr(args, key) is None:
                resolved[key] = default
        if args.num_threads not in (None, 1):
            logger.warning("num_threads has no effect on a GPU.")
        resolved["num_threads"] = 1

    if not has_graphs(resolved["device"]):
        if args.cuda_graph_config is not None and "cuda_graph_config" in args.model_fields_set:
            logger.warning("cuda_graph_config has no effect on a CPU.")
        resolved["cuda_graph_config"] = None
    return args.model_copy(update=resolved)


def has_graphs(device: str) -> bool:
    """Returns whether steps can be captured as graphs on that kind of device."""
    return device == "cuda"


def torch_device(name: str) -> torch.device:
    """Returns the CPU, or the calling thread's current GPU."""
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device("cpu")


def available_memory(device: str, local_ranks: int = 1) -> int:
    """Returns the bytes that one rank may use. The ranks of a machine share its memory, but each has its own GPU."""
    if device != "cuda":
        return host.available_memory() // local_ranks
    with CAPTURE_LOCK:
        torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info()
    return int(free_bytes)


def _uses_gpu(args: LlmArgs, *, assumes_gpu: bool) -> bool:
    """Returns whether to run on the GPU. It raises if the options demand one that cannot be used."""
    if args.backend_kernels == "cpu" and args.device == "cuda":
        raise ConfigError("backend_kernels: cpu does not run on device cuda. Remove one of the two.")
    if args.device == "cpu" or args.backend_kernels == "cpu":
        return False
    problem = None if assumes_gpu else _why_no_gpu()
    if problem is None:
        return True
    if args.device == "cuda":
        raise ConfigError(f"device: cuda cannot be used: {problem}. Or set device to cpu.")
    if torch.cuda.is_available():
        logger.warning("Running on the CPU: %s.", problem)
    return False


def _why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        if (major, minor) >= _MIN_CAPABILITY:
            return None
        return f"the GPU has compute capability {major}.{minor}, and 8.0 is needed"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install its CUDA build"
    return "torch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
