"""The OpenAPI description, derived from the routes, their bodies and the options' declarations.

It is imported only when /openapi.json is requested. The classes here validate nothing. They
describe the fields that a body leaves for the library to check.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from tokenmill.errors import RequestError
from tokenmill.options import Option, Options, declared
from tokenmill.server.apis.ollama.request import SAME_NAMES
from tokenmill.server.apis.openai.history import CustomCall, CustomTool
from tokenmill.server.errors import Envelope
from tokenmill.server.handling.bodies import MAX_INPUTS, MAX_MESSAGES, MAX_TOOLS, RequestBody
from tokenmill.server.handling.routes import Operation
from tokenmill.version import __version__

_Object = dict[str, Any]
_Mixed = str | list[int | str]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: _Object | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(BaseModel):
    name: str
    arguments: str | _Object | None = None


class ChatToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class AttachedFile(BaseModel):
    file_data: str
    filename: str | None = None


class ChatPart(BaseModel):
    type: Literal["text", "refusal", "image_url", "input_audio", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None
    input_audio: dict[Literal["data", "format"], str] | None = None
    file: AttachedFile | None = None


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ChatPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall | CustomCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class PromptWithMedia(BaseModel):
    prompt_string: _Mixed
    multimodal_data: list[str] | None = None


def _batch(item: Any) -> Any:
    return item | Annotated[list[item], Field(min_length=1, max_length=MAX_INPUTS)]


def _type_of(option: Option) -> Any:
    """A declared option's type, with its range or its choices, as pydantic reads it."""
    # HTTP also takes llama.cpp's values for "off", which are below the declared range.
    least = {"top_k": -1, "dry_base": None}.get(option.name, option.least)
    union: Any = None
    for kind in reversed(option.types):
        if kind in (int, float):
            kind = Annotated[kind, Field(ge=least, le=option.most)]
        elif kind is str and option.choices:
            kind = Literal[option.choices]
        union = kind | union
    return union


def _help_of(option: Option) -> str:
    """The default is only in words, since a model or a flag may override it.

    A generated client would send a schema's `default` with every request.
    """
    has_default = option.default not in (None, "", (), {})
    return f"{option.help} Default: {json.dumps(option.default)}." if has_default else option.help


_OLLAMA_OPTIONS: dict[str, Any] = {
    **{n: (_type_of(o), Field(None, description=_help_of(o))) for n, o in SAME_NAMES.items()},
    **dict.fromkeys(("num_predict", "num_keep"), (int | None, None)),
    "cache_salt": (str | None, None),
    "truncate": (bool | None, None),
}
# The option behind each field that a dialect has under a name or with a JSON type of its own.
_FIELD_OPTIONS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("thinking_budget_tokens", "reasoning_budget_tokens"), "reasoning_budget"),
    **dict.fromkeys(("n_probs", "top_logprobs"), "logprobs"),
    **{"n_predict": "max_tokens", "n_cmpl": "n", "n_cache_reuse": "cache_reuse"},
    **{"repetition_penalty": "repeat_penalty", "stop_sequences": "stop", "shift": "context_shift"},
    **{"lora": "lora", "cache_salt": "cache_salt"},
}
# The JSON shapes of the fields that a body leaves for the library to check, by name. For an option,
# an entry here replaces its declared Python type.
_SHAPES: dict[str, Any] = {
    "messages": Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)],
    "tools": Annotated[list[FunctionTool | CustomTool], Field(max_length=MAX_TOOLS)] | None,
    "tool_choice": Literal["auto", "none", "required"] | FunctionTool | _Object | None,
    "prompt": _batch(_Mixed | PromptWithMedia),
    "input": _batch(_Mixed),
    **dict.fromkeys(("content", "input_prefix", "input_suffix"), _Mixed),
    "json_schema": _Object | None,
    "logit_bias": dict[str, float | bool] | Sequence[tuple[int | str, float | bool]] | None,
    "negative_prompt": str | list[int] | list[ChatMessage] | None,
    "options": create_model("OllamaOptions", **_OLLAMA_OPTIONS) | None,
}


class _Generator(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, record = super().model_schema(schema), schema["cls"]
        described.pop("description", None)  # Docstrings are not written for clients.
        properties, fields = described.get("properties", {}), record.model_fields
        if issubclass(record, RequestBody):
            for name in properties.keys() & fields.keys() & _SHAPES.keys():
                if _is_untyped(fields[name]):
                    properties[name] = self._schema_of(_SHAPES[name])
            for name in properties.keys() & _FIELD_OPTIONS.keys():
                properties[name]["description"] = _help_of(declared(Options)[_FIELD_OPTIONS[name]])
            for name, option in record.passed_options.items():
                if name not in fields:
                    kind = None if option.is_scalar else _SHAPES.get(name)
                    shape = self._schema_of(kind or _type_of(option))
                    properties[name] = shape | {"description": _help_of(option)}
        for field in fields.values():
            if isinstance(field.validation_alias, AliasChoices):
                first, *others = map(str, field.validation_alias.choices)
                properties[first]["description"] = f"Also spelled {' or '.join(others)}."
        return described

    def _schema_of(self, kind: Any) -> JsonSchemaValue:
        return self.generate_inner(TypeAdapter(kind).core_schema)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).lstrip("_")


def _is_untyped(field: Any) -> bool:
    return "typing.Any" in repr(field.annotation)


def _describe_bodies(records: Iterable[type[BaseModel]]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """A JSON reference for each body class, and the schemas that the references lead to."""
    references, schemas = models_json_schema(
        [(record, "validation") for record in dict.fromkeys(records)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    return {record: found for (record, _), found in references.items()}, schemas["$defs"]


_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}


def describe(
    tables: Mapping[ModuleType, Sequence[Operation]],
    envelope_of: Callable[[str], Envelope],
    needs_key: Callable[[str], bool],
    prefix: str,
) -> dict[str, Any]:
    """`tables` has each module's routes, which are tagged with its name and its summary line."""
    bodies, schemas = _describe_bodies(r.body for table in tables.values() for r in table if r.body)
    paths: dict[str, dict[str, Any]] = {}
    tags = []
    for module, table in tables.items():
        tag = module.__name__.rpartition(".")[2]
        tags.append({"name": tag, "description": (module.__doc__ or "").partition("\n")[0]})
        for route in table:
            described: dict[str, Any] = {
                "tags": [tag],
                "parameters": _parameters(route),
                "responses": _responses(envelope_of(route.path)),
                "security": [{name: []} for name in _KEYS if needs_key(route.path)],
            }
            if route.body:
                kind = "multipart/form-data" if route.form else "application/json"
                content = {kind: {"schema": bodies[route.body]}}
                described["requestBody"] = {"required": True, "content": content}
            for method in sorted((route.methods or set()) - {"HEAD"}):
                id = re.sub(r"\W+", "_", method.lower() + route.path_format).rstrip("_")
                operations = paths.setdefault(route.path_format, {})
                operations[method.lower()] = {"operationId": id, **described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenmill", "version": __version__},
        "servers": [{"url": prefix or "/"}],
        "tags": tags,
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
    }


def _parameters(route: Operation) -> list[dict[str, Any]]:
    given = [(name, "path", str) for name in route.param_convertors]
    given += [(name, "query", kind) for name, kind in route.query.items()]
    return [
        {"name": name, "in": at, "required": at == "path", "schema": TypeAdapter(of).json_schema()}
        for name, at, of in given
    ]


def _responses(envelope: Envelope) -> dict[str, Any]:
    example = envelope(RequestError("what is wrong, and what to do about it"))
    return {
        "200": {"description": "The answer, in the shape that this dialect's clients read."},
        "default": {
            "description": "A refusal.",
            "content": {"application/json": {"schema": {"type": "object"}, "example": example}},
        },
    }
