"""Where prompts come from, as token ids: a dataset, or the target itself."""

import hashlib
import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from spec_exec.chat.conversation import Conversation, Message
from spec_exec.chat.template import ChatTemplate, stored_template
from spec_exec.checkpoints.tokenizer import decode, encode_text, shorten
from spec_exec.config.training import TrainArgs
from spec_exec.errors import ConfigError
from spec_exec.training.data.dataset import Prompt, UserText
from spec_exec.training.data.teacher import Teacher
from spec_exec.training.target import TargetSetup

logger = logging.getLogger(__name__)

_MIN_ROOM_FOR_ANSWER = 16  # tokens
_MAX_WRITTEN_PROMPT_TOKENS = 128
_ATTEMPTS_PER_WRITTEN_PROMPT = 3
_PLACEHOLDER = "the_user_writes_here"


class PromptSource(Protocol):
    """A numbered supply of prompts. The same numbers always give the same prompts."""

    num_prompts: int | None  # None if there is no end to them

    def prompts(self, numbers: range) -> list[list[int]]:
        """Returns the token ids of those prompts that can be used."""


def seed_for(*parts: object) -> int:
    """Returns a seed that depends on its parts alone."""
    return random.Random(repr(parts)).getrandbits(63)


class PromptEncoder:
    """The way from a prompt to the token ids that the server would make of it."""

    def __init__(self, target: TargetSetup, args: TrainArgs) -> None:
        self.tokenizer = target.tokenizer
        self._target = target
        self._template_inputs = args.chat_template_kwargs
        self._templates: dict[str, ChatTemplate] = {}  # by source
        self.has_template = self.tokenizer is not None and bool(stored_template(self.tokenizer))
        if args.chat_template_kwargs and not self.has_template:
            raise ConfigError(f"chat_template_kwargs: {args.target} has no chat template. Remove it.")

    def encode(self, prompt: Prompt) -> list[int]:
        """Returns a prompt's token ids, or raises `ConfigError` if the target could not answer it."""
        max_length = self._target.max_seq_len - _MIN_ROOM_FOR_ANSWER
        if isinstance(prompt, UserText):
            prompt = Conversation([Message("user", prompt.text)]) if self.has_template else prompt.text
        if isinstance(prompt, Conversation):
            encoder = self._template(prompt).prompt_tokenizer
            tokens = encode_text(encoder, shorten(encoder, self.render(prompt), max_length), "The prompt")
        elif isinstance(prompt, str):
            text = shorten(self.tokenizer, prompt, max_length)
            tokens = encode_text(self.tokenizer, text, "The prompt", add_special_tokens=True)
        else:
            tokens = list(prompt)

        if len(tokens) > max_length:
            raise ConfigError(f"The prompt has more than {max_length} tokens. Raise --max-seq-len.")
        if not tokens or not all(0 <= token < self._target.spec.vocab_size for token in tokens):
            raise ConfigError("The prompt is empty, or has ids that the target lacks. Check the dataset.")
        return tokens

    def render(self, conversation: Conversation) -> str:
        inputs = {**self._template_inputs, **conversation.template_inputs}
        return self._template(conversation).render(replace(conversation, template_inputs=inputs))

    def _template(self, conversation: Conversation) -> ChatTemplate:
        if self.tokenizer is None or not self.has_template:
            raise ConfigError("The prompt is a conversation, and the target has no chat template. Give plain texts.")
        source = stored_template(self.tokenizer, for_tools=bool(conversation.functions))
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.tokenizer)
        return self._templates[source]


class DatasetPrompts:
    """A dataset's prompts, shuffled. They are tokenised only as they are needed, since a budget may reach few."""

    num_prompts: int | None

    def __init__(self, prompts: Sequence[Prompt], encoder: PromptEncoder, args: TrainArgs) -> None:
        # The order depends on the prompts alone. So the first ones, which are held out, were not trained on by an
        # earlier run with another seed, or on a dataset that has grown since.
        shuffled = sorted(prompts, key=lambda prompt: hashlib.sha256(repr(prompt).encode()).digest())
        self._prompts = shuffled[: args.num_prompts]
        self._encoder = encoder
        self._reported_problems: set[str] = set()
        self.num_prompts = len(self._prompts)

    def prompts(self, numbers: range) -> list[list[int]]:
        encoded = []
        for prompt in self._prompts[numbers.start : numbers.stop]:
            try:
                encoded.append(self._encoder.encode(prompt))
            except ConfigError as error:
                if str(error) not in self._reported_problems:
                    self._reported_problems.add(str(error))
                    logger.warning("Some prompts are left out: %s", error)
        return encoded


class WrittenPrompts:
    """Prompts that the target writes. Given its chat template up to the user's turn, it goes on as a user would."""

    def __init__(self, teacher: Teacher, encoder: PromptEncoder, args: TrainArgs) -> None:
        if not encoder.has_template:
            raise ConfigError(
                f"{args.target} has no chat template, so it cannot write its own prompts. Give --dataset."
            )
        text = encoder.render(Conversation([Message("user", _PLACEHOLDER)]))
        self._opening = encode_text(encoder.tokenizer, text.partition(_PLACEHOLDER)[0].rstrip(" "), "The template")
        self._teacher = teacher
        self._encoder = encoder
        self._seed = args.seed
        self.num_prompts = args.num_prompts

    def prompts(self, numbers: range) -> list[list[int]]:
        assert self._encoder.tokenizer is not None
        texts: dict[int, str] = {}  # by number
        for attempt in range(_ATTEMPTS_PER_WRITTEN_PROMPT):
            pending = {
                number: self._teacher.answer(
                    self._opening, _MAX_WRITTEN_PROMPT_TOKENS, temperature=1, seed=seed_for(self._seed, number, attempt)
                )
                for number in numbers
                if number not in texts
            }
            for number, future in pending.items():
                recording = future.result()
                text = decode(self._encoder.tokenizer, list(recording.answer.reply), skip_special_tokens=True).strip()
                if recording.has_ended and text:
                    texts[number] = text
        return [self._encoder.encode(UserText(texts[number])) for number in sorted(texts)]
