"""/props: what a client may want to know of a model and of the server."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.library import Info
from tokenmill.media import MARKER
from tokenmill.server.apis.llama.params import params
from tokenmill.server.catalog import ModelProperties
from tokenmill.server.handling.bodies import RequestBody, read_body
from tokenmill.server.handling.context import (
    acquire_model,
    catalog_of,
    entry_for,
    require_operator,
    settings_of,
)
from tokenmill.server.handling.replies import build_info, json_response
from tokenmill.server.slots import DEFAULT_SLOT_COUNT


async def show(request: Request) -> Response:
    """Dashboards poll this, so it loads a model only if the request names one of several."""
    catalog, settings = catalog_of(request), settings_of(request)
    entry = await entry_for(request, name := request.query_params.get("model"))
    router = {
        "role": "router",
        "max_instances": catalog.max_loaded or 0,
        "models_autoload": catalog.autoload,
    }
    if name and catalog.has_several:
        await acquire_model(request, name)
    info = await entry.local_info()
    return json_response(
        {
            **(router if catalog.has_several and not name else {}),
            **_of_loaded_model(entry.properties),
            **(_of_files(info) if info else {}),
            "model_alias": entry.name,
            "media_marker": MARKER,
            "endpoint_slots": settings.slots,
            "endpoint_props": settings.props,
            "endpoint_metrics": True,
            "build_info": build_info(),
            "is_sleeping": entry.model is None,
        }
    )


def _of_loaded_model(properties: ModelProperties | None) -> dict[str, Any]:
    if properties is None:  # what llama.cpp's router sends for a model that is not loaded
        return {"default_generation_settings": {"params": None, "n_ctx": 0}}
    defaults = params(properties.adapters, properties.defaults)
    return {
        "default_generation_settings": {"params": defaults, "n_ctx": properties.ctx_size},
        "total_slots": properties.parallel or DEFAULT_SLOT_COUNT,
        **{name: properties.special_tokens.get(name, "") for name in ("bos_token", "eos_token")},
    }


def _of_files(info: Info) -> dict[str, Any]:
    tools = "tools" in info.capabilities
    return {
        "model_path": str(info.path),
        "modalities": {kind: kind in info.capabilities for kind in ("vision", "audio")},
        "chat_template": info.chat_template or "",
        "chat_template_caps": {"supports_tools": tools, "supports_tool_calls": tools},
    }


async def change(request: Request) -> Response:
    """Refuse any change. llama.cpp cannot change a property either, but silently ignores it."""
    require_operator(request)
    body = await read_body(request, RequestBody)
    await entry_for(request, body.model)  # to refuse an unknown name
    if not body.settings.props:
        raise HTTPException(501, "/props takes no POST: start the server with --props")
    if body.model_extra:
        raise HTTPException(400, f"{min(body.model_extra)!r:.40} cannot be changed")
    return json_response({"success": True})
