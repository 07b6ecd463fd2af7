"""A pool of models that are loaded on demand and shared, for `Runtime` and for the server.

A user calls `acquire`, waits for the instance's `ready`, and calls `release` when it is done. An
idle model is unloaded when its keep-alive runs out, or earlier if another model needs its memory.
A model is never closed while it has users, except by `ModelPool.close`.
"""

import logging
import math
import operator
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

from tokenmill import forks
from tokenmill.errors import EngineError, ModelError
from tokenmill.library.model import Model

log = logging.getLogger(__name__)


class PoolEntry(ABC):
    """A model that a pool can load. The `on_` methods do nothing unless a subclass needs them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.instance: ModelInstance | None = None
        """The instance that new users get. It may still be loading."""
        self.pinned = False
        """It was given to the pool already loaded, and so is never unloaded."""
        self.died = False
        """Its engine stopped by itself, and no load has succeeded since."""

    @abstractmethod
    def load(self) -> Model: ...

    def weight_bytes(self) -> int:
        """A lower bound of its memory, known before the load. Only a pool with limits asks."""
        return 0

    def pageable_bytes(self) -> int:
        """The part of `weight_bytes` that it can do without, if the pool is too small for all."""
        return 0

    def cache_bytes(self) -> int:
        """What must be free beside `weight_bytes` before the load, as far as the pool allows."""
        return 0

    def on_loaded(self, model: Model) -> None:  # noqa: B027
        """Called before any user gets the model."""

    def on_unload(self, model: Model) -> None:  # noqa: B027
        """Called, with the pool's lock held, when the model stops taking new users."""

    def on_failure(self, error: Exception) -> None:  # noqa: B027
        """Called when a load fails, whether or not anybody waits for it."""


class ModelInstance:
    """One load of an entry's model, from the start of loading until it is closed."""

    def __init__(self, entry: PoolEntry, keep_alive: float) -> None:
        self.entry = entry
        self.model: Model | None = None
        self.ready: Future[None] = Future()
        """Done when `model` is set. It holds the error if the load failed."""
        self.ready.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        self.closed = threading.Event()
        self.users = 0
        """Those who wait for the load count too, and so does the load itself."""
        self.last_used = time.time()
        self.keep_alive = keep_alive
        """The seconds for which it stays loaded while idle."""
        self.timer: threading.Timer | None = None

    @property
    def expires(self) -> float:
        """The earliest Unix time at which it is unloaded for being idle. It may be infinite."""
        return (time.time() if self.users else self.last_used) + self.keep_alive

    @property
    def retired(self) -> bool:
        """Whether it takes no new users, and is to be closed when its last one is done."""
        return self.entry.instance is not self


class ModelPool:
    """Keeps at most `max_loaded` models, in `memory` bytes together. It is thread-safe.

    Loading and closing a model are slow, and are passed to `run`. By default that calls them at
    once, so `acquire` and `release` may block. An event loop gives an executor's `submit` instead.
    """

    def __init__(
        self,
        *,
        memory: int | None = None,
        max_loaded: int | None = None,
        keep_alive: float | None = None,
        run: Callable[[Callable[[], None]], object] = operator.call,
    ) -> None:
        self._memory, self._max_loaded = memory or math.inf, max_loaded or math.inf
        self._has_limits = bool(memory or max_loaded)
        self._keep_alive = math.inf if keep_alive is None else keep_alive
        self._run = run
        self._resident: dict[ModelInstance, Model] = {}
        """Every model that takes memory, including those that are being closed."""
        self._closed = False
        self._changed = threading.Condition()  # guards all state, and is never held for slow work
        self._one_load = threading.Lock()
        forks.notify_in_child(self)

    @property
    def memory(self) -> int | None:
        return None if self._memory == math.inf else int(self._memory)

    def forked(self) -> None:
        self._changed, self._one_load = threading.Condition(), threading.Lock()

    def acquire(self, entry: PoolEntry) -> ModelInstance:
        """Become a user of the entry's model, and start to load it if necessary."""
        with self._changed:
            is_new = entry.instance is None
            instance = entry.instance or self._new_instance(entry)
            instance.users += 1
        if is_new:
            self._run(partial(self._load, instance))
        return instance

    def release(self, instance: ModelInstance, *, used: bool = True) -> None:
        """Undo `acquire`. Without `used`, the model's idle time is not reset."""
        with self._changed:
            instance.users -= 1
            if used:
                instance.last_used = time.time()
        self._close_if_due(instance)

    def unload(self, instance: ModelInstance) -> None:
        """Give the instance no new users, and close it once its present ones are done."""
        self._retire(instance)
        self._close_if_due(instance)

    def unload_and_wait(self, instance: ModelInstance) -> None:
        self.unload(instance)
        if instance.ready.exception() is None:  # A load that failed leaves nothing to close.
            instance.closed.wait()

    def pin(self, entry: PoolEntry, model: Model) -> None:
        """Add a model that is loaded already, and that the pool could not load again."""
        entry.pinned = True
        self._add_loaded(entry, model, math.inf)

    def preload(self, entry: PoolEntry, model: Model | None = None) -> None:
        """Load a model on this thread, or add a loaded `model`, if it fits beside the others."""
        if model is None:
            if not self._has_room(self.room_needed(entry)):
                return
            model = entry.load()
        with ExitStack() as unless_kept:
            unless_kept.callback(model.close)
            if self._has_room(self.check_size(entry, model.memory_bytes)):
                self._add_loaded(entry, model, self._keep_alive)
                unless_kept.pop_all()

    def reload_if_dead(self, entry: PoolEntry) -> None:
        """Replace the entry's model if its engine has stopped."""
        with self._changed:
            dead = entry.instance
            if not (dead and dead.model) or dead.model.alive or entry.pinned or self._closed:
                return
            log.warning("%s has stopped, and is being loaded again", entry.name)
            entry.died = True
            self._retire(dead)
            instance = self._new_instance(entry)
            instance.keep_alive = dead.keep_alive
        self._close_if_due(dead)
        self._run(partial(self._load, instance, replaces=dead))

    def room_needed(self, entry: PoolEntry) -> int:
        """What must be free to load it: all of the pool's memory, if its weights are larger."""
        if (size := entry.weight_bytes()) <= self._memory:
            return int(min(size + entry.cache_bytes(), self._memory))
        self.check_size(entry, size - entry.pageable_bytes())
        return int(self._memory)

    def check_size(self, entry: PoolEntry, size: int) -> int:
        """Return `size`, or raise ModelError if a model of that size could never fit."""
        if size > self._memory:
            raise ModelError(
                f"{entry.name} needs at least {size / 1e6:,.0f} MB of memory, but the budget for "
                f"models is {self._memory / 1e6:,.0f} MB: raise --memory, or choose fewer bits "
                "per weight"
            )
        return size

    def close(self) -> None:
        """Close every model now, which ends its open requests with an error."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            resident = dict(self._resident)
        for instance, model in resident.items():
            if instance.timer:
                instance.timer.cancel()
            model.close()

    def _new_instance(self, entry: PoolEntry) -> ModelInstance:
        self._check_open()
        instance = entry.instance = ModelInstance(entry, self._keep_alive)
        instance.users = 1  # `_load` releases this one.
        return instance

    def _add_loaded(self, entry: PoolEntry, model: Model, keep_alive: float) -> None:
        with self._changed:
            instance = entry.instance = ModelInstance(entry, keep_alive)
            instance.model = self._resident[instance] = model
        instance.ready.set_result(None)
        self._close_if_due(instance)

    def _load(self, instance: ModelInstance, replaces: ModelInstance | None = None) -> None:
        try:
            if replaces:  # Wait for its memory, or a working model would be unloaded to make room.
                replaces.closed.wait()
            self._load_within_limits(instance)
        except BaseException as error:  # After Ctrl-C too, the instance's users must not hang.
            if isinstance(error, Exception):
                instance.entry.on_failure(error)
            self._retire(instance)
            instance.ready.set_exception(error)
        else:
            instance.ready.set_result(None)
        self.release(instance)

    def _load_within_limits(self, instance: ModelInstance) -> None:
        entry = instance.entry
        with ExitStack() as stack, ExitStack() as unless_kept:
            if self._has_limits:
                size = self.room_needed(entry)  # It may have to download.
                stack.enter_context(self._one_load)  # Two loads must not count on the same room.
                self._make_room(size)
            model = entry.load()
            unless_kept.callback(model.close)
            if self._has_limits:
                # The size of its KV cache is known only now. On the CPU, it is still untouched.
                self._make_room(self.check_size(entry, model.memory_bytes))
            entry.on_loaded(model)
            with self._changed:
                self._check_open()
                instance.model = self._resident[instance] = model
                entry.died = False
            unless_kept.pop_all()

    def _make_room(self, size: int) -> None:
        """Unload models until `size` bytes fit: idle ones first, and the least recently used."""
        while True:
            with self._changed:
                self._check_open()
                if self._has_room(size):
                    return
                candidates = [each for each in self._resident if not each.entry.pinned]
                if not candidates:
                    raise ModelError("the models that cannot be unloaded leave no room for another")
                victim = min(candidates, key=lambda i: (i.users > 0, not i.retired, i.last_used))
                if victim.retired:
                    self._changed.wait()
                    continue
            # A busy model is retired too, or a steady flow of requests would keep it for ever.
            self.unload(victim)

    def _has_room(self, size: int) -> bool:
        with self._changed:
            taken = sum(model.memory_bytes for model in self._resident.values())
            return len(self._resident) < self._max_loaded and taken + size <= self._memory

    def _retire(self, instance: ModelInstance) -> None:
        with self._changed:
            if not instance.retired:
                if instance.model:
                    instance.entry.on_unload(instance.model)
                instance.entry.instance = None

    def _close_if_due(self, instance: ModelInstance) -> None:
        """Close an idle instance that is retired or past its keep-alive, or else set its timer."""
        with self._changed:
            self._changed.notify_all()
            if instance.timer:
                instance.timer.cancel()
                instance.timer = None
            if instance.users or instance.model is None or instance.entry.pinned:
                return
            left = instance.expires - time.time()
            if left > 0 and not instance.retired:
                if left < math.inf and not self._closed:
                    wait = min(left, threading.TIMEOUT_MAX)
                    instance.timer = threading.Timer(wait, self._close_if_due, [instance])
                    instance.timer.daemon = True
                    instance.timer.start()
                return
            self._retire(instance)
            instance.model = None
        self._run(partial(self._close, instance))

    def _close(self, instance: ModelInstance) -> None:
        try:
            self._resident[instance].close()
        except Exception:  # A model whose engine died may fail here too, and must still make room.
            log.exception("%s did not close cleanly", instance.entry.name)
        with self._changed:
            del self._resident[instance]
            self._changed.notify_all()
        instance.closed.set()
        log.info("%s: unloaded", instance.entry.name)

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the server is shutting down")
