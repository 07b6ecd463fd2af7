"""A model's tokenizer, for clients that have none. It takes llama.cpp's field names and vLLM's."""

from typing import Any

from pydantic import AliasChoices, Field
from starlette.requests import Request

from tokenmill.library import Model
from tokenmill.server.bodies import Body, get, post


class _Tokenize(Body):
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool | None = Field(
        None, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool | None = None
    with_pieces: bool | None = None


class _Detokenize(Body):
    tokens: list[int] = Field(fail_fast=True)


def _tokenize(body: _Tokenize, model: Model) -> dict[str, Any]:
    parse_special = body.parse_special is not False
    ids = model.tokenize(
        body.content, add_special=bool(body.add_special), parse_special=parse_special
    )
    if body.with_pieces:
        return {"tokens": [{"id": id, "piece": _piece(model.token_bytes(id))} for id in ids]}
    return {"tokens": ids}


def _piece(raw: bytes) -> str | list[int]:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)


def _detokenize(body: _Detokenize, model: Model) -> dict[str, Any]:
    text = model.detokenize(body.tokens, special=True)
    return {"content": text, "prompt": text}


def _tokenizer_info(request: Request, model: Model) -> dict[str, Any]:
    return {**model.special_tokens, "chat_template": model.chat_template}


ROUTES = [
    post("/tokenize", _Tokenize, _tokenize),
    post("/detokenize", _Detokenize, _detokenize),
    get("/tokenizer_info", _tokenizer_info),
]
