"""The routes."""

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
from spec_exec.serve.errors import AsciiJsonResponse, HttpError
from spec_exec.serve.middleware import GuardMiddleware
from spec_exec.serve.protocol import ChatRequest, CompletionRequest
from spec_exec.serve.service import Service


def create_app(service: Service) -> FastAPI:
    executor = service.executor
    created = int(time.time())
    errors = {"description": "`message`, `type`, `param` and `code`, at the top and again under `error`"}
    app = FastAPI(
        title="spec_exec", version=spec_exec.__version__, docs_url=None, redoc_url=None, responses={"4XX": errors}
    )
    app.add_middleware(GuardMiddleware, args=service.args)

    async def on_error(_: Request, error: Exception) -> Response:
        return HttpError.of(error).reply()

    for kind in (SpecExecError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        return await CompletionHandler(service, body).run(request)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        return await ChatHandler(service, body).run(request)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": service.model_name, "object": "model", "created": created, "owned_by": "tensorrt_llm"}
        return AsciiJsonResponse({"object": "list", "data": [card | {"max_model_len": executor.args.max_seq_len}]})

    @app.get("/health")
    async def health() -> Response:
        service.check_alive()
        return Response()

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """Generates one token. It is never turned away, and has the highest priority."""
        priority = 1.0 if executor.args.scheduler_config.waiting_queue_policy == "priority" else DEFAULT_PRIORITY
        probe = ExecutorRequest([0], SamplingParams(max_tokens=1, temperature=0), priority=priority)
        try:
            await (await service.start(1, lambda: [probe], request, is_probe=True)).finals()
        except SpecExecError as error:
            return PlainTextResponse(f"Generation failed: {error}", 500)
        return PlainTextResponse("Generation works.")

    @app.get("/version")
    async def version() -> Response:
        return AsciiJsonResponse({"version": spec_exec.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        """The step records since the last call. Needs `enable_iter_perf_stats`."""
        return AsciiJsonResponse(executor.get_latest_iteration_stats() if executor.args.enable_iter_perf_stats else [])

    @app.get("/perf_metrics")
    async def perf_metrics() -> Response:
        """Requests that finished since the last call. Needs `return_perf_metrics` and `perf_metrics_max_requests`."""
        return AsciiJsonResponse(service.metrics.take_records())

    @app.get("/prometheus/metrics")
    async def prometheus_metrics() -> Response:
        return Response(service.metrics.prometheus_text(), media_type=CONTENT_TYPE_LATEST)

    return app
