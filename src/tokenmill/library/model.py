"""A loaded model: it turns text, ids or messages into requests to its engine."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from tokenmill.backends.batch import Runner
from tokenmill.chat import ChatTemplate
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine import Engine, Request, Sampling
from tokenmill.errors import ModelError, RequestError
from tokenmill.library.conversation import Chat
from tokenmill.library.options import Options, Prompt, make_request
from tokenmill.library.streams import Answer, AsyncStream, Stream


class Model:
    """Made by `load`. Any number of threads and tasks may use it at once, and share its batch."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner,
        *,
        draft: Runner | None = None,
        speculate: bool = True,
    ) -> None:
        self.name = checkpoint.name
        self.runner = runner
        self.ctx_size = runner.context
        self.chat_template = checkpoint.chat_template
        self._tokenizer = checkpoint.tokenizer
        self._template = ChatTemplate(checkpoint.chat_template, checkpoint.tokenizer)
        self._sampling = _recommended_sampling(checkpoint)
        self.engine = Engine(
            runner, checkpoint.tokenizer, checkpoint.end_tokens, speculate=speculate, draft=draft
        )
        # The engine's thread keeps the engine alive, so a forgotten model must close it.
        self._close = weakref.finalize(self, self.engine.close)

    def generate(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> Answer:
        """Continue a text or a list of token ids, or answer a list of messages.

        With `parse_special`, the spelling of a control token in a text is that token.
        """
        return self.stream(prompt, parse_special=parse_special, **options).answer()

    def stream(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> Stream:
        """`generate`, piece by piece. The request starts, or is refused, at this call."""
        return Stream(self, self._request(prompt, parse_special, options))

    def astream(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> AsyncStream:
        """`stream`, for `async for`. It needs no event loop until it is read."""
        return AsyncStream(self, self._request(prompt, parse_special, options))

    def chat(self, *, system: str | None = None, **options: Unpack[Options]) -> Chat:
        """Open a conversation. The options are the defaults of its turns."""
        chat = Chat(self, system, options)
        # A missing template or a bad option is refused now, not after the first message is typed.
        self._request([*chat.messages, {"role": "user", "content": "Hi"}], False, options)
        return chat

    def close(self) -> None:
        """Free the model. Requests that have not finished raise EngineError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tokenmill.Model {self.name}>"

    def _request(self, prompt: Any, parse_special: bool, options: Options) -> Request:
        if isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt, add_special=True, parse_special=parse_special)
            return make_request(ids, self._sampling, options)
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            kind = type(prompt).__name__
            raise RequestError(f"a prompt is text, token ids or a list of messages, not {kind}")
        if parse_special:
            raise RequestError("parse_special applies only to a prompt that is text")
        if prompt and isinstance(prompt[0], Mapping):
            ids = self._template.encode(prompt)
            return make_request(ids, self._sampling, options, starts_text=True)
        return make_request(prompt, self._sampling, options)


def _recommended_sampling(checkpoint: Checkpoint) -> Sampling:
    recommended: Mapping[str, Any] = checkpoint.sampling
    try:
        return Sampling(**recommended)
    except RequestError as error:
        raise ModelError(f"{checkpoint.name} recommends invalid sampling: {error}") from None
