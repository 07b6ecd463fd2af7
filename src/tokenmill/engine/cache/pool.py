"""Hands out the ids of one kind of storage: pages, window pages or state slots."""

from collections import OrderedDict
from collections.abc import Callable


class Pool:
    """An id is held, or idle with contents that can still be found, or free.

    Idle ids are valued or spare, and of each kind the least recently used goes first. The spare
    get a quarter of the room: a long prompt makes many, which must not flush the valued, and
    the valued of old requests must not leave new ones without any.
    """

    def __init__(self, size: int, evict: Callable[[int], None]) -> None:
        """`evict` takes an idle id out of its index, and calls `forget`."""
        self.size, self._evict = size, evict
        self.holders: dict[int, int] = {}
        self._valued: dict[int, bool] = {}  # for every id that can be found
        self._idle: tuple[OrderedDict[int, None], ...] = OrderedDict(), OrderedDict()
        self._free: list[int] = []
        self._touched = 0

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def take(self) -> int:
        """Hold an id to write to. One must be available."""
        # A freed id comes before a fresh one, whose memory is not yet resident.
        if not self._free:
            spare, valued = self._idle
            if self._touched < self.size and 4 * len(spare) <= self.size:
                self._free.append(self._touched)
                self._touched += 1
            else:
                self._evict(next(iter(spare if 3 * len(spare) > len(valued) else valued)))
        self.holders[self._free[-1]] = 1
        return self._free.pop()

    def hold(self, id: int) -> None:
        if id not in self.holders:
            del self._idle[self._valued[id]][id]
        self.holders[id] = self.holders.get(id, 0) + 1

    def drop(self, id: int) -> None:
        self.holders[id] -= 1
        if not self.holders[id]:
            del self.holders[id]
            if id in self._valued:
                self._idle[self._valued[id]][id] = None
            else:
                self._free.append(id)

    def keep(self, id: int, *, valued: bool = True) -> None:
        """Record that a held or idle id can be found, and count it as just used."""
        if id not in self.holders:
            del self._idle[self._valued[id]][id]
            self._idle[valued][id] = None
        self._valued[id] = valued

    def forget(self, id: int) -> None:
        """Record that an id can no longer be found."""
        valued = self._valued.pop(id)
        if id not in self.holders:
            del self._idle[valued][id]
            self._free.append(id)
