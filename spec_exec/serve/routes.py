"""The HTTP routes. Those that generate text pass their body to a handler; the others answer here."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response

import spec_exec
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import SpecExecError
from spec_exec.executor import ExecutorRequest
from spec_exec.executor.messages import DEFAULT_PRIORITY
from spec_exec.serve import tokenizing
from spec_exec.serve.chat_completions.handler import ChatHandler
from spec_exec.serve.chat_completions.protocol import ChatRequest
from spec_exec.serve.completion_handler import CompletionHandler
from spec_exec.serve.encoding import AsciiJsonResponse, Json
from spec_exec.serve.errors import HttpError
from spec_exec.serve.exchange import Exchange
from spec_exec.serve.live_stats import live_stats
from spec_exec.serve.messages.handler import MessagesHandler
from spec_exec.serve.messages.protocol import MessagesPrompt, MessagesRequest
from spec_exec.serve.middleware import GuardMiddleware
from spec_exec.serve.page import add_page_routes
from spec_exec.serve.parsing_route import ParsingRoute
from spec_exec.serve.protocol import CompletionRequest
from spec_exec.serve.request_log import RequestLogMiddleware
from spec_exec.serve.responses.handler import ResponsesHandler
from spec_exec.serve.responses.protocol import ResponsesRequest
from spec_exec.serve.responses.store import ResponseStore
from spec_exec.serve.service import Service

BodyT = TypeVar("BodyT")

_HIGHEST_PRIORITY = 1.0
_ERROR_DESCRIPTION = "`message`, `type`, `param` and `code`, at the top and again under `error`"


def create_app(service: Service) -> FastAPI:
    """Returns the ASGI application. Every route runs on the event loop, and its docstring appears in /openapi.json."""
    app = FastAPI(
        title="spec_exec",
        version=spec_exec.__version__,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"description": _ERROR_DESCRIPTION}},
    )
    app.state.service = service
    app.router.route_class = ParsingRoute

    # Each middleware wraps those that were added before it.
    app.add_middleware(GuardMiddleware, service=service)
    if service.args.allowed_origins:  # outside the guard, since a browser asks for leave without the API key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.args.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
        )
    app.add_middleware(RequestLogMiddleware, service=service)
    for error_class in (SpecExecError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_class, _error_response)

    _add_generating_routes(app, service)
    _add_model_routes(app, service)
    _add_operating_routes(app, service)
    add_page_routes(app)
    return app


def _add_generating_routes(app: FastAPI, service: Service) -> None:
    store = ResponseStore(service.args.max_stored_bytes)

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        """Continues one prompt or several, in a whole reply or as server-sent events."""
        return await CompletionHandler(service, body).handle(Exchange.of(request.scope))

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        """Answers a conversation, in a whole reply or as server-sent events."""
        return await ChatHandler(service, body).handle(Exchange.of(request.scope))

    @app.post("/v1/messages")
    async def messages(body: MessagesRequest, request: Request) -> Response:
        """Answers a conversation on Anthropic's Messages API."""
        return await MessagesHandler(service, body).handle(Exchange.of(request.scope))

    @app.post("/v1/responses")
    async def responses(body: ResponsesRequest, request: Request) -> Response:
        """Answers a conversation on OpenAI's Responses API."""
        return await ResponsesHandler(service, body, store).handle(Exchange.of(request.scope))

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, stream: bool = False) -> Response:
        """Returns a stored response. Its events are not kept, so `stream` must be false."""
        if stream:  # a client would find no event in the JSON, and take the response for an empty one
            raise HttpError(400, "stream: a stored response can only be read whole; remove it.", param="stream")
        return AsciiJsonResponse(store.reply(response_id))

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        """Forgets a stored response."""
        store.delete(response_id)
        return AsciiJsonResponse({"id": response_id, "object": "response", "deleted": True})


def _add_model_routes(app: FastAPI, service: Service) -> None:
    model = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tensorrt_llm",
        "max_model_len": service.executor.args.max_seq_len,
    }

    async def answer_on_worker(answer: Callable[[Service, BodyT], Json], body: BodyT, request: Request) -> Response:
        return await service.run_on_worker(Exchange.of(request.scope), lambda: AsciiJsonResponse(answer(service, body)))

    @app.get("/v1/models")
    async def models() -> Response:
        """Lists the one model that is served."""
        return AsciiJsonResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{model_id:path}")
    async def get_model(model_id: str) -> Response:
        """Describes the model that is served."""
        if model_id != service.model_name:
            message = f"There is no model {model_id!r:.80}. This server has {service.model_name!r}."
            raise HttpError(404, message, code="model_not_found")
        return AsciiJsonResponse(model)

    @app.post("/tokenize")
    async def tokenize(body: tokenizing.TokenizeRequest, request: Request) -> Response:
        """Returns the token ids of a text, or of the prompt that a chat request would have."""
        return await answer_on_worker(tokenizing.tokenize, body, request)

    @app.post("/detokenize")
    async def detokenize(body: tokenizing.DetokenizeRequest, request: Request) -> Response:
        """Returns the text of token ids."""
        return await answer_on_worker(tokenizing.detokenize, body, request)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesPrompt, request: Request) -> Response:
        """Returns the length of the prompt that a request to `/v1/messages` would have."""
        return await answer_on_worker(tokenizing.count_tokens, body, request)


def _add_operating_routes(app: FastAPI, service: Service) -> None:
    executor = service.executor

    @app.head("/health")
    @app.get("/health")
    async def health() -> Response:
        """Returns 200, or 503 once the executor has stopped."""
        service.check_alive()
        return Response()

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """Generates one token. It is never turned away, and has the highest priority."""
        exchange = Exchange.of(request.scope)
        try:
            await _generate_one_token(service, exchange)
        except SpecExecError as error:
            exchange.fail(error)
            return PlainTextResponse(f"Generation failed: {error}", status_code=500)
        return PlainTextResponse("Generation works.")

    @app.get("/version")
    async def version() -> Response:
        return AsciiJsonResponse({"version": spec_exec.__version__})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """Returns one record for each step since the last call. It needs `enable_iter_perf_stats`.

        A Prometheus scraper is known by its `Accept` header, and gets the reply of `/prometheus/metrics`.
        """
        if _is_scraper(request.headers.get("accept", "")):
            return await prometheus_metrics()
        if not executor.args.enable_iter_perf_stats:
            return AsciiJsonResponse([])
        return AsciiJsonResponse(executor.get_latest_iteration_stats())

    @app.get("/stats")
    async def stats() -> Response:
        """Returns the load, and totals that grow at every step. The live page plots them."""
        return AsciiJsonResponse(live_stats(service))

    @app.get("/perf_metrics")
    async def perf_metrics() -> Response:
        """Returns one record for each request that has finished since the last call.

        It needs `return_perf_metrics` and `perf_metrics_max_requests`.
        """
        return AsciiJsonResponse(service.metrics.take_records())

    @app.get("/prometheus/metrics")
    async def prometheus_metrics() -> Response:
        """Returns the metrics in Prometheus's text format."""
        return Response(service.metrics.prometheus_text(), media_type=CONTENT_TYPE_LATEST)


def _is_scraper(accept: str) -> bool:
    """Returns whether an `Accept` header names one of Prometheus's formats, and does not name JSON."""
    return ("openmetrics-text" in accept or "text/plain" in accept) and "application/json" not in accept


async def _error_response(request: Request, error: Exception) -> Response:
    exchange = Exchange.of(request.scope)
    response = exchange.fail(error).to_response(request.scope["path"])
    response.headers.update(exchange.id_headers)  # the reply to an unforeseen error passes through no middleware
    return response


async def _generate_one_token(service: Service, exchange: Exchange) -> None:
    """Takes the smallest possible request along the path of `GenerationHandler.handle`, and raises if it fails."""
    executor = service.executor
    has_priorities = executor.args.scheduler_config.waiting_queue_policy == "priority"
    probe = ExecutorRequest(
        prompt_token_ids=[0],
        sampling_params=SamplingParams(max_tokens=1, temperature=0),
        priority=_HIGHEST_PRIORITY if has_priorities else DEFAULT_PRIORITY,
    )
    with service.admit(exchange, num_sequences=1, is_health_probe=True) as responses:
        request_ids = await asyncio.to_thread(executor.enqueue_requests, [probe], responses.listeners())
    responses.cancel_when_abandoned(request_ids)
    await responses.final_responses()
