"""Conversations that are addressed by id, for callers that cannot hold Python objects."""

import os
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self, Unpack
from weakref import WeakSet

from tokenmill import forks
from tokenmill.errors import ChatExistsError, ChatNotFoundError, EngineError
from tokenmill.library.chats.chat import Chat, TurnOptions
from tokenmill.library.generation.results import Answer
from tokenmill.library.loading import load
from tokenmill.library.model import Model
from tokenmill.library.pool import ModelInstance, ModelPool, PoolEntry
from tokenmill.library.saved import FilePath
from tokenmill.library.threads import on_own_thread
from tokenmill.options import ChatSettings


class _RuntimeEntry(PoolEntry):
    """Conversations share a model if both its name and the options of `load` are equal."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(name)
        self.options = options

    def load(self) -> Model:
        return load(self.name, **self.options)


class Runtime:
    """Holds conversations, and loads and frees their models.

    Any number of threads and tasks may use it at once. The keywords are options of `load`.
    """

    def __init__(self, **loading: Any) -> None:
        self._loading = loading
        self._lock = threading.Lock()  # never held while a model loads, answers or closes
        self._pool = ModelPool(keep_alive=0)  # A model is closed with its last conversation.
        self._entries: WeakSet[_RuntimeEntry] = WeakSet()
        self._chats: dict[Hashable, tuple[Chat, ModelInstance]] = {}
        self._opening: set[Hashable] = set()
        self._closed = False
        forks.notify_in_child(self)

    def forked(self) -> None:
        """The parent's conversations raise EngineError here. New ones load their own models."""
        self._lock, self._opening, self._entries = threading.Lock(), set(), WeakSet()

    def create(
        self,
        id: Hashable,
        model: FilePath,
        *,
        resume: FilePath | None = None,
        loading: Mapping[str, Any] | None = None,
        **settings: Unpack[ChatSettings],
    ) -> None:
        """Open a conversation, or `resume` a saved one. `loading` adds to the runtime's options."""
        name = os.path.realpath(model) if os.path.exists(model) else os.fspath(model)
        entry = self._reserve(id, name, {**self._loading, **(loading or {})})
        with ExitStack() as always, ExitStack() as on_error:
            always.callback(self._opening.remove, id)
            if (old := entry.instance) and old.model and not old.model.alive:
                old.model.close()  # Its conversations may outlast it, and must not keep its memory.
                self._pool.unload(old)
            instance = self._pool.acquire(entry)
            on_error.callback(self._pool.release, instance)
            instance.ready.result()
            loaded = instance.model
            assert loaded is not None
            chat = loaded.chat(**settings) if resume is None else loaded.resume(resume, **settings)
            with self._lock:
                self._check_open()
                self._chats[id] = chat, instance
            on_error.pop_all()

    def chat(self, id: Hashable, text: str, **options: Unpack[TurnOptions]) -> Answer:
        """As `Chat.send`."""
        with self._using(id) as chat:
            return chat.send(text, **options)

    def stop(self, id: Hashable) -> None:
        """As `Chat.stop`."""
        self[id].stop()

    def destroy(self, id: Hashable) -> None:
        """End a conversation and any answer in progress.

        A model is freed with its last conversation.
        """
        with self._lock:
            chat, instance = self._find(id)
            del self._chats[id]
        chat.close()
        self._pool.release(instance)

    def close(self) -> None:
        """Destroy every conversation."""
        with self._lock:
            self._closed = True
            chats, self._chats = self._chats, {}
        for chat, instance in chats.values():
            chat.close()
            self._pool.release(instance)

    async def acreate(
        self,
        id: Hashable,
        model: FilePath,
        *,
        resume: FilePath | None = None,
        loading: Mapping[str, Any] | None = None,
        **settings: Unpack[ChatSettings],
    ) -> None:
        """If the task is cancelled, the conversation is destroyed as soon as it has opened."""
        await on_own_thread(
            lambda: self.create(id, model, resume=resume, loading=loading, **settings),
            undo=lambda: self.destroy(id),
        )

    async def achat(self, id: Hashable, text: str, **options: Unpack[TurnOptions]) -> Answer:
        with self._using(id) as chat:
            return await chat.asend(text, **options)

    async def astop(self, id: Hashable) -> None:
        self.stop(id)

    async def adestroy(self, id: Hashable) -> None:
        await on_own_thread(lambda: self.destroy(id))

    async def aclose(self) -> None:
        await on_own_thread(self.close)

    @property
    def ids(self) -> list[Hashable]:
        return list(self._chats)

    def __contains__(self, id: Hashable) -> bool:
        return id in self._chats

    def __getitem__(self, id: Hashable) -> Chat:
        """The conversation itself, for its `messages`, `save` and `send_results`."""
        return self._find(id)[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _find(self, id: Hashable) -> tuple[Chat, ModelInstance]:
        if (found := self._chats.get(id)) is None:
            raise ChatNotFoundError(f"there is no conversation {id!r:.80}: create it first")
        return found

    @contextmanager
    def _using(self, id: Hashable) -> Iterator[Chat]:
        chat = self[id]
        try:
            yield chat
        except EngineError:
            if chat.closed:
                raise ChatNotFoundError(f"the conversation {id!r:.80} was destroyed") from None
            raise

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the runtime is closed")

    def _reserve(self, id: Hashable, name: str, options: Mapping[str, Any]) -> _RuntimeEntry:
        """Claim the id, and find or make the pool's entry for the model."""
        with self._lock:
            self._check_open()
            if id in self._chats or id in self._opening:
                raise ChatExistsError(f"the conversation {id!r:.80} exists: destroy it first")
            self._opening.add(id)
            for entry in self._entries:
                if (entry.name, entry.options) == (name, options):
                    return entry
            self._entries.add(entry := _RuntimeEntry(name, options))
            return entry
