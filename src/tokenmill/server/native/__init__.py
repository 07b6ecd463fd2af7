"""llama.cpp's own routes."""

from starlette.routing import Route

from tokenmill.server.bodies import Body, get, post
from tokenmill.server.native import adapters, infill, metrics, props, slots
from tokenmill.server.native.completion import CompletionBody, complete

ROUTES = [
    post("/completion", CompletionBody, complete),
    post("/completions", CompletionBody, complete),
    post("/infill", infill.InfillBody, infill.fill_in),
    get("/props", props.show),
    post("/props", Body, props.change),
    get("/slots", slots.show),
    Route("/slots/{id}", slots.act, methods=["POST"]),
    Route("/metrics", metrics.show),
    get("/lora-adapters", adapters.show),
    Route("/lora-adapters", adapters.change, methods=["POST"]),
]
