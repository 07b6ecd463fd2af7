"""Reading a request's body into a record, away from the event loop."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenmill.errors import RequestError
from tokenmill.library import Model
from tokenmill.server.workers import off_loop

MAX_BODY_BYTES = 8 << 20


class Record(BaseModel):
    """A JSON object. A mistyped field is refused, and an unknown one ignored."""

    # A record's validator is built when its first request comes, not at start-up.
    model_config = ConfigDict(strict=True, defer_build=True)


class Body(Record):
    model_config = ConfigDict(extra="allow")

    model: str | None = None


AnyBody = TypeVar("AnyBody", bound=Body)


def or_text(expand: Callable[[str], dict[str, Any]]) -> BeforeValidator:
    """For a list that may be given as a string, which stands for the one item that this makes."""
    return BeforeValidator(lambda given: [expand(given)] if isinstance(given, str) else given)


def post(
    path: str,
    schema: type[AnyBody],
    handle: Callable[[AnyBody, Model], Response | Mapping[str, Any]],
) -> Route:
    """A route that hands its body, and the model that the body names, to `handle`."""

    def respond(raw: bytes, request: Request) -> Response:
        body = _parse(raw, schema)
        if not request.app.state.allow_request_templates:
            _refuse_template(body)
        result = handle(body, request.app.state.catalog.find(body.model))
        return result if isinstance(result, Response) else JSONResponse(result)

    async def endpoint(request: Request) -> Response:
        # Tokenizing a long prompt takes seconds, during which other answers must keep flowing.
        return await off_loop(respond, await _read(request), request)

    return Route(path, endpoint, methods=["POST"])


def _refuse_template(body: Body) -> None:
    """A template is a program. The sandbox bounds what it can reach, not its time or memory."""
    if (body.model_extra or {}).get("chat_template") is not None:
        raise RequestError(
            "chat_template is not allowed in a request: leave it out, or start the server with "
            "--allow-request-templates"
        )


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)


def _parse(body: bytes, schema: type[AnyBody]) -> AnyBody:
    try:
        return schema.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise RequestError(f"{where}: {first['msg']:.300}") from None
