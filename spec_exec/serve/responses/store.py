"""The responses that are kept in memory, so that a later request can go on from one."""

from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache
from pydantic import TypeAdapter

from spec_exec.serve.encoding import Json, to_json
from spec_exec.serve.errors import HttpError
from spec_exec.serve.responses.items import FullItem

_FULL_ITEMS = TypeAdapter(list[FullItem])
_REMEDY = "Send the whole conversation as input, or raise --max_stored_bytes."


class _Entry(NamedTuple):
    reply: Json
    input_items: Sequence[FullItem]  # those of the earlier responses too, so that it outlives them
    num_bytes: int


class ResponseStore:
    """The most recently used responses, up to a total size in JSON. Only the event loop uses it.

    A response's id is `resp_KEY`, and those of its output items are `KIND_KEY_INDEX`.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries = LRUCache[str, _Entry](max_bytes, getsizeof=lambda entry: entry.num_bytes)

    def add(self, reply: Json, input_items: list[FullItem]) -> bool:
        """Stores a response, and returns whether there was room for it."""
        num_bytes = len(to_json([reply, _FULL_ITEMS.dump_python(input_items, exclude_none=True)]))
        if num_bytes > self._entries.maxsize:
            return False
        self._entries[reply["id"]] = _Entry(reply, input_items, num_bytes)
        return True

    def reply(self, response_id: str) -> Json:
        if response_id not in self._entries:
            raise HttpError(404, f"Response with id {response_id!r:.80} not found.")
        return self._entries[response_id].reply

    def delete(self, response_id: str) -> None:
        del self._entries[self.reply(response_id)["id"]]

    def items_through(self, response_id: str) -> list[FullItem]:
        """Returns the whole conversation, up to the end of a response."""
        if response_id not in self._entries:
            message = f"Previous response with id {response_id!r:.80} not found. {_REMEDY}"
            raise HttpError(400, message, param="previous_response_id", code="previous_response_not_found")
        entry = self._entries[response_id]
        return [*entry.input_items, *_FULL_ITEMS.validate_python(entry.reply["output"])]

    def item(self, item_id: str) -> FullItem:
        """Returns an item of a response's output."""
        key = item_id.partition("_")[2].partition("_")[0]
        entry = self._entries.get(f"resp_{key}")
        found = [item for item in entry.reply["output"] if item["id"] == item_id] if entry else []
        if not found:
            raise HttpError(404, f"Item with id {item_id!r:.80} not found. {_REMEDY}", param="input")
        return _FULL_ITEMS.validate_python(found)[0]
