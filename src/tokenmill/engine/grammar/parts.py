"""The building blocks of a grammar: immutable values that are independent of any tokenizer."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.errors import RequestError
from tokenmill.text.tokenizer import require_unicode

MAX_LENGTH = 1 << 20
"""The most characters in one schema or regex."""
MAX_RULES_LENGTH = 1 << 18
"""The most characters in GBNF or a list of choices. Each character becomes a Python object."""

Notation = Literal["answer", "arguments", "gemma", "qwen", "glm", "atem", "python"]
"""How a value is written. An answer is JSON with its keys in the schema's order. The others are a
tool's arguments, in any order: as JSON, in Gemma 4's or Python's syntax, or in the tags of Qwen,
GLM or Muse-Glimmer."""
GEMMA_QUOTE = '<|"|>'
QWEN_VALUE_END = "</parameter>"
"""This ends a value only at the start of a line, so that a value can contain the tag."""
GLM_VALUE_END = "</arg_value>"
ATEM_VALUE_END = "</atem:parameter>"


@dataclass(frozen=True, slots=True)
class Marker:
    """Fixed text in which a control token's spelling stands for that token. A `str` is text."""

    text: str


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str

    def __post_init__(self) -> None:
        require_text(self.pattern, "regex")


@dataclass(frozen=True, slots=True)
class Gbnf:
    source: str

    def __post_init__(self) -> None:
        require_text(self.source, "grammar", MAX_RULES_LENGTH)


@dataclass(frozen=True, slots=True, init=False)
class Json:
    """A value that fits a schema. Unless `strict`, keywords that cannot be enforced are dropped."""

    source: str
    strict: bool
    name: str
    """The schema's name in error messages."""
    notation: Notation

    def __init__(
        self,
        schema: Any,
        *,
        strict: bool = True,
        name: str = "json_schema",
        notation: Notation = "answer",
    ) -> None:
        if not isinstance(schema, dict | bool):
            raise RequestError(f"{name} must be a JSON schema (an object), not {schema!r:.40}")
        try:
            source = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{name} cannot be written as JSON: {error}") from None
        require_text(source, name)
        object.__setattr__(self, "source", source)
        object.__setattr__(self, "notation", notation)
        object.__setattr__(self, "strict", strict)
        object.__setattr__(self, "name", name)


@dataclass(frozen=True, slots=True)
class Until:
    """Free text up to and including the first `marker`, with none of `avoid` on the way."""

    marker: str
    avoid: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Text:
    """Free text with none of `avoid`. Only the answer's end or a control token may follow it."""

    avoid: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, init=False)
class Seq:
    parts: tuple["Part", ...]

    def __init__(self, *parts: "Part") -> None:
        object.__setattr__(self, "parts", parts)


@dataclass(frozen=True, slots=True, init=False)
class Either:
    parts: tuple["Part", ...]

    def __init__(self, *parts: "Part") -> None:
        object.__setattr__(self, "parts", parts)


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Part"
    least: int = 0
    most: int | None = None


Part = str | Marker | Regex | Gbnf | Json | Until | Text | Seq | Either | Repeat


def optional(*parts: Part) -> Part:
    return Repeat(Seq(*parts), 0, 1)


def python_keyword(name: str) -> str:
    """An argument's name as it stands before `=`. One that is no plain word is quoted."""
    return name if re.fullmatch(r"[\w.$@-]+", name) else json.dumps(name, ensure_ascii=False)


def require_text(text: object, name: str, most: int = MAX_LENGTH) -> None:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {text!r:.40}")
    if len(text) > most:
        raise RequestError(f"{name} is too long: {len(text)} characters > {most} maximum")
    require_unicode(text)


SPACE = Repeat(Either(*" \t\r\n"), 0, 4)
"""Up to four whitespace characters, which models put around markers."""
