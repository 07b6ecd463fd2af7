"""What chat and text completions share: fields, and a reply that is a list of choices."""

import time
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from tokenmill.library import Model, Usage
from tokenmill.server import failures
from tokenmill.server.bodies import Record
from tokenmill.server.options import Generation, Limit, merge
from tokenmill.server.replies import AnySource, Reply, event, new_id


class _StreamOptions(Record):
    include_usage: bool | None = None


class _NamedSchema(Record):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class _ResponseFormat(_NamedSchema):
    """llama.cpp takes a `schema` beside the type too."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        definition = (self.json_schema or self).definition
        return {"type": "object"} if definition is None else definition


class CompletionBody(Generation):
    stream_options: _StreamOptions | None = None
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n: int | None = Field(None, validation_alias=AliasChoices("n", "n_cmpl"))
    best_of: int | None = None
    n_probs: int | None = None
    prompt_logprobs: int | None = None
    response_format: _ResponseFormat | None = None

    def options(self) -> dict[str, Any]:
        options = self.shared_options(self.max_completion_tokens, self.max_tokens)
        if self.response_format is not None:
            merge(options, "response_format", json_schema=self.response_format.constraint())
        merge(options, "n_probs", logprobs=self.n_probs or None)
        merge(options, "prompt_logprobs", prompt_logprobs=self.prompt_logprobs)
        return options | {"n": self.n, "best_of": self.best_of}


class CompletionReply(Reply[AnySource]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, source: AnySource, body: CompletionBody, model: Model) -> None:
        super().__init__(source, body.stream)
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }

    def ping(self) -> bytes:
        return b":\n\n"

    def error(self, error: Exception) -> bytes:
        return event(failures.envelope(error))

    def _completion(self, choices: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        return {**self._head, "choices": choices, "usage": counts}

    def _chunk(self, index: int, **fields: Any) -> bytes:
        return event({**self._head, "choices": [choice(index, **fields)]})

    def _ending(self, usage: Usage) -> bytes:
        counts = event(self._completion([], usage)) if self._include_usage else b""
        return counts + b"data: [DONE]\n\n"


def choice(
    index: int, logprobs: Any = None, finish_reason: str | None = None, **content: Any
) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}
