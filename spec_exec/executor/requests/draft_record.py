"""The host's record of a request's drafts, and of how they fared."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

UNSTATED_CONFIDENCE = 0.7  # for a drafter that gives none; calibration finds the true share


class DraftSource(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()
    PREDICTION = enum.auto()


@dataclass(frozen=True, slots=True)
class DraftRecord:
    source: DraftSource
    tokens: list[int]
    confidences: Sequence[float]  # what the source claims for each, if its parent is accepted
    parents: Sequence[int]  # 0 for the anchor, j for the j-th draft

    @classmethod
    def after_match(cls, source: DraftSource, tokens: list[int], match_len: int) -> Self:
        """A chain that continues a repeat. The longer one has lasted, the likelier it is to go on."""
        lengths = range(match_len, match_len + len(tokens))
        return cls(source, tokens, [(length + 0.5) / (length + 3) for length in lengths], range(len(tokens)))

    def survival(self, chance: Callable[[float], float]) -> list[float]:
        """The chance that each draft is accepted, given that of one whose parent is."""
        by_node = [1.0]
        for parent, confidence in zip(self.parents, self.confidences, strict=True):
            by_node.append(by_node[parent] * chance(confidence))
        return by_node[1:]

    def outcomes(self, yielded: Sequence[int], count: int) -> Iterator[tuple[int, float, bool]]:
        """(depth from 0, confidence, was it right) for those of the first `count` drafts that `yielded` can judge."""
        depths = {0: 0}  # of the nodes that were right
        for node, (parent, token) in enumerate(zip(self.parents[:count], self.tokens, strict=False), 1):
            if (depth := depths.get(parent, len(yielded))) < len(yielded):
                if token == yielded[depth]:
                    depths[node] = depth + 1
                yield depth, self.confidences[node - 1], node in depths
