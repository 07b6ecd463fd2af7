"""The list of models."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tokenmill.library import Model
from tokenmill.server.catalog import Catalog


async def list_models(request: Request) -> Response:
    catalog: Catalog = request.app.state.catalog
    data = [_describe(model, catalog) for model in catalog.loaded()]
    # Ollama's shape, which some clients of this route read in place of `data`.
    models = [
        {"name": m.name, "model": m.name, "capabilities": ["completion"]} for m in catalog.loaded()
    ]
    return JSONResponse({"object": "list", "data": data, "models": models})


async def show_model(request: Request) -> Response:
    catalog: Catalog = request.app.state.catalog
    return JSONResponse(_describe(catalog.find(request.path_params["name"]), catalog))


def _describe(model: Model, catalog: Catalog) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "tokenmill",
        "meta": {"n_ctx": model.ctx_size},
    }
