"""The HTTP routes. The two that generate text pass their body to a handler; the others answer here."""

import asyncio
import time

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

import spec_exec
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import SpecExecError
from spec_exec.executor import ExecutorRequest
from spec_exec.executor.messages import DEFAULT_PRIORITY
from spec_exec.serve.chat_handler import ChatHandler
from spec_exec.serve.completion_handler import CompletionHandler
from spec_exec.serve.encoding import AsciiJsonResponse
from spec_exec.serve.errors import HttpError
from spec_exec.serve.middleware import GuardMiddleware
from spec_exec.serve.protocol import ChatRequest, CompletionRequest
from spec_exec.serve.service import Service

_HIGHEST_PRIORITY = 1.0
_ERROR_DESCRIPTION = "`message`, `type`, `param` and `code`, at the top and again under `error`"


def create_app(service: Service) -> FastAPI:
    """Returns the ASGI application. Every route runs on the event loop, and its docstring appears in /openapi.json."""
    executor = service.executor
    created = int(time.time())

    app = FastAPI(
        title="spec_exec",
        version=spec_exec.__version__,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"description": _ERROR_DESCRIPTION}},
    )
    app.add_middleware(GuardMiddleware, args=service.args)
    for error_class in (SpecExecError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_class, _error_response)

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        """Continues one prompt or several, in a whole reply or as server-sent events."""
        return await CompletionHandler(service, body).handle(request)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        """Answers a conversation, in a whole reply or as server-sent events."""
        return await ChatHandler(service, body).handle(request)

    @app.get("/v1/models")
    async def models() -> Response:
        """Lists the one model that is served."""
        model = {
            "id": service.model_name,
            "object": "model",
            "created": created,
            "owned_by": "tensorrt_llm",
            "max_model_len": executor.args.max_seq_len,
        }
        return AsciiJsonResponse({"object": "list", "data": [model]})

    @app.get("/health")
    async def health() -> Response:
        """Returns 200, or 503 once the executor has stopped."""
        service.check_alive()
        return Response()

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """Generates one token. It is never turned away, and has the highest priority."""
        try:
            await _generate_one_token(service, request)
        except SpecExecError as error:
            return PlainTextResponse(f"Generation failed: {error}", status_code=500)
        return PlainTextResponse("Generation works.")

    @app.get("/version")
    async def version() -> Response:
        return AsciiJsonResponse({"version": spec_exec.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        """Returns one record for each step since the last call. It needs `enable_iter_perf_stats`."""
        if not executor.args.enable_iter_perf_stats:
            return AsciiJsonResponse([])
        return AsciiJsonResponse(executor.get_latest_iteration_stats())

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

    return app


async def _error_response(_: Request, error: Exception) -> Response:
    return HttpError.from_exception(error).to_response()


async def _generate_one_token(service: Service, http_request: Request) -> None:
    """Takes the smallest possible request along the path of `GenerationHandler.handle`, and raises if it fails."""
    executor = service.executor
    has_priorities = executor.args.scheduler_config.waiting_queue_policy == "priority"
    probe = ExecutorRequest(
        prompt_token_ids=[0],
        sampling_params=SamplingParams(max_tokens=1, temperature=0),
        priority=_HIGHEST_PRIORITY if has_priorities else DEFAULT_PRIORITY,
    )
    with service.admit(num_sequences=1, is_health_probe=True) as responses:
        request_ids = await asyncio.to_thread(executor.enqueue_requests, [probe], responses.listeners())
    responses.cancel_when_abandoned(request_ids, http_request.receive)
    await responses.final_responses()
