"""How a page holds one layer's keys and values, and the kernels that put and move them.

For each key-value head: the keys as [element][position], so that positions lie along lanes; the
values as [position][element]; and, for integers, a scale for each key and then for each value.

Integers are multiplied two at a time, so their first index counts pairs: the keys are [pair of
elements][position][2], and the values [pair of positions][element][2].
"""

from typing import NamedTuple

import numpy as np

from tokenmill.devices.cpu.ir import F32, I8, I16, I32, I64, Integer, Pointer, Value, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels import unpack
from tokenmill.devices.cpu.kernels.arithmetic import quantize, quantize_by_norm, to_bytes
from tokenmill.devices.cpu.kernels.records import ROW, Record
from tokenmill.devices.cpu.kernels.rotation import Pairs, angles_of, rotated
from tokenmill.devices.cpu.panels import round_up
from tokenmill.graph.ops import Attention
from tokenmill.graph.tensor import Bytes
from tokenmill.runtime.batch import PAGE_TOKENS

MOVE = Record("source", "target", "turn")
"""Places are as `Move.places` gives them."""
INTEGER_CACHES = "q16", "q8"
LARGEST_VALUE = 8191
"""Of the integers in a value. The rest of a sum's 31 bits is for attention's weights."""


class Heads(NamedTuple):
    """What the attention kernels are specialised to."""

    queries: int
    """Query heads for each key-value head."""
    groups: int
    """Key-value heads."""
    size: int
    type: str
    window: int = 0
    latent: int = 0
    """As in `Attention`. The `groups` are then tasks that all read the one head."""

    @classmethod
    def of(cls, layer: Attention, cache_type: str) -> "Heads":
        queries = layer.heads // layer.kv_heads
        return cls(queries, layer.kv_heads, layer.head_size, cache_type, layer.window, layer.latent)

    @property
    def element(self) -> int:
        return {"f32": 4, "f16": 2, "q16": 2, "q8": 1}[self.type]

    @property
    def integers(self) -> bool:
        return self.type in INTEGER_CACHES

    @property
    def per_lane(self) -> int:
        """Elements that a vector's lane multiplies at once."""
        return 2 if self.integers else 1

    @property
    def lane_bytes(self) -> int:
        return self.per_lane * self.element

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def padded_key(self) -> int:
        return round_up(self.size, 16)

    @property
    def padded(self) -> int:
        """A value's length in whole vectors."""
        return round_up(self.value_size, 16)

    @property
    def values_at(self) -> int:
        return PAGE_TOKENS * self.padded_key * self.element

    @property
    def scales_at(self) -> int:
        return self.values_at + PAGE_TOKENS * self.padded * self.element

    @property
    def head_bytes(self) -> int:
        return self.scales_at + (8 * PAGE_TOKENS if self.integers else 0)

    def earliest(self, k: Kernel, position: Value) -> Value:
        """The first position that a token sees."""
        return k.max(position - (self.window - 1), 0) if self.window else k.value(0)

    def load(self, k: Kernel, address: Value) -> Value:
        """A vector of floats, or of pairs of 16-bit integers."""
        if self.type == "q8":
            return k.load(vector(I8, 2 * k.isa.lanes), address).to(I16).view(I32)
        if self.type == "q16":
            return k.load(k.ints, address)
        return unpack.floats(k, self.type.upper(), address, k.isa.lanes)

    def clear(self, page: Bytes, tokens: int) -> None:
        """Zeros all but the first tokens, in the layer that `page` starts with."""
        pairs = PAGE_TOKENS // self.per_lane
        unused = np.arange(PAGE_TOKENS).reshape(pairs, self.per_lane) >= tokens
        for head in page[: self.groups * self.head_bytes].reshape(self.groups, -1):
            keys, values, scales = np.split(head, [self.values_at, self.scales_at])
            keys.reshape(-1, PAGE_TOKENS, self.lane_bytes)[:, tokens:] = 0
            values.reshape(pairs, -1, self.per_lane, self.element).swapaxes(1, 2)[unused] = 0
            scales.reshape(-1, PAGE_TOKENS, 4)[:, tokens:] = 0


def page_id(k: Kernel, tables: Value, index: Value) -> Value:
    return k.load(I32, tables + index * 4).to(I64)


def store(
    k: Kernel,
    heads: Heads,
    pairs: Pairs,
    *,
    rows: Pointer,
    positions: Pointer,
    tables: Pointer,
    angles: Pointer,
    keys: Pointer,
    keys_stride: Integer,
    values: Pointer,
    values_stride: Integer,
    cache: Pointer,
    page_bytes: Integer,
) -> None:
    """A task is one row."""
    floats, row_bytes = vector(F32, heads.size), 4 * heads.size
    value_floats = vector(F32, heads.value_size)
    for row in k.tasks():
        position = ROW.read(k, rows, row, "position")
        index, slot = (
            ROW.read(k, rows, row, "table") + position // PAGE_TOKENS,
            position % PAGE_TOKENS,
        )
        page = cache + page_id(k, tables, index) * page_bytes
        turn = angles_of(k, pairs, angles, rows, positions, row)
        for head in k.range(0, heads.groups):
            place, source = _Place(k, heads, page + head * heads.head_bytes, slot), head * row_bytes
            place.put_key(rotated(k.load(floats, keys + row * keys_stride + source), turn))
            place.put_value(k.load(value_floats, values + row * values_stride + source))


def move(
    k: Kernel,
    heads: Heads,
    pairs: int,
    *,
    count: Pointer,
    moves: Pointer,
    angles: Pointer,
    cache: Pointer,
    page_bytes: Integer,
) -> None:
    """A task is one head. `angles` has cosines and sines for each move."""

    def place_of(head: Value, place: Value) -> _Place:
        page = cache + place // PAGE_TOKENS * page_bytes
        return _Place(k, heads, page + head * heads.head_bytes, place % PAGE_TOKENS)

    for head in k.tasks():
        for i in k.range(0, k.load(I64, count)):
            source, target, turn = (MOVE.read(k, moves, i, field) for field in MOVE.fields)
            old, new = place_of(head, source), place_of(head, target)
            new.copy(old)
            if pairs:
                with k.when(turn.equals(0) ^ 1):
                    by = k.load(vector(F32, 2 * pairs), angles + i * (8 * pairs))
                    new.put_key(rotated(new.key(), by))


class _Place(NamedTuple):
    """One token's key and value in one head. Its neighbours may be written at the same time."""

    k: Kernel
    heads: Heads
    head: Value
    slot: Value

    def put_key(self, x: Value) -> None:
        k = self.k
        if self.heads.type == "q16":
            stored, scale = quantize_by_norm(k, x)
            k.store(self._scale_at(0), scale)
        else:
            stored = self._encoded(x, self._scale_at(0))
        for element, at in enumerate(self._key_places()):
            k.store(at, stored[element])

    def put_value(self, x: Value) -> None:
        stored, places = self._encoded(x, self._scale_at(1)), self._value_places()
        if not self.heads.integers:
            self.k.store(places[0], stored)
            return
        for element, at in enumerate(places):
            self.k.store(at, stored[element])

    def key(self) -> Value:
        k, heads = self.k, self.heads
        for element, at in enumerate(self._key_places()):
            k.store(k.scratch + element * heads.element, k.load(vector(I8, heads.element), at))
        if not heads.integers:
            return unpack.floats(k, heads.type.upper(), k.scratch, heads.size)
        integers = k.load(vector(I16 if heads.type == "q16" else I8, heads.size), k.scratch)
        return integers.to(I32).to(F32) * k.load(F32, self._scale_at(0))

    def copy(self, other: "_Place") -> None:
        k, element = self.k, vector(I8, self.heads.element)
        for places in _Place._key_places, _Place._value_places:
            for target, source in zip(places(self), places(other), strict=True):
                k.store(target, k.load(element, source))
        for which in range(2 if self.heads.integers else 0):
            k.store(self._scale_at(which), k.load(F32, other._scale_at(which)))

    def _key_places(self) -> list[Value]:
        heads, first = self.heads, self.head + self.slot * self.heads.lane_bytes
        steps = (divmod(element, heads.per_lane) for element in range(heads.size))
        step_bytes = PAGE_TOKENS * heads.lane_bytes
        return [first + (step * step_bytes + half * heads.element) for step, half in steps]

    def _value_places(self) -> list[Value]:
        heads = self.heads
        step, half = self.slot // heads.per_lane, self.slot % heads.per_lane
        first = self.head + heads.values_at + step * (heads.padded * heads.lane_bytes)
        first += half * heads.element
        return [first + element * heads.lane_bytes for element in range(heads.value_size)]

    def _scale_at(self, which: int) -> Value:
        """0 is the key's, and 1 the value's."""
        return self.head + self.slot * 4 + (self.heads.scales_at + which * 4 * PAGE_TOKENS)

    def _encoded(self, x: Value, scale_at: Value) -> Value:
        k, type = self.k, self.heads.type
        if type == "f16":  # an infinity would turn a masked position's weight of 0 into NaN
            return k.isa.to_half(k.min(k.max(x, -65504.0), 65504.0))
        if type == "f32":
            return x
        if type == "q16" and self.heads.latent:  # It has to keep to the limits of a key as well.
            stored, scale = quantize_by_norm(k, x, LARGEST_VALUE)
            k.store(scale_at, scale)
            return stored
        [integers], scale = quantize(k, x, largest=127 if type == "q8" else LARGEST_VALUE)
        k.store(scale_at, scale)
        return to_bytes(k, integers) if type == "q8" else integers.to(I16)
