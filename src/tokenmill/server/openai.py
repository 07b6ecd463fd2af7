"""OpenAI's dialect: chat completions, text completions and the list of models."""

import asyncio
import json
import secrets
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenmill.errors import RequestError, TokenmillError
from tokenmill.library import Answer, AsyncStream, Delta, Model, Options, Usage
from tokenmill.server import wire
from tokenmill.server.catalog import Catalog
from tokenmill.server.unsupported import refuse_unsupported

_quote = json.JSONEncoder(ensure_ascii=False).encode

# llama.cpp's clients write -1 for "no limit".
_Limit = Annotated[int, Field(ge=-1)]


class _StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class _Body(BaseModel):
    """The fields of both kinds of completion. Their ranges are the library's to check."""

    model_config = ConfigDict(strict=True, extra="allow")

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n_predict: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    max_tokens: _Limit | None = None
    stop: Any = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_k: _Limit | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    def options(self) -> Options:
        limits = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        limit = next((limit for limit in limits if limit is not None), None)
        return Options(
            max_tokens=None if limit == -1 else limit,
            stop=None if self.stop == "" else self.stop,
            ignore_eos=self.ignore_eos,
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=None if self.seed == -1 else self.seed,
        )

    @abstractmethod
    def submit(self, model: Model) -> AsyncStream: ...

    @abstractmethod
    def whole_content(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def chunk_content(self, text: str) -> dict[str, Any]: ...

    def opening_content(self) -> dict[str, Any] | None:
        return None


class _ChatBody(_Body):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)

    def submit(self, model: Model) -> AsyncStream:
        return model.astream(self.messages, **self.options())

    def whole_content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def chunk_content(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}

    def opening_content(self) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}}


class _TextBody(_Body):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    prompt: Any

    def submit(self, model: Model) -> AsyncStream:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and all(isinstance(p, str | list) for p in prompt):
            if len(prompt) > 1:
                raise RequestError("prompt: a batch is not supported: send one prompt a request")
            prompt = prompt[0]
        if isinstance(prompt, str):
            # This route has no template, so its clients spell out the control tokens themselves.
            return model.astream(prompt, parse_special=True, **self.options())
        if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
            raise RequestError("prompt must be a string or a list of token ids")
        return model.astream(prompt, **self.options())

    def whole_content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def chunk_content(self, text: str) -> dict[str, Any]:
        return {"text": text}


class _Reply:
    """One request's answer in OpenAI's words, whole or as events."""

    def __init__(self, body: _Body, model: Model) -> None:
        self._body = body
        self._head = {
            "id": body.id_prefix + secrets.token_hex(16),
            "object": body.chunk_object if body.stream else body.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        # Chunks differ only in their text, so all around it is serialized once.
        self._before, _, self._after = self._chunk(body.chunk_content("?")).rpartition(b'"?"')

    def whole(self, answer: Answer) -> dict[str, Any]:
        choice = _choice(self._body.whole_content(answer.text), answer.finish_reason)
        return {**self._head, "choices": [choice], "usage": _usage(answer.usage)}

    def opening(self) -> bytes:
        content = self._body.opening_content()
        return b"" if content is None else self._chunk(content)

    def delta(self, delta: Delta) -> bytes:
        events = self._before + _quote(delta.text).encode() + self._after if delta.text else b""
        if delta.usage is None:
            return events
        events += self._chunk(self._body.chunk_content(""), delta.finish_reason)
        if self._body.stream_options and self._body.stream_options.include_usage:
            events += wire.event({**self._head, "choices": [], "usage": _usage(delta.usage)})
        return events + b"data: [DONE]\n\n"

    def error(self, error: TokenmillError) -> bytes:
        return wire.event(wire.envelope(error))

    def _chunk(self, content: dict[str, Any], finish_reason: str | None = None) -> bytes:
        return wire.event({**self._head, "choices": [_choice(content, finish_reason)]})


def _choice(content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _completions(schema: type[_Body]) -> Callable[[Request], Awaitable[Response]]:
    def submit(raw: bytes, catalog: Catalog) -> tuple[_Body, Model, AsyncStream]:
        body = wire.parse(raw, schema)
        refuse_unsupported(body.model_extra or {})
        model = catalog.find(body.model)
        return body, model, body.submit(model)

    async def endpoint(request: Request) -> Response:
        raw = await wire.read_body(request)
        # Tokenizing a long prompt takes seconds, during which other answers must keep flowing.
        body, model, stream = await asyncio.to_thread(submit, raw, request.app.state.catalog)
        reply = _Reply(body, model)
        if body.stream:
            return wire.EventResponse(stream, reply)
        return await wire.whole_response(request, stream, reply.whole)

    return endpoint


def _describe(model: Model, catalog: Catalog) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "tokenmill",
        "meta": {"n_ctx": model.ctx_size},
    }


async def _list_models(request: Request) -> Response:
    catalog: Catalog = request.app.state.catalog
    data = [_describe(model, catalog) for model in catalog]
    # Ollama's shape, which some clients of this route read in place of `data`.
    models = [{"name": m.name, "model": m.name, "capabilities": ["completion"]} for m in catalog]
    return JSONResponse({"object": "list", "data": data, "models": models})


async def _show_model(request: Request) -> Response:
    catalog: Catalog = request.app.state.catalog
    return JSONResponse(_describe(catalog.find(request.path_params["name"]), catalog))


ROUTES = [
    Route("/v1/chat/completions", _completions(_ChatBody), methods=["POST"]),
    Route("/chat/completions", _completions(_ChatBody), methods=["POST"]),
    Route("/v1/completions", _completions(_TextBody), methods=["POST"]),
    Route("/v1/models", _list_models),
    Route("/models", _list_models),
    Route("/v1/models/{name:path}", _show_model),
]
