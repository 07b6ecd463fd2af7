"""The list of models, in OpenAI's or Anthropic's shape, and loading and unloading one."""

from datetime import UTC, datetime
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.errors import RequestError
from tokenmill.library import Info
from tokenmill.server.apis.ollama.listing import details
from tokenmill.server.catalog import Catalog, CatalogEntry
from tokenmill.server.handling.bodies import JsonObject, read_json
from tokenmill.server.handling.context import fresh_catalog, require_operator
from tokenmill.server.handling.replies import json_response
from tokenmill.server.handling.routes import Operation

# llama-server sends these too, and leaves them empty.
_BLANKS: dict[str, Any] = {
    **dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), ""),
    "type": "model",
    "tags": [""],
}


class _ModelName(JsonObject):
    model: str


async def _list_models(request: Request) -> Response:
    catalog = await fresh_catalog(request)
    if _is_anthropic(request):
        return json_response(await _anthropic_list(request, catalog))
    data, models = [], []
    for entry in catalog:
        info = await entry.local_info()
        data.append(described := _openai_model(entry, info, catalog.created))
        # Ollama's shape, which some clients of this route read in place of `data`.
        names = {"name": entry.name, "model": entry.name, "capabilities": described["capabilities"]}
        models.append(names | _BLANKS | {"details": details(info)})
    return json_response({"object": "list", "data": data, "models": models})


async def _show_model(request: Request) -> Response:
    catalog = await fresh_catalog(request)
    entry = catalog.entry(request.path_params["name"])
    if _is_anthropic(request):
        return json_response(await _anthropic_model(entry, catalog.created))
    return json_response(_openai_model(entry, await entry.local_info(), catalog.created))


def _openai_model(entry: CatalogEntry, info: Info | None, created: int) -> dict[str, Any]:
    status: dict[str, Any] = {"value": entry.status}
    if entry.failure and not entry.instance:
        status |= {"failed": True, "error": entry.failure}
    capabilities = set(info.capabilities if info else ())
    if capabilities & {"vision", "audio"}:
        capabilities.add("multimodal")
    described = {
        "id": entry.name,
        "aliases": [entry.name, *entry.spec.aliases],
        "tags": [],
        "object": "model",
        "created": created,
        "owned_by": "tokenmill",
        "status": status,
        "capabilities": sorted(capabilities),
    }
    if info is None:
        return described
    meta = {
        "n_vocab": info.vocab_size,
        "n_ctx_train": info.trained_context,
        "n_embd": info.width,
        "n_params": info.parameters,
        "size": info.bytes,
    }
    # Unless a flag sets it, the context is known only once the model has been loaded.
    context = entry.ctx_size
    return described | {"meta": meta | {"n_ctx": context} if context else meta}


async def _load(request: Request) -> Response:
    """Start the load and answer at once. The client then polls the model's status."""
    require_operator(request)
    catalog = await fresh_catalog(request)
    entry = catalog.named((await read_json(request, _ModelName)).model)
    if entry.instance is not None:
        raise RequestError("model is already running")
    if info := await entry.local_info():
        catalog.pool.check_size(entry, info.weight_bytes - info.pageable_bytes)
    catalog.pool.release(catalog.pool.acquire(entry))  # The load goes on in the background.
    return json_response({"success": True})


async def _unload(request: Request) -> Response:
    require_operator(request)
    catalog = await fresh_catalog(request)
    name = (await read_json(request, _ModelName)).model
    try:
        entry = catalog.named(name)
    except HTTPException as unknown:
        raise RequestError(unknown.detail) from None
    if (instance := entry.instance) is None:
        raise RequestError("model is not running")
    if entry.pinned:
        raise RequestError(f"{entry.name} was handed to the server loaded, so it has to stay")
    catalog.pool.unload(instance)
    return json_response({"success": True})


def _is_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers


async def _anthropic_list(request: Request, catalog: Catalog) -> dict[str, Any]:
    """All the models, unless the query has a `limit`, an `after_id` or a `before_id`."""
    query, entries = request.query_params, [*catalog]
    limit = query.get("limit", "1000")
    if not (limit.isascii() and limit.isdigit() and len(limit) <= 4 and int(limit) > 0):
        raise RequestError(f"limit must be an integer from 1 to 9999, not {limit!r:.40}")
    if "before_id" in query:
        entries = entries[: entries.index(catalog.named(query["before_id"]))]
        shown = entries[-int(limit) :]
    else:
        if "after_id" in query:
            entries = entries[entries.index(catalog.named(query["after_id"])) + 1 :]
        shown = entries[: int(limit)]
    return {
        "data": [await _anthropic_model(entry, catalog.created) for entry in shown],
        "has_more": len(shown) < len(entries),
        "first_id": shown[0].name if shown else None,
        "last_id": shown[-1].name if shown else None,
    }


async def _anthropic_model(entry: CatalogEntry, created: int) -> dict[str, Any]:
    info, context = await entry.local_info(), entry.ctx_size
    return {
        "type": "model",
        "id": entry.name,
        "display_name": entry.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
        "capabilities": _anthropic_capabilities(info.capabilities) if info else None,
    }


def _anthropic_capabilities(capabilities: frozenset[str]) -> dict[str, Any]:
    yes, no = {"supported": True}, {"supported": False}
    chats, thinks, sees = (
        {"supported": name in capabilities} for name in ("tools", "thinking", "vision")
    )
    modes = {"enabled": thinks, "adaptive": thinks, "disabled": yes, "between_tools": yes}
    return {
        **dict.fromkeys(("async_tools", "batch", "citations", "code_execution"), no),
        "server_tools": no | {"code_execution": no, "web_search": no},
        "context_management": chats | {"clear_thinking_20251015": chats},
        "effort": thinks | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), thinks),
        "thinking": thinks | {"types": modes},
        "image_input": sees,
        "pdf_input": chats,
        "structured_outputs": chats,
    }


ROUTES = [
    Operation("/v1/models", _list_models),
    Operation("/models", _list_models),
    Operation("/v1/models/{name:path}", _show_model),
    Operation("/models/load", _load, _ModelName),
    Operation("/models/unload", _unload, _ModelName),
]
