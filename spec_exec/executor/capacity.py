"""How many KV pages there are, and how long a sequence may be. Decided before any weight is fetched."""

import logging
from dataclasses import dataclass

from spec_exec import host
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError, InsufficientMemoryError

logger = logging.getLogger(__name__)

# The prefix cache grows until the pool is full, so the default pool must be one that a laptop can spare.
DEFAULT_POOL_BYTES = 2 << 30
DEFAULT_MEMORY_FRACTION = 0.5
_WORKING_BYTES = 256 << 20  # activations, and the tensor that is being loaded


@dataclass(frozen=True)
class Capacity:
    num_pages: int
    max_seq_len: int


def plan_capacity(args: LlmArgs, max_positions: int, weight_bytes: int, page_bytes: int, overhang: int) -> Capacity:
    config, page_size = args.kv_cache_config, args.kv_cache_config.tokens_per_block
    max_seq_len = args.max_seq_len or max_positions
    if max_seq_len > max_positions:
        raise ConfigError(f"max_seq_len: the model supports {max_positions} positions, not {max_seq_len}; lower it")

    available, extra_pages = host.available_memory(), -(-overhang // page_size)  # for drafts past a sequence's end
    spare = available - weight_bytes - _WORKING_BYTES - extra_pages * page_bytes
    fraction = config.free_gpu_memory_fraction or (1 if config.max_tokens else DEFAULT_MEMORY_FRACTION)
    affordable = int(spare * fraction) // page_bytes
    if affordable < 1:
        raise InsufficientMemoryError(
            f"The weights need {host.format_bytes(weight_bytes)}, and only {host.format_bytes(available)} of memory "
            "is available, which leaves no room for a KV cache. Free some memory, or use a smaller model."
        )

    pages_per_sequence = -(-max_seq_len // page_size)
    if config.max_tokens:
        wanted = -(-config.max_tokens // page_size)
    else:
        wanted = args.max_batch_size * pages_per_sequence
        if config.free_gpu_memory_fraction is None:
            wanted = min(wanted, max(DEFAULT_POOL_BYTES // page_bytes, pages_per_sequence))
    num_pages = min(wanted, affordable)
    if config.max_tokens and num_pages < wanted:
        logger.warning("kv_cache_config.max_tokens was cut to %d, which is what memory allows.", num_pages * page_size)

    if num_pages < pages_per_sequence:  # a lone request must always be able to finish
        max_seq_len = num_pages * page_size
        logger.warning(
            "max_seq_len was cut to %d, the size of the KV cache. For longer sequences, raise "
            "kv_cache_config.max_tokens or free_gpu_memory_fraction.",
            max_seq_len,
        )
    return Capacity(num_pages + extra_pages, max_seq_len)
