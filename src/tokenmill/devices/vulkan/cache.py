"""How a layer's cache lies in a slot on the card, and how its keys are moved."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.vulkan.gpu import Allocation
from tokenmill.devices.vulkan.ir import Array
from tokenmill.devices.vulkan.stream import GpuStream
from tokenmill.graph.ops import Attention, Cache, Indexer, Rotary
from tokenmill.graph.tensor import Bytes
from tokenmill.runtime.batch import PAGE_TOKENS, Move
from tokenmill.runtime.index_page import IndexPage

_DTYPES = {"f32": np.float32, "f16": np.float16, "q8": np.int8}
_LARGEST_ALLOCATION = 2**30


class PagePart(NamedTuple):
    """A layer's keys or its values in a page, as [head][token][element].

    Zeros pad each head to whole quads of elements. With "q8", a scale for each head and token
    follows all the elements.
    """

    type: str
    heads: int
    size: int
    start: int
    """In bytes, from the start of the layer."""

    @property
    def quads(self) -> int:
        return -(-self.size // 4)

    @property
    def quad_words(self) -> int:
        return np.dtype(_DTYPES[self.type]).itemsize

    @property
    def scales(self) -> int:
        return self.start + 4 * self.heads * PAGE_TOKENS * self.quads * self.quad_words

    @property
    def end(self) -> int:
        return self.scales + 4 * self.heads * PAGE_TOKENS * (self.type == "q8")

    def views(self, layer: Bytes) -> list[NDArray[Any]]:
        """Of a copy of the layer's bytes: the elements, and their scales if they have any."""
        elements = layer[self.start : self.scales].view(_DTYPES[self.type])
        both = elements, layer[self.scales : self.end].view(np.float32)
        return [view.reshape(self.heads, PAGE_TOKENS, -1) for view in both if view.size]


def parts(layer: Attention, cache_type: str) -> tuple[PagePart, PagePart]:
    """With latent attention, the values are the latents, and also the rest of each key."""
    keys = PagePart(cache_type, layer.kv_heads, layer.head_size, 0)
    return keys, PagePart(cache_type, layer.kv_heads, layer.value_size, keys.end)


def layer_bytes(layer: Cache, cache_type: str) -> int:
    if isinstance(layer, Attention):
        return parts(layer, cache_type)[1].end
    return IndexPage.of(layer).bytes if isinstance(layer, Indexer) else 4 * math.prod(layer.shape)


class Slots:
    """The slots of one kind. They lie in several allocations, since one may have only 2 GB."""

    def __init__(self, stream: GpuStream, count: int, slot_bytes: int) -> None:
        self._stream, self._bytes = stream, slot_bytes
        self._each = max(_LARGEST_ALLOCATION // max(slot_bytes, 1), 1)
        firsts = range(0, count if slot_bytes else 0, self._each)
        sizes = (min(self._each, count - first) * slot_bytes for first in firsts)
        self._allocations = [Allocation(stream.gpu, size, "device") for size in sizes]
        which, index = np.divmod(np.arange(count if slot_bytes else 0, dtype=np.uint64), self._each)
        starts = np.array([each.address for each in self._allocations], np.uint64)
        self.addresses = np.append(starts[which] + index * slot_bytes, np.uint64(0))
        """Of each slot. The last is 0, which stands for the slot -1."""

    def __getitem__(self, slot: int) -> Bytes:
        if not self._bytes:
            return np.empty(0, np.uint8)
        return self._stream.download(self._array(slot), self._bytes)

    def __setitem__(self, slot: int, data: Bytes) -> None:
        if self._bytes:
            self._stream.upload(self._array(slot), data)

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        if self._bytes and (pairs := [(a, b) for a, b in copies if a != b]):
            self._stream.copy([(self._array(a), self._array(b)) for a, b in pairs], self._bytes)

    def _array(self, slot: int) -> Array:
        return Array(int(self.addresses[slot]), allocation=self._allocations[slot // self._each])


def move_keys(
    pages: Slots,
    spans: Mapping[Attention, slice],
    cache_type: str,
    move: Move,
    rotaries: Mapping[Attention, Rotary | None],
) -> None:
    """Rare enough for the host to do, a run of tokens within one pair of pages at a time."""
    places, done = move.places(), 0
    while done < len(places):
        (source, start), (target, first) = (divmod(place, PAGE_TOKENS) for place in places[done])
        count = min(PAGE_TOKENS - max(start, first), len(places) - done)
        old, new, turns = pages[source], pages[target], move.turns[done : done + count]
        turning = np.flatnonzero(turns)
        angles = {rotary: rotary.turns(turns) for rotary in set(rotaries.values()) if rotary}
        for layer, span in spans.items():
            for part in parts(layer, cache_type):
                moved = [view[:, start : start + count] for view in part.views(old[span])]
                if part.start == 0 and (rotary := rotaries.get(layer)):
                    _turn(moved, turning, angles[rotary][turning])
                for view, tokens in zip(part.views(new[span]), moved, strict=True):
                    view[:, first : first + count] = tokens
        pages[target] = new
        done += count


def _turn(views: list[NDArray[Any]], tokens: NDArray[Any], angles: NDArray[np.float32]) -> None:
    """Rotates some tokens' keys in place."""
    elements, *scales = views
    keys = elements[:, tokens].astype(np.float32) * (scales[0][:, tokens] if scales else 1)
    cos, sin = np.split(angles, 2, axis=1)
    a, b, rest = np.split(keys, [cos.shape[1], 2 * cos.shape[1]], axis=2)
    keys = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2)
    if scales:
        peak = np.maximum(np.abs(keys).max(axis=2, keepdims=True), np.float32(1e-30))
        keys, scales[0][:, tokens] = np.rint(keys * (127 / peak)), peak / 127
    elements[:, tokens] = keys.clip(-65504, 65504) if elements.dtype == np.float16 else keys
