"""`<|tool_call>call:f{x:<|"|>text<|"|>,n:1}<tool_call|>`: Gemma 4.

Its arguments are JSON but for bare keys, which are sorted, and a token in place of quotes.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.chat.dialects import schemas
from tokenmill.chat.dialects.base import NAME, Call, Dialect, Tools, dumps, open_call
from tokenmill.chat.dialects.objects import expect
from tokenmill.chat.reply import Reply
from tokenmill.chat.scanner import Ended, Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import Either, Marker, Part, Repeat, Seq, Until, optional

_CLOSER, _QUOTE = "<tool_call|>", '<|"|>'
_BARE = re.compile(r'[^][{},:"<\s]*')
# References and nested lists multiply a grammar's size. Beyond these, the rest is JSON.
_MAX_DEPTH, _MAX_VALUES = 6, 500


class Gemma(Dialect):
    name = "gemma4"
    opener = "<|tool_call>"
    signs = (opener, _CLOSER)
    markers = (_CLOSER, _QUOTE)
    speaks_with_calls = False

    def read_calls(self, text: Scanner, reply: Reply, tools: Tools, opener: str) -> Reading[None]:
        if not (yield from expect(text, "call:")):
            return
        name = yield from text.run(NAME)
        if name and (yield from text.peek()) == "{":
            open_call(text, reply, name)
            yield from _read_arguments(text, reply)
            yield from text.until((_CLOSER,), lambda _: None)

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{self.opener}call:{c.name}{_write(c.arguments)}{_CLOSER}" for c in calls)

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        calls = (Seq(tool.name, _Values(tool).of(tool.schema, 0)) for tool in tools)
        return Seq(Marker(self.opener), "call:", Either(*calls), Marker(_CLOSER))


def _read_arguments(text: Scanner, reply: Reply) -> Reading[None]:
    """Rewrite them as JSON, piece by piece."""
    depth, emit = 0, reply.arguments
    while True:
        if (sign := (yield from text.accept(*"{}[],:", _QUOTE))) == _QUOTE:
            emit('"')
            if not (yield from text.until((_QUOTE,), lambda piece: emit(dumps(piece)[1:-1]))):
                raise Ended
            emit('"')
        elif sign:
            emit(sign + " " * (sign in ",:"))
            depth += (sign in "{[") - (sign in "]}")
            if depth == 0:
                reply.close_call()
                return
        elif (yield from text.peek()) == '"':
            yield from text.json(emit)
        elif word := (yield from text.run(_BARE)):
            is_key = (yield from text.peek()) == ":"
            emit(dumps(word) if is_key else schemas.PYTHON_WORDS.get(word, word))
        else:
            return


def _write(value: object) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_write(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return dumps(value)


class _Values:
    """The grammar of one tool's arguments."""

    def __init__(self, tool: Tool) -> None:
        self._tool, self._count = tool, 0

    def of(self, schema: object, depth: int) -> Part:
        self._count += 1
        if depth < _MAX_DEPTH and self._count < _MAX_VALUES:
            ways = [self._way(own, depth) for own in schemas.alternatives(self._tool, schema)]
            if None not in ways:
                return Either(*filter(None, ways))
        return schemas.json_part(self._tool, schema)

    def _way(self, own: dict[str, Any], depth: int) -> Part | None:
        if schemas.is_free_string(own):
            return Seq(Marker(_QUOTE), Until(_QUOTE))
        if values := schemas.listed_strings(own):
            return Seq(Marker(_QUOTE), Either(*values), Marker(_QUOTE))
        if own == {"type": "null"}:
            return Either("null", "None")
        if own.get("type") in ("integer", "number", "boolean"):
            return schemas.json_part(self._tool, own)
        if (fields := schemas.fields(own)) is not None:
            fields.sort(key=lambda field: field[0].lower())
            members = [(Seq(f"{key}:", self.of(s, depth + 1)), must) for key, s, must in fields]
            return Seq("{", *_members(members), "}")
        if own.get("type") == "array" and not own.keys() - {
            "type",
            "items",
            "minItems",
            "maxItems",
        }:
            least, most = own.get("minItems", 0), own.get("maxItems", 1 << 30)
            if type(least) is int and type(most) is int and 0 <= least <= min(most, 64) and most:
                item = self.of(own.get("items", {}), depth + 1)
                others = Repeat(
                    Seq(",", item), max(least - 1, 0), most - 1 if most < 4096 else None
                )
                return Seq("[", Repeat(Seq(item, others), min(least, 1), 1), "]")
        return None


def _members(members: Sequence[tuple[Part, bool]]) -> list[Part]:
    """Those that are required and any of the others, in order, with commas between."""
    if not members:
        return []
    some = _some(members)
    return [some if any(required for _, required in members) else optional(some)]


def _some(members: Sequence[tuple[Part, bool]]) -> Part:
    """At least one. Halving keeps the grammar small, where each could be the first."""
    if len(members) == 1:
        return members[0][0]
    left, right = members[: len(members) // 2], members[len(members) // 2 :]
    rest = (Seq(",", part) if required else optional(",", part) for part, required in right)
    from_left = Seq(_some(left), *rest)
    return from_left if any(required for _, required in left) else Either(from_left, _some(right))
