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


class Leaf(NamedTuple):
    """A second guess beside one draft of a chain."""

    token: int
    confidence: float  # the source's estimate that it is right, if that draft is the first wrong one


@dataclass(frozen=True, slots=True)
class DraftRecord:
    """One request's drafts for one step, as a chain or a tree. Node 0 is the anchor, and node j is the j-th draft."""

    source: DraftSource
    tokens: list[int]
    confidences: Sequence[float]  # the source's estimate that each is right, if its parent is
    parents: Sequence[int]  # the node that each follows
    leaves: Sequence[Leaf] = ()  # one for each draft of a chain, or none; they become nodes in `with_leaves`

    @classmethod
    def after_match(
        cls, source: DraftSource, tokens: list[int], match_len: int, seconded: Sequence[float] = ()
    ) -> Self:
        """Returns a chain that continues a repeat. The longer a repeat has lasted, the likelier it is to go on.

        `seconded` has another source's confidences in the leading tokens, if it drafted the same. The higher counts.
        """
        lengths = range(match_len, match_len + len(tokens))
        confidences = [(length + 0.5) / (length + 3) for length in lengths]
        confidences[: len(seconded)] = map(max, confidences, seconded)
        return cls(source, tokens, confidences, parents=range(len(tokens)))

    def with_leaves(self, depth: int, leaf_indices: Sequence[int]) -> "DraftRecord":
        """Returns the tree of a chain's first `depth` drafts, and then of the leaves beside some of those."""
        leaves = [self.leaves[index] for index in leaf_indices]
        return DraftRecord(
            source=self.source,
            tokens=self.tokens[:depth] + [leaf.token for leaf in leaves],
            confidences=[*self.confidences[:depth], *(leaf.confidence for leaf in leaves)],
            parents=[*range(depth), *leaf_indices],
        )

    def count_shared(self, tokens: Sequence[int]) -> int:
        """Returns how many of `tokens` are the leading drafts, as far as those form a chain."""
        for index, (own, parent, other) in enumerate(zip(self.tokens, self.parents, tokens, strict=False)):
            if own != other or parent != index:
                return index
        return min(len(self.tokens), len(tokens))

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
