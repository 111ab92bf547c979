"""The handler of `POST /v1/messages`, which shows the parts of a reply as content blocks."""

import uuid

from spec_exec.chat.conversation import Conversation, arguments_object
from spec_exec.chat.reply_parser import Part
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.encoding import Json
from spec_exec.serve.errors import HttpError
from spec_exec.serve.handler import speculation_fields
from spec_exec.serve.messages.protocol import MessagesRequest
from spec_exec.serve.parts_handler import PartsHandler
from spec_exec.serve.service import Service

# For each kind of part, the type of its deltas and the key of their text.
_DELTA_SHAPES = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # some clients send a thought back only if it has a signature


class MessagesHandler(PartsHandler[MessagesRequest]):
    """The handler of one request on Anthropic's Messages API."""

    def __init__(self, service: Service, body: MessagesRequest) -> None:
        if body.thread is not None:
            message = "thread: this route keeps no conversations. Send the whole of one, without a thread."
            raise HttpError(400, message, code="thread_unsupported_request")
        super().__init__(service, body)
        self._key = uuid.uuid4().hex[:24]

    def conversation(self) -> Conversation:
        return self.body.conversation()

    def finish(self, final: ExecutorResponse) -> Json:
        stop_sequence = final.stop_reason if isinstance(final.stop_reason, str) else None
        if final.finish_reason != "stop":
            stop_reason = "max_tokens"
        elif stop_sequence is not None:
            stop_reason = "stop_sequence"
        else:
            stop_reason = "tool_use" if self.reader.call_numbers else "end_turn"
        return self._message(final) | {
            "content": [self._block(part) for part in self.parts],
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "speculative_decoding": speculation_fields(final.speculative_decoding),
        }

    def opening_events(self, first: ExecutorResponse) -> list[Json]:
        message = self._message(first)
        message["usage"]["output_tokens"] = 0
        return [{"type": "message_start", "message": message}]

    def part_opening_events(self, part: Part) -> list[Json]:
        block = self._block(part)
        if part.kind == "thought":
            block["signature"] = ""  # it comes in a delta, at the end
        return [{"type": "content_block_start", "index": part.index, "content_block": block}]

    def part_delta_event(self, part: Part, text: str) -> Json:
        delta_type, key = _DELTA_SHAPES[part.kind]
        return _delta_event(part, {"type": delta_type, key: text})

    def part_closing_events(self, part: Part, *, is_cut_short: bool) -> list[Json]:
        stop = {"type": "content_block_stop", "index": part.index}
        if part.kind == "thought":
            return [_delta_event(part, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def closing_events(self, reply: Json) -> list[Json]:
        delta = {"stop_reason": reply["stop_reason"], "stop_sequence": reply["stop_sequence"]}
        totals = {"usage": reply["usage"], "speculative_decoding": reply["speculative_decoding"]}
        return [{"type": "message_delta", "delta": delta, **totals}, {"type": "message_stop"}]

    def error_event(self, error: HttpError) -> Json:
        return error.anthropic_body

    def _message(self, latest: ExecutorResponse) -> Json:
        """Returns a message without content. On this API, `input_tokens` counts only those that were not cached."""
        return {
            "id": f"msg_{self._key}",
            "type": "message",
            "role": "assistant",
            "model": self.body.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(self.prompt_token_ids[0]) - latest.cached_tokens,
                "cache_read_input_tokens": latest.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": latest.num_output_tokens,
            },
        }

    def _block(self, part: Part) -> Json:
        if part.kind == "thought":
            return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        call_id = f"toolu_{self._key}{part.index}"
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": arguments_object(part.text)}


def _delta_event(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}
