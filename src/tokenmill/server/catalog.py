"""The models that a server offers, and which of them a request means.

Loading and unloading them is left to the library's `ModelPool`.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from starlette.exceptions import HTTPException

from tokenmill.errors import ModelError, TokenmillError
from tokenmill.library import Adapter, Info, Model
from tokenmill.library.pool import ModelPool, PoolEntry
from tokenmill.server.errors import explain
from tokenmill.server.slots import Slot
from tokenmill.server.traffic import Traffic
from tokenmill.server.workers import run_in_background, run_in_thread

log = logging.getLogger(__name__)

_HAS_NONE = "this server has none yet, and `tokenmill pull` downloads one"


@dataclass(frozen=True)
class ModelSpec:
    """A model's names, and how to load it when a request asks for it."""

    name: str
    load: Callable[[], Model]
    """It also identifies the model, when `Catalog.offer` is given new specs."""
    describe: Callable[[], Info]
    """Reads the model's metadata without loading its weights."""
    aliases: Sequence[str] = ()
    ctx_size: int | None = None
    """The context size, if a flag sets it. Otherwise it is known only after the load."""
    remote: bool = False
    """Whether `describe` may have to download the model."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `ServerSettings` that this model's preset overrides."""
    signature: Callable[[Model | None], str | None] = lambda _: None
    """Of this load of the model, or with None of the next: see `cli/control/signature.py`."""
    cache_bytes: Callable[[], int] = lambda: 0
    """See `PoolEntry.cache_bytes`."""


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
        self.short_name: str | None = None
        """The name by which a request has last found it in a fresh scan."""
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
        return await run_in_thread(self.read_info)

    def read_info(self) -> Info | None:
        """The model's metadata, or None if that needs a download or its files cannot be read."""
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

    def cache_bytes(self) -> int:
        return self.spec.cache_bytes()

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


class ModelSource(Protocol):
    """Gives a catalog its models, and keeps them up to date with the disk."""

    changes: bool
    """Whether models may come and go."""

    def start(self, catalog: "Catalog") -> None:
        """Offer the first models, and load those that are to be loaded from the start."""

    def rescan(self, catalog: "Catalog") -> None:
        """Offer the models that are there now, if they have changed."""

    def full_names(self, name: str) -> Sequence[str]:
        """The names of the models for which this is a short name."""

    def will_offer(self, signature: str) -> bool:
        """Whether one of the first models has this `ModelSpec.signature`. It needs no `start`."""


class Catalog:
    """The server's models by name. `memory`, `max_loaded` and `keep_alive` limit its pool."""

    def __init__(
        self,
        models: Iterable[Model | ModelSpec] = (),
        *,
        memory: int | None = None,
        max_loaded: int | None = None,
        keep_alive: float | None = None,
        autoload: bool = True,
        source: ModelSource | None = None,
        offers_downloads: bool = False,
    ) -> None:
        self.pool = ModelPool(
            memory=memory, max_loaded=max_loaded, keep_alive=keep_alive, run=run_in_background
        )
        self.traffic = Traffic()
        self.created = int(time.time())
        self.max_loaded = max_loaded
        self.autoload = autoload
        """Whether a request for a model that is not loaded may load it."""
        self.started: Future[bool] = Future()
        """Done when `start` has ended. It holds False if that failed, or `close` came first."""
        self.started.set_running_or_notify_cancel()  # so that no waiter can cancel it for others
        self.starting = False
        self.offers_downloads = offers_downloads
        """Whether it offers every downloaded model. Then, as in Ollama, a name must be known."""
        self._source = source
        self._scanning, self._scanned = threading.Lock(), -math.inf
        self._removed: set[str] = set()
        # These two are replaced and never changed in place, so any thread may read them.
        self._entries = [*map(self._entry_of, models)]
        self._by_name = _by_name(self._entries)
        if source is None:
            self.started.set_result(True)

    def __iter__(self) -> Iterator[CatalogEntry]:
        return iter(self._entries)

    @property
    def has_several(self) -> bool:
        """Whether requests have to choose. A server of all downloads counts, however few."""
        return len(self._entries) != 1 or self.offers_downloads

    @property
    def is_loading(self) -> bool:
        return self.starting or any(entry.status == "loading" for entry in self)

    def start(self) -> None:
        """Take the first models from the source, unless that is done. It may take minutes."""
        if self._source is None or self.started.done():
            return
        self.starting, succeeded = True, False
        try:
            self._source.start(self)
            succeeded = True
        finally:
            self.starting = False
            self._end_start(succeeded)

    def will_offer(self, signature: str) -> bool:
        """Whether a model with this `ModelSpec.signature` is among those that `start` brings."""
        return self._source is not None and self._source.will_offer(signature)

    def rescan(self) -> None:
        """Look for models that were added to the disk or removed from it. This blocks."""
        if not (self._source and self._source.changes and self.started.done()):
            return
        asked = time.perf_counter()
        with self._scanning:
            if self._scanned <= asked:  # Otherwise a scan began and ended while this one waited.
                self._scanned = time.perf_counter()
                self._source.rescan(self)

    def offer(self, specs: Sequence[ModelSpec]) -> None:
        """Offer these models from now on. Those that are gone finish their requests, and unload."""
        gone = {entry.spec.load: entry for entry in self}
        entries = [gone.pop(spec.load, CatalogEntry(spec)) for spec in specs]
        for entry, spec in zip(entries, specs, strict=True):
            entry.spec = spec  # A new model may have made one of its aliases ambiguous.
        by_name = _by_name(entries)
        self._removed = (self._removed | self._by_name.keys()) - by_name.keys()
        self._entries, self._by_name = entries, by_name
        for entry in gone.values():
            if instance := entry.instance:
                self.pool.unload(instance)

    def named(self, name: str) -> CatalogEntry:
        """The model with this name, alias or unambiguous short name. Any other name is a 404."""
        if len(found := self._find(name)) == 1:
            return found[0]
        names = ", ".join(each.name for each in found or self)
        if found:
            raise HTTPException(404, f"{name[:200]!r} could be any of {names}: name one of them")
        advice = f"this server has {names}" if names else _HAS_NONE
        raise HTTPException(404, f"no model is named {name[:200]!r}: {advice}")

    def entry(self, name: str | None) -> CatalogEntry:
        """As `named`, but no name means the first model, and a lone model takes any name."""
        if name and (self.has_several or not self._may_stand_in(name)):
            return self.named(name)
        if not (entries := self._entries):
            raise HTTPException(404, f"there is no model: {_HAS_NONE}")
        return entries[0]

    async def entry_for(self, tasks: Sequence[str], name: str | None) -> CatalogEntry:
        """As `entry`, but only models that can do the task count as the first or the lone one.

        So a client that sends its own maker's model names finds the chat model beside an embedder.
        The task is the first of `tasks` that any model can do.
        """
        if self._source and self._source.changes and not self._is_in_use(name or ""):
            await run_in_thread(self.rescan)
            if name and len(found := self._find(name)) == 1:
                found[0].short_name = name
        if self.has_several and (not name or (self._may_stand_in(name) and not self._find(name))):
            for task in tasks:
                capable = await self._capable(task, most=2 if name else 1)
                if capable:
                    return capable[0] if len(capable) == 1 else self.entry(name)
        return self.entry(name)

    def check_health(self) -> bool:
        """Reload each model whose engine has stopped, and tell whether any model can answer."""
        for entry in self:
            self.pool.reload_if_dead(entry)
        return not self._entries or not all(entry.is_lost for entry in self)

    async def close(self) -> None:
        """Close the models. Each open request ends with an error that its client can read."""
        self._end_start(False)
        await run_in_thread(self.pool.close)

    async def _capable(self, task: str, most: int) -> list[CatalogEntry]:
        """It stops at `most`, since each model's files have to be read once to tell."""
        capable: list[CatalogEntry] = []
        for entry in self:
            if len(capable) < most and await entry.can_do(task):
                capable.append(entry)
        return capable

    def _end_start(self, succeeded: bool) -> None:
        with suppress(InvalidStateError):
            self.started.set_result(succeeded)

    def _find(self, name: str) -> list[CatalogEntry]:
        by_name = self._by_name
        if entry := by_name.get(_normalized(name)):
            return [entry]
        names = map(_normalized, self._source.full_names(name) if self._source else ())
        return [*dict.fromkeys(by_name[each] for each in names if each in by_name)]

    def _is_in_use(self, name: str) -> bool:
        """Whether it names a loaded model, so that no scan is needed. One can take a second.

        A short name's first use needs one, since a new model may fit that name better.
        """
        if entry := self._by_name.get(_normalized(name)):
            return entry.instance is not None
        found = self._find(name)
        return len(found) == 1 and found[0].instance is not None and found[0].short_name == name

    def _may_stand_in(self, name: str) -> bool:
        """Whether another model may answer for an unknown name. None may for a removed model."""
        return not self.offers_downloads and _normalized(name) not in self._removed

    def _entry_of(self, given: Model | ModelSpec) -> CatalogEntry:
        if isinstance(given, ModelSpec):
            return CatalogEntry(given)
        entry = CatalogEntry(ModelSpec(given.name, lambda: given, lambda: given.info))
        self.pool.pin(entry, given)
        return entry


def _by_name(entries: Iterable[CatalogEntry]) -> dict[str, CatalogEntry]:
    by_name: dict[str, CatalogEntry] = {}
    for entry in entries:
        for name in (entry.name, *entry.spec.aliases):
            if by_name.setdefault(_normalized(name), entry) is not entry:
                raise ModelError(f"two models are named {name}, so no request could choose")
    return by_name


def _normalized(name: str) -> str:
    """Ollama's clients add the tag :latest, and ignore letter case."""
    return name.casefold().removesuffix(":latest")
