"""`GraphCache`: decides which shapes of step have a graph of their own, and which graph runs any other."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from spec_exec.executor.runner.inputs import GraphKey

logger = logging.getLogger(__name__)

USES_BEFORE_CAPTURE = 8  # a capture stalls all requests for about so many steps, so a rare key does not get one
MAX_GRAPHS = 512

Graph = TypeVar("Graph")


class CaptureError(Exception):
    """The error for a step that could not be captured, but that would still run without a graph."""


class Choice(NamedTuple):
    """The graph that runs a step."""

    key: GraphKey
    is_borrowed: bool  # it is wider than the step, whose own graph is still to come


class GraphCache(Generic[Graph]):
    """The graphs of one executor, by key.

    The widest keys are captured at start-up, so that every step has a graph that covers it. A narrower key is captured
    once it has been asked for often.
    """

    def __init__(self, capture: Callable[[GraphKey], Graph], widest_keys: Iterable[GraphKey]) -> None:
        self.graphs = {key: capture(key) for key in widest_keys}
        self._num_uses = Counter[GraphKey]()
        self._has_failed = False

    def choose(self, key: GraphKey, capture: Callable[[GraphKey], Graph]) -> Choice:
        """Returns the key's own graph, which it captures if that is earned, or else the cheapest that covers it."""
        if key not in self.graphs and self._may_grow:
            self._num_uses[key] += 1
            if self._num_uses[key] >= USES_BEFORE_CAPTURE:
                self._try_to_add(key, capture)
        if key in self.graphs:
            return Choice(key, is_borrowed=False)
        return Choice(self.cheapest_covering(key), is_borrowed=self._may_grow)

    def cheapest_covering(self, key: GraphKey) -> GraphKey:
        """Returns the captured key with the fewest rows, and then the fewest requests, of those that cover `key`."""
        covering = [wider for wider in self.graphs if wider.covers(key)]
        return min(covering, key=lambda wider: (wider.num_rows, wider))

    @property
    def _may_grow(self) -> bool:
        return not self._has_failed and len(self.graphs) < MAX_GRAPHS

    def _try_to_add(self, key: GraphKey, capture: Callable[[GraphKey], Graph]) -> None:
        try:
            self.graphs[key] = capture(key)
        except CaptureError as error:
            self._has_failed = True
            logger.warning("No more CUDA graphs are captured, so some steps are padded further than need be. %s", error)
