"""Turns a line of a batch into the route and the body of an HTTP request, with what the line leaves out filled in."""

import hashlib
import logging
from typing import Any

from spec_exec.batch_job.settings import BatchSettings
from spec_exec.request_file import CHAT_URL, COMPLETIONS_URL, RESPONSES_URL, PlainLine, RequestLine
from spec_exec.serve.chat_completions.protocol import ChatRequest
from spec_exec.serve.protocol import CompletionRequest
from spec_exec.serve.service import Service

logger = logging.getLogger(__name__)

_SAMPLERS = ("temperature", "top_k", "top_p", "min_p")
_IDLE_FIELDS = ("metadata", "user")  # they change no reply, and a data set's columns of these names may hold anything


class BodyBuilder:
    """The builder of a batch's requests. A line's own fields outrank the settings."""

    def __init__(self, service: Service, settings: BatchSettings) -> None:
        self._service = service
        self._settings = settings
        self._ignored_fields: set[str] = set()

    def build(self, line: RequestLine | PlainLine) -> tuple[str, dict[str, Any]]:
        """Returns the route and the body."""
        if isinstance(line, RequestLine):
            return line.url, self._with_defaults(line.url, line.body, line.number)

        url, fields = self._plain_request(line)
        body = self._with_defaults(url, fields, line.number)
        # The server would sample. A plain line is greedy unless something asks for sampling, as in `generate`.
        chosen = self._service.executor.sampling_defaults | body
        if not any(name in chosen for name in _SAMPLERS):
            body["temperature"] = 0
        return url, body

    def _plain_request(self, line: PlainLine) -> tuple[str, dict[str, Any]]:
        """Returns a plain line's route and its own fields, without those that the route does not know."""
        prompt = line.prompt
        if isinstance(prompt, str) and not self._applies_template():
            return COMPLETIONS_URL, self._known_fields(line, CompletionRequest) | {"prompt": prompt}

        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        has_system = any(isinstance(message, dict) and message.get("role") == "system" for message in messages)
        if self._settings.system and not has_system:
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        return CHAT_URL, self._known_fields(line, ChatRequest) | {"messages": messages}

    def _applies_template(self) -> bool:
        """Returns whether a plain text is sent as a user's message."""
        settings = self._settings
        if settings.raw:
            return False
        has_template = bool(getattr(self._service.executor.tokenizer, "chat_template", None))
        if has_template or settings.system or settings.template_kwargs:
            return True
        logger.warning("%s has no chat template, so prompts are sent as they are.", self._service.model_name)
        return False

    def _known_fields(self, line: PlainLine, protocol: type[ChatRequest | CompletionRequest]) -> dict[str, Any]:
        known = {}
        for name, value in line.other_fields.items():
            if name in _IDLE_FIELDS:
                continue
            if name in protocol.model_fields:
                known[name] = value
            elif name not in self._ignored_fields:
                self._ignored_fields.add(name)
                logger.warning("%.80r, first on line %d, is no field of a request, and is ignored.", name, line.number)
        return known

    def _with_defaults(self, url: str, fields: dict[str, Any], line_number: int) -> dict[str, Any]:
        settings = self._settings
        own = {name: value for name, value in fields.items() if value is not None}
        defaults = {"model": self._service.model_name, "seed": _line_seed(settings.seed, line_number)}
        defaults |= settings.sampling
        if "stop_sequences" in own:  # Anthropic's name for it
            defaults.pop("stop", None)
        if settings.max_tokens is not None and "max_completion_tokens" not in own:
            defaults["max_output_tokens" if url == RESPONSES_URL else "max_tokens"] = settings.max_tokens
        if settings.template_kwargs and url != COMPLETIONS_URL:
            defaults["chat_template_kwargs"] = settings.template_kwargs
        return defaults | own


def _line_seed(batch_seed: int, line_number: int) -> int:
    """Returns the seed of a line that has none. With it, a line samples the same tokens in whichever run it falls."""
    digest = hashlib.sha256(f"{batch_seed} {line_number}".encode()).digest()
    return int.from_bytes(digest[:7])
