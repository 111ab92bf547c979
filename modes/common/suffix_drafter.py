"""The host drafter that continues repeats. It serves SA, and `sa_config` beside a neural drafter."""

from collections import deque
from collections.abc import Sequence

from spec_exec.config.speculative import MAX_POOL_MATCH
from spec_exec.modes.common.suffix_automaton import SuffixAutomaton
from spec_exec.modes.interface import HostDrafter, ModeSetup

MIN_DEFAULT_POOL_SIZE = 64


def default_pool_size(setup: ModeSetup) -> int:
    """Returns how many requests' texts the global pool holds, unless the config says."""
    return max(MIN_DEFAULT_POOL_SIZE, setup.max_batch_size)


class SuffixDrafter(HostDrafter):
    """A host drafter that keeps a suffix automaton of each request's text.

    With a global pool, a request also searches the texts of the others that share its `cache_salt`. Finished requests
    stay in the pool until it is full, and then leave in the order in which they finished.
    """

    def __init__(self, max_match: int | None, pool_size: int, min_match: int = 1) -> None:
        self._min_match = min_match  # a shorter match yields no drafts
        self._max_match = max_match  # the longest suffix that is looked for; None for no limit
        self._pool_size = pool_size  # running and finished requests together; 0 for no pool
        self._texts: dict[int, tuple[SuffixAutomaton, str | None]] = {}  # by request id, each with its cache salt
        self._finished: deque[int] = deque()  # the ids of the finished requests in `_texts`, oldest first
        self._last_match_len = 0  # found by the latest `propose`

    def observe(self, request_id: int, tokens: Sequence[int], cache_salt: str | None) -> None:
        if request_id not in self._texts:
            self._texts[request_id] = (SuffixAutomaton(self._max_match), cache_salt)
            self._evict_finished()
        automaton, _ = self._texts[request_id]
        new_tokens = tokens[len(automaton.text) :]
        for token in new_tokens:
            automaton.append(token)

    def propose(self, request_id: int, draft_len: int) -> list[int]:
        match_len, drafts = self._best_match(request_id, draft_len)
        self._last_match_len = match_len
        return drafts if match_len >= self._min_match else []

    def match_length(self, request_id: int) -> int:
        return self._last_match_len

    def finish(self, request_id: int) -> None:
        if request_id in self._texts:
            self._finished.append(request_id)
            self._evict_finished()

    def _best_match(self, request_id: int, draft_len: int) -> tuple[int, list[int]]:
        """Returns the length of the best match for the end of a request's text, and the tokens that followed it.

        It prefers the longer match, then the request's own text, then the longer continuation.
        """
        own, salt = self._texts[request_id]
        match_len = own.match_len
        drafts = own.continuation(draft_len)
        if not self._pool_size:
            return match_len, drafts

        max_match = min(self._max_match or MAX_POOL_MATCH, len(own.text))
        for other, other_salt in self._texts.values():
            if other is own or other_salt != salt:
                continue
            # If the best match so far is in another text and its drafts run short, an equal match may offer more.
            if match_len > own.match_len and len(drafts) < draft_len:
                candidate = other.following(own.text[-match_len:], draft_len)
                if len(candidate) > len(drafts):
                    drafts = candidate
            # Otherwise only a longer match is looked for, so most texts are dismissed after a token or two.
            while match_len < max_match:
                candidate = other.following(own.text[-(match_len + 1) :], draft_len)
                if not candidate:
                    break
                match_len += 1
                drafts = candidate
        return match_len, drafts

    def _evict_finished(self) -> None:
        """Drops finished requests' texts until the pool is within its size. A running request's is never dropped."""
        while self._finished and len(self._texts) > self._pool_size:
            del self._texts[self._finished.popleft()]
