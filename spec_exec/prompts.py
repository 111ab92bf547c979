"""From a caller's prompt or conversation to token ids, and from those to the executor's requests."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from spec_exec.chat.markers import BREAK, MarkerGuard, breaking_tokenizer
from spec_exec.checkpoints.tokenizer import Tokenizer, encode_text
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError
from spec_exec.executor.messages import DEFAULT_PRIORITY, ExecutorRequest

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]  # a dict has `prompt`, `prompt_token_ids` or both
Conversation: TypeAlias = Sequence[Mapping[str, Any]]

# The types of a content's parts that are no text, as transformers, OpenAI and Anthropic spell them.
_MEDIA_PART = re.compile(r"(input_)?(image|video|audio|file|document)(_\w+)?")


class EncodedPrompt(NamedTuple):
    """A prompt's token ids, with its text if the caller gave any."""

    text: str | None
    token_ids: list[int]


class ChatPrompt(dict[str, Any]):
    """A prompt dict that ends where a message begins, so that the output starts a new text."""


def is_batch(inputs: object) -> bool:
    """Returns whether `inputs` is a list of prompts. A list of token ids is a single prompt."""
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Sequence):
        return False
    return len(inputs) == 0 or not isinstance(inputs[0], numbers.Number)


def encode(prompt: object, params: SamplingParams, tokenizer: "Tokenizer | None") -> EncodedPrompt:
    """Returns the token ids of a prompt in any of its forms. The executor checks the ids themselves."""
    if isinstance(prompt, Mapping):
        return _encode_dict(prompt, params, tokenizer)
    if isinstance(prompt, str):
        return EncodedPrompt(prompt, _tokenize(prompt, tokenizer, params.add_special_tokens))
    token_ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # an array or a tensor
    if isinstance(token_ids, bytes) or not isinstance(token_ids, Sequence):
        raise ConfigError(f"A prompt should be a string, a list of token ids or a dict, but is {prompt!r:.80}.")
    return EncodedPrompt(text=None, token_ids=list(token_ids))


def truncate(token_ids: list[int], params: SamplingParams) -> list[int]:
    """Returns the end of the prompt that `truncate_prompt_tokens` keeps.

    The executor truncates for itself. This is for reporting the prompt that it saw.
    """
    if params.truncate_prompt_tokens is None:
        return token_ids
    return token_ids[-params.truncate_prompt_tokens :]


def sample_requests(
    token_ids: list[int],
    params: SamplingParams,
    *,
    streaming: bool,
    cache_salt: str | None,
    priority: float = DEFAULT_PRIORITY,
    shown_special_ids: frozenset[int] = frozenset(),
    starts_new_text: bool = False,
) -> list[ExecutorRequest]:
    """Returns one executor request for each sample of a prompt: `best_of` of them, or else `n`."""
    return [
        ExecutorRequest(
            prompt_token_ids=token_ids,
            sampling_params=params,
            streaming=streaming,
            priority=priority,
            cache_salt=cache_salt,
            sample_index=sample_index,
            shown_special_ids=shown_special_ids,
            starts_new_text=starts_new_text,
        )
        for sample_index in range(params.num_samples)
    ]


def render_chat(
    messages: Conversation,
    tokenizer: "Tokenizer | None",
    template: str | None,
    template_kwargs: Mapping[str, Any],
    *,
    allow_special_tokens: bool = False,
) -> dict[str, Any]:
    """Returns a conversation as a prompt dict, ready for the assistant's turn.

    Without `allow_special_tokens`, one that a user's or a tool's message spells stays text.
    """
    if not isinstance(template_kwargs, Mapping):
        raise ConfigError(f"chat_template_kwargs: should be a dict, but is {template_kwargs!r:.80}.")
    if tokenizer is not None and not allow_special_tokens and _is_conversation(messages):
        guard = MarkerGuard(tokenizer, template or str(getattr(tokenizer, "chat_template", "")))
        messages, template_kwargs = guard.break_markers_in_dicts(messages, template_kwargs)
    text = apply_template(messages, tokenizer, template, template_kwargs)
    assert tokenizer is not None  # or `apply_template` would have raised
    token_ids = _tokenize(text, breaking_tokenizer(tokenizer), add_special_tokens=False)  # the template wrote those
    prompt = {"prompt": text.replace(BREAK, ""), "prompt_token_ids": token_ids}
    return prompt if template_kwargs.get("continue_final_message") else ChatPrompt(prompt)


def apply_template(
    messages: Conversation, tokenizer: "Tokenizer | None", template: str | None, template_kwargs: Mapping[str, Any]
) -> str:
    """Returns the text of a conversation under `template`, or else under the tokenizer's own chat template."""
    if tokenizer is None or not (template or tokenizer.chat_template):
        raise ConfigError(
            "This model has no chat template. Send the prompt as it is (`generate`, or --raw), or pass chat_template."
        )
    if not _is_conversation(messages):
        raise ConfigError(f"A conversation should be a list of dicts with a role and content, not {messages!r:.80}.")
    _refuse_media(messages)
    starts_reply = not template_kwargs.get("continue_final_message")
    options = {"add_generation_prompt": starts_reply, **template_kwargs, "tokenize": False}
    try:
        conversation = [dict(message) for message in messages]
        return str(tokenizer.apply_chat_template(conversation, chat_template=template, **options))
    except Exception as error:  # a template is a program, and may fail in any way
        raise ConfigError(f"The chat template refused the conversation: {error}") from None


def _is_conversation(messages: object) -> bool:
    if not isinstance(messages, Sequence) or len(messages) == 0:
        return False
    return all(map(_is_message, messages))


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and ("content" in message or "tool_calls" in message)


def _refuse_media(messages: Conversation) -> None:
    """Raises `ConfigError` for an image or the like, for which a multimodal template would write only a placeholder."""
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list | tuple) else ():
            if isinstance(part, Mapping) and _MEDIA_PART.fullmatch(str(part.get("type"))):
                raise ConfigError(f"A conversation may hold only text. Remove the part of type {part['type']}.")


def _encode_dict(prompt: Mapping[str, Any], params: SamplingParams, tokenizer: "Tokenizer | None") -> EncodedPrompt:
    """Encodes a prompt dict. If it has both keys, the ids are the prompt and the text is only passed along."""
    unknown_keys = prompt.keys() - {"prompt", "prompt_token_ids"}
    if not prompt or unknown_keys:
        raise ConfigError(f"A prompt dict takes `prompt` or `prompt_token_ids`, but this one has {list(prompt)}.")
    text = prompt.get("prompt")
    token_ids = prompt.get("prompt_token_ids")
    if token_ids is None:
        return encode(text, params, tokenizer)
    return EncodedPrompt(text, encode(token_ids, params, tokenizer).token_ids)


def _tokenize(text: str, tokenizer: "Tokenizer | None", add_special_tokens: bool) -> list[int]:
    if not text:
        raise ConfigError("The prompt is empty. Give some text.")
    return encode_text(tokenizer, text, "The prompt", add_special_tokens=add_special_tokens)
