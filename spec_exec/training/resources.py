"""What the machine has for a run: the arithmetic that is fast on it, and whether its memory and disk are enough."""

import torch

from spec_exec import host
from spec_exec.config.training import TrainArgs
from spec_exec.errors import ConfigError, InsufficientMemoryError, StorageError
from spec_exec.executor.startup.devices import available_memory
from spec_exec.training.design import Recipe
from spec_exec.training.folder import RunFolder
from spec_exec.training.target import TargetSetup

_TRAINING_BYTES_PER_PARAMETER = 18  # the weight, its gradient, the optimiser's state, and a copy in 16 bits
_ACTIVATION_BYTES_PER_FEATURE = 80  # for each row, layer and feature of the hidden size
_STATES_PER_TOKEN = 5
_DISK_BYTES_PER_PARAMETER = 28  # a checkpoint and an export, each beside the one that it replaces
_DEFAULT_CACHE_SHARE = 0.5  # of the free disk
_MAX_DEFAULT_CACHE_BYTES = {"cpu": 16e9, "cuda": 200e9}


def matmul_dtype(target: TargetSetup) -> torch.dtype:
    """Returns bfloat16 if the device multiplies that faster, unless the target itself runs in float32."""
    capabilities = torch.cpu.get_capabilities()
    is_fast = target.device.type == "cuda" or capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if is_fast and target.dtype is not torch.float32 else torch.float32


def check_memory(target: TargetSetup, recipe: Recipe, num_parameters: int, local_ranks: int) -> None:
    """Raises `InsufficientMemoryError` if the target and the drafter's training would not fit side by side."""
    hidden_size = target.spec.hidden_size
    num_rows = recipe.anchors_per_step * recipe.block_size
    activation_bytes = num_rows * recipe.num_layers * hidden_size * _ACTIVATION_BYTES_PER_FEATURE
    table_bytes = 2 * target.spec.vocab_size * hidden_size * torch.bfloat16.itemsize
    training_bytes = num_parameters * _TRAINING_BYTES_PER_PARAMETER + activation_bytes + table_bytes
    # The engine stays loaded beside the training, in case states have to be computed again.
    state_bytes_per_token = _STATES_PER_TOKEN * hidden_size * torch.bfloat16.itemsize
    num_positions = target.max_batch_size * target.max_seq_len
    engine_bytes = target.weight_bytes + num_positions * (target.kv_bytes_per_token + state_bytes_per_token)
    available = available_memory(target.device.type, local_ranks)
    if engine_bytes + training_bytes > available:
        raise InsufficientMemoryError(
            f"The target needs {host.format_bytes(engine_bytes)} and training about "
            f"{host.format_bytes(training_bytes)}, but only {host.format_bytes(available)} is available. "
            "Lower --anchors-per-step, --num-layers or --max-seq-len, or quantise the target."
        )


def cache_budget(folder: RunFolder, args: TrainArgs, target: TargetSetup, num_parameters: int) -> float:
    """Returns the bytes of disk that hidden states may take. It raises if the checkpoints would not fit beside them."""
    needed = num_parameters * _DISK_BYTES_PER_PARAMETER
    if folder.checkpoint.exists():
        needed //= 2
    free = folder.free_bytes()
    if free < needed:
        raise StorageError(
            f"The checkpoints need {host.format_bytes(needed)} of disk, and {folder.path} has only "
            f"{host.format_bytes(free)}. Free some, or choose another --out."
        )
    spare = free - needed
    if args.cache_gb is None:
        return min(_DEFAULT_CACHE_SHARE * spare, _MAX_DEFAULT_CACHE_BYTES[target.device.type])
    if args.cache_gb * 1e9 > spare:
        raise ConfigError(f"cache_gb: only {host.format_bytes(spare)} is free beside the checkpoints; lower it")
    return args.cache_gb * 1e9
