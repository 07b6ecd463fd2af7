"""Holds a model's weights and caches as arrays of floats, and runs batches over them."""

import math
from collections import Counter

import numpy as np

from tokenmill.backends.batch import PAGE_TOKENS, Batch, Scores, Want, check
from tokenmill.backends.ops import Attention, Cache, Convolution, Network
from tokenmill.backends.options import Options
from tokenmill.backends.reference.ops import Matrix, ReferenceOps
from tokenmill.backends.sizing import Footprint, size_cache
from tokenmill.backends.tensor import FLOAT_FORMATS, Floats, Tensor


class ReferenceRunner:
    max_rows = 256

    def __init__(self, network: Network, options: Options) -> None:
        self.network = network
        self.cache_type = options.cache_type
        self.vocab_size = network.vocab_size
        costs: Counter[str] = Counter()
        for layer in network.caches:
            costs[_kind(layer)] += 4 * math.prod(_shape(layer))
        weights = sum(4 * math.prod(matrix.shape) for matrix in network.matrices)
        size = size_cache(options, network, Footprint(weights, costs.pop("page", 0), **costs))
        self.context, self.pages, self.window, self.window_pages, self.states = size
        counts = {"page": self.pages, "window_page": self.window_pages, "state": self.states}
        self.cache = {
            layer: np.zeros((counts[_kind(layer)], *_shape(layer)), np.float32)
            for layer in network.caches
        }
        self.matrices = {m: _matrix(m, options.format_of(m, network)) for m in network.matrices}
        self.summary = f"NumPy reference, context {self.context}"
        self.run(Batch())  # A model refuses what it cannot do in `forward`, and now is the time.

    def run(self, batch: Batch) -> list[list[Scores]]:
        check(batch, self)
        copies = {"page": batch.copies, "window_page": batch.window_copies, "state": []}
        for layer, pages in self.cache.items():
            for source, target in copies[_kind(layer)]:
                pages[target] = pages[source]
        ops = ReferenceOps(batch.entries, self.matrices, self.cache, self.cache_type, self.context)
        logits = iter(self.network.forward(ops))
        return [
            [scores(next(logits).x, entry.want) for _ in range(entry.want.rows)]
            for entry in batch.entries
        ]

    def close(self) -> None:
        """Gives back the memory. With no pages left, any later batch is refused."""
        self.pages = 0
        self.matrices.clear()
        self.cache.clear()


def scores(logits: Floats, want: Want) -> Scores:
    ids = np.argsort(-logits, kind="stable")[: want.top_k]
    gaps = (logits - logits[ids[0]]).astype(np.float64)
    mass = np.exp(gaps / want.temperature).sum() if want.temperature > 0 else 0.0
    return Scores(ids.tolist(), logits[ids].tolist(), float(mass), logits.copy)


def _matrix(tensor: Tensor, format: str) -> Matrix:
    values = tensor.converted(format).floats()[:, : tensor.shape[-1]]
    return Matrix(values.reshape(tensor.shape), format not in FLOAT_FORMATS)


def _kind(layer: Cache) -> str:
    """The field of `Footprint` that the layer counts towards."""
    if isinstance(layer, Attention):
        return "window_page" if layer.window else "page"
    return "state"


def _shape(layer: Cache) -> tuple[int, ...]:
    """Of one page or slot."""
    if isinstance(layer, Attention):
        return PAGE_TOKENS, 2, layer.kv_heads, layer.head_size
    if isinstance(layer, Convolution):
        return layer.taps - 1, layer.channels
    return layer.value_heads, layer.key_size, layer.value_size
