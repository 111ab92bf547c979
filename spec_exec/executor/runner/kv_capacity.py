"""The size of the KV cache: how many pages and states there are, and so how long a sequence may be."""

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

# The most of the cache's memory that a recurrent model's states take, and by default its snapshots.
_STATES_SHARE = 0.5
_SNAPSHOTS_SHARE = 0.25
_SNAPSHOTS_PER_SLOT = 4
_MIN_SNAPSHOTS = 16


@dataclass(frozen=True, kw_only=True)
class CacheCosts:
    """The bytes that each part of the cache takes, for the target and the drafter together."""

    page: int  # in all layers
    window_page: int = 0  # the part of that which is in the target's window layers
    window_pages_per_request: int = 0  # the most of those that a decoding request holds
    slot: int = 0  # a request's states, in the recurrent layers
    snapshot: int = 0


@dataclass(frozen=True, kw_only=True)
class KvCapacity:
    """The sizes of the cache's pools, and the longest sequence that they can hold."""

    num_pages: int
    max_seq_len: int
    num_window_pages: int | None = None  # `None` if window layers have every page, like the others
    num_state_slots: int = 0  # how many requests a recurrent model can run at once
    num_snapshots: int = 0
    total_bytes: int = 0
    notices: tuple[str, ...] = ()  # for the user, about the options that had to be cut

    def announce(self) -> None:
        """Logs the notices."""
        for notice in self.notices:
            logger.warning(notice)


def plan_capacity(args: LlmArgs, max_positions: int, spare_bytes: int, costs: CacheCosts, overhang: int) -> KvCapacity:
    """Returns the pools that the options ask for, cut to what `spare_bytes` allows.

    `overhang` is the number of positions that drafts may take up past a sequence's end.
    """
    config = args.kv_cache_config
    page_size = config.tokens_per_block
    max_seq_len = args.max_seq_len or max_positions
    if max_seq_len > max_positions:
        raise ConfigError(f"max_seq_len: the model supports {max_positions} positions, not {max_seq_len}; lower it")

    # The states come first, and the pages get the rest.
    overhang_pages = ceil_div(overhang, page_size)
    fraction = _memory_fraction(args)
    budget = int((spare_bytes - overhang_pages * costs.page) * fraction)
    num_state_slots, num_snapshots = _plan_states(args, budget, costs)
    state_bytes = (num_state_slots + 1) * costs.slot + (num_snapshots + 1) * costs.snapshot  # padding has one of each
    if budget - state_bytes < costs.page:
        raise InsufficientMemoryError(
            f"{fraction:g} of the {host.format_bytes(spare_bytes)} of memory that is left has no room for a KV cache. "
            "Raise kv_cache_config.free_gpu_memory_fraction, free some memory, or use a smaller model."
        )
    pages_per_sequence = ceil_div(max_seq_len, page_size)
    wanted = _wanted_pages(args, pages_per_sequence, costs.page)
    num_pages, num_window_pages = _plan_pages(args, budget - state_bytes, costs, wanted, pages_per_sequence)

    notices = []
    if 0 < num_state_slots < args.num_slots:
        size = host.format_bytes(costs.slot)
        notices.append(f"max_batch_size was cut to {num_state_slots}, as each request's recurrent state takes {size}.")
    if config.enable_block_reuse and costs.snapshot and num_snapshots < (config.max_state_snapshots or 0):
        notices.append(f"kv_cache_config.max_state_snapshots was cut to {num_snapshots}, which is what memory allows.")
    if config.max_tokens and num_pages < wanted:
        notices.append(f"kv_cache_config.max_tokens was cut to {num_pages * page_size}, which is what memory allows.")
    if num_pages < pages_per_sequence:  # a lone request must always be able to finish
        max_seq_len = num_pages * page_size
        notices.append(
            f"max_seq_len was cut to {max_seq_len}, the size of the KV cache. For longer sequences, raise "
            "kv_cache_config.max_tokens or free_gpu_memory_fraction."
        )

    num_pages += overhang_pages
    saved_bytes = (num_pages - (num_window_pages or num_pages)) * costs.window_page
    return KvCapacity(
        num_pages=num_pages,
        max_seq_len=max_seq_len,
        num_window_pages=num_window_pages,
        num_state_slots=num_state_slots,
        num_snapshots=num_snapshots,
        total_bytes=num_pages * costs.page - saved_bytes + state_bytes,
        notices=tuple(notices),
    )


def _plan_states(args: LlmArgs, budget: int, costs: CacheCosts) -> tuple[int, int]:
    """Returns how many slots have a recurrent state, and how many snapshots there are."""
    if not costs.slot:
        return 0, 0
    num_slots = max(1, min(args.num_slots, int(budget * _STATES_SHARE) // costs.slot))
    config = args.kv_cache_config
    if not (costs.snapshot and config.enable_block_reuse):
        return num_slots, 0
    if config.max_state_snapshots is not None:
        affordable = int((budget - (num_slots + 1) * costs.slot) * _STATES_SHARE) // costs.snapshot
        return num_slots, max(0, min(config.max_state_snapshots, affordable))
    if _has_modest_default(args):
        budget = min(budget, DEFAULT_POOL_BYTES)
    wanted = max(_MIN_SNAPSHOTS, _SNAPSHOTS_PER_SLOT * num_slots)
    return num_slots, max(0, min(wanted, int(budget * _SNAPSHOTS_SHARE) // costs.snapshot))


def _plan_pages(
    args: LlmArgs, budget: int, costs: CacheCosts, wanted: int, pages_per_sequence: int
) -> tuple[int, int | None]:
    """Returns the number of pages, and that of the window layers' pool if a smaller one serves them."""
    undivided = min(wanted, budget // costs.page), None
    if not costs.window_page:
        return undivided

    # The window layers need pages for each request's window, and for one chunk of a prompt.
    chunk_pages = ceil_div(args.token_budget, args.kv_cache_config.tokens_per_block)
    wanted_window = args.num_slots * costs.window_pages_per_request + chunk_pages
    if _has_modest_default(args):
        for_one_request = costs.window_pages_per_request + chunk_pages
        wanted_window = min(wanted_window, max(DEFAULT_POOL_BYTES // costs.window_page, for_one_request))

    # The other layers first get room for one whole sequence, if that takes no more than half.
    other_bytes = max(1, costs.page - costs.window_page)
    set_aside = min(budget // 2, min(wanted, pages_per_sequence) * other_bytes)
    num_window_pages = min(wanted_window, (budget - set_aside) // costs.window_page)
    num_pages = min(wanted, (budget - num_window_pages * costs.window_page) // other_bytes)
    if costs.window_pages_per_request <= num_window_pages < num_pages:
        return num_pages, num_window_pages
    return undivided


def _has_modest_default(args: LlmArgs) -> bool:
    """Returns whether the cache is on a CPU, and no option gives its size."""
    config = args.kv_cache_config
    return args.device != "cuda" and config.free_gpu_memory_fraction is None and config.max_tokens is None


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
    if _has_modest_default(args):
        return min(full_batch, max(DEFAULT_POOL_BYTES // page_bytes, pages_per_sequence))
    return full_batch
