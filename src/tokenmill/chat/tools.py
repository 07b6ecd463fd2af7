"""Checks a request's tools, given in OpenAI's shape, and which of them the model may call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.engine.grammar import Json, Notation, repaired
from tokenmill.errors import RequestError

# Every dialect can write such a name without escaping.
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_MAX_DEPTH = 100
_COMBINERS = frozenset(("$ref", "allOf", "anyOf", "oneOf", "patternProperties"))


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool

    @property
    def definition(self) -> dict[str, Any]:
        """The tool for a template: every key is present, in one order whatever the client sent."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}

    @property
    def schema(self) -> dict[str, Any]:
        """The arguments' schema. Unlisted arguments are forbidden, unless it says otherwise."""
        schema = {"type": "object"} | self.parameters
        listed = schema.get("properties")
        closed = isinstance(listed, dict) and _COMBINERS.isdisjoint(schema)
        if closed and all(name in self.parameters["properties"] for name in self.required):
            return {**schema, "additionalProperties": schema.get("additionalProperties", False)}
        return schema

    @property
    def required(self) -> list[str]:
        return list(self.parameters.get("required", []))

    def arguments(self, notation: Notation = "arguments") -> Json:
        """The grammar of the arguments."""
        name = f"the schema of tool {self.name!r}"
        return Json(self.schema, strict=self.strict, name=name, notation=notation)


@dataclass(frozen=True, slots=True)
class Toolset:
    offered: tuple[Tool, ...]
    """The tools in the prompt. That is all of them, so changing `tool_choice` keeps the cache."""
    allowed: tuple[Tool, ...]
    """The tools that the model may call."""
    required: bool
    parallel: bool

    @classmethod
    def read(cls, given: Sequence[object], choice: object, parallel: bool) -> Self:
        tools: dict[str, Tool] = {}
        for index, entry in enumerate(given):
            tool = _tool(definition_of(entry), f"tools[{index}]")
            if tools.setdefault(tool.name, tool) is not tool:
                raise RequestError(f"tools[{index}]: two tools are named {tool.name!r}")
        offered = tuple(tools.values())
        if choice in ("auto", "none"):
            return cls(offered, offered if choice == "auto" else (), False, parallel)
        if choice == "required":
            if not offered:
                raise RequestError("tool_choice 'required' needs tools")
            return cls(offered, offered, True, parallel)
        function = choice.get("function") if isinstance(choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str):
            raise RequestError(
                'tool_choice must be "auto", "none", "required" or '
                f'{{"type": "function", "function": {{"name": ...}}}}, not {choice!r:.60}'
            )
        if name not in tools:
            raise RequestError(f"tool_choice names {name!r:.40}, which is not among the tools")
        return cls(offered, (tools[name],), True, False)


def definition_of(tool: object) -> object:
    """A Python function's definition in OpenAI's shape. Any other tool is returned as it is."""
    if not callable(tool):
        return tool
    from tokenmill.chat.functions import FunctionTool  # pydantic is slow to import.

    return FunctionTool(tool).definition


def _tool(given: object, where: str) -> Tool:
    if not isinstance(given, Mapping):
        raise RequestError(f"{where} must be an object with a function")
    if (kind := given.get("type", "function")) != "function":
        raise RequestError(f"{where}.type must be 'function', not {kind!r:.40}")
    if not isinstance(given.get("function"), Mapping):
        raise RequestError(f"{where} must be an object with a function")
    function = {key: value for key, value in given["function"].items() if value is not None}
    where += ".function"
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise RequestError(
            f"{where}.name must be 1 to 128 letters, digits or any of _.:/-, not {name!r:.40}"
        )
    if not isinstance(description := function.get("description", ""), str):
        raise RequestError(f"{where}.description must be a string")
    if not isinstance(strict := function.get("strict", False), bool):
        raise RequestError(f"{where}.strict must be true or false")
    parameters = _parameters(function.get("parameters", {}), strict, f"{where}.parameters")
    return Tool(name, description, parameters, strict)


def _parameters(schema: Any, strict: bool, where: str) -> dict[str, Any]:
    """A checked schema. A faulty one is repaired unless the tool is strict, so that one careless
    tool does not fail every turn of an agent.
    """
    if isinstance(schema, dict):
        _check_depth(schema, where)
        # This refuses what is not JSON or is too long, and makes lists of tuples.
        schema = json.loads(Json(schema, name=where).source)
    if not strict:
        schema = repaired(schema, schema) if isinstance(schema, dict) else {}
        schema |= {"type": "object"} if "type" in schema else {}
        if schema.get("not") in ({}, True):  # It would allow no call at all.
            del schema["not"]
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise RequestError(f"{where} must be a JSON schema of type 'object'")
    if not isinstance(schema.get("properties", {}), dict):
        raise RequestError(f"{where}.properties must be an object")
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise RequestError(f"{where}.required must be a list of names")
    return schema or {"type": "object", "properties": {}}


def _check_depth(schema: object, where: str) -> None:
    """Refuse deep nesting, since templates and dialects walk a schema by recursion."""
    level: list[Any] = [schema]
    for _ in range(_MAX_DEPTH):
        inner = (value.values() if isinstance(value, dict) else value for value in level)
        level = [v for values in inner for v in values if isinstance(v, dict | list | tuple)]
    if level:
        raise RequestError(f"{where} is nested more than {_MAX_DEPTH} deep")
