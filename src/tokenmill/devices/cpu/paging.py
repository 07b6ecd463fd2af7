"""Runs a mixture whose experts do not all fit in memory.

The experts stay in the mapped file. Once a router has chosen, the system is told to read those that
are missing, and meanwhile the matmul runs for those that are in memory. The others follow in waves,
each verified as it arrives. After each wave the least used experts are released, so even a prompt
that needs every expert leaves the hot ones in memory.

An expert's outputs depend on no other's, so the order changes no bit. A released expert that is
read after all is merely slow, since the system then faults it in.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.cpu import memory
from tokenmill.devices.cpu.kernels.matmul import EXPERT_BLOCK
from tokenmill.devices.cpu.packed_file import PackedFile
from tokenmill.graph.tensor import Bytes, Integers

_READ_AHEAD = 2**25
"""The most bytes that are requested before they are needed. A wave is half as much."""
_READERS = 4
"""Threads that request reads. One would spend longer allocating pages than a fast disk reading."""
_HALF_LIFE = 4
"""An expert's past uses count half once its layer's experts have had so many more on average."""
_TOKENS, _EXPERT = map(EXPERT_BLOCK.fields.index, ("tokens", "expert"))


class ExpertPager:
    """Keeps the most used experts in `room` bytes of memory. Replicas share one.

    It works in units: a unit is one expert's weights for one matmul. A matmul is known by its
    weights' offset in the file, and `later` lists those that follow it with the same routing.
    """

    def __init__(self, file: PackedFile, later: Mapping[int, Sequence[int]], room: int) -> None:
        self._file, self.later, self._lock = file, later, threading.Lock()
        self._readers = ThreadPoolExecutor(_READERS, "tokenmill-experts")
        self._ahead = min(_READ_AHEAD, room // 4)
        self._room = room - self._ahead
        self._units: dict[int, slice] = {}
        starts, sizes, count = [], [], 0
        for offset in later:
            spans = file.pieces.spans[file.pieces.numbers(offset)]
            starts.append(spans[:, 0, 0])
            sizes.append(spans[:, :, 1].sum(1))
            self._units[offset] = slice(count, count := count + len(spans))
        self._starts, self._sizes = np.concatenate(starts), np.concatenate(sizes)
        self._uses = np.zeros(count)
        self._resident = np.zeros(count, bool)
        self._requests: dict[int, Future[None]] = {}
        self.resident_bytes = 0

    @property
    def block(self) -> Bytes:
        return self._file.block

    def waves(self, offset: int, experts: Integers, rows: Integers) -> Iterator[NDArray[np.bool_]]:
        """For blocks of so many rows for these experts, yields masks of experts that can run."""
        own = self._units[offset]
        tokens = np.bincount(experts, rows, own.stop - own.start)
        chosen = np.flatnonzero(tokens)
        with self._lock:
            self._uses[own] *= 0.5 ** (tokens.mean() / _HALF_LIFE)
            self._uses[own] += tokens
            ready = self._resident[own] & (tokens > 0)
            queue = np.concatenate(
                [self._units[each].start + chosen for each in (offset, *self.later[offset])]
            )
            queue = queue[~self._resident[queue]]
        missing = len(chosen) - int(ready.sum())  # They lead the queue.
        requests = self._request(queue)
        if missing < len(chosen):
            yield ready
        step = max(self._ahead // 2 // int(self._sizes[own.start]), 1)
        for first in range(0, missing, step):
            if first:
                requests = self._request(queue[first:])
            wave = queue[first : min(first + step, missing)]
            for request in requests[: len(wave)]:
                request.result()
            self._file.verify(self._file.pieces.numbers(offset)[wave - own.start].ravel())
            ready[:] = False
            ready[wave - own.start] = True
            yield ready
            self._admit(wave)

    def _request(self, queue: Integers) -> list[Future[None]]:
        """Starts reading the front of the queue: one unit, and more as far as `_ahead` allows."""
        front = queue[: max(int(np.searchsorted(self._sizes[queue].cumsum(), self._ahead)), 1)]
        with self._lock:
            for unit in front.tolist():
                if unit not in self._requests:
                    self._requests[unit] = self._readers.submit(memory.prefetch, self._bytes(unit))
            return [self._requests[unit] for unit in front.tolist()]

    def _admit(self, units: Integers) -> None:
        """Counts these as resident, and releases the least used units that then do not fit."""
        with self._lock:
            self.resident_bytes += int(self._sizes[units[~self._resident[units]]].sum())
            self._resident[units] = True
            for unit in units.tolist():
                self._requests.pop(unit, None)
            while self.resident_bytes > self._room:
                coldest = int(np.where(self._resident, self._uses, np.inf).argmin())
                self._resident[coldest] = False
                self.resident_bytes -= int(self._sizes[coldest])
                memory.release(self._bytes(coldest))

    def _bytes(self, unit: int) -> Bytes:
        return self.block[self._starts[unit] :][: self._sizes[unit]]


class PagedMatmul:
    """Launches the experts' matmul once for each wave, on that wave's share of the router's blocks.

    The matmul's kernel is given this object's `count` and `blocks` in place of the router's.
    """

    def __init__(self, pager: ExpertPager, offset: int, count: Integers, blocks: Integers) -> None:
        self._pager, self._offset = pager, offset
        self._routed_count, self._routed = count, blocks.reshape(-1, len(EXPERT_BLOCK.fields))
        self.count, self.blocks = np.zeros(1, np.int64), np.zeros_like(self._routed)

    def run(self, launch: Callable[[], None]) -> None:
        for _ in self.waves():
            launch()

    def waves(self) -> Iterator[None]:
        """Yields whenever `count` and `blocks` are ready for a launch."""
        routed = self._routed[: self._routed_count[0]]
        experts = routed[:, _EXPERT]
        for ready in self._pager.waves(self._offset, experts, routed[:, _TOKENS]):
            wave = routed[ready[experts]]
            self.count[0], self.blocks[: len(wave)] = len(wave), wave
            yield
