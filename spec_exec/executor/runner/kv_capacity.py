"""How many KV pages there are, and how long a sequence may be."""

import logging
from dataclasses import dataclass

from spec_exec import host
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError, InsufficientMemoryError

logger = logging.getLogger(__name__)

# The prefix cache grows until the pool is full, so on a CPU the default pool must be one that a laptop can spare.
DEFAULT_POOL_BYTES = 2 << 30
DEFAULT_MEMORY_FRACTION = 0.5
DEFAULT_GPU_FRACTION = 0.9


@dataclass(frozen=True)
class KvCapacity:
    num_pages: int
    max_seq_len: int
    notices: tuple[str, ...]  # of what had to be cut

    def announce(self) -> None:
        for notice in self.notices:
            logger.warning(notice)


def plan_capacity(args: LlmArgs, max_positions: int, spare_bytes: int, page_bytes: int, overhang: int) -> KvCapacity:
    config = args.kv_cache_config
    page_size = args.kv_cache_config.tokens_per_block
    on_gpu = args.device == "cuda"
    max_seq_len = args.max_seq_len or max_positions
    notices = []
    if max_seq_len > max_positions:
        raise ConfigError(f"max_seq_len: the model supports {max_positions} positions, not {max_seq_len}; lower it")

    extra_pages = -(-overhang // page_size)  # for drafts past a sequence's end
    default = DEFAULT_GPU_FRACTION if on_gpu else 1 if config.max_tokens else DEFAULT_MEMORY_FRACTION
    fraction = config.free_gpu_memory_fraction or default
    affordable = int((spare_bytes - extra_pages * page_bytes) * fraction) // page_bytes
    if affordable < 1:
        raise InsufficientMemoryError(
            f"{fraction:g} of the {host.format_bytes(spare_bytes)} of memory that is left has no room for a KV cache. "
            "Raise kv_cache_config.free_gpu_memory_fraction, free some memory, or use a smaller model."
        )

    pages_per_sequence = -(-max_seq_len // page_size)
    if config.max_tokens:
        wanted = -(-config.max_tokens // page_size)
    else:
        wanted = args.max_batch_size * pages_per_sequence
        if config.free_gpu_memory_fraction is None and not on_gpu:
            wanted = min(wanted, max(DEFAULT_POOL_BYTES // page_bytes, pages_per_sequence))
    num_pages = min(wanted, affordable)
    if config.max_tokens and num_pages < wanted:
        notices.append(f"kv_cache_config.max_tokens was cut to {num_pages * page_size}, which is what memory allows.")

    if num_pages < pages_per_sequence:  # a lone request must always be able to finish
        max_seq_len = num_pages * page_size
        notices.append(
            f"max_seq_len was cut to {max_seq_len}, the size of the KV cache. For longer sequences, raise "
            "kv_cache_config.max_tokens or free_gpu_memory_fraction."
        )
    return KvCapacity(num_pages + extra_pages, max_seq_len, tuple(notices))
