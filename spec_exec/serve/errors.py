"""Turns any error into an HTTP reply that both TensorRT-LLM's and OpenAI's clients can read."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.serve.encoding import AsciiJsonResponse, Json

_OPENAI_ERROR_TYPES = {401: "AuthenticationError", 404: "NotFoundError", 429: "RateLimitError"}
_MAX_PROBLEMS_SHOWN = 8


class HttpError(SpecExecError):
    """An error with the status and the headers of its reply. `param` names the field of the body that is at fault."""

    def __init__(
        self, status: int, message: str, headers: Mapping[str, str] | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.param = param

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
    def body(self) -> Json:
        """The reply's JSON. TensorRT-LLM's fields are at the top, and OpenAI's are the same ones under `error`."""
        fields = {"message": str(self), "type": _error_type(self.status), "param": self.param, "code": self.status}
        return {"object": "error", **fields, "error": fields}

    def to_response(self) -> AsciiJsonResponse:
        return AsciiJsonResponse(self.body, self.status, self.headers)


def _error_type(status: int) -> str:
    """Returns OpenAI's name for a status, or else one made from its phrase, such as "BadRequestError"."""
    if status in _OPENAI_ERROR_TYPES:
        return _OPENAI_ERROR_TYPES[status]
    phrase = HTTPStatus(status).phrase.title().replace(" ", "")
    return phrase.removesuffix("Error") + "Error"


def _describe_problem(problem: dict[str, Any]) -> str:
    """Returns a short message for one of pydantic's validation errors."""
    if problem["type"] == "json_invalid":
        return f"The body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}"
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
