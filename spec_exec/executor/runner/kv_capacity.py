"""The size of the KV cache: how many pages there are, and so how long a sequence may be."""

import logging
from dataclasses import dataclass

from spec_exec import host
from spec_exec.arithmetic import ceil_div
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError, InsufficientMemoryError

logger = logging.getLogger(__name__)

# The prefix cache grows until the pool is full, so on a CPU the default pool must be one that a laptop can spare.
DEFAULT_POOL_BYTES = 2 << 30
DEFAULT_MEMORY_FRACTION = 0.5
DEFAULT_GPU_FRACTION = 0.9


@dataclass(frozen=True)
class KvCapacity:
    """The size of the pool of pages, and the longest sequence that it can hold."""

    num_pages: int
    max_seq_len: int
    notices: tuple[str, ...]  # for the user, about the options that had to be cut

    def announce(self) -> None:
        """Logs the notices."""
        for notice in self.notices:
            logger.warning(notice)


def plan_capacity(args: LlmArgs, max_positions: int, spare_bytes: int, page_bytes: int, overhang: int) -> KvCapacity:
    """Returns the pool that the options ask for, cut to what `spare_bytes` allows.

    `overhang` is the number of positions that drafts may take up past a sequence's end.
    """
    page_size = args.kv_cache_config.tokens_per_block
    max_seq_len = args.max_seq_len or max_positions
    if max_seq_len > max_positions:
        raise ConfigError(f"max_seq_len: the model supports {max_positions} positions, not {max_seq_len}; lower it")

    overhang_pages = ceil_div(overhang, page_size)
    fraction = _memory_fraction(args)
    affordable = int((spare_bytes - overhang_pages * page_bytes) * fraction) // page_bytes
    if affordable < 1:
        raise InsufficientMemoryError(
            f"{fraction:g} of the {host.format_bytes(spare_bytes)} of memory that is left has no room for a KV cache. "
            "Raise kv_cache_config.free_gpu_memory_fraction, free some memory, or use a smaller model."
        )

    pages_per_sequence = ceil_div(max_seq_len, page_size)
    wanted = _wanted_pages(args, pages_per_sequence, page_bytes)
    num_pages = min(wanted, affordable)
    notices = []
    if args.kv_cache_config.max_tokens and num_pages < wanted:
        notices.append(f"kv_cache_config.max_tokens was cut to {num_pages * page_size}, which is what memory allows.")
    if num_pages < pages_per_sequence:  # a lone request must always be able to finish
        max_seq_len = num_pages * page_size
        notices.append(
            f"max_seq_len was cut to {max_seq_len}, the size of the KV cache. For longer sequences, raise "
            "kv_cache_config.max_tokens or free_gpu_memory_fraction."
        )
    return KvCapacity(num_pages + overhang_pages, max_seq_len, tuple(notices))


def _memory_fraction(args: LlmArgs) -> float:
    """Returns the most of the spare memory that the pool may take."""
    config = args.kv_cache_config
    if config.free_gpu_memory_fraction:
        return config.free_gpu_memory_fraction
    if args.device == "cuda":
        return DEFAULT_GPU_FRACTION
    return 1 if config.max_tokens else DEFAULT_MEMORY_FRACTION


def _wanted_pages(args: LlmArgs, pages_per_sequence: int, page_bytes: int) -> int:
    """Returns the size that the pool would have if memory were no limit."""
    config = args.kv_cache_config
    if config.max_tokens:
        return ceil_div(config.max_tokens, config.tokens_per_block)
    full_batch = args.max_batch_size * pages_per_sequence
    if config.free_gpu_memory_fraction is None and args.device != "cuda":
        return min(full_batch, max(DEFAULT_POOL_BYTES // page_bytes, pages_per_sequence))
    return full_batch
