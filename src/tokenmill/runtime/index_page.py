"""How a page holds an indexer's cache. It is the same on the CPU and on a card, and in float32.

A page has a slot for every `stride` tokens, which is a block if blocks fit evenly in pages. First
come the slots' keys, each from the slot's last token. Then come RoPE's cosines and sines for each
slot's first token. A key turns by those of its block's first token, which an earlier step may have
computed.
"""

import math
from typing import NamedTuple

from tokenmill.graph.ops import Indexer
from tokenmill.graph.tensor import Bytes
from tokenmill.runtime.batch import PAGE_TOKENS


class IndexPage(NamedTuple):
    """What the indexer's kernels are specialised to."""

    heads: int
    size: int
    turned: int
    block: int
    budget: int

    @classmethod
    def of(cls, layer: Indexer) -> "IndexPage":
        return cls(layer.heads, layer.head_size, layer.turned, layer.block, layer.budget)

    @property
    def stride(self) -> int:
        return math.gcd(self.block, PAGE_TOKENS)

    @property
    def angles_at(self) -> int:
        return PAGE_TOKENS // self.stride * 4 * self.size

    @property
    def bytes(self) -> int:
        used = self.angles_at + PAGE_TOKENS // self.stride * 4 * self.turned
        return used + -used % 128

    def clear(self, page: Bytes, tokens: int) -> None:
        """Zeros what any but the first tokens have written."""
        page[tokens // self.stride * 4 * self.size : self.angles_at] = 0
        page[self.angles_at + -(-tokens // self.stride) * 4 * self.turned :] = 0
