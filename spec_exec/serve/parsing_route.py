"""A kind of route that parses and validates a large body on a worker thread, and not on the event loop."""

import json
import math
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, get_type_hints

from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from spec_exec.serve.errors import HttpError
from spec_exec.serve.exchange import Exchange
from spec_exec.serve.service import Service

_MAX_LISTED_PROBLEMS = 2000


class ParsingRoute(APIRoute):
    """A route that hands FastAPI its `body` parameter ready made. FastAPI does not validate an instance again."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        body_class = get_type_hints(self.endpoint).get("body")
        if body_class is None:
            return handle

        async def parse_and_handle(request: Request) -> Response:
            if "json" not in request.headers.get("content-type", "json").lower():
                return await handle(request)  # which refuses it
            service: Service = request.app.state.service
            exchange = Exchange.of(request.scope)
            parsed = _ParsedRequest(request.scope, request.receive)
            parse = partial(_parse, await parsed.body(), body_class)
            parsed.model = await service.run_on_worker(exchange, parse) if exchange.has_large_body else parse()
            return await handle(parsed)

        return parse_and_handle


class _ParsedRequest(Request):
    """A request whose JSON is the validated body."""

    model: BaseModel

    async def json(self) -> BaseModel:
        return self.model


def _parse(body: bytes, body_class: type[BaseModel]) -> BaseModel:
    try:
        content = json.loads(body.decode("utf-8-sig"), parse_float=_finite_float, parse_constant=_finite_float)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}", reason="invalid_json") from None
    try:
        return body_class.model_validate(content)
    except ValidationError as error:
        if error.error_count() > _MAX_LISTED_PROBLEMS:  # listing them would take gigabytes
            raise HttpError(400, "The body has thousands of wrong values. See /openapi.json for their types.") from None
        problems = error.errors(include_url=False)
        raise RequestValidationError([problem | {"loc": ("body", *problem["loc"])} for problem in problems]) from None


def _finite_float(text: str) -> float:
    """Parses a number. Python also reads NaN and infinities, which JSON lacks, and which no reply could repeat."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text:.20} is not a finite number")
    return number
