"""How keys, strings and brackets are spelled: in JSON, in Python, and in models' own calls.

llguidance's lexer is greedy and never goes back. So each key is one lexeme with all its
punctuation, and white space is a part of the bracket or comma that it stands beside.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tokenmill.engine.grammar.cfg.rules import MAX_REQUIRED
from tokenmill.engine.grammar.checks import lark_error, size_error
from tokenmill.engine.grammar.definitions import ANY, Definitions, quoted, without
from tokenmill.engine.grammar.parts import (
    ATEM_VALUE_END,
    GEMMA_QUOTE,
    GLM_VALUE_END,
    QWEN_VALUE_END,
    python_keyword,
)
from tokenmill.engine.grammar.schema.alternatives import Alternative
from tokenmill.engine.grammar.schema.formats import FORMAT_PATTERNS, FORMATS
from tokenmill.engine.grammar.schema.patterns import literal, whole_match
from tokenmill.engine.grammar.schema.rewrite import LARGEST_COUNT

_DEEPEST_INDENT = 10  # levels
_UNESCAPED = r'[^"\\\x00-\x1f\x7f]'
_NEEDED_ESCAPE = r'\\["\\bfnrt]'
_SHORT_ESCAPE = r'\\["\\\x2fbfnrt]'
_UNICODE_ESCAPE = (
    r"\\u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_SCALARS = {
    "null": r"(null|None)",
    "boolean": r"(true|false|True|False)",
    "integer": r"-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}


class Brackets(NamedTuple):
    open: str
    comma: str
    close: str
    empty: str
    """What closes it right after `open`."""


def repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else min(most, LARGEST_COUNT)}}}"


class JsonNotation:
    """Writes Lark for JSON's keys, strings and brackets. Subclasses write other notations."""

    is_json = True

    def __init__(self, definitions: Definitions, margin: int = 0) -> None:
        """`margin` is how many levels the outermost value may be indented."""
        self._definitions, self._margin = definitions, margin

    def brackets(self, open: str, close: str, depth: int, *, deepest: bool) -> Brackets:
        """Brackets and a comma that allow one space, or a newline indented for this depth."""
        level = self._margin + depth
        inner, outer = (_gap(_DEEPEST_INDENT if deepest else n) for n in (level + 1, level))
        return Brackets(f"/\\{open}{inner}/", f"/,{inner}/", f"/{outer}\\{close}/", quoted(close))

    def key(self, name: str) -> str:
        return f"/{literal(json.dumps(name, ensure_ascii=False))}: ?/"

    def other_key(self, names: list[str]) -> str:
        """A key that is none of `names`."""
        # An escape that is not needed could spell one of the names in another way.
        escapes = _NEEDED_ESCAPE if names else f"{_SHORT_ESCAPE}|{_UNICODE_ESCAPE}"
        return self._unlike(f'/"({_UNESCAPED}|{escapes})*": ?/', names)

    def string(self, own: Alternative, in_json: Callable[[], str | None]) -> str | None:
        if _has_rules(own):
            return in_json()
        if (count := _length(own)) is None:
            return None
        return f'/"({_UNESCAPED}|{_SHORT_ESCAPE}|{_UNICODE_ESCAPE}){count}"/'

    def distinct_from(self, types: set[str], *, strict: bool) -> "JsonNotation":
        """The notation for a string where values of these other `types` are also allowed."""
        return self

    def scalar(self, own: Alternative, value: str) -> str:
        """Adapt the Lark of a number, a boolean or null to this notation."""
        return value

    def as_json(self, value: str) -> str:
        """Adapt the Lark of an object or array that llguidance compiled as JSON."""
        return value

    def inside(self, type: str, depth: int) -> "JsonNotation":
        """The notation of a value at this depth. If it is another, `ended` wraps the result."""
        return self

    def ended(self, own: Alternative, value: str) -> str:
        return value

    def _unlike(self, keys: str, names: list[str]) -> str:
        named = " | ".join(map(self.key, names))
        return self._definitions.terminal(f"{keys} & ~({named})" if names else keys)

    def _bare_text(self, own: Alternative, end: str) -> str | None:
        """A terminal for the string's text with no quotes or escapes, which does not hold `end`."""
        if (count := _length(own)) is None:
            return None
        demands = [f"/{pattern}/" for pattern in _patterns(own)]
        demands += [f"/(?s:.){count}/"] * (count != repeats(0, None))
        if own.listed is not None:
            values = [quoted(value) for value in own.listed if isinstance(value, str)]
            demands.append(f"({' | '.join(values)})")
        return self._definitions.terminal(" & ".join([*demands, without([end])]))


class GemmaNotation(JsonNotation):
    """`{city:<|"|>Rome<|"|>,days:[1,2]}`"""

    is_json = False

    def __init__(self, definitions: Definitions, controls: Mapping[str, int]) -> None:
        super().__init__(definitions)
        self._quote = controls.get(GEMMA_QUOTE)

    def key(self, name: str) -> str:
        plain = name == name.strip() and name[:1] not in '"' and not set(name) & set("[]{},:<")
        return f"/{literal(name)}: ?/" if plain else super().key(name)

    def other_key(self, names: list[str]) -> str:
        return self._unlike(r'/[^\[\]{},:<"\s]([^\[\]{},:<\n]*[^\[\]{},:<\s])?: ?/', names)

    def string(self, own: Alternative, in_json: Callable[[], str | None]) -> str | None:
        if (text := self._bare_text(own, GEMMA_QUOTE)) is None:
            return None
        if self._quote is not None:
            return f"<[{self._quote}]> {text} <[{self._quote}]>"
        return f"{quoted(GEMMA_QUOTE)} {self._definitions.lazy(f'{text} {quoted(GEMMA_QUOTE)}')}"

    def scalar(self, own: Alternative, value: str) -> str:
        return f'({value} | "None")' if own.type == "null" else value


class TaggedNotation(JsonNotation):
    """Each argument stands between tags. A string has no quotes, and all else is JSON."""

    is_json = False
    _END: str
    """What follows each value."""

    def __init__(self, definitions: Definitions) -> None:
        super().__init__(definitions)
        self._json = JsonNotation(definitions)
        self._unlike_starts: Sequence[str] = ()
        """No string starts with a match of one of these regexes."""

    def distinct_from(self, types: set[str], *, strict: bool) -> JsonNotation:
        """Forbid strings that the parser would read as one of the other `types`.

        A regex cannot tell whether text in brackets is JSON, so only a strict schema forbids that.
        """
        # The lexer has to know at the first character after a number or a word that it is whole.
        starts = {type: word + literal(self._END[0]) for type, word in _SCALARS.items()}
        starts |= {"array": r"\[", "object": r"\{"} if strict else {}
        distinct = copy.copy(self)
        distinct._unlike_starts = [starts[t] for t in sorted(types & starts.keys())]
        return distinct

    def inside(self, type: str, depth: int) -> JsonNotation:
        return self._json if depth and type != "string" else self

    def ended(self, own: Alternative, value: str) -> str:
        """Add the closing tag, and allow None, True and False, as a template may print them."""
        options = [quoted(word + self._END) for word in _python_words(own)]
        return f"({' | '.join([f'{value} {quoted(self._END)}', *options])})"

    def _ended_text(self, text: str, *unlike: str) -> str:
        """A terminal for a string with its closing tag."""
        starts = "|".join([*unlike, *self._unlike_starts])
        ended = f"({text} {quoted(self._END)})"
        return self._definitions.terminal(f"{ended} & ~(/{starts}/ {ANY})" if starts else ended)


class QwenNotation(TaggedNotation):
    """`<parameter=city>\\nRome\\n</parameter>\\n` for each argument, and then `</function>`."""

    _END = f"\n{QWEN_VALUE_END}\n"
    _CLOSE = quoted("</function>")

    def brackets(self, open: str, close: str, depth: int, *, deepest: bool) -> Brackets:
        return Brackets("", "", self._CLOSE, self._CLOSE)

    def key(self, name: str) -> str:
        return quoted(f"<parameter={name}>\n")

    def other_key(self, names: list[str]) -> str:
        return self._unlike(r"/<parameter=[^>\n]+>\n/", names)

    def string(self, own: Alternative, in_json: Callable[[], str | None]) -> str | None:
        if (text := self._bare_text(own, f"\n{QWEN_VALUE_END}")) is None:
            return None
        options = [self._ended_text(text, literal(QWEN_VALUE_END))]
        if own.listed is None and not _patterns(own) and not any(own.all("minLength")):
            # an empty string, with no line of its own
            options.append(quoted(f"{QWEN_VALUE_END}\n"))
        return self._definitions.lazy(" | ".join(options))

    def as_json(self, value: str) -> str:
        return f"{value} " + quoted("\n</function>")


class AtemNotation(TaggedNotation):
    """`<atem:parameter name="city">Rome</atem:parameter>\\n` for each, then `</atem:invoke>`."""

    _END = f"{ATEM_VALUE_END}\n"
    _CLOSE = quoted("</atem:invoke>")

    def brackets(self, open: str, close: str, depth: int, *, deepest: bool) -> Brackets:
        return Brackets("", "", self._CLOSE, self._CLOSE)

    def key(self, name: str) -> str:
        return quoted(f'<atem:parameter name="{name}">')

    def other_key(self, names: list[str]) -> str:
        return self._unlike(r'/<atem:parameter name="[^"\n]+">/', names)

    def string(self, own: Alternative, in_json: Callable[[], str | None]) -> str | None:
        text = self._bare_text(own, ATEM_VALUE_END)
        return text and self._definitions.lazy(self._ended_text(text))

    def as_json(self, value: str) -> str:
        return f"{value} {self._CLOSE}"


class GlmNotation(TaggedNotation):
    """`<arg_key>city</arg_key><arg_value>Rome</arg_value>` for each argument, and then
    `</tool_call>`. A key, a value and that end may each start a line."""

    _END = GLM_VALUE_END

    def __init__(self, definitions: Definitions, controls: Mapping[str, int]) -> None:
        super().__init__(definitions)
        token = controls.get("</tool_call>")
        self._close = r"/\n?<\x2ftool_call>/" if token is None else rf'"\n"? <[{token}]>'

    def brackets(self, open: str, close: str, depth: int, *, deepest: bool) -> Brackets:
        return Brackets("", "", self._close, self._close)

    def key(self, name: str) -> str:
        return self._key(literal(name))

    def other_key(self, names: list[str]) -> str:
        return self._unlike(self._key(r"[^<\n]+"), names)

    def string(self, own: Alternative, in_json: Callable[[], str | None]) -> str | None:
        text = self._bare_text(own, GLM_VALUE_END)
        return text and self._definitions.lazy(self._ended_text(text))

    def as_json(self, value: str) -> str:
        return f"{value} {self._close}"

    def _key(self, pattern: str) -> str:
        return rf"/\n?<arg_key>{pattern}<\x2farg_key>\n?<arg_value>/"


class PythonNotation(JsonNotation):
    """`{'city': "Rome", 'open': True}`: JSON, which may have Python's quotes and constants too."""

    is_json = False

    def key(self, name: str) -> str:
        if "'" in name or "\\" in name:
            return super().key(name)
        return f"/({literal(json.dumps(name, ensure_ascii=False))}|'{literal(name)}'): ?/"

    def other_key(self, names: list[str]) -> str:
        in_json = super().other_key(names)
        single = self._unlike(r"/'[^'\\\x00-\x1f\x7f]*': ?/", names)
        return self._definitions.terminal(f"{in_json} | {single}")

    def string(self, own: Alternative, in_json: Callable[[], str | None]) -> str | None:
        if (double := super().string(own, in_json)) is None or _length(own) is None:
            return None
        # Between single quotes, LFM's template leaves line breaks as they are.
        if _has_rules(own):
            quote, text = quoted("'"), self._bare_text(own, "'")
            single = rf"{quote} ({text} & /[^\\]*/) {quote}"
        else:
            single = rf"/'([^'\\]|\\'|{_SHORT_ESCAPE}|{_UNICODE_ESCAPE}){_length(own)}'/"
        return f"({double} | {self._definitions.terminal(single)})"

    def scalar(self, own: Alternative, value: str) -> str:
        return f"({' | '.join([value, *(quoted(word) for word in _python_words(own))])})"


class KeywordNotation(JsonNotation):
    """`(city="Rome", days=[1, 2])`: a Python call's arguments."""

    is_json = False

    def __init__(self, definitions: Definitions) -> None:
        super().__init__(definitions, margin=1)
        self._values = PythonNotation(definitions, margin=1)

    def brackets(self, open: str, close: str, depth: int, *, deepest: bool) -> Brackets:
        return super().brackets("(", ")", depth, deepest=deepest)

    def key(self, name: str) -> str:
        return quoted(f"{python_keyword(name)}=")

    def other_key(self, names: list[str]) -> str:
        return self._unlike(r"/[A-Za-z0-9_.-]+=/", names)

    def as_json(self, value: str) -> str:
        return f'"(" {value} ")"'

    def inside(self, type: str, depth: int) -> JsonNotation:
        return self._values if depth else self


def _has_rules(own: Alternative) -> bool:
    """Whether a string has more to fit than a length."""
    return own.listed is not None or bool(own.all("pattern") or FORMATS.keys() & own.all("format"))


def _python_words(own: Alternative) -> list[str]:
    """Those of None, True and False that fit."""
    words = [None] if own.type == "null" else [True, False] if own.type == "boolean" else []
    return [str(word) for word in words if own.listed is None or word in own.listed]


def _gap(levels: int) -> str:
    return rf"( |\n( {{0,{4 * levels}}}|\t{{0,{levels}}}))?"


def _length(own: Alternative) -> str | None:
    least, most = own.bounds("minLength", "maxLength")
    if most is not None and most < least:
        return None
    return repeats(least if least <= MAX_REQUIRED else 0, most)


def _patterns(own: Alternative) -> list[str]:
    """Regexes that the whole string must match. Unenforceable ones are left out.

    A strict schema with such a pattern has already been refused.
    """
    patterns = own.all("pattern")
    for format in filter(None, map(FORMATS.get, own.all("format"))):
        patterns.append(format.get("pattern") or f"^(?:{FORMAT_PATTERNS[format['format']]})$")
    return [p for p in map(whole_match, patterns) if not (size_error(p) or lark_error(f"/{p}/"))]
