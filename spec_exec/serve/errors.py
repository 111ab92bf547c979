"""Turns any error into an HTTP reply that TensorRT-LLM's, OpenAI's and Anthropic's clients can read."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.serve.body import Body
from spec_exec.serve.encoding import AsciiJsonResponse, Json

_OPENAI_ERROR_TYPES = {401: "AuthenticationError", 404: "NotFoundError", 429: "RateLimitError"}
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_ROUTES = "/v1/messages"
_MAX_PROBLEMS_SHOWN = 8
_REASONS = {400: "invalid_request", 401: "api_key", 404: "not_found", 405: "wrong_method"}
_LEADING_FIELD = re.compile(r"[a-z_]+")


class HttpError(SpecExecError):
    """An error with the status and the headers of its reply.

    `param` names the field of the body that is at fault, and `code` is the API's word for an error that clients act on.
    `reason` is the word for it in the request log and in the metrics. By default it is the code, or follows the status.
    """

    def __init__(
        self,
        status: int,
        message: str,
        headers: Mapping[str, str] | None = None,
        param: str | None = None,
        code: str | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.param = param
        self.code = code
        self.reason = reason or code or _REASONS.get(status, "internal_error")

    @classmethod
    def from_exception(cls, error: Exception) -> "HttpError":
        """Returns any error as an `HttpError`. An invalid request is a 400, and an unforeseen error a 500."""
        if isinstance(error, HttpError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, error.headers)
        if isinstance(error, RequestValidationError):
            problems = error.errors()[:_MAX_PROBLEMS_SHOWN]
            distinct_messages = dict.fromkeys(map(_describe_problem, problems))
            return cls(400, "; ".join(distinct_messages), param=_field_path(problems[0]) or None)
        if isinstance(error, ConfigError):
            return cls(400, str(error))
        return cls(500, str(error))

    @property
    def top_field(self) -> str | None:
        """The top-level field at fault, if the message begins with a declared one. It is safe to log."""
        found = _LEADING_FIELD.match(str(self))
        return found[0] if found and found[0] in Body.declared_names else None

    @property
    def body(self) -> Json:
        """The reply's JSON. TensorRT-LLM's fields are at the top, and OpenAI's are the same ones under `error`."""
        fields = {"message": str(self), "type": _error_type(self.status), "param": self.param, "code": self.status}
        return {"object": "error", **fields, "error": fields | {"code": self.code or self.status}}

    @property
    def anthropic_body(self) -> Json:
        """The reply's JSON on the Messages API."""
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        error: Json = {"type": error_type, "message": str(self)}
        if self.code is not None:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}

    def to_response(self, path: str) -> AsciiJsonResponse:
        """Returns the reply, in the shape of the API that the route `path` belongs to."""
        body = self.anthropic_body if path.startswith(_ANTHROPIC_ROUTES) else self.body
        return AsciiJsonResponse(body, self.status, self.headers)


class LimitError(HttpError):
    """A request asks for more than one of the server's `--max_*` flags allows.

    `problem` ends with what the client can do about it, and the operator's remedy is added.
    """

    def __init__(self, problem: str, flag: str, status: int = 400, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, f"{problem}, or raise --{flag}.", headers, reason=flag)


class ShuttingDownError(HttpError):
    """The server will exit before it can finish a request."""

    def __init__(self) -> None:
        super().__init__(503, "The server is shutting down. Send the request again.", reason="shutting_down")


class ContextLengthError(HttpError):
    """A prompt leaves no room for a reply. Agents know this error by its wording, and then shorten their history."""

    def __init__(self, max_seq_len: int, num_prompt_tokens: int | None) -> None:
        """`num_prompt_tokens` is `None` for a prompt that is so long that it was not counted."""
        length = num_prompt_tokens or f"more than {max_seq_len}"
        remedy = "Please reduce the length of the messages, set truncate_prompt_tokens, or raise max_seq_len."
        message = (
            f"This model's maximum context length is {max_seq_len} tokens. "
            f"However, your messages resulted in {length} tokens. {remedy}"
        )
        super().__init__(400, message, code="context_length_exceeded")
        self._anthropic_message = f"prompt is too long: {length} tokens > {max_seq_len - 1} maximum. {remedy}"

    @property
    def anthropic_body(self) -> Json:
        return HttpError(self.status, self._anthropic_message).anthropic_body


def _error_type(status: int) -> str:
    """Returns OpenAI's name for a status, or else one made from its phrase, such as "BadRequestError"."""
    if status in _OPENAI_ERROR_TYPES:
        return _OPENAI_ERROR_TYPES[status]
    phrase = HTTPStatus(status).phrase.title().replace(" ", "")
    return phrase.removesuffix("Error") + "Error"


def _describe_problem(problem: dict[str, Any]) -> str:
    """Returns a short message for one of pydantic's validation errors."""
    if isinstance(problem.get("input"), bytes):
        return "The body was not sent as JSON. Set the header Content-Type: application/json"
    message = problem["msg"].removeprefix("Value error, ")
    path = _field_path(problem)
    if not path:
        return f"{message:.300}"
    return f"{path:.200}: {message:.300}"


def _field_path(problem: dict[str, Any]) -> str:
    """Returns where in the body a validation error is, such as "messages.0.content"."""
    parts = [str(part) for part in problem["loc"][1:]]  # the first part is "body"
    return ".".join(part for part in parts if not _is_type_name(part))


def _is_type_name(part: str) -> bool:
    """Returns whether a part of a location names a union's member, which pydantic puts among the fields."""
    return part == "str" or "[" in part or part[:1].isupper()
