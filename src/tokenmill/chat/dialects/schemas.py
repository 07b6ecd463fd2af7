"""Looks into a tool's schema, for the dialects that do not write their arguments as JSON.

Where such a dialect's syntax cannot hold a value to its schema, the grammar asks for JSON.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import Json

# They say something about a value, and rule none out.
_NOTES = {
    *("$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated"),
    *("description", "examples", "format", "readOnly", "title", "writeOnly"),
}
_ROOT = "#/$defs/root"
WORD = re.compile(r"[A-Za-z0-9.+-]*")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print these as Python does, and so models may."""


def rules(tool: Tool, schema: object) -> dict[str, Any]:
    """The keywords of `schema` that bind, after following a reference that stands alone."""
    for _ in range(8):
        if not isinstance(schema, Mapping):
            break
        binding = {key: value for key, value in schema.items() if key not in _NOTES}
        if binding.keys() != {"$ref"} or not str(binding["$ref"]).startswith("#/"):
            return binding
        schema = tool.schema
        for key in binding["$ref"].split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return {"unknown": True}


def alternatives(tool: Tool, schema: object) -> list[dict[str, Any]]:
    """The rules of each kind of value that `schema` allows."""
    own = rules(tool, schema)
    if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list) and own["anyOf"]:
        return [rules(tool, each) for each in own["anyOf"]]
    if own.keys() == {"type"} and isinstance(own["type"], list) and own["type"]:
        return [{"type": kind} for kind in own["type"]]
    return [own]


def is_free_string(own: Mapping[str, Any]) -> bool:
    return own == {"type": "string"}


def listed_strings(own: Mapping[str, Any]) -> list[str]:
    """All the values that `own` allows, if it lists them and they are strings."""
    if own.keys() - {"type"} not in ({"enum"}, {"const"}) or own.get("type", "string") != "string":
        return []
    values = own["enum"] if "enum" in own else [own["const"]]
    return values if isinstance(values, list) and all(isinstance(v, str) for v in values) else []


def fields(own: Mapping[str, Any]) -> list[tuple[str, Any, bool]] | None:
    """The name and schema of each property and whether it is required, if that is all there is."""
    properties, required = own.get("properties"), own.get("required", [])
    if (
        own.get("type") != "object"
        or own.keys() - {"type", "properties", "required", "additionalProperties"}
        or own.get("additionalProperties", False) is not False
        or not isinstance(properties, Mapping)
        or not isinstance(required, list)
        or not all(isinstance(name, str) and name in properties for name in required)
        or not all(re.fullmatch(r"[\w$@./-]+", str(name)) for name in properties)
    ):
        return None
    return [(name, schema, name in required) for name, schema in properties.items()]


def json_part(tool: Tool, schema: object) -> Json:
    """A part of the tool's schema, with all that it refers to."""
    if isinstance(schema, Mapping) and (moved := _moved(schema)) != schema:
        root = {k: v for k, v in tool.schema.items() if k not in ("$id", "$schema")}
        schema = {**moved, "$defs": {"root": _moved(root)}}
    return tool.json([] if schema is None else schema)  # refuses a null, as it does a list


def _moved(value: Any) -> Any:
    if isinstance(value, list):
        return [_moved(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    moved = {key: _moved(item) for key, item in value.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = _ROOT + target[1:]
    return moved
