"""A mode that completes stock phrases: once the text ends with the start of one, the rest of it is the draft."""

from collections.abc import Sequence

from spec_exec import ConfigError, DecodingBaseConfig
from spec_exec.modes import HostDrafter, Mode, ModeNeeds, ModeSetup, chain_length


class PhrasesConfig(DecodingBaseConfig):
    decoding_type: str = "Phrases"
    phrases: list[str]


class PhrasesMode(Mode):
    config_class = PhrasesConfig

    def __init__(self, config: PhrasesConfig, setup: ModeSetup) -> None:
        if setup.tokenizer is None:
            raise ConfigError("speculative_config.phrases: needs a tokenizer; unset skip_tokenizer_init")
        self.phrases = [setup.tokenizer.encode(phrase, add_special_tokens=False) for phrase in config.phrases]
        length = chain_length(config, default=8)
        self.needs = ModeNeeds(max_draft_len=length, max_total_draft_tokens=length)

    def create_host_drafter(self) -> HostDrafter:
        return PhraseDrafter(self.phrases)


class PhraseDrafter(HostDrafter):
    def __init__(self, phrases: list[list[int]]) -> None:
        self.splits = [(phrase[:cut], phrase[cut:]) for phrase in phrases for cut in range(1, len(phrase))]
        self.splits.sort(key=lambda split: -len(split[0]))  # the longest match wins
        self.rests: dict[int, list[int]] = {}

    def observe(self, request_id: int, tokens: Sequence[int], cache_salt: str | None) -> None:
        matches = (rest for start, rest in self.splits if list(tokens[-len(start) :]) == start)
        self.rests[request_id] = next(matches, [])

    def propose(self, request_id: int, draft_len: int) -> list[int]:
        return self.rests[request_id][:draft_len]

    def finish(self, request_id: int) -> None:
        self.rests.pop(request_id, None)
