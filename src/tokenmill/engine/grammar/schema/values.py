"""Writes the Lark rules for the values of a schema, in JSON or in a model's own notation.

llguidance can compile schemas, but only to JSON, with keys in a fixed order, and with white space
allowed between any two lexemes, which a confused model repeats up to the token limit. So objects,
arrays and strings are written here, and llguidance gets only scalars and rare keywords.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenmill.engine.grammar.cfg.rules import MAX_REQUIRED
from tokenmill.engine.grammar.definitions import Definitions
from tokenmill.engine.grammar.parts import Json
from tokenmill.engine.grammar.schema.alternatives import Alternative, TooComplex, alternatives
from tokenmill.engine.grammar.schema.notations import (
    AtemNotation,
    Brackets,
    GemmaNotation,
    GlmNotation,
    JsonNotation,
    KeywordNotation,
    QwenNotation,
    repeats,
)
from tokenmill.engine.grammar.schema.rewrite import check_schema, schema_lark
from tokenmill.errors import RequestError

_MAX_VALUES, _MAX_NESTING = 3000, 40
_INDENTED_LEVELS = 4  # deeper values share the rules of this level
_BITS = 64  # the width of a Lark rule's parameter, which records the keys written so far
_LLGUIDANCE_ONLY = {"object": ("patternProperties", "minProperties", "maxProperties"), "array": ()}
_SCALAR_KEYWORDS = (
    *("enum", "const", "pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def value_rule(part: Json, definitions: Definitions, controls: Mapping[str, int]) -> str:
    """The name of a rule for the schema's values. `controls` are the model's control tokens."""
    check_schema(part)
    # Arguments stand inside a call's object, which may stand in a list of calls.
    notation = JsonNotation(definitions, margin=2 * (part.notation == "arguments"))
    if part.notation == "gemma":
        notation = GemmaNotation(definitions, controls)
    elif part.notation == "atem":
        notation = AtemNotation(definitions)
    elif part.notation == "qwen":
        notation = QwenNotation(definitions)
    elif part.notation == "glm":
        notation = GlmNotation(definitions, controls)
    elif part.notation == "python":
        notation = KeywordNotation(definitions)
    writer = _ValueWriter(part, definitions)
    try:
        rule = writer.value(writer.root, notation, 0)
    except TooComplex:
        rule = notation.as_json(definitions.rule(schema_lark(part)))
    if rule is None:
        raise RequestError(f"{part.name} allows no value")
    return rule


class _ValueWriter:
    """Methods return the Lark for a schema's values, or None if no value fits it."""

    def __init__(self, part: Json, definitions: Definitions) -> None:
        self.root = json.loads(part.source)
        self._part, self._definitions = part, definitions
        self._known: dict[object, str | None] = {}
        self._recursive: set[str | None] = set()
        self._open: list[str] = []
        self._compiled: dict[str, str | None] = {}

    def value(self, schema: Any, notation: JsonNotation, depth: int) -> str | None:
        key = json.dumps(schema), type(notation), min(depth, _INDENTED_LEVELS)
        if key in self._known:
            if self._known[key] in self._open:
                self._recursive.add(self._known[key])
            return self._known[key]
        if len(self._known) > _MAX_VALUES or len(self._open) > _MAX_NESTING:
            raise TooComplex
        name = self._known[key] = self._definitions.new_name()
        self._open.append(name)
        try:
            options = self._options(schema, notation, key[2])
            if not options and not self._part.strict and schema not in (False, {"not": {}}):
                # The schema contradicts itself, but the tool still needs a value: allow any.
                options = self._options(True if depth else {"type": "object"}, notation, key[2])
        except TooComplex:
            # The rules written so far stay in the grammar, unused. They may refer to this one.
            self._definitions.lines.append(f'{name}: "null"')
            raise
        self._open.pop()
        self._definitions.lines.append(f"{name}: {' | '.join(options) or '/null/'}")
        if not options and name in self._recursive:
            raise TooComplex
        self._known[key] = name if options else None
        return self._known[key]

    def _options(self, schema: Any, notation: JsonNotation, depth: int) -> list[str]:
        found = alternatives(schema, self.root, nullable=not self._part.strict)
        strings = notation.distinct_from({own.type for own in found}, strict=self._part.strict)
        options = (
            self._alternative(own, strings if own.type == "string" else notation, depth)
            for own in found
        )
        return [*dict.fromkeys(filter(None, options))]

    def _alternative(self, own: Alternative, notation: JsonNotation, depth: int) -> str | None:
        inner = notation.inside(own.type, depth)
        if inner is not notation:
            value = self._alternative(own, inner, depth)
            return notation.ended(own, value) if value else None
        if own.type == "string":
            return notation.string(own, lambda: self._via_llguidance(own))
        if own.type not in _LLGUIDANCE_ONLY:
            value = self._via_llguidance(own)
            return notation.scalar(own, value) if value else None
        rare = own.listed is not None or any(map(own.all, _LLGUIDANCE_ONLY[own.type]))
        # llguidance writes only JSON, with keys in a fixed order. So use it only if the schema is
        # strict, or if that restricts nothing.
        natural = notation.is_json and len(own.names) < 2
        many = self._part.strict and len(own.required) > _BITS and self._part.notation != "answer"
        if many or (rare and (natural or self._part.strict)):
            value = self._via_llguidance(own)
            return notation.as_json(value) if value else None
        write = self._object if own.type == "object" else self._array
        return write(own, notation, depth)

    def _object(self, own: Alternative, notation: JsonNotation, depth: int) -> str | None:
        def member(key: str, schema: Any) -> str | None:
            value = self.value(schema, notation, depth + 1)
            return f"{key} {value}" if value else None

        names, required = own.names, own.required
        members = {name: member(notation.key(name), own.property(name)) for name in names}
        if not all(members[name] for name in required):
            return None
        # Allow other keys only if the schema asks: a model invents them, and may repeat them.
        free = own.all("additionalProperties") or not any(own.all("properties"))
        free = free or any(map(own.all, _LLGUIDANCE_ONLY["object"]))
        if own.all("patternProperties"):
            other = member(notation.other_key(names), True)
        else:
            other = member(notation.other_key(names), own.property(None)) if free else None
        listed = [(text, name in required) for name, text in members.items() if text]
        brackets = notation.brackets("{", "}", depth, deepest=depth == _INDENTED_LEVELS)
        order = self._in_order if self._part.notation == "answer" else self._in_any_order
        firsts = order(listed, other, brackets) + [brackets.empty] * (not required)
        return f"{brackets.open} ({' | '.join(firsts)})"

    def _in_order(
        self, members: list[tuple[str, bool]], other: str | None, brackets: Brackets
    ) -> list[str]:
        """The alternatives after the opening bracket, for one or more members in schema order."""
        rule, comma = self._definitions.rule, brackets.comma
        rest = rule(f"({comma} {other})* {brackets.close}") if other else brackets.close
        firsts = [f"{other} {rest}"] if other else []
        for member, required in reversed(members):
            tail = rule(f"{member} {rest}")
            firsts = [tail] if required else [tail, *firsts]
            rest = rule(f"{comma} {tail}" if required else f"{comma} {tail} | {rest}")
        return firsts

    def _in_any_order(
        self, members: list[tuple[str, bool]], other: str | None, brackets: Brackets
    ) -> list[str]:
        """As `_in_order`, but in any order. A bit for each of the first 64 prevents repeats."""
        members = sorted(members, key=lambda member: not member[1])
        needed = sum(required for _, required in members[:_BITS])
        rest = self._definitions.new_name()
        firsts, nexts = [], [brackets.close + f" %if is_ones([0:{needed}])" * bool(needed)]
        for bit, (member, _) in enumerate(members[:_BITS]):
            firsts.append(f"{member} {rest}::{1 << bit:#x}")
            nexts.append(f"{brackets.comma} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
        for member in filter(None, [*(member for member, _ in members[_BITS:]), other]):
            firsts.append(f"{member} {rest}::0x0")
            nexts.append(f"{brackets.comma} {member} {rest}::_")
        if not members:  # The library refuses a parameter that nothing reads.
            return self._in_order(members, other, brackets)
        self._definitions.lines.append(f"{rest}::_ : {' | '.join(nexts)}")
        return firsts

    def _array(self, own: Alternative, notation: JsonNotation, depth: int) -> str | None:
        least, most = own.bounds("minItems", "maxItems")
        least = least if least <= MAX_REQUIRED else 0  # Only a strict schema is refused for it.
        prefix = max(map(len, own.all("prefixItems")), default=0)
        items = [self.value(own.item(at), notation, depth + 1) for at in range(max(prefix, 1) + 1)]
        if None in items:
            most = items.index(None) if most is None else min(most, items.index(None))
        if most is not None and most < least:
            return None
        brackets = notation.brackets("[", "]", depth, deepest=depth == _INDENTED_LEVELS)
        *firsts, each = items
        firsts, rest = firsts[:most], ""
        if most is None or most > len(firsts):
            count = repeats(max(least - len(firsts), 0), most and most - len(firsts))
            rest = f"({brackets.comma} {each}){count}"
        for at in range(len(firsts) - 1, 0, -1):
            rest = self._definitions.rule(f"{brackets.comma} {firsts[at]} {rest}")
            rest += "?" * (at >= least)
        options = [f"{item} {rest} {brackets.close}" for item in firsts[:1]]
        return f"{brackets.open} ({' | '.join(options + [brackets.empty] * (not least))})"

    def _via_llguidance(self, own: Alternative) -> str | None:
        scalar = own.type not in _LLGUIDANCE_ONLY
        schema: dict[str, Any] = {"type": own.type}
        if scalar:
            parts = [{k: s[k] for k in _SCALAR_KEYWORDS if k in s} for s in own.schemas]
            schema["allOf"] = [part for part in parts if part] or [True]
        else:
            schema |= {"allOf": _rerooted(own.schemas), "$defs": {"root": _rerooted(self.root)}}
        part = Json(schema, strict=self._part.strict, name=self._part.name)
        if part.source not in self._compiled:
            self._compiled[part.source] = None
            # The whole schema was checked, so an error means that no value fits this part.
            with suppress(RequestError):
                lark = schema_lark(part, whitespace=not scalar)
                self._compiled[part.source] = self._definitions.rule(lark)
        return self._compiled[part.source]


def _rerooted(value: Any) -> Any:
    """A copy whose $refs point into `#/$defs/root`, to which the root schema has been moved."""
    if isinstance(value, list):
        return [_rerooted(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {k: item if k in ("const", "enum") else _rerooted(item) for k, item in value.items()}
    if isinstance(target := moved.get("$ref"), str):
        moved["$ref"] = "#/$defs/root" + target.partition("#")[2]
    return moved
