"""The arithmetic of each op, one row at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.backends.batch import PAGE_TOKENS, Entry
from tokenmill.backends.ops import (
    Activation,
    Attention,
    Cache,
    Convolution,
    DeltaRule,
    Linear,
    Rotary,
    Routing,
)
from tokenmill.backends.reference.rounding import as_cached, through_int8
from tokenmill.backends.tensor import Floats, Tensor


class Matrix(NamedTuple):
    values: Floats
    quantized: bool
    """Its inputs are rounded to 8 bits too."""


class Token(NamedTuple):
    entry: Entry
    offset: int
    expert: int | None = None

    @property
    def position(self) -> int:
        return self.entry.start + self.offset

    def place(self, layer: Attention, positions: range) -> tuple[list[int], list[int]]:
        """The page and the slot of each position of this token's sequence."""
        pages = self.entry.window_pages if layer.window else self.entry.pages
        return [pages[p // PAGE_TOKENS] for p in positions], [p % PAGE_TOKENS for p in positions]


class Row(NamedTuple):
    token: Token
    x: Floats


Rows = list[Row]


def _softplus(x: Floats) -> Floats:
    return np.logaddexp(np.float32(0), x)


def _sigmoid(x: Floats) -> Floats:
    return np.exp(-_softplus(-x))


def _softmax(x: Floats) -> Floats:
    powers: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers


_ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * np.array([math.erfc(-v / 2**0.5) / 2 for v in x.tolist()], np.float32),
    "gelu_tanh": lambda x: x * _sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "softplus": _softplus,
    "exp": np.exp,
}


class ReferenceOps:
    def __init__(
        self,
        entries: Sequence[Entry],
        matrices: Mapping[Tensor, Matrix],
        caches: Mapping[Cache, Floats],
        cache_type: str,
        context: int,
    ) -> None:
        self.tokens = [Token(entry, i) for entry in entries for i in range(len(entry.tokens))]
        self.matrices = matrices
        self.caches = caches
        self.cache_type = cache_type
        self.context = context

    def embed(self, table: Tensor, by_position: bool = False) -> Rows:
        values = self.matrices[table].values
        return [
            Row(t, values[t.position if by_position else t.entry.tokens[t.offset]])
            for t in self.tokens
        ]

    def normalize(self, x: Rows, eps: float, size: int = 0, centered: bool = False) -> Rows:
        def normalized(row: Floats) -> Floats:
            groups = row.reshape(-1, size or row.size)
            if centered:
                groups = groups - groups.mean(axis=1, keepdims=True)
            return np.ravel(groups / np.sqrt(np.mean(groups * groups, axis=1, keepdims=True) + eps))

        return _each(x, normalized)

    def add(self, x: Rows, y: Rows | Tensor | float) -> Rows:
        return _combined(x, y, np.add)

    def multiply(self, x: Rows, y: Rows | Tensor | float) -> Rows:
        return _combined(x, y, np.multiply)

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        return _each(x, lambda row: row.clip(low, high))

    def activate(self, x: Rows, function: Activation) -> Rows:
        return _each(x, _ACTIVATIONS[function])

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        return _each(x, lambda row: row[start:stop])

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows:
        values, quantized = self.matrices[layer.weight]
        bias = layer.bias.floats() if layer.bias else None
        y = []
        for token, row in x:
            matrix = values if token.expert is None else values[token.expert]
            product = matrix @ (through_int8(row, 32) if quantized else row)
            y.append(Row(token, product if bias is None else product + bias[token.expert or 0]))
        return y if residual is None else self.add(y, residual)

    def linears(self, x: Rows, *layers: Linear) -> list[Rows]:
        return [self.linear(x, layer) for layer in layers]

    def experts(
        self, x: Rows, scores: Rows, routing: Routing, expert: Callable[[Rows], Rows]
    ) -> Rows:
        inputs, weights = [], []
        for (token, row), (_, score) in zip(x, scores, strict=True):
            chosen = np.argsort(-score, kind="stable")[: routing.top_k]
            weight = _softmax(score[chosen]) if routing.among_chosen else _softmax(score)[chosen]
            weights.append(weight * routing.gains.floats()[0, chosen] if routing.gains else weight)
            inputs += [Row(token._replace(expert=index), row) for index in chosen.tolist()]
        outputs = iter(expert(inputs))
        return [
            Row(token, np.sum([share * next(outputs).x for share in weight], axis=0))
            for (token, _), weight in zip(x, weights, strict=True)
        ]

    def cache(self, k: Rows, v: Rows, layer: Attention, rotary: Rotary | None) -> None:
        size = layer.head_size
        for token, key, value in zip(self.tokens, k, v, strict=True):
            pair = np.stack([_rotated(key, size, rotary), value.x.reshape(-1, size)])
            place = token.place(layer, range(token.position, token.position + 1))
            self.caches[layer][place] = as_cached(pair, self.cache_type)

    def attend(
        self, q: Rows, layer: Attention, rotary: Rotary | None, sinks: Tensor | None = None
    ) -> Rows:
        size, out = layer.head_size, []
        for query in q:
            end = query.token.position + 1
            seen = range(max(end - (layer.window or end), 0), end)
            keys, values = self.caches[layer][query.token.place(layer, seen)].swapaxes(0, 1)
            heads = _rotated(query, size, rotary).reshape(layer.kv_heads, -1, size)
            logits = np.einsum("hgd,phd->hgp", heads, keys) * layer.scale
            if sinks:
                logits = np.dstack([logits, sinks.floats().reshape(layer.kv_heads, -1)])
            weights = _softmax(logits)[..., : len(seen)]
            out.append(Row(query.token, np.einsum("hgp,phd->hgd", weights, values).ravel()))
        return out

    def convolve(self, x: Rows, weight: Tensor, layer: Convolution) -> Rows:
        taps = weight.floats().T

        def step(state: Floats, row: Floats) -> tuple[Floats, Floats]:
            inputs = np.vstack([state, row])
            return inputs[1:], (inputs * taps).sum(axis=0)

        return self._recur(layer, step, x)

    def delta_rule(
        self, q: Rows, k: Rows, v: Rows, decay: Rows, beta: Rows, layer: DeltaRule
    ) -> Rows:
        heads, group = np.arange(layer.value_heads), layer.value_heads // layer.key_heads
        key_head = heads % layer.key_heads if layer.tiled else heads // group

        def step(state: Floats, *rows: Floats) -> tuple[Floats, Floats]:
            q, k = (row.reshape(layer.key_heads, -1)[key_head] for row in rows[:2])
            v, decay, beta = (row.reshape(layer.value_heads, -1) for row in rows[2:])
            state = state * decay[:, None]
            change = beta * (v - np.einsum("hk,hkv->hv", k, state))
            state = state + k[:, :, None] * change[:, None]
            return state, np.einsum("hk,hkv->hv", q, state).ravel()

        return self._recur(layer, step, q, k, v, decay, beta)

    def wanted(self, x: Rows) -> Rows:
        return [
            row
            for (entry, offset, _), row in zip(self.tokens, x, strict=True)
            if len(entry.tokens) - offset <= entry.want.rows
        ]

    def _recur(
        self, layer: Cache, step: Callable[..., tuple[Floats, Floats]], *inputs: Rows
    ) -> Rows:
        """`step` takes the state and a row of each input, and gives a new state and the output."""
        slots, out = self.caches[layer], []
        for token, *rows in zip(self.tokens, *inputs, strict=True):
            entry = token.entry
            if token.offset == 0:
                state = slots[entry.state] if entry.start else np.zeros_like(slots[0])
            state, y = step(state, *(row.x for row in rows))
            out.append(Row(token, y))
            for count, slot in entry.saves:
                if count == token.offset + 1:
                    slots[slot] = state
        return out


def _each(x: Rows, function: Callable[[Floats], Floats]) -> Rows:
    return [Row(token, function(row)) for token, row in x]


def _combined(x: Rows, y: Rows | Tensor | float, function: np.ufunc) -> Rows:
    if isinstance(y, list):
        others = [row.x for row in y]
    else:
        others = [y.floats()[0] if isinstance(y, Tensor) else np.array([y], np.float32)] * len(x)
    return [
        Row(token, function(row.reshape(-1, other.size), other).ravel())
        for (token, row), other in zip(x, others, strict=True)
    ]


def _rotated(row: Row, head_size: int, rotary: Rotary | None) -> Floats:
    heads = row.x.reshape(-1, head_size)
    if rotary is None:
        return heads
    cos, sin = rotary.table([row.token.position]).reshape(2, -1)
    a, b, rest = np.split(heads, [len(cos), 2 * len(cos)], axis=1)
    return np.hstack([a * cos - b * sin, b * cos + a * sin, rest])
