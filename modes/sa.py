"""SA (suffix automaton): drafts what followed the longest earlier occurrence of the text's end. It needs no model."""

import logging
from typing import ClassVar

from spec_exec.config.speculative import MAX_POOL_MATCH, DecodingBaseConfig, NGramDecodingConfig, SADecodingConfig
from spec_exec.errors import ConfigError
from spec_exec.modes.common.suffix_drafter import SuffixDrafter, default_pool_size
from spec_exec.modes.interface import Mode, ModeNeeds, ModeSetup, chain_length

logger = logging.getLogger(__name__)

DEFAULT_DRAFT_LEN = 4
DEFAULT_PLANNED_LEN = 15  # the default when the planner drops the drafts that do not pay


class SAMode(Mode):
    """The SA plug-in, which drafts on the host alone."""

    config_class: ClassVar[type[DecodingBaseConfig]] = SADecodingConfig

    def __init__(self, config: SADecodingConfig, setup: ModeSetup) -> None:
        default_len = DEFAULT_PLANNED_LEN if config.plans_every_draft else DEFAULT_DRAFT_LEN
        draft_len = chain_length(config, default_len)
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

    def create_host_drafter(self) -> SuffixDrafter:
        return SuffixDrafter(self._max_match, self._pool_size)


class NGramMode(SAMode):
    """TensorRT-LLM's NGram mode, which is served by translating its options into SA's."""

    config_class = NGramDecodingConfig

    def __init__(self, config: NGramDecodingConfig, setup: ModeSetup) -> None:
        if not (config.is_keep_all and config.is_use_oldest):
            logger.warning("NGram is served by SA, which acts as if is_keep_all and is_use_oldest were true.")
        max_match = config.max_matching_ngram_size
        if config.is_public_pool:
            max_match = min(max_match, MAX_POOL_MATCH)
        common_fields = config.model_dump(include=set(DecodingBaseConfig.model_fields))
        sa_config = SADecodingConfig(
            **common_fields,
            max_matching_ngram_size=max_match,
            enable_global_pool=config.is_public_pool,
        )
        super().__init__(sa_config, setup)
