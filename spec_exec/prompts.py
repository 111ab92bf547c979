"""Turns what a caller calls a prompt into token ids."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from spec_exec.checkpoints.tokenizer import Tokenizer, encode_text
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


class EncodedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]


def is_batch(inputs: object) -> bool:
    """False for a single prompt, a list of token ids included."""
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Sequence):
        return False
    return not inputs or not isinstance(inputs[0], numbers.Number)


def encode(prompt: object, params: SamplingParams, tokenizer: "Tokenizer | None") -> EncodedPrompt:
    if isinstance(prompt, Mapping):
        if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise ConfigError(f"A prompt dict takes `prompt` or `prompt_token_ids`, but this one has {list(prompt)}.")
        if prompt.get("prompt_token_ids") is None:
            return encode(prompt.get("prompt"), params, tokenizer)
        return EncodedPrompt(prompt.get("prompt"), encode(prompt["prompt_token_ids"], params, tokenizer).token_ids)
    if isinstance(prompt, str):
        return EncodedPrompt(prompt, _tokenize(prompt, tokenizer, params.add_special_tokens))
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(ids, bytes) or not isinstance(ids, Sequence):
        raise ConfigError(f"A prompt should be a string, a list of token ids or a dict, but is {prompt!r:.80}.")
    return EncodedPrompt(None, list(ids))


def render_chat(
    messages: Conversation, tokenizer: "Tokenizer | None", template: str | None, template_kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The conversation as a prompt, ready for the assistant's turn."""
    text = apply_template(messages, tokenizer, template, template_kwargs)
    return {"prompt": text, "prompt_token_ids": _tokenize(text, tokenizer, add_special_tokens=False)}  # it has its own


def apply_template(
    messages: Conversation, tokenizer: "Tokenizer | None", template: str | None, template_kwargs: Mapping[str, Any]
) -> str:
    if tokenizer is None or not (template or tokenizer.chat_template):
        raise ConfigError(
            "This model has no chat template. Send the prompt as it is (`generate`, or --raw), or pass chat_template."
        )
    is_list = isinstance(messages, Sequence) and len(messages) > 0
    if not is_list or not all(
        isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages
    ):
        raise ConfigError(f"A conversation should be a list of dicts with a role and content, not {messages!r:.80}.")
    options = {"add_generation_prompt": True, **template_kwargs, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template([dict(item) for item in messages], chat_template=template, **options))
    except Exception as error:  # a template is a program, and may fail in any way
        raise ConfigError(f"The chat template refused the conversation: {error}") from None


def _tokenize(text: str, tokenizer: "Tokenizer | None", add_special_tokens: bool) -> list[int]:
    if not text:
        raise ConfigError("The prompt is empty. Give some text.")
    return encode_text(tokenizer, text, "The prompt", add_special_tokens=add_special_tokens)
