"""OpenAI's Responses dialect. A request carries its history, or names a response that is stored."""

from collections.abc import Callable, Sequence
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokenmill import budget
from tokenmill.errors import RequestError
from tokenmill.library import Model
from tokenmill.server.apis.common.messages import count_tokens
from tokenmill.server.apis.responses import input_items
from tokenmill.server.apis.responses.reply import ResponseReply, Save, envelope
from tokenmill.server.apis.responses.request import ResponsesBody
from tokenmill.server.apis.responses.store import (
    STORE,
    ResponseStore,
    StoredResponse,
    UnknownResponseError,
)
from tokenmill.server.handling.bodies import read_body
from tokenmill.server.handling.replies import json_response
from tokenmill.server.handling.routes import Operation, Result, run_with_model
from tokenmill.server.middleware.keys import caller_of
from tokenmill.server.middleware.uploads import footprint_of
from tokenmill.server.workers import run_in_thread

__all__ = ["ROOTS", "ROUTES", "STORE_ROUTES", "envelope"]

ROOTS = ("/v1/responses", "/responses")


def _store_of(request: Request) -> tuple[ResponseStore, str]:
    """The store, and the caller's key in it."""
    return request.scope.get(STORE) or request.app.state.responses, caller_of(request.scope).id


def _memory_for(responses: Sequence[StoredResponse]) -> budget.Reservation:
    """A short request can name a long history, so that counts in the budget as a body would."""
    size = sum(footprint_of(response.items) for response in responses)
    return budget.reserve(min(size, (budget.shared.limit or 0) // 2), "the stored history")


def _post(path: str, handle: Callable[[ResponsesBody, Model, Save | None], Result]) -> Operation:
    """A route whose `handle` gets a body with the earlier turns, and a way to store its reply."""

    async def endpoint(request: Request) -> Response:
        body, (store, key) = await read_body(request, ResponsesBody), _store_of(request)
        earlier = store.conversation(key, body.previous_response_id or None)
        save = partial(store.add, key) if store.bytes_per_key and body.store is not False else None

        def with_earlier_turns(body: ResponsesBody, model: Model) -> Result:
            with _memory_for(earlier):
                return handle(body.after(earlier), model, save)

        return await run_with_model(request, body, with_earlier_turns)

    return Operation(path, endpoint, ResponsesBody, query={"autoload": bool})


async def _get_or_delete(request: Request) -> Response:
    id, (store, key) = f"resp_{request.path_params['id']}", _store_of(request)
    if (stored := store.get(key, id)) is None:
        raise HTTPException(404, f"the response {id!r:.60} is not stored")
    if request.method == "DELETE":
        store.delete(key, id)
        return json_response({"id": id, "object": "response", "deleted": True})
    if request.query_params.get("stream", "false").lower() != "false":
        raise RequestError("stream is not supported for a stored response: leave it out")
    return Response(stored.reply, media_type="application/json")


async def _list_input(request: Request) -> Response:
    id, (store, key) = f"resp_{request.path_params['id']}", _store_of(request)
    try:
        responses = store.conversation(key, id)
    except UnknownResponseError:
        raise HTTPException(
            404, f"the response {id!r:.60}, or one before it, is not stored"
        ) from None

    def respond() -> Response:
        with _memory_for(responses):
            return json_response(input_items.page(responses, request.query_params))

    return await run_in_thread(respond)


STORE_ROUTES = [
    route
    for root in ROOTS
    for route in (
        Operation(f"{root}/resp_{{id}}", _get_or_delete, methods=["GET", "DELETE"]),
        Operation(f"{root}/resp_{{id}}/input_items", _list_input, query=input_items.QUERY),
    )
]
"""They need only the store, so a cluster's ingress answers them itself."""
ROUTES = [
    *(_post(root, ResponseReply) for root in ROOTS),
    *(
        _post(f"{root}/input_tokens", lambda body, model, _: count_tokens(body, model))
        for root in ROOTS
    ),
    *STORE_ROUTES,
]
