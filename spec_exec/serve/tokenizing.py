"""The routes that only turn text into tokens, or back. They run on worker threads."""

from typing import Self

from pydantic import Field, model_validator

from spec_exec.checkpoints.tokenizer import Tokenizer, encode_text, shorten
from spec_exec.errors import ConfigError
from spec_exec.serve.body import Body, Items, TokenIds
from spec_exec.serve.chat_completions.protocol import ChatPrompt, Message
from spec_exec.serve.encoding import Json
from spec_exec.serve.errors import LimitError
from spec_exec.serve.messages.protocol import MessagesPrompt
from spec_exec.serve.service import Service


class TokenizeRequest(ChatPrompt):
    """The body of `POST /tokenize`: a `prompt`, or else the fields of a chat request that make up one."""

    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] = Field(default_factory=list)
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        chat_fields = (self.model_fields_set & ChatPrompt.model_fields.keys()) - {"add_special_tokens"}
        if (self.prompt is not None) == bool(chat_fields):
            raise ValueError("send either a prompt, or messages and the other fields of a chat request")
        return self


class DetokenizeRequest(Body):
    """The body of `POST /detokenize`."""

    model: str | None = None
    tokens: TokenIds


def tokenize(service: Service, body: TokenizeRequest) -> Json:
    tokenizer = service.templates.tokenizer
    encoder = tokenizer
    text = body.prompt
    add_special_tokens = body.add_special_tokens
    if text is None:
        conversation = body.conversation()
        template = service.templates.choose(conversation, body.chat_template)
        encoder = template.prompt_tokenizer
        text = template.render(conversation)
    elif "add_special_tokens" not in body.model_fields_set:
        add_special_tokens = True  # as for a completion
    tokens = _encode(service, encoder, text, add_special_tokens=add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": service.executor.args.max_seq_len,
        "tokens": tokens,
        "token_strs": tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None,
    }


def detokenize(service: Service, body: DetokenizeRequest) -> Json:
    tokenizer = service.templates.tokenizer
    if len(body.tokens) > _max_tokens(service):
        raise _too_many_tokens(service)
    size = len(tokenizer)
    unknown = [token for token in body.tokens if not 0 <= token < size]
    if unknown:
        raise ConfigError(f"tokens: {unknown[0]} is not a token id; this tokenizer's run from 0 to {size - 1}.")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)}


def count_tokens(service: Service, body: MessagesPrompt) -> Json:
    conversation = body.conversation()
    template = service.templates.choose(conversation)
    return {"input_tokens": len(_encode(service, template.prompt_tokenizer, template.render(conversation)))}


def _encode(service: Service, encoder: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """Returns the tokens of a text. One that has too many is refused before all of it has been tokenised."""
    limit = _max_tokens(service)
    part = shorten(encoder, text, limit, chars_per_token=2)
    if len(part) == len(text):
        tokens = encode_text(encoder, text, "The prompt", add_special_tokens=add_special_tokens)
        if len(tokens) <= limit:
            return tokens
    raise _too_many_tokens(service)


def _max_tokens(service: Service) -> int:
    """Returns the limit of these routes. Whatever fits in the context is within it."""
    return max(service.args.max_counted_tokens, service.executor.args.max_seq_len or 0)


def _too_many_tokens(service: Service) -> LimitError:
    return LimitError(f"There are more than {_max_tokens(service)} tokens. Send them in parts", "max_counted_tokens")
