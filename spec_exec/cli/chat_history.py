"""The history of `spec-exec chat`, which forgets its oldest turns when it outgrows the model's context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spec_exec.chat.conversation import Message
from spec_exec.errors import ConfigError

_REPLY_SHARE = 0.25  # of the context, which is kept free for a reply unless `max_tokens` is less


@dataclass(frozen=True)
class NextPrompt:
    """The prompt that asks for the reply to a user's new message."""

    text: str  # of that message
    token_ids: list[int]
    num_forgotten: int  # the oldest turns, which it leaves out


class History:
    """The system message and the turns so far. A *turn* is a user's message with its reply.

    `encode` returns the token ids of the prompt for a list of messages.
    """

    def __init__(
        self,
        encode: Callable[[Sequence[Message]], list[int]],
        *,
        system: str | None,
        max_seq_len: int,
        max_tokens: int | None,
    ) -> None:
        self._encode = encode
        self._opening = [Message("system", system)] if system else []
        self._turns: list[tuple[Message, Message]] = []
        self._max_seq_len = max_seq_len
        reply_room = min(max_tokens or max_seq_len, int(max_seq_len * _REPLY_SHARE))
        self._max_prompt_len = max_seq_len - max(reply_room, 1)

    def prompt_for(self, text: str) -> NextPrompt:
        """Returns the prompt for a new message, or raises `ConfigError` if the message does not fit even alone.

        The history changes only in `record`, so a message that is refused costs none of it.
        """
        prompt = self._prompt(text, num_forgotten=0)
        if len(prompt.token_ids) <= self._max_prompt_len:
            return prompt

        alone = self._prompt(text, num_forgotten=len(self._turns))
        num_needed = len(alone.token_ids)
        if num_needed >= self._max_seq_len:
            what = "The message, with the system message," if self._opening else "The message"
            raise ConfigError(
                f"{what} takes {num_needed} tokens, and the context holds {self._max_seq_len}. Send a shorter one."
            )
        # A prompt with a new start misses the prefix cache. So that this is rare, old turns keep only half their room.
        target_len = (num_needed + self._max_prompt_len) // 2
        for num_forgotten in range(1, len(self._turns)):
            prompt = self._prompt(text, num_forgotten)
            if len(prompt.token_ids) <= target_len:
                return prompt
        return alone

    def record(self, prompt: NextPrompt, reply: str) -> None:
        """Adds the turn that a prompt has led to, and drops those that the prompt left out."""
        del self._turns[: prompt.num_forgotten]
        self._turns.append((Message("user", prompt.text), Message("assistant", reply)))

    def clear(self) -> None:
        """Forgets every turn. The system message stays."""
        self._turns.clear()

    def _prompt(self, text: str, num_forgotten: int) -> NextPrompt:
        remembered = [message for turn in self._turns[num_forgotten:] for message in turn]
        token_ids = self._encode([*self._opening, *remembered, Message("user", text)])
        return NextPrompt(text, token_ids, num_forgotten)
