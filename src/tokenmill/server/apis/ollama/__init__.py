"""Ollama's dialect: chat, generation, embeddings, and listing, pulling and deleting models."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.server.apis.ollama import embed, listing, managing
from tokenmill.server.apis.ollama.reply import GenerateReply, OllamaChatReply, envelope, line
from tokenmill.server.apis.ollama.request import GenerateBody, OllamaChatBody
from tokenmill.server.handling.bodies import read_body
from tokenmill.server.handling.context import (
    acquire_model,
    catalog_of,
    entry_for,
    require_operator,
)
from tokenmill.server.handling.replies import json_response
from tokenmill.server.handling.routes import Operation, run_with_model

__all__ = ["ROUTES", "envelope", "line"]


def _generation_route(
    path: str,
    schema: type[OllamaChatBody | GenerateBody],
    reply: type[OllamaChatReply | GenerateReply],
) -> Operation:
    async def endpoint(request: Request) -> Response:
        body = await read_body(request, schema)
        if not body.is_empty:
            return await run_with_model(request, body, reply)
        # Ollama's clients load and unload a model by a request that has no prompt.
        entry, unload = await entry_for(request, body.model), body.keep_alive == 0
        if unload:
            require_operator(request)
            if (instance := entry.instance) and not entry.pinned:
                catalog_of(request).pool.unload(instance)
        else:
            await acquire_model(request, body.model, keep_alive=body.keep_alive_seconds)
        return json_response(reply.empty(body.model or entry.name, "unload" if unload else "load"))

    return Operation(path, endpoint, schema, query={"autoload": bool})


async def _refuse_managing(request: Request) -> Response:
    raise HTTPException(501, "models cannot be created, copied or pushed here, but only pulled")


ROUTES = [
    _generation_route("/api/chat", OllamaChatBody, OllamaChatReply),
    _generation_route("/api/generate", GenerateBody, GenerateReply),
    *embed.ROUTES,
    *listing.ROUTES,
    *managing.ROUTES,
    *(
        Operation(f"/api/{verb}", _refuse_managing, methods=["POST", "DELETE"])
        for verb in ("push", "create", "copy")
    ),
]
