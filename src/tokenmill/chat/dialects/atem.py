"""Muse-Glimmer's ATEM: an answer is several messages, each to `self`, to `user` or to a tool."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.chat.dialects.base import (
    NAME,
    Call,
    Dialect,
    Tools,
    open_call,
    read_arguments,
)
from tokenmill.chat.dialects.objects import expect
from tokenmill.chat.dialects.tagged import PairTags, read_pairs, written
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool, Toolset
from tokenmill.engine.grammar import (
    ATEM_VALUE_END,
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
from tokenmill.errors import RequestError

_START, _MESSAGE, _END = "<|start|>assistant", "<|message|>", "<|eom|>"
_CALLS, _CALLS_END, _INVOKE = "<atem:function_calls>", "</atem:function_calls>", "<atem:invoke"
_PARAMETER, _INVOKE_END = '<atem:parameter name="', "</atem:invoke>"
_PAIRS = PairTags(_PARAMETER, ('">',), ATEM_VALUE_END, _INVOKE_END)


class AtemDialect(Dialect):
    name = "atem"
    opener = _CALLS
    template_strings = (_CALLS, _MESSAGE, _END)
    markers = (_START, _MESSAGE, _END, _CALLS_END)
    allows_content_with_calls = False
    content_start = f" to=user{_MESSAGE}"
    effort_variable = "reasoning_strength"

    def template_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        effort = given.get("reasoning_effort")
        return ({self.effort_variable: effort} if effort else {}) | dict(given)

    def read(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, structured: bool
    ) -> Reading[None]:
        while True:
            text.mark()
            has_header = yield from text.accept("<|start|>", "to=", _MESSAGE)
            text.rewind()
            header: list[str] = []
            if not has_header and (yield from text.until((_START,), reply.add_content)):
                reply.marker()  # Text outside any message is kept as content.
            if not (yield from text.until((_MESSAGE,), header.append)):
                return
            recipient = "".join(header).partition("to=")[2].strip()
            if tools and recipient not in ("", "user", "self"):
                yield from self.read_calls(text, reply, tools, recipient)
            emit = reply.add_reasoning if recipient == "self" else reply.add_content
            is_last = structured and recipient in ("", "user")
            ended = yield from text.until(() if is_last else (_END,), emit)
            if ended or recipient == "self":
                reply.marker()
            if not ended:
                return

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        """Read a message to a tool. If it holds no call, it is left to be read as content."""
        text.mark()
        named = yield from expect(text, _CALLS, _INVOKE, 'name="')
        name = yield from text.run(NAME)
        if not (yield from expect(text, '">')) or not named or name not in tools:
            return text.rewind()
        if not (yield from read_arguments(text, reply, name)):
            open_call(text, reply, name)
            yield from read_pairs(text, reply, tools[name], _PAIRS)
        yield from text.until((_CALLS_END,), lambda _: None)

    def write(self, calls: Sequence[Call]) -> str:
        def parameters(call: Call) -> str:
            return "".join(
                f'{_PARAMETER}{key}">{written(value)}{ATEM_VALUE_END}\n'
                for key, value in call.arguments.items()
            )

        return f"{_END}{_START}".join(
            f" to={call.name}{_MESSAGE}{_CALLS}\n{_invoking(call.name)}"
            f"{parameters(call)}{_INVOKE_END}\n{_CALLS_END}"
            for call in calls
        )

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        def call(tool: Tool) -> Part:
            if tool.name in ("self", "user"):
                raise RequestError(f"this model cannot call a tool named {tool.name!r}: rename it")
            body = Marker(_MESSAGE + _CALLS), "\n", _invoking(tool.name), tool.arguments("atem")
            return Seq(f" to={tool.name}", *body)

        return Seq(Either(*map(call, tools)), "\n", Marker(_CALLS_END))

    def calls_grammar(self, tools: Sequence[Tool], parallel: bool) -> Part:
        call = self.call_grammar(tools)
        return Seq(call, Repeat(Seq(Marker(_END + _START), call), 0, None if parallel else 0))

    def grammar(self, tools: Toolset, answer: Grammar | None, limited: bool) -> Grammar | None:
        if self.leaves_free(tools, answer):
            return answer
        rest = Until(_END), Marker(_START)
        thoughts = Repeat(Seq(" to=self", Marker(_MESSAGE), *rest), 0, 0 if limited else None)
        to_user = Seq(optional(" to=user"), Marker(_MESSAGE))
        remarks = Repeat(Seq(to_user, *rest, thoughts), 0, 0 if answer or tools.required else None)
        options: list[Part] = []
        if not tools.required:
            options.append(Seq(to_user, answer.root if answer else Text(avoid=(_END,))))
        if tools.allowed:
            options.append(self.calls_grammar(tools.allowed, tools.parallel))
        return Grammar(Seq(optional(Marker(_START)), thoughts, remarks, Either(*options)))


def _invoking(name: str) -> str:
    return f'{_INVOKE} name="{name}">\n'
