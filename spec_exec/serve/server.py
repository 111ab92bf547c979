"""The listening socket, and uvicorn on it."""

import socket

import uvicorn

from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError
from spec_exec.serve.app import create_app
from spec_exec.serve.service import Service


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


def create_server(service: Service, log_level: str = "info") -> uvicorn.Server:
    """On SIGTERM or Ctrl-C it takes no more connections, and lets the admitted requests finish."""
    config = uvicorn.Config(
        create_app(service),
        log_level=log_level,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # above that of common clients and proxies, which then never reuse a closing connection
        timeout_graceful_shutdown=service.args.drain_timeout,
    )
    return uvicorn.Server(config)
