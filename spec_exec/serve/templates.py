"""The chat templates of a server: the model's, the one that it was started with, and those that requests bring."""

from functools import cached_property, lru_cache

from jinja2 import TemplateSyntaxError

from spec_exec.chat.conversation import Conversation
from spec_exec.chat.template import ChatTemplate, stored_template
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError

_NUM_CACHED_TEMPLATES = 8


class Templates:
    """The chooser of each conversation's template. It probes a template on first use, so it runs on worker threads."""

    def __init__(self, tokenizer: "Tokenizer | None", args: ServerArgs, llm_args: LlmArgs) -> None:
        _check_syntax(args.chat_template, tokenizer)
        self._tokenizer = tokenizer
        self._args = args
        self.llm_args = llm_args
        self._cached_template = lru_cache(_NUM_CACHED_TEMPLATES)(self._new_template)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. Without one, this raises `ConfigError`."""
        if self._tokenizer is None:
            raise ConfigError("This route needs a tokenizer. Use /v1/completions, or unset skip_tokenizer_init.")
        return self._tokenizer

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each special token, by its id."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return {token_id: token.content for token_id, token in added_tokens.items() if token.special}

    def choose(self, conversation: Conversation, own_source: str | None = None) -> ChatTemplate:
        """Returns the request's own template, or else the server's, or else the model's."""
        if own_source is not None and not self._args.allow_request_chat_template:
            raise ConfigError("chat_template: a request may bring one only with --allow_request_chat_template.")
        if own_source is not None and not own_source.strip():
            raise ConfigError("chat_template: is empty. Send a Jinja template, or leave the field out.")
        source = own_source or self._args.chat_template
        return self._cached_template(source or stored_template(self.tokenizer, for_tools=bool(conversation.functions)))

    def _new_template(self, source: str) -> ChatTemplate:
        return ChatTemplate(
            source,
            self.tokenizer,
            self._args.tool_parser,
            self.llm_args.reasoning_parser or "auto",
            allow_special_tokens=self.llm_args.allow_special_tokens_in_messages,
        )


def _check_syntax(template: str | None, tokenizer: "Tokenizer | None") -> None:
    """Raises `ConfigError` if the server's `--chat_template` is not valid Jinja."""
    if template is None or tokenizer is None:
        return
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template, tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"--chat_template, line {error.lineno}, is not valid Jinja: {error.message}") from None
    except Exception:  # a valid template may rightly want another conversation
        return
