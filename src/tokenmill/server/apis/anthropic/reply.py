"""The library's answer as a message, or as the events that build one."""

import math
import sys
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from tokenmill.library import Answer, Delta, Model, Usage
from tokenmill.server.apis.anthropic.request import MessagesBody, NoThreadsError
from tokenmill.server.apis.common.blocks import BlockReply, OutputBlock, encode_reasoning
from tokenmill.server.apis.common.messages import MessageBuilder, left_out_field
from tokenmill.server.errors import explain
from tokenmill.server.handling.replies import PLACEHOLDER, EventTemplate, named_event, new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}
# For each kind of block, the type of its deltas and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def envelope(error: Exception) -> dict[str, Any]:
    status, message = explain(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    fields: dict[str, Any] = {"type": kind, "message": message}
    # On this code, the SDK's tool runner retries without a thread.
    if isinstance(error, NoThreadsError):
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


class MessageReply(BlockReply):
    def __init__(self, body: MessagesBody, model: Model) -> None:
        options, builder = body.options(), MessageBuilder()
        super().__init__(model.astream(body.history(builder), **options), body.stream)
        self._max_tokens: int | None = self.source.options.get("max_tokens")
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
            **left_out_field(builder.items_of(self.source.left_out)),
        }

    def whole(self, answer: Answer) -> dict[str, Any]:
        self.set_blocks(answer)
        return {
            **self._head,
            "content": [*map(self._content, self.blocks)],
            **self._stop(answer, answer.usage),
            "usage": _usage(answer.usage),
        }

    def opening(self) -> bytes:
        # How much of the prompt the cache holds is known later, and `message_delta` tells it.
        usage = _usage(Usage(len(self.source.prompt_ids), 0))
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        return named_event("message_start", message={**self._head, **empty, "usage": usage})

    def delta(self, delta: Delta) -> bytes:
        events = self.write_blocks(delta)
        if (usage := delta.usage) is None:
            return events
        events += self.close_last_block()
        events += named_event("message_delta", delta=self._stop(delta, usage), usage=_usage(usage))
        return events + named_event("message_stop")

    def ping(self) -> bytes:
        return named_event("ping")

    def error(self, error: Exception) -> bytes:
        return named_event("error", error=envelope(error)["error"])

    def open_block(self, block: OutputBlock) -> bytes:
        kind, field = _DELTAS[block.kind]
        self._template = EventTemplate(_block_delta(block, type=kind, **{field: PLACEHOLDER}))
        empty = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return named_event("content_block_start", index=block.index, content_block=empty)

    def extend_block(self, block: OutputBlock, piece: str) -> bytes:
        hidden = self._hides_thinking and block.kind == "reasoning"
        return b"" if hidden else self._template.fill(piece)

    def close_block(self, block: OutputBlock) -> bytes:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signature = self._content(block)["signature"]
        return _block_delta(block, type="signature_delta", signature=signature) + stop

    def _content(self, block: OutputBlock) -> dict[str, Any]:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": encode_reasoning(hidden)}
        arguments = _arguments(block.text)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _stop(self, end: Answer | Delta, usage: Usage) -> dict[str, Any]:
        if end.finish_reason == "tool_calls":
            reason = "tool_use"
        elif end.finish_reason == "length":
            at_limit = usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        else:
            reason = "end_turn" if end.stopped_by is None else "stop_sequence"
        sequence = end.stopped_by if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block_delta(block: OutputBlock, **delta: str) -> bytes:
    return named_event("content_block_delta", index=block.index, delta=delta)


def _arguments(text: str) -> Any:
    """Parse a call's arguments. If it was cut off, keep the complete ones, as the SDK does."""
    with suppress(ValueError):
        return _finite(from_json(text, allow_partial=True))
    return {}


def _finite(value: Any) -> Any:
    """`1e999` is JSON, but the infinity that it is read as is not. It becomes the nearest float."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_finite, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(sys.float_info.max, value)
    return value


def _usage(usage: Usage) -> dict[str, Any]:
    """Anthropic's usage, in which the three counts of input tokens add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
