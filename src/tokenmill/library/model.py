"""The calls of a loaded model: generate, stream, chat, infill, embed, rerank and transcribe."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Unpack

from tokenmill.errors import RequestError
from tokenmill.library import infilling
from tokenmill.library.base import ModelBase
from tokenmill.library.chats.chat import Chat
from tokenmill.library.generation import many
from tokenmill.library.generation.results import Answer
from tokenmill.library.generation.streams import AsyncStream, Stream
from tokenmill.library.pending import Pending
from tokenmill.library.retrieval import embedding, reranking
from tokenmill.library.retrieval.embedding import Embeddings, Inputs
from tokenmill.library.retrieval.reranking import Ranking
from tokenmill.options import (
    ChatSettings,
    EmbedOptions,
    Message,
    Options,
    Prompt,
    RerankOptions,
    TranscribeOptions,
)

if TYPE_CHECKING:
    from tokenmill.media import Medium
    from tokenmill.media.transcript import Transcript


class Model(ModelBase):
    """Made by `load`. Any number of threads and tasks may use it at once, and share its batch."""

    def generate(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> Answer:
        """Continue a text or a list of token ids, or answer a list of messages.

        With `parse_special`, the spelling of a control token in a text is that token.
        """
        return self.stream(prompt, parse_special=parse_special, **options).answer()

    async def agenerate(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> Answer:
        """`generate`, for asyncio. Cancelling the task cancels the request."""
        import asyncio  # Slow to import, and a caller that awaits has it already.

        # On a thread, since tokenizing a long prompt or fetching an image would block the loop.
        plan = await asyncio.to_thread(self._plan_to_run, prompt, parse_special, options)
        return await AsyncStream(self, plan).answer()

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: bool = True,
        parse_special: bool = False,
        **options: Unpack[Options],
    ) -> Generator[Answer, None, None]:
        """Yield `generate`'s answer to each prompt, in order. The prompts run together.

        With `progress`, a terminal or a notebook shows a bar. Closing or dropping the generator
        cancels the prompts that have started.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        start = partial(self.stream, parse_special=parse_special, **options)
        return many.answers(start, prompts, progress)

    def stream(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> Stream:
        """`generate`, piece by piece. The request starts, or is refused, at this call."""
        return Stream(self, self._plan_to_run(prompt, parse_special, options))

    def astream(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> AsyncStream:
        """`stream`, for `async for`. It needs no event loop until it is read."""
        return AsyncStream(self, self._plan_to_run(prompt, parse_special, options))

    def chat(
        self, *, messages: Sequence[Message] | None = None, **settings: Unpack[ChatSettings]
    ) -> Chat:
        """Open a conversation, which goes on from `messages` if there are any.

        The options among the settings are the defaults of its turns.
        """
        return Chat.from_messages(self, () if messages is None else messages, settings)

    def resume(self, path: str | os.PathLike[str], **changes: Unpack[ChatSettings]) -> Chat:
        """Go on with a chat that `Chat.save` wrote, with any model."""
        return Chat.resume(self, path, changes)

    def infill(
        self, prefix: str, suffix: str, *, extra: infilling.Files = (), **options: Unpack[Options]
    ) -> Answer:
        """Write the code between two texts. `extra` maps other files' names to their texts."""
        return self.generate(infilling.prompt(self, prefix, suffix, extra=extra), **options)

    def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        """A vector for a text or a list of token ids, or for each of a list of those."""
        return self.aembed(inputs, **options).result()

    def aembed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Pending[Embeddings]:
        """`embed`, to be awaited. The work starts, or is refused, at this call."""
        return embedding.start(self, inputs, options)

    def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Score how well each document answers the query."""
        return self.arerank(query, documents, **options).result()

    def arerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> Pending[Ranking]:
        """`rerank`, to be awaited. The work starts, or is refused, at this call."""
        return reranking.start(self, query, documents, options)

    def transcribe(self, audio: "Medium", **options: Unpack[TranscribeOptions]) -> "Transcript":
        """Speech as text, from a file's bytes, its `Path`, or (samples, rate)."""
        return self.atranscribe(audio, **options).result()

    def atranscribe(
        self, audio: "Medium", **options: Unpack[TranscribeOptions]
    ) -> "Pending[Transcript]":
        """`transcribe`, to be awaited. The work starts, or is refused, at this call."""
        from tokenmill.library import transcription

        return transcription.start(self, audio, options)
