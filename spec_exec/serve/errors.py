"""Errors as HTTP replies."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from spec_exec.errors import ConfigError, SpecExecError

_TYPES = {401: "AuthenticationError", 404: "NotFoundError", 429: "RateLimitError"}
_SHOWN_PROBLEMS = 8


def to_json(content: object) -> str:
    """ASCII, since an echoed field may hold a lone surrogate, and no client then splits a line at U+2028."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class HttpError(SpecExecError):
    def __init__(
        self, status: int, message: str, headers: Mapping[str, str] | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, error.headers)
        if isinstance(error, RequestValidationError):
            problems = error.errors()[:_SHOWN_PROBLEMS]
            return cls(400, "; ".join(dict.fromkeys(map(_describe, problems))), param=_path(problems[0]) or None)
        return cls(400 if isinstance(error, ConfigError) else 500, str(error))

    @property
    def body(self) -> dict[str, Any]:
        """TensorRT-LLM's fields are at the top, and OpenAI's are the same ones under `error`."""
        kind = (
            _TYPES.get(self.status)
            or f"{HTTPStatus(self.status).phrase.title().replace(' ', '').removesuffix('Error')}Error"
        )
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"object": "error", **fields, "error": fields}

    def reply(self) -> AsciiJsonResponse:
        return AsciiJsonResponse(self.body, self.status, self.headers)


def _describe(problem: dict[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"The body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}"
    if isinstance(problem.get("input"), bytes):
        return "The body was not sent as JSON. Set the header Content-Type: application/json"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{path:.200}: {message:.300}" if (path := _path(problem)) else f"{message:.300}"


def _path(problem: dict[str, Any]) -> str:
    """Without the names of a union's members, which pydantic puts into a location."""
    parts = map(str, problem["loc"][1:])
    return ".".join(part for part in parts if "[" not in part and part != "str" and not part[:1].isupper())
