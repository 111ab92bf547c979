"""Picks the device, and fills in the options whose defaults depend on it."""

import logging
import threading
from typing import Any

import torch

from spec_exec import host
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

_LEAST_CAPABILITY = (8, 0)  # Ampere, the first with bfloat16
_GPU_DEFAULTS = {"max_batch_size": 128, "max_num_tokens": 8192}

CAPTURE_LOCK = threading.Lock()  # held for a capture, and for whatever would break one


def settle_device(args: LlmArgs) -> LlmArgs:
    """Afterwards `device` is not `auto`, and `cuda_graph_config` and `disable_overlap_scheduler` say what is done."""
    on_gpu = _uses_gpu(args)
    settled: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu"}
    if args.disable_overlap_scheduler is None:
        settled["disable_overlap_scheduler"] = not on_gpu
    elif not (on_gpu or args.disable_overlap_scheduler):
        logger.warning("The overlap scheduler gains nothing on a CPU. For speed, remove disable_overlap_scheduler.")
    if on_gpu:
        unset = {key for key in _GPU_DEFAULTS if key not in args.model_fields_set or getattr(args, key) is None}
        settled |= {key: _GPU_DEFAULTS[key] for key in unset}
        if args.num_threads not in (None, 1):
            logger.warning("num_threads has no effect on a GPU.")
        settled["num_threads"] = 1
    if not has_graphs(settled["device"]):
        if args.cuda_graph_config is not None and "cuda_graph_config" in args.model_fields_set:
            logger.warning("cuda_graph_config has no effect on a CPU.")
        settled["cuda_graph_config"] = None
    return args.model_copy(update=settled)


def has_graphs(device: str) -> bool:
    return device == "cuda"


def torch_device(name: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device("cpu")


def available_memory(device: str, local_ranks: int = 1) -> int:
    """For one rank."""
    if device != "cuda":
        return host.available_memory() // local_ranks
    with CAPTURE_LOCK:
        torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0])


def _uses_gpu(args: LlmArgs) -> bool:
    if args.backend_kernels == "cpu" and args.device == "cuda":
        raise ConfigError("backend_kernels: cpu does not run on device cuda. Remove one of the two.")
    if args.device == "cpu" or args.backend_kernels == "cpu":
        return False
    if torch.cuda.is_available():
        if (capability := torch.cuda.get_device_capability()) >= _LEAST_CAPABILITY:
            return True
        problem = "the GPU has compute capability {}.{}, and 8.0 is needed".format(*capability)
    elif torch.version.cuda is None:
        problem = f"torch {torch.__version__} was built without CUDA. Install its CUDA build"
    else:
        problem = "torch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if args.device == "cuda":
        raise ConfigError(f"device: cuda cannot be used: {problem}. Or set device to cpu.")
    if torch.cuda.is_available():
        logger.warning("Running on the CPU: %s.", problem)
    return False
