"""The host's record of a request's drafts."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


class DraftSource(enum.Enum):
    """The maker of a request's drafts."""

    DEVICE = enum.auto()  # the mode's `Drafter`, inside the step
    HOST = enum.auto()  # the mode's `HostDrafter`, between steps
    PREDICTION = enum.auto()  # the text that the request itself expects


class DraftOutcome(NamedTuple):
    """How one draft compared with the token that the target yielded in its place."""

    depth: int  # counted from 0 for a child of the anchor, unlike a drafter's depths, which start at 1
    confidence: float
    was_right: bool


@dataclass(frozen=True, slots=True)
class DraftRecord:
    """One request's drafts for one step, as a chain or a tree. Node 0 is the anchor, and node j is the j-th draft."""

    source: DraftSource
    tokens: list[int]
    confidences: Sequence[float]  # the source's estimate that each is right, if its parent is
    parents: Sequence[int]  # the node that each follows

    @classmethod
    def after_match(cls, source: DraftSource, tokens: list[int], match_len: int) -> Self:
        """Returns a chain that continues a repeat. The longer a repeat has lasted, the likelier it is to go on."""
        lengths = range(match_len, match_len + len(tokens))
        confidences = [(length + 0.5) / (length + 3) for length in lengths]
        return cls(source, tokens, confidences, parents=range(len(tokens)))

    def is_chain_up_to(self, count: int) -> bool:
        """Returns whether each of the first `count` drafts follows the one before it."""
        return list(self.parents[:count]) == list(range(count))

    def survival(self, calibrate: Callable[[float], float]) -> list[float]:
        """Returns each draft's probability of being accepted, which needs all of its ancestors to be right too.

        `calibrate` turns a confidence into the probability that a draft is right if its parent is.
        """
        by_node = [1.0]
        for parent, confidence in zip(self.parents, self.confidences, strict=True):
            by_node.append(by_node[parent] * calibrate(confidence))
        return by_node[1:]

    def outcomes(self, yielded: Sequence[int], count: int) -> Iterator[DraftOutcome]:
        """Yields the outcomes of those of the first `count` drafts that the step's `yielded` tokens can judge.

        A draft can be judged if its parent was right, and the target yielded a token after that parent.
        """
        depth_after = {0: 0}  # for each node that was right, the depth of its children
        for index in range(min(count, len(self.tokens))):
            depth = depth_after.get(self.parents[index])
            if depth is None or depth >= len(yielded):
                continue
            was_right = self.tokens[index] == yielded[depth]
            if was_right:
                depth_after[index + 1] = depth + 1
            yield DraftOutcome(depth, self.confidences[index], was_right)
