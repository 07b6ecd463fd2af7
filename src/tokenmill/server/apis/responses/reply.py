"""The library's answer as a response, or as the events that build one."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenmill.errors import ContextLengthError
from tokenmill.library import Answer, Delta, Logprob, Model, Usage
from tokenmill.options import Options, declared
from tokenmill.server import errors
from tokenmill.server.apis.common import logprobs
from tokenmill.server.apis.common.blocks import BlockReply, OutputBlock, encode_reasoning
from tokenmill.server.apis.common.custom_tools import custom_input
from tokenmill.server.apis.common.messages import MessageBuilder, left_out_field
from tokenmill.server.apis.common.timings import timings
from tokenmill.server.apis.responses.built_in import BUILT_INS
from tokenmill.server.apis.responses.items import ITEM_LIST
from tokenmill.server.apis.responses.request import ResponsesBody
from tokenmill.server.apis.responses.store import StoredResponse, UnknownResponseError
from tokenmill.server.handling.replies import (
    PLACEHOLDER,
    EventTemplate,
    event,
    named_event,
    new_id,
    to_json,
)

Save = Callable[[StoredResponse], bool]
"""Stores a response, and tells whether it could."""

_PARALLEL_CALLS = declared(Options)["parallel_tool_calls"].default


class _ItemType(NamedTuple):
    id_prefix: str
    event_prefix: str = ""
    """Empty for a built-in tool's call, which is not streamed but sent whole when it is done."""
    field: str = ""
    """The field that its events fill."""


_ITEMS = {
    "reasoning": _ItemType("rs", "response.reasoning_text", "text"),
    "message": _ItemType("msg", "response.output_text", "text"),
    "function_call": _ItemType("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": _ItemType("ctc", "response.custom_tool_call_input", "input"),
    **{f"{name}_call": _ItemType("call") for name in BUILT_INS},
}


def envelope(error: Exception) -> dict[str, Any]:
    fields = errors.envelope(error)["error"] | {"code": None, "param": None}
    if isinstance(error, ContextLengthError):  # Codex detects a full context only by this code.
        fields.update(type="invalid_request_error", code="context_length_exceeded", param="input")
    if isinstance(error, UnknownResponseError):
        fields.update(code="previous_response_not_found", param="previous_response_id")
    return {"error": fields}


class ResponseReply(BlockReply):
    def __init__(self, body: ResponsesBody, model: Model, save: Save | None = None) -> None:
        self._tool_table = tool_table = body.tool_table
        options, builder = body.options(), MessageBuilder()
        super().__init__(model.astream(body.history(builder), **options), body.stream)
        self._save, self._previous_id = save, body.previous_response_id or None
        self._input = ITEM_LIST.dump_json(
            body.input if save else [], by_alias=True, exclude_none=True
        )
        in_force = self.source.options
        truncates = in_force.get("truncate", in_force.get("context_shift"))
        self._encodes_reasoning = body.includes("reasoning.encrypted_content")
        self._reporter, self._prewarms = body.reporter(), body.prewarms
        self._id = new_id("")
        self._numbers = itertools.count()
        self._cut_off = self._at_limit = False
        self._tokens: list[Logprob] = []
        self._logprobs: list[Any] = []  # The text's logprobs, set when the answer ends.
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "store": save is not None,
            "previous_response_id": self._previous_id,
            "truncation": "auto" if truncates else "disabled",
            **left_out_field(builder.items_of(self.source.left_out)),
            "parallel_tool_calls": options.get("parallel_tool_calls", _PARALLEL_CALLS),
            "tools": [
                tool.model_dump(mode="json", exclude_none=True) for tool in tool_table.offered
            ],
            "tool_choice": "auto",
            **{name: options.get(name) for name in ("temperature", "top_p")},
        } | body.model_dump(
            mode="json",
            include={"instructions", "max_output_tokens", "metadata", "tool_choice"},
            exclude_none=True,
            exclude_unset=True,
        )

    def whole(self, answer: Answer) -> dict[str, Any]:
        self.set_blocks(answer)
        self._tokens = answer.logprobs or []
        self._end(answer, answer.usage)
        return self._finished(answer.usage)

    def opening(self) -> bytes:
        return self._event("response.created", response=self._response("in_progress")) + self.ping()

    def delta(self, delta: Delta) -> bytes:
        if delta.logprobs:
            self._tokens += delta.logprobs
        events = self.write_blocks(delta)
        if self._reporter and (progress_fields := self._reporter.fields(delta)):
            if not events and "prompt_progress" in progress_fields:
                events = self.ping()
            events = _with_fields(events, progress_fields)
        if delta.usage is None:
            return events
        self._end(delta, delta.usage)
        if listed := self._logprobs:
            events += self._event(
                f"{self._event_prefix}.delta", **self._place, logprobs=listed, delta=""
            )
        events += self.close_last_block()
        response = self._finished(delta.usage)
        times = timings(delta.usage, delta.timings)
        return events + self._event(
            f"response.{response['status']}", response=response, timings=times
        )

    def ping(self) -> bytes:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def error(self, error: Exception) -> bytes:
        status, message = errors.explain(error)
        fields = {"code": "server_error" if status >= 500 else "invalid_prompt", "message": message}
        return self._event("response.failed", response=self._response("failed", error=fields))

    def open_block(self, block: OutputBlock) -> bytes:
        item = self._item(block, "in_progress")
        self._type, self._event_prefix = item["type"], _ITEMS[item["type"]].event_prefix
        self._place = place = {"item_id": item["id"], "output_index": block.index}
        parts = item.get("content")
        if parts:
            place["content_index"], item["content"] = 0, []
        listed: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        # Apart from the text, only `sequence_number` changes between deltas. The template leaves
        # the object open, and `extend_block` appends that.
        delta = named_event(f"{self._event_prefix}.delta", **place, **listed, delta=PLACEHOLDER)
        self._template = EventTemplate(delta.removesuffix(b"}\n\n"))
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if parts:
            events += self._event("response.content_part.added", **place, part=parts[0])
        return events

    def extend_block(self, block: OutputBlock, piece: str) -> bytes:
        # A custom tool's input is sent whole in `close_block`, unwrapped from its JSON.
        if self._type == "custom_tool_call" or not self._event_prefix:
            return b""
        return self._template.fill(piece) + b',"sequence_number":%d}\n\n' % next(self._numbers)

    def close_block(self, block: OutputBlock) -> bytes:
        item = self._item(block, "incomplete" if self._cut_off else "completed")
        place, field, events = self._place, _ITEMS[self._type].field, b""
        part = item.get("content", [item])[0]
        done = {name: part[name] for name in (field, "logprobs", "name") if name in part}
        if self._type == "custom_tool_call":
            events += self._event(f"{self._event_prefix}.delta", **place, delta=item["input"])
        if self._event_prefix:
            events += self._event(f"{self._event_prefix}.done", **place, **done)
        if part is not item:
            events += self._event("response.content_part.done", **place, part=part)
        return events + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return named_event(kind, **fields, sequence_number=next(self._numbers))

    def _end(self, end: Answer | Delta, usage: Usage) -> None:
        # An answer whose last call is complete ends with "tool_calls". Any other end cut it off.
        called = any(block.kind == "call" for block in self.blocks)
        complete = "tool_calls" if called else "stop"
        self._cut_off = end.finish_reason != complete and not self._prewarms
        self._at_limit = end.finish_reason == "length"
        if self._tokens and self.blocks and (last := self.blocks[-1]).kind == "text":
            own = _tokens_of(last.text, self._tokens, end.stopped_by or "", usage.reasoning_tokens)
            self._logprobs = logprobs.entries(own)

    def _finished(self, usage: Usage) -> dict[str, Any]:
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        if self._cut_off:
            details = {"reason": "max_output_tokens"} if self._at_limit else None
            response = self._response("incomplete", usage=counts, incomplete_details=details)
        else:
            response = self._response("completed", usage=counts, completed_at=int(time.time()))
        if self._save:
            lists = self._input, to_json(response["output"])
            items = b"[%b]" % b",".join(inner for each in lists if (inner := each[1:-1]))
            stored = StoredResponse(response["id"], self._previous_id, items, to_json(response))
            response["store"] = self._save(stored)
        return response

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        """The response object. Its last item has its status, and earlier ones are completed."""
        last = "incomplete" if status == "failed" else status
        output = [self._item(b, last if b is self.blocks[-1] else "completed") for b in self.blocks]
        absent = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | {"status": status, "output": output} | absent | fields

    def _item(self, block: OutputBlock, status: str) -> dict[str, Any]:
        item, text = self._fields(block), block.text
        if block.kind == "reasoning" and self._encodes_reasoning and text:
            item["encrypted_content"] = encode_reasoning(text)
        if item["type"] == "apply_patch_call" and status == "incomplete":
            status = "in_progress"  # This item type has no status "incomplete".
        id = f"{_ITEMS[item['type']].id_prefix}_{self._id}{block.index}"
        return {"id": id, **item, "status": status}

    def _fields(self, block: OutputBlock) -> dict[str, Any]:
        if block.kind == "reasoning":
            part = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "text":
            text = {
                "type": "output_text",
                "text": block.text,
                "annotations": [],
                "logprobs": self._logprobs,
            }
            return {"type": "message", "role": "assistant", "content": [text]}
        origin = self._tool_table.origin(block.name)
        if built_in := BUILT_INS.get(origin.type):
            call = {"type": f"{origin.type}_call", "call_id": block.call_id}
            return call | built_in.item_fields(block.text)
        call = {"call_id": block.call_id, "name": origin.name}
        if origin.namespace is not None:
            call["namespace"] = origin.namespace
        if origin.type == "custom":
            return {"type": "custom_tool_call", **call, "input": custom_input(block.text)}
        return {"type": "function_call", **call, "arguments": block.text}


def _with_fields(events: bytes, fields: dict[str, Any]) -> bytes:
    """Adds the fields to the last of these events, if there is one."""
    added = event(fields).removeprefix(b"data: {")
    return events and events.removesuffix(b"}\n\n") + b"," + added


def _tokens_of(text: str, tokens: list[Logprob], stop: str, reasoning: int) -> list[Logprob]:
    """The tokens that overlap the text. Only a stop string can follow the text in an answer."""
    start = b"".join(token.bytes for token in tokens).rfind((text + stop).encode())
    # A control token or invalid UTF-8 has made the text differ from the tokens' bytes.
    if start < 0:
        return tokens[reasoning:]
    end, at, own = start + len(text.encode()), 0, []
    for token in tokens:
        if at < end and at + len(token.bytes) > start:
            own.append(token)
        at += len(token.bytes)
    return own
