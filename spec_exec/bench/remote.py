"""The contender for any server that speaks the OpenAI API."""

import json
import re
import time
from contextlib import suppress
from typing import Any

import httpx

from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.workload import Item, Workload
from spec_exec.errors import ConfigError

_REQUEST_TIMEOUT = httpx.Timeout(3600, connect=10)  # a long queue on a CPU is silent for minutes
_LOOKUP_TIMEOUT_SECONDS = 10  # for the model's name and the server's version
_MAX_ERROR_CHARACTERS = 200
# The routes at which servers give their version, and its key in the answer.
_VERSION_KEYS = {
    "version": "version",
    "props": "build_info",  # llama.cpp
}


class RemoteContender(Contender):
    """A server that speaks the OpenAI API.

    Unless it is told to send more, it sends only OpenAI's own fields, and `ignore_eos` where a length is exact.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        extra_body: dict[str, Any] | None = None,
        sends_salt: bool = False,
    ) -> None:
        self.name = name
        self._root_url = url.rstrip("/").removesuffix("/v1")
        self._shown_url = re.sub(r"//[^/]*@", "//", self._root_url)  # without a user name or password
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._extra_body = extra_body or {}
        self._sends_salt = sends_salt
        self._client: httpx.AsyncClient | None = None  # lives for one turn

        # Even if the model is named, this shows early that the server can be reached and accepts the key.
        listed_model = self._fetch_model_name(is_needed=model is None)
        self._model = model or listed_model
        self.facts = {
            "url": self._shown_url,
            "model": self._model,
            "version": self._fetch_version(),
            "with": extra_body,
        }

    async def ask(self, item: Item, workload: Workload, salt: str) -> Reply:
        if self._client is None:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            self._client = httpx.AsyncClient(headers=self._headers, timeout=_REQUEST_TIMEOUT, limits=limits)
        route = "chat/completions" if item.is_chat else "completions"
        url = f"{self._root_url}/v1/{route}"
        body = json.dumps(self._request_body(item, workload, salt))
        headers = {"Content-Type": "application/json"}

        reply = Reply(sent_at=time.perf_counter())
        try:
            async with self._client.stream("POST", url, content=body, headers=headers) as response:
                if response.is_error:
                    await response.aread()
                    message = response.text[:_MAX_ERROR_CHARACTERS]
                    return Reply(reply.sent_at, error=f"HTTP {response.status_code}: {message}")
                await _read_stream(reply, response)
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            # The connection broke, or a chunk held an error or was malformed.
            reply.error = f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARACTERS]

        if reply.error is None and not (reply.finish_reason and reply.output_tokens):
            reply.error = "The stream ended without a finish_reason, or without usage"
        return reply

    async def close(self) -> None:
        client = self._client
        self._client = None
        if client is not None:
            await client.aclose()

    def _request_body(self, item: Item, workload: Workload, salt: str) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._model}
        if item.is_chat:
            body["messages"] = [{"role": "user", "content": item.prompt}]
        else:
            body["prompt"] = item.prompt
        body.update(
            max_tokens=item.max_tokens,
            temperature=workload.temperature,
            seed=item.seed,
            stream=True,
            stream_options={"include_usage": True},
        )

        # Not every server knows these fields, so each is sent only where it is needed.
        if item.ignore_eos:
            body["ignore_eos"] = True
        if item.is_chat and workload.template_kwargs:
            body["chat_template_kwargs"] = workload.template_kwargs
        if self._sends_salt:
            body["cache_salt"] = salt
        return body | workload.extra_fields | self._extra_body

    def _fetch_model_name(self, is_needed: bool) -> str | None:
        """Returns the first model that the server lists. If it lists none, that is an error only if one `is_needed`."""
        shown_url = f"{self._shown_url}/v1/models"
        try:
            response = self._get("v1/models")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConfigError(f"Cannot reach {shown_url}: {error}. Start the server, or correct --url.") from None
        if response.status_code in (401, 403):
            raise ConfigError(f"{shown_url} answers {response.status_code}. Give the right --api-key.")

        with suppress(ValueError, LookupError, TypeError):
            return str(response.json()["data"][0]["id"])
        if is_needed:
            raise ConfigError(
                f"{shown_url} names no model (HTTP {response.status_code}). Check --url, or give --served-model-name."
            )
        return None

    def _fetch_version(self) -> str | None:
        """Returns the server's version, or `None` if it gives none at a known route."""
        for route, key in _VERSION_KEYS.items():
            with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                return str(self._get(route).json()[key])
        return None

    def _get(self, route: str) -> httpx.Response:
        return httpx.get(f"{self._root_url}/{route}", headers=self._headers, timeout=_LOOKUP_TIMEOUT_SECONDS)


async def _read_stream(reply: Reply, response: httpx.Response) -> None:
    """Adds every server-sent event of `response` to `reply`."""
    partial_line = b""
    # Lines are split as bytes, since text lines would also end at a U+2028 inside a JSON string.
    async for data in response.aiter_bytes():
        *lines, partial_line = (partial_line + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line.removeprefix(b"data:")
            if payload.strip() != b"[DONE]":
                _read_chunk(reply, json.loads(payload))


def _read_chunk(reply: Reply, chunk: dict[str, Any]) -> None:
    """Adds one chunk of a streamed completion to `reply`, or raises `ValueError` if it reports an error."""
    error = chunk.get("error")
    if error:
        message = error.get("message", error) if isinstance(error, dict) else error
        raise ValueError(message)

    for choice in chunk.get("choices") or ():
        _read_choice(reply, choice)

    usage = chunk.get("usage")
    if usage:
        reply.prompt_tokens = int(usage["prompt_tokens"])
        reply.output_tokens = int(usage["completion_tokens"])
        details = usage.get("prompt_tokens_details") or {}
        reply.cached_tokens = details.get("cached_tokens")

    # llama.cpp counts its drafts here.
    timings = chunk.get("timings") or {}
    if "draft_n" in timings:
        reply.drafted = int(timings["draft_n"])
        reply.accepted = int(timings["draft_n_accepted"])


def _read_choice(reply: Reply, choice: dict[str, Any]) -> None:
    # A completion has `text`, and a chat completion has a `delta`.
    delta = choice.get("delta") or {}
    thought = delta.get("reasoning_content") or delta.get("reasoning")  # servers use either name, or both
    parts = [choice.get("text"), thought, delta.get("content")]
    text = "".join(part for part in parts if isinstance(part, str))
    finish_reason = choice.get("finish_reason")
    if text or finish_reason or delta.get("tool_calls"):
        reply.note_token(time.perf_counter())
    reply.text += text
    if finish_reason:
        reply.finish_reason = finish_reason

    # `spec-exec serve` counts its drafts here.
    stats = choice.get("speculative_decoding")
    if stats:
        reply.drafted = stats.get("total_draft_tokens")
        reply.accepted = stats.get("total_accepted_draft_tokens")
        reply.histogram = [int(steps) for steps in stats.get("acceptance_histogram") or ()]
        reply.draftless_steps = dict(stats.get("draftless_steps") or {})
