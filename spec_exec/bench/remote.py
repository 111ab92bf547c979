"""Any server that speaks the OpenAI API."""

import json
import re
import time
from contextlib import suppress
from typing import Any

import httpx

from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.workload import Item, Workload
from spec_exec.errors import ConfigError

_TIMEOUT = httpx.Timeout(3600, connect=10)  # a long queue on a CPU is silent for minutes
_SHOWN_CHARACTERS = 200


class Remote(Contender):
    """Sends only OpenAI's own fields, and `ignore_eos` where a length is exact, unless told to send more."""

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
        self._root = url.rstrip("/").removesuffix("/v1")
        self._shown = re.sub(r"//[^/]*@", "//", self._root)  # without a password
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._extra_body = extra_body or {}
        self._sends_salt = sends_salt
        self._client: httpx.AsyncClient | None = None
        served = self._served_model(is_needed=model is None)
        self._model = model or served
        self.facts = {"url": self._shown, "model": self._model, "version": self._version(), "with": extra_body}

    async def ask(self, item: Item, workload: Workload, salt: str) -> Reply:
        if self._client is None:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            self._client = httpx.AsyncClient(headers=self._headers, timeout=_TIMEOUT, limits=limits)
        route = "chat/completions" if item.is_chat else "completions"
        body = json.dumps(self._body(item, workload, salt))
        reply = Reply(time.perf_counter())
        try:
            async with self._client.stream(
                "POST", f"{self._root}/v1/{route}", content=body, headers={"Content-Type": "application/json"}
            ) as response:
                if response.is_error:
                    await response.aread()
                    return Reply(reply.sent, error=f"HTTP {response.status_code}: {response.text[:_SHOWN_CHARACTERS]}")
                pending = b""
                async for data in response.aiter_bytes():  # not by text lines, which would also end at U+2028
                    *lines, pending = (pending + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                            _read_chunk(reply, json.loads(line[5:]))
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            reply.error = f"{type(error).__name__}: {error}"[:_SHOWN_CHARACTERS]
        if reply.error is None and not (reply.finish_reason and reply.output_tokens):
            reply.error = "The stream ended without a finish_reason, or without usage"
        return reply

    async def close(self) -> None:
        if (client := self._client) is not None:
            self._client = None
            await client.aclose()

    def _body(self, item: Item, workload: Workload, salt: str) -> dict[str, Any]:
        optional = {
            "ignore_eos": item.ignore_eos,
            "chat_template_kwargs": item.is_chat and workload.template_kwargs,
            "cache_salt": self._sends_salt and salt,
        }
        return {
            "model": self._model,
            **({"messages": [{"role": "user", "content": item.prompt}]} if item.is_chat else {"prompt": item.prompt}),
            "max_tokens": item.max_tokens,
            "temperature": workload.temperature,
            "seed": item.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **{key: value for key, value in optional.items() if value},
            **workload.extra_fields,
            **self._extra_body,
        }

    def _served_model(self, is_needed: bool) -> str | None:
        url = f"{self._shown}/v1/models"
        try:
            response = httpx.get(f"{self._root}/v1/models", headers=self._headers, timeout=10)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConfigError(f"Cannot reach {url}: {error}. Start the server, or correct --url.") from None
        if response.status_code in (401, 403):
            raise ConfigError(f"{url} answers {response.status_code}. Give the right --api-key.")
        with suppress(ValueError, LookupError, TypeError):
            return str(response.json()["data"][0]["id"])
        if is_needed:
            raise ConfigError(
                f"{url} names no model (HTTP {response.status_code}). Check --url, or give --served-model-name."
            )
        return None

    def _version(self) -> str | None:
        for route, key in ("version", "version"), ("props", "build_info"):  # the second is llama.cpp's
            with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                return str(httpx.get(f"{self._root}/{route}", headers=self._headers, timeout=10).json()[key])
        return None


def _read_chunk(reply: Reply, chunk: dict[str, Any]) -> None:
    if error := chunk.get("error"):
        raise ValueError(error.get("message", error) if isinstance(error, dict) else error)
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        text = "".join(part or "" for part in (choice.get("text"), *map(delta.get, ("reasoning_content", "content"))))
        if text or choice.get("finish_reason"):
            reply.note_token(time.perf_counter())
        reply.text, reply.finish_reason = reply.text + text, choice.get("finish_reason") or reply.finish_reason
        if stats := choice.get("speculative_decoding"):
            reply.drafted = stats.get("total_draft_tokens")
            reply.accepted = stats.get("total_accepted_draft_tokens")
            reply.histogram = [int(steps) for steps in stats.get("acceptance_histogram") or ()]
            reply.draftless_steps = dict(stats.get("draftless_steps") or {})
    if usage := chunk.get("usage"):
        reply.prompt_tokens = int(usage["prompt_tokens"])
        reply.output_tokens = int(usage["completion_tokens"])
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if "draft_n" in (timings := chunk.get("timings") or {}):  # llama.cpp's
        reply.drafted = int(timings["draft_n"])
        reply.accepted = int(timings["draft_n_accepted"])
