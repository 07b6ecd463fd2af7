"""Inkling's messages: an answer is several, and each holds reasoning, text or one call."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.chat.dialects.base import NAME, Call, Dialect, Tools, dumps
from tokenmill.chat.dialects.objects import expect, key, read_after_name
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool, Toolset
from tokenmill.engine.grammar import (
    Either,
    Grammar,
    Marker,
    Part,
    Repeat,
    Seq,
    Text,
    Until,
    optional,
)

_START, _END = "<|message_model|>", "<|end_message|>"
_THINKING, _TEXT, _CALL = (f"<|content_{k}|>" for k in ("thinking", "text", "invoke_tool_json"))


class InklingDialect(Dialect):
    name = "inkling"
    opener = _CALL
    template_strings = (_START, _TEXT, _CALL)
    markers = (_START, _END, _THINKING, _TEXT)
    content_start = _START + _TEXT

    def template_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The template has no switch for reasoning, but an effort of zero."""
        off = given.get("enable_thinking") is False
        return dict(given) | ({self.effort_variable: "none"} if off else {})

    def read(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, structured: bool
    ) -> Reading[None]:
        while True:
            text.mark()
            has_header = yield from text.accept(_START)
            text.rewind()
            kind: str | None = _TEXT
            if has_header:
                kind = yield from text.until((_THINKING, _TEXT, _CALL), lambda _: None)
            if kind == _CALL and tools:
                yield from self.read_calls(text, reply, tools, kind)
            emit = reply.add_reasoning if kind == _THINKING else reply.add_content
            ended = yield from text.until((_END,), emit)
            if kind == _THINKING or (ended and not structured):
                reply.marker()
            if not ended:
                return

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        """Read a message's call. If it holds none, it is left to be read as content."""
        text.mark()
        if (yield from expect(text, "{", '"name"', ":", '"')):
            name = yield from text.run(NAME)
            if (yield from read_after_name(text, reply, name, '"', ",", '"args"', ":")):
                return
        text.rewind()

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(
            f'{_START}{c.name}{_CALL}{{"name":"{c.name}","args":{dumps(c.arguments)}}}{_END}'
            for c in calls
        )

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        def call(tool: Tool) -> Part:
            name = Seq("{", key("name"), f'"{tool.name}",', optional(" "), key("args"))
            return Seq(tool.name, Marker(_CALL), name, tool.arguments(), "}")

        return Seq(Marker(_START), Either(*map(call, tools)), Marker(_END))

    def grammar(self, tools: Toolset, answer: Grammar | None, limited: bool) -> Grammar | None:
        if self.leaves_free(tools, answer):
            return answer
        thoughts = Repeat(Seq(Marker(_START + _THINKING), Until(_END)), 0, 0 if limited else None)
        to_user = Marker(self.content_start)
        most_remarks = 0 if answer or tools.required else None
        remarks = Repeat(Seq(to_user, Until(_END), thoughts), 0, most_remarks)
        options: list[Part] = []
        if not tools.required:
            content = answer.root if answer else Text(avoid=(_END,))
            options.append(Seq(to_user, content, optional(Marker(_END))))
        if tools.allowed:
            call = self.call_grammar(tools.allowed)
            options.append(Repeat(call, 1, None if tools.parallel else 1))
        return Grammar(Seq(thoughts, remarks, Either(*options)))
