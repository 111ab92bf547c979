"""`Exchange`: what is known about one HTTP request, from its first byte to the end of its reply."""

import asyncio
import time
from dataclasses import dataclass, field

from starlette.types import Scope

from spec_exec.executor import ExecutorResponse
from spec_exec.serve.errors import HttpError

_MAX_SMALL_BODY_BYTES = 64 << 10


@dataclass
class Exchange:
    """One HTTP request and its reply. Each stage adds what it learns, and the request log reports it at the end."""

    id: str
    started_at: float = field(default_factory=time.monotonic)
    body_bytes: int = 0
    client_left: asyncio.Event = field(default_factory=asyncio.Event)
    num_prompt_tokens: int = 0  # a prompt counts once, however many samples it has
    latest_responses: dict[int, ExecutorResponse] = field(default_factory=dict)  # by sequence index
    error: HttpError | None = None  # that the client was told, as a status or as a stream's last event

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        """Returns the exchange that `RequestLogMiddleware` has put into a request's ASGI scope."""
        exchange: Exchange = scope["state"]["exchange"]
        return exchange

    @property
    def has_large_body(self) -> bool:
        return self.body_bytes > _MAX_SMALL_BODY_BYTES

    @property
    def id_headers(self) -> dict[str, str]:
        """The reply's headers that hold the id. OpenAI's clients read the first, and Anthropic's the second."""
        return {"X-Request-Id": self.id, "Request-Id": self.id}

    def check_client(self) -> None:
        """Raises `HttpError` if the client has left, so that no more is done for it. Any thread may call this."""
        if self.client_left.is_set():
            raise HttpError(400, "The connection closed before the reply began.", reason="client_left")

    def fail(self, error: Exception) -> HttpError:
        """Records the error that ends the exchange, and returns it as the client is to see it."""
        self.error = HttpError.from_exception(error)
        return self.error
