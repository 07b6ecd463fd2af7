"""A loaded model: it turns text, ids or messages into requests to its engine."""

import weakref
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Self, Unpack

from tokenmill.backends.batch import Runner
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine import Engine
from tokenmill.errors import RequestError
from tokenmill.library.conversation import Chat
from tokenmill.library.defaults import Defaults
from tokenmill.library.options import Options, Prompt
from tokenmill.library.planning import Planner
from tokenmill.library.results import Answer
from tokenmill.library.streams import AsyncStream, Stream


class Model:
    """Made by `load`. Any number of threads and tasks may use it at once, and share its batch."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner,
        *,
        draft: Runner | None = None,
        speculate: bool = True,
        chat_template: str | None = None,
    ) -> None:
        self.name = checkpoint.name
        self.runner = runner
        self.ctx_size = runner.context
        self.chat_template = chat_template or checkpoint.chat_template
        self.end_tokens = checkpoint.end_tokens
        self.special_tokens: Mapping[str, str] = checkpoint.tokenizer.named
        self._tokenizer = checkpoint.tokenizer
        self.checkpoint = checkpoint
        self._defaults = Defaults(checkpoint, {})
        self.defaults = self._defaults.sampling
        self.parallel = None
        self._plan = Planner(checkpoint, self.chat_template, self._defaults).plan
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
        return Stream(self, self._plan(prompt, parse_special, options))

    def astream(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> AsyncStream:
        """`stream`, for `async for`. It needs no event loop until it is read."""
        return AsyncStream(self, self._plan(prompt, parse_special, options))

    def chat(self, *, system: str | None = None, **options: Unpack[Options]) -> Chat:
        """Open a conversation. The options are the defaults of its turns."""
        chat = Chat(self, system, options)
        # A missing template or a bad option is refused now, not after the first message is typed.
        chat._plan([*chat.messages, {"role": "user", "content": "Hi"}], {})
        return chat

    def prompt_tokens(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> list[int]:
        """The ids that `generate` would give the model, even if they are too many for it."""
        return list(self._plan(prompt, parse_special, options).prompt_ids)

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        """`add_special` adds the tokens that open a text for this model, if it has any."""
        if not isinstance(text, str):
            raise RequestError(f"only text can be tokenized, not {type(text).__name__}")
        return self._tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """A whole text. With `special`, control tokens are spelled out and not left out."""
        tokens = [self._checked(token) for token in tokens]
        if not special:
            return self._tokenizer.decode(tokens)
        text = b"".join(map(self._tokenizer.spelling, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self._tokenizer.dummy_space else text

    def token_bytes(self, token: int) -> bytes:
        """Raw, so maybe part of a character. A control token has its spelling."""
        return self._tokenizer.spelling(self._checked(token))

    def close(self) -> None:
        """Free the model. Requests that have not finished raise EngineError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tokenmill.Model {self.name}>"

    def _checked(self, token: object) -> int:
        size = self.runner.vocab_size
        if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
            raise RequestError(
                f"token id {token!r:.40} is outside the vocabulary (0 to {size - 1})"
            )
        return int(token)
