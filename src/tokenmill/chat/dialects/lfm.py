"""`<|tool_call_start|>[f(x="text", n=1), g()]<|tool_call_end|>`: LFM2 and its successors.

The calls are Python. Strings have either kind of quotes, and constants may be spelled as in JSON.
"""

import re
from collections.abc import Mapping, Sequence

from tokenmill.chat.dialects.base import (
    NAME,
    PYTHON_WORDS,
    Call,
    Dialect,
    Tools,
    dumps,
    open_call,
)
from tokenmill.chat.dialects.objects import GAP, expect
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Emit, Ended, Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import SPACE, Either, Marker, Part, Repeat, Seq, python_keyword

_CLOSER = "<|tool_call_end|>"
_BARE = re.compile(r"""[^][{}(),:="'\s]*""")


class LfmDialect(Dialect):
    name = "lfm"
    opener = "<|tool_call_start|>"
    template_strings = ("List of tools: ", "<|im_start|>")  # Most of them do not write calls.
    markers = (_CLOSER,)
    reasoning_field = "thinking"

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        before, more = reply.calls, (yield from expect(text, "[", ""))
        while more and (name := (yield from text.run(NAME))) and (yield from expect(text, "(", "")):
            open_call(text, reply, name)
            yield from _read_arguments(text, reply)
            more = yield from expect(text, ",", "")
        if reply.calls > before:
            yield from text.until((_CLOSER,), lambda _: None)

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.opener}[{', '.join(map(_write_call, calls))}]{_CLOSER}"

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        return Either(*(Seq(tool.name, tool.arguments("python")) for tool in tools))

    def calls_grammar(self, tools: Sequence[Tool], parallel: bool) -> Part:
        call = self.call_grammar(tools)
        others = [Repeat(Seq(",", GAP, call))] if parallel else []
        return Seq(Marker(self.opener), "[", GAP, call, *others, GAP, "]", Marker(_CLOSER), SPACE)


def _read_arguments(text: Scanner, reply: ReplyBuilder) -> Reading[None]:
    """Convert keyword arguments to JSON as they stream, up to the closing parenthesis."""
    emit = reply.add_arguments
    if (yield from text.peek()) == "{":  # The grammar asks for JSON if a schema is too complex.
        yield from text.json(emit)
        reply.close_call()
        yield from expect(text, ")")
        return
    emit("{")
    while (symbol := (yield from text.accept(*"{}[],:=\"')"))) != ")":
        if symbol in ("'", '"'):
            yield from _read_string(text, emit, symbol)
        elif symbol:
            emit({"=": ": ", ":": ": ", ",": ", "}.get(symbol, symbol))
        elif word := (yield from text.run(_BARE)):
            is_key = (yield from text.peek()) == "="
            emit(dumps(word) if is_key else PYTHON_WORDS.get(word, word))
        else:
            return
    emit("}")
    reply.close_call()


def _read_string(text: Scanner, emit: Emit, quote: str) -> Reading[None]:
    def plain(piece: str) -> None:
        emit(dumps(piece)[1:-1])

    emit('"')
    while (end := (yield from text.until((quote, "\\"), plain))) != quote:
        if not end:
            raise Ended
        escaped = yield from text.accept_here(*"'\"\\/bfnrtu")
        # As in Python, a backslash before any other character stands for itself.
        emit("'" if escaped == "'" else "\\" + (escaped or "\\"))
    emit('"')


def _write_call(call: Call) -> str:
    arguments = (f"{python_keyword(key)}={_write(value)}" for key, value in call.arguments.items())
    return f"{call.name}({', '.join(arguments)})"


def _write(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{dumps(key)}: {_write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_write, value))}]"
    return repr(value) if value is None or isinstance(value, bool) else dumps(value)
