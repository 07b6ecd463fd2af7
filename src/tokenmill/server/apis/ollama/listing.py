"""Ollama's lists of models. None of them loads one."""

import hashlib
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from tokenmill.library import Info
from tokenmill.server.apis.ollama.reply import date
from tokenmill.server.apis.ollama.request import NamedModel
from tokenmill.server.catalog import Catalog, CatalogEntry
from tokenmill.server.handling.bodies import read_json
from tokenmill.server.handling.context import catalog_of, fresh_catalog
from tokenmill.server.handling.replies import json_response
from tokenmill.server.handling.routes import Operation
from tokenmill.server.workers import run_in_thread

VERSION = "0.12.11"
"""Ollama's version, not ours, since clients choose features by it."""

_NEVER = 2**33  # in the year 2242
_CAPABILITIES = {
    **{name: name for name in ("completion", "tools", "thinking", "vision", "embedding")},
    "infill": "insert",
}


async def _version(request: Request) -> Response:
    return json_response({"version": VERSION})


async def _tags(request: Request) -> Response:
    catalog = await fresh_catalog(request)
    models = []
    for entry in catalog:
        info = await entry.local_info()
        models.append(_summary(entry, info) | {"modified_at": _modified(info, catalog)})
    return json_response({"models": models})


async def _running(request: Request) -> Response:
    models = []
    for entry in catalog_of(request):
        if (instance := entry.instance) and (model := instance.model):
            state = {
                "size": model.memory_bytes + model.cpu_bytes,
                "size_vram": model.memory_bytes if model.on_gpu else 0,
                "expires_at": date(min(instance.expires, _NEVER)),
                "context_length": model.ctx_size,
            }
            models.append(_summary(entry, await entry.local_info()) | state)
    return json_response({"models": models})


async def _show(request: Request) -> Response:
    catalog, body = await fresh_catalog(request), await read_json(request, NamedModel)
    entry = catalog.entry(body.model or body.name)
    info = await run_in_thread(entry.spec.describe)
    family = info.architecture
    # Editors fill whatever context they read here, so report the usable size, not the trained.
    context = entry.ctx_size or info.trained_context
    return json_response(
        {
            "modelfile": f"FROM {_tagged(entry)}\n",
            "parameters": f"num_ctx {context}",
            "template": info.chat_template or "{{ .Prompt }}",
            "details": details(info),
            "model_info": {
                "general.architecture": family,
                "general.basename": entry.name,
                "general.parameter_count": info.parameters,
                f"{family}.context_length": context,
                f"{family}.embedding_length": info.width,
                f"{family}.vocab_size": info.vocab_size,
            },
            "capabilities": [
                theirs for ours, theirs in _CAPABILITIES.items() if ours in info.capabilities
            ],
            "modified_at": _modified(info, catalog),
        }
    )


def _modified(info: Info | None, catalog: Catalog) -> str:
    with suppress(OSError):
        if info:
            return date(info.path.stat().st_mtime)
    return date(catalog.created)


def _summary(entry: CatalogEntry, info: Info | None) -> dict[str, Any]:
    name, size = _tagged(entry), info.bytes if info else 0
    # Clients use the digest only to tell models apart, so the weights are not hashed.
    digest = hashlib.sha256(f"{name} {size}".encode()).hexdigest()
    return {"name": name, "model": name, "size": size, "digest": digest, "details": details(info)}


def _tagged(entry: CatalogEntry) -> str:
    name = entry.name
    return name if ":" in name else f"{name}:latest"


def details(info: Info | None) -> dict[str, Any]:
    family, count = (info.architecture, info.parameters) if info else ("", 0)
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return {
        "parent_model": "",
        "format": info.format if info else "",
        "family": family,
        "families": [family],
        "parameter_size": size if info else "",
        "quantization_level": info.quantization if info else "",
    }


ROUTES = [
    Operation("/api/version", _version),
    Operation("/api/tags", _tags),
    Operation("/api/ps", _running),
    Operation("/api/show", _show, NamedModel),
]
