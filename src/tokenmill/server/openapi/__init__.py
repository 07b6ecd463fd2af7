"""The OpenAPI description, derived from the route table. Only a request for it imports this."""

import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter

from tokenmill.errors import RequestError
from tokenmill.server.failures import Envelope
from tokenmill.server.openapi.schemas import describe_bodies
from tokenmill.server.routes import Operation
from tokenmill.version import __version__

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
    """`tables` has the routes of each module, whose name and first line make their tag."""
    bodies, schemas = describe_bodies(r.body for table in tables.values() for r in table if r.body)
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
