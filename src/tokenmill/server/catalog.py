"""The models that a server offers, and which of them a request means.

Loading and unloading them is left to the library's `ModelPool`.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from starlette.exceptions import HTTPException

from tokenmill.errors import ModelError, TokenmillError
from tokenmill.library import Adapter, Info, Model
from tokenmill.library.pool import ModelPool, PoolEntry
from tokenmill.server.errors import explain
from tokenmill.server.slots import Slot
from tokenmill.server.workers import run_in_background, run_in_thread

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """A model's names, and how to load it when a request asks for it."""

    name: str
    load: Callable[[], Model]
    describe: Callable[[], Info]
    """Reads the model's metadata without loading its weights."""
    aliases: Sequence[str] = ()
    ctx_size: int | None = None
    """The context size, if a flag sets it. Otherwise it is known only after the load."""
    remote: bool = False
    """Whether `describe` may have to download the model."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `ServerSettings` that this model's preset overrides."""


class ModelProperties(NamedTuple):
    """The attributes of a loaded `Model` that the routes still report after it is unloaded."""

    ctx_size: int
    parallel: int | None
    defaults: Mapping[str, Any]
    adapters: Sequence[Adapter]
    special_tokens: Mapping[str, str]

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(*(getattr(model, name) for name in cls._fields))


class CatalogEntry(PoolEntry):
    """One model of the server, loaded or not. Other threads may load or unload it at any time."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec.name)
        self.spec = spec
        self.failure: str | None = None
        """Why its last load failed."""
        self.slots: dict[str, list[Slot]] = {}
        """llama.cpp's slots, by tenant. They are forgotten when the model is unloaded."""
        self._last_properties: ModelProperties | None = None
        self._capabilities: frozenset[str] | None = None

    @property
    def model(self) -> Model | None:
        return instance.model if (instance := self.instance) else None

    @property
    def status(self) -> str:
        instance = self.instance
        return "unloaded" if instance is None else "loaded" if instance.model else "loading"

    @property
    def properties(self) -> ModelProperties | None:
        """None until the model has been loaded once."""
        return ModelProperties.of(model) if (model := self.model) else self._last_properties

    @property
    def ctx_size(self) -> int | None:
        return (self.properties or self.spec).ctx_size

    @property
    def is_lost(self) -> bool:
        """Whether its engine has stopped, and the model could not be loaded again."""
        return not model.alive if (model := self.model) else self.died and self.failure is not None

    async def local_info(self) -> Info | None:
        """The model's metadata, or None if that needs a download or its files cannot be read."""
        return await run_in_thread(self._local_info)

    def _local_info(self) -> Info | None:
        if model := self.model:
            return model.info
        with suppress(TokenmillError):
            return None if self.spec.remote else self.spec.describe()
        return None

    async def can_do(self, task: str) -> bool:
        """`task` is one of `Info.capabilities`. A model that is not downloaded yet may do any."""
        if self._capabilities is None:
            if (info := await self.local_info()) is None:
                return self.spec.remote
            self._capabilities = info.capabilities
        # An embedder or a reranker that is built on a decoder can generate, but only nonsense.
        return task in (self._capabilities & {"embedding", "rerank"} or self._capabilities)

    def load(self) -> Model:
        return self.spec.load()

    def weight_bytes(self) -> int:
        return self.spec.describe().weight_bytes

    def pageable_bytes(self) -> int:
        return self.spec.describe().pageable_bytes

    def on_loaded(self, model: Model) -> None:
        if before := self._last_properties:  # Keep the scales that were set in /lora-adapters.
            model.set_adapter_scales({adapter.id: adapter.scale for adapter in before.adapters})
        self.failure, self._last_properties, self.slots = None, ModelProperties.of(model), {}

    def on_unload(self, model: Model) -> None:
        self._last_properties, self.slots = ModelProperties.of(model), {}

    def on_failure(self, error: Exception) -> None:
        self.failure = explain(error)[1]
        is_bug = not isinstance(error, TokenmillError)
        log.warning("%s was not loaded: %s", self.name, error, exc_info=is_bug)


class Catalog:
    """The server's models by name. The keywords but `autoload` are the limits of its pool."""

    def __init__(
        self,
        models: Iterable[Model | ModelSpec],
        *,
        memory: int | None = None,
        max_loaded: int | None = None,
        keep_alive: float | None = None,
        autoload: bool = True,
    ) -> None:
        self.pool = ModelPool(
            memory=memory, max_loaded=max_loaded, keep_alive=keep_alive, run=run_in_background
        )
        self.created = int(time.time())
        self.max_loaded = max_loaded
        self.autoload = autoload
        """Whether a request for a model that is not loaded may load it."""
        self._entries: list[CatalogEntry] = []
        self._by_name: dict[str, CatalogEntry] = {}
        for model in models:
            self._add(model)

    def __iter__(self) -> Iterator[CatalogEntry]:
        return iter(self._entries)

    @property
    def has_several(self) -> bool:
        return len(self._entries) > 1

    def named(self, name: str) -> CatalogEntry:
        """The model with this name or alias. Any other name is a 404."""
        if (entry := self._by_name.get(_normalized(name))) is None:
            names = ", ".join(each.name for each in self)
            raise HTTPException(404, f"no model is named {name[:200]!r}: this server has {names}")
        return entry

    def entry(self, name: str | None) -> CatalogEntry:
        """As `named`, but no name means the first model, and a lone model takes any name."""
        if not name or not self.has_several:
            return self._entries[0]
        return self.named(name)

    async def entry_for(self, task: str, name: str | None) -> CatalogEntry:
        """As `entry`, but only models that can do `task` count as the first or the lone one.

        So a client that sends its own maker's model names finds the chat model beside an embedder.
        """
        if self.has_several and not (name and _normalized(name) in self._by_name):
            capable = []
            for entry in self:
                if await entry.can_do(task):
                    capable.append(entry)
                    if not name or len(capable) > 1:
                        break
            if len(capable) == 1:
                return capable[0]
        return self.entry(name)

    def check_health(self) -> bool:
        """Reload each model whose engine has stopped, and tell whether any model can answer."""
        for entry in self:
            self.pool.reload_if_dead(entry)
        return not self._entries or not all(entry.is_lost for entry in self)

    async def close(self) -> None:
        """Close the models. Each open request ends with an error that its client can read."""
        await run_in_thread(self.pool.close)

    def _add(self, given: Model | ModelSpec) -> None:
        if isinstance(given, ModelSpec):
            entry = CatalogEntry(given)
        else:
            entry = CatalogEntry(ModelSpec(given.name, lambda: given, lambda: given.info))
            self.pool.pin(entry, given)
        self._entries.append(entry)
        for name in (entry.name, *entry.spec.aliases):
            if self._by_name.setdefault(_normalized(name), entry) is not entry:
                raise ModelError(f"two models are named {name}, so no request could choose")


def _normalized(name: str) -> str:
    """Ollama's clients add the tag :latest, and ignore letter case."""
    return name.casefold().removesuffix(":latest")
