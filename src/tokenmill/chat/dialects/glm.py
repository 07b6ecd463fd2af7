"""`<tool_call>f<arg_key>x</arg_key><arg_value>text</arg_value></tool_call>`: GLM 4.5 to 4.7.

Before 4.7, each tag starts a line. A string has no quotes, so only the schema tells its type.
"""

from collections.abc import Sequence

from tokenmill.chat.dialects.base import (
    NAME,
    Call,
    Dialect,
    Tools,
    open_call,
    read_arguments,
)
from tokenmill.chat.dialects.tagged import PairTags, read_pairs, written
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import GLM_VALUE_END, Either, Marker, Part, Seq

_CLOSER = "</tool_call>"
_PAIRS = PairTags("<arg_key>", ("</arg_key>", "<arg_value>"), GLM_VALUE_END, _CLOSER)


class GlmDialect(Dialect):
    name = "glm"
    opener = "<tool_call>"
    template_strings = (opener, "<arg_key>", "<arg_value>")
    markers = (_CLOSER, "<arg_key>", "</arg_key>", "<arg_value>", GLM_VALUE_END)

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        name = yield from text.run(NAME)
        yield from text.accept()
        if name not in tools or (yield from text.peek()) not in "<{":
            return
        if (yield from read_arguments(text, reply, name)):
            yield from text.until((_CLOSER,), lambda _: None)
        else:
            open_call(text, reply, name)
            yield from read_pairs(text, reply, tools[name], _PAIRS)

    def write(self, calls: Sequence[Call]) -> str:
        def pairs(call: Call) -> str:
            return "".join(
                f"<arg_key>{key}</arg_key><arg_value>{written(value)}{GLM_VALUE_END}"
                for key, value in call.arguments.items()
            )

        return "".join(f"{self.opener}{call.name}{pairs(call)}{_CLOSER}" for call in calls)

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        return Seq(Marker(self.opener), Either(*(Seq(t.name, t.arguments("glm")) for t in tools)))
