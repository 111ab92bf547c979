"""What the scheduler and the planner know of the speculative mode."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DraftingSpec:
    """The mode's `ModeNeeds` and options, reduced to integers and flags. The defaults are plain decoding."""

    max_draft_len: int = 0
    draft_len_at: Callable[[int], int] = lambda batch_size: 0  # the most that the options allow at a batch size
    max_tree_nodes: int = 0  # the most drafts of a tree; 0 for chains
    has_drafter: bool = False  # one that runs on the device, inside the step
    may_lag: bool = True  # false for a drafter that reads the target's states, which are gone after their step
    shares_target_kv: bool = False  # true for a drafter that never has to catch up, however long it has rested
    is_recurrent: bool = False  # the drafter has states of its own, beside its KV
    stops_early: bool = False  # the drafter heeds `ScheduledBatch.keep_drafting`
    draft_width: int = 0  # cache positions that drafting writes, counted from the anchor
    overhang: int = 0  # cache positions that drafts may take up past a request's last token
