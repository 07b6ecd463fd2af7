"""Embeddings."""

import base64
from typing import Any, Literal

from pydantic import AliasChoices, Field
from starlette.responses import Response

from tokenmill.errors import RequestError
from tokenmill.library import Embeddings, Model, Pending
from tokenmill.server.bodies import MAX_INPUTS, Body
from tokenmill.server.replies import Later, json_response


class EmbeddingBody(Body):
    input: Any = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] | None = None
    embd_normalize: int | None = None
    dimensions: int | None = None
    truncate: bool | None = None
    truncation_direction: Literal["right", "Right", "left", "Left"] = "right"
    prompt_name: str | None = None

    def start(self, model: Model) -> Pending[Embeddings]:
        inputs = self.input
        # As in llama.cpp, a list that has an id in it is one input.
        if isinstance(inputs, list) and any(type(each) is int for each in inputs):
            inputs = [inputs]
        if isinstance(inputs, list) and len(inputs) > MAX_INPUTS:
            raise RequestError(f"input: a batch may have at most {MAX_INPUTS} inputs")
        norm = self.settings.embd_normalize if self.embd_normalize is None else self.embd_normalize
        options = self.model_dump(include={"dimensions", "prompt_name"})
        options["truncate"] = self.truncate and self.truncation_direction.lower()
        return model.aembed(inputs, normalize=norm, **options)


def embed_as_openai(body: EmbeddingBody, model: Model) -> Response:
    def render(result: Embeddings) -> Response:
        if result.pooling == "none":
            raise RequestError("with the pooling none, ask /embedding for a row for each token")
        data: list[dict[str, Any]] = []
        for index, vector in enumerate(result.vectors):
            data.append({"object": "embedding", "index": index, "embedding": vector.tolist})
            if body.encoding_format == "base64":
                encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode()
                data[-1].update(embedding=encoded, encoding_format="base64")
        return json_response(listing(body, model, result.prompt_tokens) | {"data": data})

    return Later(body.start(model), render)


def embed_as_llama(body: EmbeddingBody, model: Model) -> Response:
    if body.encoding_format == "base64":
        raise RequestError("encoding_format: only /v1/embeddings has base64")

    def render(result: Embeddings) -> Response:
        inputs = ([row.tolist for row in rows] for rows in result.rows)
        return json_response([{"index": i, "embedding": rows} for i, rows in enumerate(inputs)])

    return Later(body.start(model), render)


def listing(body: Body, model: Model, tokens: int) -> dict[str, Any]:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"model": body.model or model.name, "object": "list", "usage": usage}
