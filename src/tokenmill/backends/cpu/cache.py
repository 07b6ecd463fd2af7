"""The storage behind attention: the pages of keys and values, and RoPE's table of angles."""

from collections.abc import Sequence

import numpy as np

from tokenmill.backends.cpu import memory
from tokenmill.backends.cpu.kernels.pages import Heads
from tokenmill.backends.ops import Attention, Rotary


class Pages:
    """A page holds every layer, so that it is one block to touch, copy or save."""

    def __init__(self, layers: Sequence[Attention], type: str) -> None:
        self.heads = {
            layer: Heads(layer.heads // layer.kv_heads, layer.kv_heads, layer.head_size, type)
            for layer in layers
        }
        self._offsets: dict[Attention, int] = {}
        self.page_bytes = 0
        for layer, heads in self.heads.items():
            self._offsets[layer] = self.page_bytes
            self.page_bytes += heads.count * heads.head_bytes

    def allocate(self, count: int) -> None:
        self.storage = memory.allocate(count * self.page_bytes, huge=True).reshape(count, -1)

    def start_of(self, layer: Attention) -> np.ndarray:
        return self.storage[0, self._offsets[layer] :]


class Angles:
    """Filled in as far as sequences reach, always in the same blocks and so to the same bits."""

    _BLOCK = 256

    def __init__(self, rotary: Rotary, context: int) -> None:
        self._rotary, self._filled = rotary, 0
        shape = context + self._BLOCK, 2 * len(rotary.frequencies)
        self.table = memory.allocate(4 * shape[0] * shape[1]).view(np.float32).reshape(shape)

    def reach(self, end: int) -> None:
        while (start := self._filled) < end:
            self._filled += self._BLOCK
            self.table[start : self._filled] = self._rotary.table(range(start, self._filled))
