"""/props: what a client may want to know of a model and of the server."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tokenmill.library import Model
from tokenmill.media import MARKER
from tokenmill.server.bodies import Body
from tokenmill.server.native.params import params
from tokenmill.server.replies import build_info
from tokenmill.server.slots import slots_of
from tokenmill.server.visits import settings_of


def show(request: Request, model: Model) -> dict[str, Any]:
    settings, tools = settings_of(request), "tools" in model.capabilities
    defaults = {"params": params(model, model.defaults), "n_ctx": model.ctx_size}
    return {
        "default_generation_settings": defaults,
        "total_slots": len(slots_of(model)),
        "model_alias": model.name,
        "model_path": str(model.info.path),
        "modalities": {kind: kind in model.capabilities for kind in ("vision", "audio")},
        "media_marker": MARKER,
        "endpoint_slots": settings.slots,
        "endpoint_props": settings.props,
        "endpoint_metrics": True,
        "chat_template": model.chat_template or "",
        "chat_template_caps": {"supports_tools": tools, "supports_tool_calls": tools},
        "bos_token": model.special_tokens.get("bos_token", ""),
        "eos_token": model.special_tokens.get("eos_token", ""),
        "build_info": build_info(),
        "is_sleeping": False,
    }


def change(body: Body, model: Model) -> dict[str, Any]:
    """llama.cpp has no property that can be changed either, but says nothing of it."""
    if not body.settings.props:
        raise HTTPException(501, "/props takes no POST: start the server with --props")
    if body.model_extra:
        raise HTTPException(400, f"{min(body.model_extra)!r:.40} cannot be changed")
    return {"success": True}
