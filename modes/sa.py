"""SA: drafts are what followed the longest earlier occurrence of the text's end. It needs no model."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import ClassVar

from spec_exec.config.speculative import MAX_POOL_MATCH, DecodingBaseConfig, NGramDecodingConfig, SADecodingConfig
from spec_exec.errors import ConfigError
from spec_exec.modes.common.suffix_automaton import SuffixAutomaton
from spec_exec.modes.interface import HostDrafter, Mode, ModeNeeds, ModeSetup, chain_length

logger = logging.getLogger(__name__)

DEFAULT_DRAFT_LEN = 4
DEFAULT_PLANNED_LEN = 15
MIN_DEFAULT_POOL_SIZE = 64


def default_pool_size(setup: ModeSetup) -> int:
    return max(MIN_DEFAULT_POOL_SIZE, setup.max_batch_size)


class SAMode(Mode):
    config_class: ClassVar[type[DecodingBaseConfig]] = SADecodingConfig

    def __init__(self, config: SADecodingConfig, setup: ModeSetup) -> None:
        draft_len = chain_length(config, DEFAULT_PLANNED_LEN if config.plans_every_draft else DEFAULT_DRAFT_LEN)
        self.needs = ModeNeeds(max_draft_len=draft_len, max_total_draft_tokens=draft_len)
        self._max_match = config.max_matching_ngram_size if config.max_matching_ngram_size > 0 else None
        self._pool_size = 0
        if config.enable_global_pool:
            self._pool_size = config.global_pool_size or default_pool_size(setup)
            if self._pool_size < setup.max_batch_size:
                raise ConfigError(
                    f"speculative_config.global_pool_size: {self._pool_size} cannot hold a batch; "
                    f"raise it to max_batch_size ({setup.max_batch_size})"
                )

    def create_host_drafter(self) -> "SuffixDrafter":
        return SuffixDrafter(self._max_match, self._pool_size)


class NGramMode(SAMode):
    config_class = NGramDecodingConfig

    def __init__(self, config: NGramDecodingConfig, setup: ModeSetup) -> None:
        if not (config.is_keep_all and config.is_use_oldest):
            logger.warning("NGram is served by SA, which acts as if is_keep_all and is_use_oldest were true.")
        size = config.max_matching_ngram_size
        pooled = config.is_public_pool
        as_sa = SADecodingConfig(
            **config.model_dump(include=set(DecodingBaseConfig.model_fields)),
            max_matching_ngram_size=min(size, MAX_POOL_MATCH) if pooled else size,
            enable_global_pool=pooled,
        )
        super().__init__(as_sa, setup)


class SuffixDrafter(HostDrafter):
    """One automaton per request. With a pool, a request also searches the others that share its `cache_salt`."""

    def __init__(self, max_match: int | None, pool_size: int, min_match: int = 1) -> None:
        self._min_match = min_match
        self._max_match = max_match
        self._pool_size = pool_size  # running and finished requests together; 0 for no pool
        self._texts: dict[int, tuple[SuffixAutomaton, str | None]] = {}
        self._finished: deque[int] = deque()
        self._last_match = 0

    def observe(self, request_id: int, tokens: Sequence[int], cache_salt: str | None) -> None:
        if request_id not in self._texts:
            self._texts[request_id] = SuffixAutomaton(self._max_match), cache_salt
            self._evict()
        automaton = self._texts[request_id][0]
        for token in tokens[len(automaton.text) :]:
            automaton.append(token)

    def propose(self, request_id: int, draft_len: int) -> list[int]:
        self._last_match, draft = self._best_match(request_id, draft_len)
        return draft if self._last_match >= self._min_match else []

    def match_length(self, request_id: int) -> int:
        return self._last_match

    def _best_match(self, request_id: int, draft_len: int) -> tuple[int, list[int]]:
        """Prefers the longer match, then the request's own text, then the longer continuation."""
        own, salt = self._texts[request_id]
        match_len = own.match_len
        draft = own.continuation(draft_len)
        if not self._pool_size:
            return match_len, draft
        limit = min(self._max_match or MAX_POOL_MATCH, len(own.text))
        for other, other_salt in self._texts.values():
            if other is own or other_salt != salt:
                continue
            # Only a better match is looked for, so most texts are dismissed after a token or two.
            if match_len > own.match_len and len(draft) < draft_len:
                draft = max(draft, other.following(own.text[-match_len:], draft_len), key=len)
            while match_len < limit and (longer := other.following(own.text[-match_len - 1 :], draft_len)):
                match_len = match_len + 1
                draft = longer
        return match_len, draft

    def finish(self, request_id: int) -> None:
        if request_id in self._texts:
            self._finished.append(request_id)
            self._evict()

    def _evict(self) -> None:
        while self._finished and len(self._texts) > self._pool_size:
            del self._texts[self._finished.popleft()]
