"""How each family of models marks a thought: the reasoning that it writes before it answers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Frames:
    """The markers of a family that writes its thought, its answer and each call as separate, labelled messages."""

    next_message: str  # what stands between a thought's closing and the next message's label
    answer_label: str
    answer_closing: str  # what stands between an answer and a call that follows it
    pattern: str  # a regular expression for every marker that is to be left out of the answer


@dataclass(frozen=True)
class ThoughtFormat:
    """The markers around a thought. Without `frames`, a thought can stand only at the start of a reply."""

    name: str
    opening: str
    closing: str
    frames: Frames | None = None

    @property
    def markers(self) -> list[str]:
        """All the fixed text that a reply in this format may hold."""
        frames = [] if self.frames is None else [self.frames.answer_closing, self.frames.pattern.replace("\\", "")]
        return [self.opening, self.closing, *frames]

    def is_opened_by(self, prompt: str) -> bool:
        """Returns whether the prompt ends with the opening marker, which some templates write for the model."""
        return prompt.rstrip().endswith(self.opening.strip())

    def is_skipped_by(self, prompt: str) -> bool:
        """Returns whether the prompt ends where the answer begins, as it does in some templates if reasoning is off."""
        last_marker = self.closing if self.frames is None else self.frames.answer_label
        return prompt.rstrip().endswith(last_marker.strip())

    def is_open_after(self, reply: str) -> bool:
        """Returns whether the reply has begun with a thought, and has not closed it."""
        return reply.lstrip().startswith(self.opening.strip()) and self.closing not in reply


THINK = ThoughtFormat("think", "<think>", "</think>")

THOUGHT_FORMATS = (
    THINK,
    ThoughtFormat("gemma4", "<|channel>thought\n", "<channel|>"),
    ThoughtFormat("mistral", "[THINK]", "[/THINK]"),
    ThoughtFormat("seed_oss", "<seed:think>", "</seed:think>"),
    ThoughtFormat(
        "gpt_oss",
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        frames=Frames(
            next_message="<|start|>assistant",
            answer_label="<|channel|>final<|message|>",
            answer_closing="<|end|><|start|>assistant",
            pattern=(
                r"<\|start\|>assistant|<\|end\|>|<\|call\|>"
                r"|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|> ?\w{1,16})?<\|message\|>"
            ),
        ),
    ),
    ThoughtFormat(
        "muse",
        opening=" to=self<|message|>",
        closing="<|eom|>",
        frames=Frames(
            next_message="<|start|>assistant",
            answer_label=" to=user<|message|>",
            answer_closing="<|eom|><|start|>assistant",
            pattern=r"<\|start\|>assistant|<\|eom\|>|(?: ?to=user)?<\|message\|>",
        ),
    ),
    ThoughtFormat(
        "inkling",
        opening="<|content_thinking|>",
        closing="<|end_message|>",
        frames=Frames(
            next_message="<|message_model|>",
            answer_label="<|content_text|>",
            answer_closing="<|end_message|><|message_model|>",
            pattern=r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
        ),
    ),
    ThoughtFormat(
        "kimi_k3",
        opening="<|open|>think<|sep|>",
        closing="<|close|>think<|sep|>",
        frames=Frames(
            next_message="",
            answer_label="<|open|>response<|sep|>",
            answer_closing="<|close|>response<|sep|>",
            pattern=r"(?:<\|open\|>|<\|close\|>)(?:response|message)<\|sep\|>",
        ),
    ),
)
