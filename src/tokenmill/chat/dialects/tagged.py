"""Arguments that stand between tags, where a string has no quotes and all else is JSON."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from tokenmill.chat.dialects.base import PYTHON_WORDS, dumps
from tokenmill.chat.dialects.objects import expect
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Ended, Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import property_types

_WORD = re.compile(r"[A-Za-z0-9.+-]*")
_READ_AS = {
    **{type(None): {"null"}, bool: {"boolean"}, int: {"integer", "number"}},
    **{float: {"number"}, list: {"array"}, dict: {"object"}},
}


class PairTags(NamedTuple):
    key_start: str
    key_end: tuple[str, ...]
    """The tags between a key and its value."""
    value_end: str
    """If this starts a line, then so may the value."""
    end: str
    """What follows the last pair."""


def written(value: object) -> str:
    return value if isinstance(value, str) else dumps(value)


def read_pairs(text: Scanner, reply: ReplyBuilder, tool: Tool, tags: PairTags) -> Reading[None]:
    """Parse the arguments of an open call, and close it."""
    reply.add_arguments("{")
    comma = ""
    while (yield from text.accept(tags.key_start)):
        key = yield from text.run(re.compile(rf"[^{tags.key_end[0][0]}\n]*"))
        yield from expect(text, *tags.key_end)
        if tags.value_end.startswith("\n"):
            yield from text.accept_here("\n")
        reply.add_arguments(f"{comma}{dumps(key)}: ")
        comma = ", "
        yield from _read_value(text, reply, tool, key, tags.value_end)
    if (yield from expect(text, tags.end)):
        reply.add_arguments("}")
        reply.close_call()


def _read_value(
    text: Scanner, reply: ReplyBuilder, tool: Tool, key: str, end: str
) -> Reading[None]:
    """Convert an argument to JSON, as far as the text `end`. The tool's schema tells its type."""
    types = property_types(tool.schema, key, nullable=not tool.strict)
    if (yield from text.accept_here(end.strip())):
        reply.add_arguments('""')
    elif "string" not in types:
        yield from _read_json(text, reply, end)
    elif types <= {"string", "null"}:
        yield from _read_string(text, reply, "null" in types, end)
    else:
        yield from _read_either(text, reply, types, end)


def _read_string(text: Scanner, reply: ReplyBuilder, nullable: bool, end: str) -> Reading[None]:
    nulls = [word + end for word in ("null", "None") if nullable]
    if (yield from text.accept_here(*nulls)):
        reply.add_arguments("null")
        return
    reply.add_arguments('"')
    if not (yield from text.until((end,), lambda part: reply.add_arguments(dumps(part)[1:-1]))):
        raise Ended
    reply.add_arguments('"')


def _read_json(text: Scanner, reply: ReplyBuilder, end: str) -> Reading[None]:
    yield from text.accept()
    if (yield from text.peek()) in '{["':
        yield from text.json(reply.add_arguments)
    else:
        word = yield from text.run(_WORD)
        reply.add_arguments(PYTHON_WORDS.get(word, word))
    yield from expect(text, end.strip())


def _read_either(text: Scanner, reply: ReplyBuilder, types: set[str], end: str) -> Reading[None]:
    """Parse a value as one of the non-string `types` if it is valid as one, or else as a string."""
    pieces: list[str] = []
    if not (yield from text.until((end,), pieces.append)):
        raise Ended
    written = "".join(pieces)
    with suppress(ValueError, RecursionError):
        value = json.loads(PYTHON_WORDS.get(written, written))
        if written == written.strip() and types & _READ_AS.get(type(value), set()):
            return reply.add_arguments(json.dumps(value, ensure_ascii=False, allow_nan=False))
    reply.add_arguments(dumps(written))
