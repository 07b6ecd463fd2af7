"""`<tool_call><function=f><parameter=x>text</parameter></function></tool_call>`, each on a line
of its own: Qwen3-Coder and Qwen 3.5. A string has no quotes, so only the schema tells its type."""

import re
from collections.abc import Sequence

from tokenmill.chat.dialects import schemas
from tokenmill.chat.dialects.base import (
    NAME,
    Call,
    Dialect,
    Tools,
    dumps,
    open_call,
    read_arguments,
)
from tokenmill.chat.dialects.objects import expect
from tokenmill.chat.reply import Reply
from tokenmill.chat.scanner import Ended, Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import Either, Marker, Part, Seq, Until, optional

_CLOSER, _VALUE_END = "</tool_call>", "</parameter>"
_VALUE_ENDS = ("\n" + _VALUE_END, _VALUE_END)
_KEY = re.compile(r"[^>\n]*")
_NULL = {"type": "null"}


class QwenXml(Dialect):
    name = "qwen-xml"
    opener = "<tool_call>"
    signs = (opener, "<function=", "<parameter=")
    markers = (_CLOSER,)

    def read_calls(self, text: Scanner, reply: Reply, tools: Tools, opener: str) -> Reading[None]:
        if not (yield from expect(text, "<function=")):
            return
        name = yield from text.run(NAME)
        if name not in tools or not (yield from expect(text, ">")):
            return
        if not (yield from read_arguments(text, reply, name)):
            open_call(text, reply, name)
            yield from _read_parameters(text, reply, tools[name])
        yield from text.until((_CLOSER,), lambda _: None)

    def write(self, calls: Sequence[Call]) -> str:
        lines = []
        for call in calls:
            lines += [self.opener, f"<function={call.name}>"]
            for key, value in call.arguments.items():
                written = value if isinstance(value, str) else dumps(value)
                lines += [f"<parameter={key}>", written, _VALUE_END]
            lines += ["</function>", _CLOSER]
        return "\n".join(lines)

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        calls = Either(*(Seq(f"{tool.name}>\n", *_parameters(tool)) for tool in tools))
        return Seq(Marker(self.opener), "\n<function=", calls, "</function>\n", Marker(_CLOSER))


def _read_parameters(text: Scanner, reply: Reply, tool: Tool) -> Reading[None]:
    reply.arguments("{")
    comma = ""
    while (yield from text.accept("<parameter=")):
        key = yield from text.run(_KEY)
        yield from expect(text, ">")
        yield from text.accept_here("\n")
        reply.arguments(f"{comma}{dumps(key)}: ")
        comma = ", "
        kinds = schemas.alternatives(tool, tool.schema.get("properties", {}).get(key, {}))
        yield from (_read_string if _is_bare(kinds) else _read_json)(text, reply, _NULL in kinds)
    if (yield from expect(text, "</function>")):
        reply.arguments("}")
        reply.close_call()


def _read_string(text: Scanner, reply: Reply, nullable: bool) -> Reading[None]:
    nulls = [word + end for word in ("null", "None") for end in _VALUE_ENDS if nullable]
    if (yield from text.accept_here(*nulls)):
        reply.arguments("null")
        return
    reply.arguments('"')
    if not (yield from text.until(_VALUE_ENDS, lambda piece: reply.arguments(dumps(piece)[1:-1]))):
        raise Ended
    reply.arguments('"')


def _read_json(text: Scanner, reply: Reply, nullable: bool) -> Reading[None]:
    yield from text.accept()
    if (yield from text.peek()) in '{["':
        yield from text.json(reply.arguments)
    else:
        word = yield from text.run(schemas.WORD)
        reply.arguments(schemas.PYTHON_WORDS.get(word, word))
    yield from expect(text, _VALUE_END)


def _is_bare(kinds: Sequence[dict[str, object]]) -> bool:
    """Whether the value is a string that needs no quotes, or null."""
    strings = [own for own in kinds if own != _NULL]
    return bool(strings) and all(
        schemas.is_free_string(own) or schemas.listed_strings(own) for own in strings
    )


def _parameters(tool: Tool) -> list[Part]:
    if (fields := schemas.fields(schemas.rules(tool, tool.schema))) is None:
        return [tool.json(), "\n"]
    parts: list[Part] = []
    for key, schema, required in fields:
        parameter = Seq(f"<parameter={key}>\n", _value(tool, schema), "\n")
        parts.append(parameter if required else optional(parameter))
    return parts


def _value(tool: Tool, schema: object) -> Part:
    kinds = schemas.alternatives(tool, schema)
    if any(map(schemas.is_free_string, kinds)) and _is_bare(kinds):
        return Until(_VALUE_END)
    ways: list[Part] = ["None", "null"] if _NULL in kinds else []
    if _is_bare(kinds):
        ways += [value for own in kinds for value in schemas.listed_strings(own)]
    else:
        ways += ["True", "False"] if {"type": "boolean"} in kinds else []
        ways.append(schemas.json_part(tool, schema))
    return Seq(Either(*ways), "\n" + _VALUE_END)
