"""The listening socket, and the uvicorn server on it, which drains its requests before it exits."""

import asyncio
import socket
import time
from types import FrameType

import uvicorn

from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError
from spec_exec.serve.routes import create_app
from spec_exec.serve.service import Service

_KEEP_ALIVE_SECONDS = 75  # above that of common clients and proxies, which then never reuse a closing connection
_DRAIN_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # after a drain has run out, for clients to read their 503


def bind(args: ServerArgs) -> socket.socket:
    """Returns a socket that is bound to the host and the port, but does not listen yet.

    It is called before the model is loaded, so that a port in use is reported at once.
    """
    listener = None
    try:
        candidates = socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        ipv4_candidates = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
        preferred = ipv4_candidates or candidates
        family, socket_type, protocol, _, address = preferred[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise _cannot_listen(args, error) from None
    return listener


def listen(listener: socket.socket, args: ServerArgs) -> None:
    """Starts to take connections on a bound socket. Another server that was loading too may have the port by now."""
    try:
        listener.listen()
    except OSError as error:
        raise _cannot_listen(args, error) from None


def _cannot_listen(args: ServerArgs, error: Exception) -> ConfigError:
    return ConfigError(f"Cannot listen on {args.host}:{args.port}: {error}. Choose another --host or --port.")


class DrainingServer(uvicorn.Server):
    """A uvicorn server that, on SIGTERM or Ctrl-C, takes no more connections and lets the admitted requests finish.

    After `drain_timeout`, or on a second signal, those that are left get a 503. A body that is still arriving has not
    been admitted, and gets its 503 at once.
    """

    def __init__(self, service: Service, log_level: str = "info") -> None:
        config = uvicorn.Config(
            create_app(service),
            log_level=log_level,
            access_log=False,  # request_log.py has a line for each request
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=service.args.drain_timeout + _GRACE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._got_second_signal = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Handles a signal. The second one ends the drain; all others go to uvicorn, where the first starts it."""
        if self.should_exit and not self._got_second_signal:
            self._got_second_signal = True
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        """Returns whether the server should exit. It ends with its ranks, so that their job can be restarted."""
        executor = self._service.executor
        has_ranks = executor.args.tensor_parallel_size > 1
        if has_ranks and executor.status().stopped_because is not None:
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits for uvicorn to drain, and fails the remaining requests once their time is up."""
        deadline = time.monotonic() + self._service.args.drain_timeout
        drain = asyncio.create_task(super().shutdown(sockets))
        while True:
            await asyncio.wait([drain], timeout=_DRAIN_POLL_SECONDS)
            if drain.done():
                return
            self._service.stop_receiving()
            if self._got_second_signal or time.monotonic() > deadline:
                self._service.refuse_all()
