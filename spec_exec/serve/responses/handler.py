"""The handler of `POST /v1/responses`, which shows the parts of a reply as output items."""

import itertools
import time
import uuid

from spec_exec.chat.conversation import Conversation
from spec_exec.chat.reply_parser import Part
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.encoding import Json, named_event
from spec_exec.serve.errors import HttpError
from spec_exec.serve.handler import speculation_fields
from spec_exec.serve.parts_handler import PartsHandler
from spec_exec.serve.responses import items
from spec_exec.serve.responses.protocol import ResponsesRequest
from spec_exec.serve.responses.store import ResponseStore
from spec_exec.serve.service import Service

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED_FIELDS = {
    "model",
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "temperature",
    "top_p",
    "metadata",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "store",
    "background",
}


class ResponsesHandler(PartsHandler[ResponsesRequest]):
    """The handler of one request on OpenAI's Responses API."""

    def __init__(self, service: Service, body: ResponsesRequest, store: ResponseStore) -> None:
        super().__init__(service, body)
        self._store = store
        self._key = uuid.uuid4().hex
        self._created = int(time.time())
        self._event_numbers = itertools.count()
        self._output: list[Json] = []  # the items that have been closed

        self._input_items = store.items_through(body.previous_response_id) if body.previous_response_id else []
        given = [items.MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        referred_ids = [item.id for item in given if isinstance(item, items.ItemReference)]
        if len(set(referred_ids)) < len(referred_ids):  # a small body could otherwise stand for gigabytes
            raise HttpError(400, "input: refers to a stored item twice. Refer to each once.", param="input")
        self._input_items += [store.item(item.id) if isinstance(item, items.ItemReference) else item for item in given]

    def conversation(self) -> Conversation:
        return self.body.conversation(items.translate(self._input_items))

    def finish(self, final: ExecutorResponse) -> Json:
        is_complete = final.finish_reason == "stop"
        num_input_tokens = len(self.prompt_token_ids[0])
        reply = self._response("completed" if is_complete else "incomplete") | {
            "incomplete_details": None if is_complete else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": num_input_tokens,
                "input_tokens_details": {"cached_tokens": final.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": final.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reader.num_reasoning_tokens},
                "total_tokens": num_input_tokens + final.num_output_tokens,
            },
            "speculative_decoding": speculation_fields(final.speculative_decoding),
        }
        reply["store"] = self.body.store and self._store.add(reply, self._input_items)
        return reply

    def opening_events(self, first: ExecutorResponse) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]

    def part_opening_events(self, part: Part) -> list[Json]:
        item = self._item(part, "in_progress")
        if part.kind == "call":
            return [_item_event("added", part, item)]
        return [
            _item_event("added", part, item | {"content": []}),
            self._content_event("content_part.added", part, part=_content(part)),
        ]

    def part_delta_event(self, part: Part, text: str) -> Json:
        return self._content_event(f"{_EVENT_NAMES[part.kind]}.delta", part, delta=text)

    def part_closing_events(self, part: Part, *, is_cut_short: bool) -> list[Json]:
        item = self._item(part, "incomplete" if is_cut_short else "completed")
        self._output.append(item)
        done = f"{_EVENT_NAMES[part.kind]}.done"
        if part.kind == "call":
            events = [self._content_event(done, part, name=part.name, arguments=part.text)]
        else:
            events = [
                self._content_event(done, part, text=part.text),
                self._content_event("content_part.done", part, part=_content(part)),
            ]
        return [*events, _item_event("done", part, item)]

    def closing_events(self, reply: Json) -> list[Json]:
        return [{"type": f"response.{reply['status']}", "response": reply}]

    def error_event(self, error: HttpError) -> Json:
        response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return {"type": "response.failed", "response": response}

    def encode_event(self, event: Json) -> str:
        return named_event(event | {"sequence_number": next(self._event_numbers)})

    def _response(self, status: str) -> Json:
        """Returns the response as it stands, without its usage."""
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "truncation": "disabled",
            **self.body.model_dump(include=_ECHOED_FIELDS, by_alias=True),
        }

    def _item(self, part: Part, status: str) -> Json:
        item: Json = {"id": self._item_id(part), "status": status}
        if part.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_content(part)]}
        call_id = f"call_{self._key[:24]}{part.index}"
        return item | {"type": "function_call", "call_id": call_id, "name": part.name, "arguments": part.text}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._key}_{part.index}"

    def _content_event(self, name: str, part: Part, /, **fields: object) -> Json:
        """Returns an event about the text of an item. An item has only one content, and a call has none."""
        event: Json = {"type": f"response.{name}", "item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "call":
            event["content_index"] = 0
        if name.startswith("output_text"):
            event["logprobs"] = []
        return event | fields


def _content(part: Part) -> Json:
    if part.kind == "thought":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _item_event(name: str, part: Part, item: Json) -> Json:
    return {"type": f"response.output_item.{name}", "output_index": part.index, "item": item}
