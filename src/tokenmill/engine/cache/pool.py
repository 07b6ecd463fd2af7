"""Hands out the ids of one kind of storage: pages, window pages or state slots."""

from collections import OrderedDict
from collections.abc import Callable

# What it is worth to keep something. Each grade gets twice the room of the one below.
SPARE, USEFUL, NEEDED = 0, 1, 2


class Pool:
    """An id is held, or idle with contents that can still be found, or free.

    Idle ids are evicted from the grade that is most over its share, least recently used first.
    So the many spare ones of a long prompt flush nothing else, and what old requests needed does
    not leave new ones without any.
    """

    def __init__(self, size: int, evict: Callable[[int], None]) -> None:
        """`evict` takes an idle id out of its index, and calls `forget`."""
        self.size, self._evict = size, evict
        self.holders: dict[int, int] = {}
        self.worth: dict[int, int] = {}
        """For every id that can be found."""
        self._idle: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(NEEDED + 1)]
        self._free: list[int] = []
        self._touched = 0

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def take(self) -> int:
        """Hold an id to write to. One must be available."""
        # A freed id comes before a fresh one, whose memory is not yet resident, and spare ones
        # never make more than a quarter of the pool resident.
        if not self._free:
            if self._touched == self.size:
                grade = max(range(NEEDED + 1), key=lambda grade: len(self._idle[grade]) / 2**grade)
                self._evict(next(iter(self._idle[grade])))
            elif len(self._idle[SPARE]) > self.size // 4:
                self._evict(next(iter(self._idle[SPARE])))
            else:
                self._free.append(self._touched)
                self._touched += 1
        self.holders[self._free[-1]] = 1
        return self._free.pop()

    def hold(self, id: int) -> None:
        if id not in self.holders:
            del self._idle[self.worth[id]][id]
        self.holders[id] = self.holders.get(id, 0) + 1

    def drop(self, id: int) -> None:
        self.holders[id] -= 1
        if not self.holders[id]:
            del self.holders[id]
            if id in self.worth:
                self._idle[self.worth[id]][id] = None
            else:
                self._free.append(id)

    def keep(self, id: int, worth: int = NEEDED) -> None:
        """Record that a held or idle id can be found, and count it as just used."""
        if id not in self.holders:
            del self._idle[self.worth[id]][id]
            self._idle[worth][id] = None
        self.worth[id] = worth

    def forget(self, id: int) -> None:
        """Record that an id can no longer be found."""
        worth = self.worth.pop(id)
        if id not in self.holders:
            del self._idle[worth][id]
            self._free.append(id)
