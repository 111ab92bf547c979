"""The listening socket, and uvicorn on it."""

import asyncio
import socket
import time
from types import FrameType

import uvicorn

from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError
from spec_exec.serve.errors import HttpError
from spec_exec.serve.routes import create_app
from spec_exec.serve.service import Service

_LAST_WORDS_SECONDS = 5  # for clients to read their 503


def bind(args: ServerArgs) -> socket.socket:
    """Comes before the model is loaded, so that a port in use is reported at once. It does not listen yet."""
    listener = None
    try:
        candidates = socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(candidates, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise ConfigError(
            f"Cannot listen on {args.host}:{args.port}: {error}. Choose another --host or --port."
        ) from None
    return listener


class DrainingServer(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no more connections, and lets the admitted requests finish.

    After `drain_timeout`, or on a second signal, those that are left get a 503.
    """

    def __init__(self, service: Service, log_level: str = "info") -> None:
        config = uvicorn.Config(
            create_app(service),
            log_level=log_level,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # above that of common clients and proxies, which then never reuse a closing one
            timeout_graceful_shutdown=service.args.drain_timeout + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._is_out_of_patience = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and not self._is_out_of_patience:
            self._is_out_of_patience = True
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        """The server ends with its ranks, so that their job can be restarted."""
        executor = self._service.executor
        has_lost_ranks = executor.args.tensor_parallel_size > 1 and executor.status().stopped_because is not None
        return has_lost_ranks or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = time.monotonic() + self._service.args.drain_timeout
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([draining], timeout=0.1))[0]:
            if self._is_out_of_patience or time.monotonic() > deadline:
                self._service.fail_all(HttpError(503, "The server is shutting down. Send the request again."))
