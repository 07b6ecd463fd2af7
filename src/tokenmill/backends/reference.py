"""The ops in plain NumPy: slow, and the definition that the other back ends are tested against.

Each row is computed on its own, so that its bits do not depend on the batch here either.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.backends.batch import PAGE_TOKENS, Batch, Scores, Want, check
from tokenmill.backends.ops import Attention, Linear, Network, Rotary
from tokenmill.backends.options import Options, size_cache
from tokenmill.backends.tensor import FLOAT_FORMATS, Floats, Tensor


class Token(NamedTuple):
    id: int
    position: int
    pages: Sequence[int]
    wanted: bool


class ReferenceRunner:
    max_rows = 256

    def __init__(self, network: Network, options: Options) -> None:
        self.network = network
        self.cache_type = options.cache_type
        self.formats = {m: options.format_of(m, network) for m in network.matrices}
        self.matrices = {
            matrix: matrix.converted(format).floats()[:, : matrix.shape[1]]
            for matrix, format in self.formats.items()
        }
        self.vocab_size = network.vocab_size
        self.context, self.pages = size_cache(
            options,
            network.trained_context,
            weight_bytes=sum(matrix.nbytes for matrix in self.matrices.values()),
            page_bytes=sum(8 * PAGE_TOKENS * c.kv_heads * c.head_size for c in network.caches),
        )
        self.cache = {
            c: np.zeros((self.pages, PAGE_TOKENS, 2, c.kv_heads, c.head_size), np.float32)
            for c in network.caches
        }
        self.summary = f"NumPy reference, context {self.context}"

    def run(self, batch: Batch) -> list[list[Scores]]:
        check(batch, self)
        for source, target in batch.copies:
            for pages in self.cache.values():
                pages[target] = pages[source]
        tokens = [
            Token(token, entry.start + i, entry.pages, len(entry.tokens) - i <= entry.want.rows)
            for entry in batch.entries
            for i, token in enumerate(entry.tokens)
        ]
        logits = iter(self.network.forward(_Ops(self, tokens)))
        return [
            [scores(next(logits).x, entry.want) for _ in range(entry.want.rows)]
            for entry in batch.entries
        ]

    def close(self) -> None:
        self.matrices.clear()
        self.cache.clear()


def scores(logits: Floats, want: Want) -> Scores:
    ids = np.argsort(-logits, kind="stable")[: want.top_k]
    gaps = (logits - logits[ids[0]]).astype(np.float64)
    mass = np.exp(gaps / want.temperature).sum() if want.temperature > 0 else 0.0
    return Scores(ids.tolist(), logits[ids].tolist(), float(mass), logits.copy)


def through_int8(x: Floats, group: int) -> Floats:
    """What is left of x after each group is rounded to 8 bits under one scale."""
    groups = np.pad(x.ravel(), (0, -x.size % group)).reshape(-1, group)
    peak = np.maximum(np.abs(groups).max(axis=1, keepdims=True), np.float32(1e-30))
    rounded: Floats = np.rint(groups * (127 / peak)) * (peak / 127)
    return rounded.ravel()[: x.size].reshape(x.shape)


class Row(NamedTuple):
    token: Token
    x: Floats


class _Ops:
    def __init__(self, runner: ReferenceRunner, tokens: list[Token]) -> None:
        self.runner = runner
        self.context = runner.context
        self.tokens = tokens

    def embed(self, table: Tensor) -> list[Row]:
        return [Row(token, self.runner.matrices[table][token.id]) for token in self.tokens]

    def rms_norm(self, x: list[Row], weight: Tensor, eps: float) -> list[Row]:
        gain = weight.floats()[0]
        return [Row(token, row / np.sqrt(np.mean(row * row) + eps) * gain) for token, row in x]

    def linear(self, x: list[Row], layer: Linear, residual: list[Row] | None = None) -> list[Row]:
        matrix = self.runner.matrices[layer.weight]
        bias = layer.bias.floats()[0] if layer.bias else np.float32(0)
        if self.runner.formats[layer.weight] not in FLOAT_FORMATS:
            x = [Row(token, through_int8(row, 32)) for token, row in x]
        y = [Row(token, matrix @ row + bias) for token, row in x]
        if residual is None:
            return y
        return [Row(a.token, a.x + b.x) for a, b in zip(y, residual, strict=True)]

    def linears(self, x: list[Row], *layers: Linear) -> list[list[Row]]:
        return [self.linear(x, layer) for layer in layers]

    def swiglu(self, gate: list[Row], up: list[Row]) -> list[Row]:
        return [
            Row(g.token, g.x * np.exp(-np.logaddexp(np.float32(0), -g.x)) * u.x)
            for g, u in zip(gate, up, strict=True)
        ]

    def attention(
        self, q: list[Row], k: list[Row], v: list[Row], layer: Attention, rotary: Rotary
    ) -> list[Row]:
        cache, size = self.runner.cache[layer], layer.head_size
        for key, value in zip(k, v, strict=True):
            pair = np.stack([_rotated(key, size, rotary), value.x.reshape(-1, size)])
            page, slot = divmod(key.token.position, PAGE_TOKENS)
            cache[key.token.pages[page], slot] = self._as_cached(pair)
        out = []
        for query in q:
            seen = cache[list(query.token.pages)].reshape(-1, *cache.shape[2:])
            keys, values = seen[: query.token.position + 1].swapaxes(0, 1)
            heads = _rotated(query, size, rotary).reshape(layer.kv_heads, -1, size)
            logits = np.einsum("hgd,phd->hgp", heads, keys) * layer.scale
            weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            out.append(Row(query.token, np.einsum("hgp,phd->hgd", weights, values).ravel()))
        return out

    def wanted(self, x: list[Row]) -> list[Row]:
        return [row for row in x if row.token.wanted]

    def _as_cached(self, heads: Floats) -> Floats:
        if self.runner.cache_type == "q8":
            return through_int8(heads, heads.shape[-1])
        if self.runner.cache_type == "f16":
            return heads.clip(-65504, 65504).astype(np.float16).astype(np.float32)
        return heads


def _rotated(row: Row, head_size: int, rotary: Rotary) -> Floats:
    cos, sin = rotary.table([row.token.position]).reshape(2, -1)
    a, b, rest = np.split(row.x.reshape(-1, head_size), [len(cos), 2 * len(cos)], axis=1)
    return np.hstack([a * cos - b * sin, b * cos + a * sin, rest])
