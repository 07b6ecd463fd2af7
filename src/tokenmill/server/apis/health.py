"""The server itself, and whether it is able to answer."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tokenmill.server.handling.context import catalog_of
from tokenmill.server.handling.routes import Operation


async def _health(request: Request) -> Response:
    if request.app.state.admission.draining:
        raise HTTPException(503, "the server is shutting down")
    if not catalog_of(request).started.done():
        raise HTTPException(503, "Loading model")  # llama.cpp's words, which scripts look for
    if not catalog_of(request).check_health():
        raise HTTPException(503, "no model is left that works: see the log, and restart the server")
    return JSONResponse({"status": "ok"})


ROUTES = [Operation("/health", _health), Operation("/v1/health", _health)]
