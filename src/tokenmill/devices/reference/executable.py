"""Interprets a graph: the method of each op computes its result, row by row, on every step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from tokenmill.devices.reference import arithmetic, ngrams
from tokenmill.devices.reference.arithmetic import as_cached, through_int8
from tokenmill.graph import mixing, ops
from tokenmill.graph.graph import ALL, Node, PerHead, Routed, Rows, RowSet, Unfolded
from tokenmill.graph.ops import Attention, Cache, Rope
from tokenmill.graph.tensor import Bytes, Floats, Tensor
from tokenmill.runtime.batch import PAGE_TOKENS, Entry
from tokenmill.runtime.cache import CacheStorage
from tokenmill.runtime.device import Executable
from tokenmill.runtime.step import Step, StepLimits


class FloatMatrix(NamedTuple):
    values: Floats
    block: int
    """Its inputs are rounded to 8 bits too, in blocks of this size. 0 for floats."""
    mixed: Floats | None = None
    """What a linear layer uses in place of `values`, on inputs that are mixed too."""


def cache_view(caches: CacheStorage[Bytes], layer: Cache) -> Floats:
    """The layer's floats in each slot, and in a page for each of its tokens."""
    tokens = () if layer.kind == "state" else (PAGE_TOKENS,)
    return caches.of(layer).view(np.float32).reshape(-1, *tokens, *layer.shape)


class ReferenceExecutable(Executable[Bytes]):
    def __init__(
        self,
        limits: StepLimits,
        matrices: Mapping[Tensor, FloatMatrix],
        caches: CacheStorage[Bytes],
        cache_type: str,
    ) -> None:
        super().__init__(limits, lambda size: np.zeros(size, np.uint8))
        self._matrices, self._caches, self._cache_type = matrices, caches, cache_type
        self._nodes: list[Node] = []
        self._step = Step([])
        self._values: dict[Rows, Floats] = {}
        self._experts: list[int] = []
        """For each routed row, its expert. A token's rows follow each other, best first."""
        self._shares: list[Floats] = []
        """For each token, the weights of its experts."""

    def lower(self, node: Node) -> None:
        if isinstance(node.op, ops.Placeholder | ops.DeviceCopy):
            self.placeholder(*node.outputs)
        else:
            self._nodes.append(node)

    def cut(self) -> Callable[[], None]:
        nodes, self._nodes = self._nodes, []
        return partial(self._interpret, nodes)

    def feed(self, step: Step) -> None:
        self._step = step

    def write(self, x: Rows, first: int, values: Floats) -> None:
        self._values[x][first : first + len(values)] = values

    def read(self, x: Rows, first: int, count: int) -> Floats:
        return self._values[x][first : first + count].copy()

    def placeholder(self, out: Rows) -> None:
        self._values[out] = np.zeros((self.limits.capacity(out.rows), out.width), np.float32)

    def embed(self, op: ops.Embed, out: Rows) -> None:
        step = self._step
        ids = step.runs(ALL).sources if op.by == "token" else step.types
        if op.by == "position":
            ids = step.positions(out.rows)[:, 0].tolist()
        self._values[out] = self._matrices[op.table].values[ids]

    def embed_ngrams(self, op: ops.EmbedNgrams, out: Rows) -> None:
        tokens = iter(self._step.runs(ALL).sources)
        each = self._recur(
            op.layer, lambda state: ngrams.advance(op.layer, state, next(tokens)), []
        )
        rows = ngrams.hashed(op.layer, np.array(list(each)))
        self._values[out] = ngrams.look_up(op.shards, rows.ravel()).reshape(-1, out.width)

    def columns(self, op: ops.Columns, x: Rows, out: Rows) -> None:
        self._values[out] = self._get(x)[:, op.start : op.stop]

    def formula(self, op: ops.Formula, inputs: Sequence[Rows], out: Rows) -> None:
        (operation, terms, constants), (x, *others) = op.term, map(self._get, inputs)
        if operation == "pick" and isinstance(out.rows, Routed):
            self._values[out] = np.repeat(x, out.rows.top_k, axis=0)
        elif operation == "pick":
            self._values[out] = x[self._step.runs(out.rows).sources]
        elif operation == "tile":
            self._values[out] = np.tile(x, out.width // x.shape[1])
        elif operation == "stretch":
            self._values[out] = np.repeat(x, constants[0], axis=1)
        elif operation == "gather":
            self._values[out] = x.take(np.frombuffer(constants[0], np.int32), axis=1)
        elif operation == "substitute":
            self._values[out] = y = x.copy()
            for first, values in self._step.given:
                y[first : first + len(values)] = others[0][first : first + len(values)]
        else:
            if terms[-1].operation in ("vector", "number"):
                [constant] = terms[-1].constants
                vector = constant.floats()[0] if isinstance(constant, Tensor) else [constant]
                constants = (np.array(vector, np.float32),)
            function = arithmetic.FUNCTIONS[operation]
            self._set(out, (function(*rows, *constants) for rows in zip(x, *others, strict=True)))

    def matmul(
        self, op: ops.MatMul, x: Rows, residual: Rows | None, outputs: Sequence[Rows]
    ) -> None:
        [(weight, bias)], [out], rows = op.layers, outputs, self._get(x)
        values, block, mixed = self._matrices[weight]
        if mixed is not None:
            values, rows = mixed, np.array([mixing.mixed(row[None])[0] for row in rows])
        if block:
            rows = np.array([through_int8(row, block) for row in rows])
        experts = self._experts if isinstance(x.rows, Routed) else [0] * len(rows)
        if isinstance(x.rows, PerHead):
            experts = [row % x.rows.experts for row in range(len(rows))]
        stack = values.reshape(-1, *values.shape[-2:])
        self._set(out, (stack[e] @ row for e, row in zip(experts, rows, strict=True)))
        if bias:
            self._values[out] += bias.floats()[experts]
        for adapter, a, b, gain in weight.updates:
            for users, used, scale in self._step.adapters(x.rows):
                for i in users if used == adapter else ():
                    self._values[out][i] += b.floats() @ (a.floats() @ rows[i] * (gain * scale))

    def choose_experts(self, op: ops.ChooseExperts, scores: Rows) -> None:
        self._experts, self._shares = [], []
        for score in self._get(scores):
            chosen, shares = arithmetic.route(score, op.routing)
            self._shares.append(shares)
            self._experts += chosen

    def combine_experts(self, y: Rows, out: Rows) -> None:
        rows = iter(self._get(y))
        self._set(out, (np.sum([s * next(rows) for s in own], axis=0) for own in self._shares))

    def split_heads(self, x: Rows, out: Rows) -> None:
        self._values[out] = self._get(x).reshape(-1, out.width)

    def join_heads(self, parts: Sequence[Rows], out: Rows) -> None:
        self._values[out] = np.hstack([self._get(x) for x in parts]).reshape(-1, out.width)

    def cache_keys(self, op: ops.CacheKeys, k: Rows, v: Rows) -> None:
        cache, pairs = cache_view(self._caches, op.layer), self._pairs(k, v, op.layer, op.rope)
        for (entry, place), pair in zip(self._tokens(k.rows), pairs, strict=True):
            pages = entry.window_pages if op.layer.window else entry.pages
            cache[_in_pages(pages, [place])] = as_cached(pair, self._cache_type, op.layer.latent)

    def attend(self, op: ops.Attend, q: Rows, out: Rows, relative: Sequence[Rows]) -> None:
        layer, cache, rows = op.layer, cache_view(self._caches, op.layer), []
        queries = self._heads(q, layer.head_size + layer.latent, op.rope)
        bias = biases = op.biases()
        sinks = op.sinks.floats() if op.sinks else None
        tokens = zip(self._tokens(q.rows), queries, *map(self._get, relative), strict=True)
        for (entry, place), query, *own in tokens:
            if own and biases:
                bias, sinks = ops.Bias(own[0].reshape(layer.heads, -1) @ biases.values), own[1]
            pages = entry.window_pages if layer.window else entry.pages
            seen = range(max(place + 1 - layer.window, 0) if layer.window else 0, place + 1)
            if op.bidirectional:
                seen = range(seen.start, entry.start + len(entry.tokens))
            if op.cross and entry.cross:
                pages, seen = entry.cross.pages, range(entry.cross.rows)
            pairs, distance = cache[_in_pages(pages, seen)], seen.start - place
            rows.append(arithmetic.attention(query, pairs, layer, bias, distance, sinks))
        self._set(out, rows)

    def cache_blocks(self, op: ops.CacheBlocks, k: Rows) -> None:
        """Every token keeps its angles, and its key as if it ended a block."""
        keys, angles = np.split(cache_view(self._caches, op.layer), [op.layer.head_size], axis=-1)
        rotary, positions = op.rope.rotary(self.limits.context), self._step.positions(ALL).tolist()
        for (entry, place), key, at in zip(self._tokens(ALL), self._get(k), positions, strict=True):
            own = _in_pages(entry.pages, [place])
            angles[own] = arithmetic.angles_at(rotary, at)
            first = _in_pages(entry.pages, [max(place + 1 - op.layer.block, 0)])
            keys[own] = arithmetic.rotated(key[None], angles[first])

    def attend_sparsely(self, op: ops.AttendSparsely, q: Rows, index: Rows, out: Rows) -> None:
        layer, indexer, rows = op.layer, op.indexer, []
        cache, blocks = cache_view(self._caches, layer), cache_view(self._caches, indexer)
        queries = (
            self._heads(q, layer.head_size, op.rope),
            self._heads(index, indexer.head_size, op.rope),
        )
        for (entry, place), query, heads in zip(self._tokens(q.rows), *queries, strict=True):
            ends = range(indexer.block - 1, place + 1, indexer.block)
            keys = blocks[_in_pages(entry.pages, ends)][:, : indexer.head_size]
            seen = _in_pages(entry.pages, arithmetic.chosen_places(heads, keys, indexer, place))
            rows.append(arithmetic.attention(query, cache[seen], layer, None, 0))
        self._set(out, rows)

    def attend_all(self, op: ops.AttendAll, q: Rows, k: Rows, v: Rows, out: Rows) -> None:
        queries, rows = iter(self._heads(q, op.layer.head_size, op.rope)), []
        pairs = np.array(self._pairs(k, v, op.layer, op.rope))
        edges = pairwise(np.cumsum([0, *self._step.runs(k.rows).counts]))
        for count, (start, end) in zip(self._step.runs(q.rows).counts, edges, strict=True):
            for place in range(count):
                own = pairs[start:end]
                rows.append(arithmetic.attention(next(queries), own, op.layer, op.bias, -place))
        self._set(out, rows)

    def convolve(self, op: ops.Convolve, x: Rows, out: Rows) -> None:
        taps = op.weight.floats().T

        def advance(state: Floats, row: Floats) -> tuple[Floats, Floats]:
            inputs = np.vstack([state, row])
            return inputs[1:], (inputs * taps).sum(axis=0)

        self._set(out, self._recur(op.layer, advance, [x]))

    def delta_rule(self, op: ops.ApplyDeltaRule, inputs: Sequence[Rows], out: Rows) -> None:
        layer = op.layer
        heads, group = np.arange(layer.value_heads), layer.value_heads // layer.key_heads
        key_head = heads % layer.key_heads if layer.tiled else heads // group

        def advance(state: Floats, *rows: Floats) -> tuple[Floats, Floats]:
            q, k = (row.reshape(layer.key_heads, -1)[key_head] for row in rows[:2])
            v, decay, beta = (row.reshape(layer.value_heads, -1) for row in rows[2:])
            state = state * decay[:, None]
            change = beta * (v - np.einsum("hk,hkv->hv", k, state))
            state = state + k[:, :, None] * change[:, None]
            return state, np.einsum("hk,hkv->hv", q, state).ravel()

        self._set(out, self._recur(layer, advance, inputs))

    def selective_scan(self, op: ops.SelectiveScan, inputs: Sequence[Rows], out: Rows) -> None:
        heads, groups = op.layer.heads, op.layer.groups

        def advance(state: Floats, *rows: Floats) -> tuple[Floats, Floats]:
            x, step, decay = (rows[i].reshape(heads, 1, -1) for i in (0, 3, 4))
            b, c = (row.reshape(groups, -1).repeat(heads // groups, axis=0) for row in rows[1:3])
            state = decay * state + b[:, :, None] * (step * x)
            return state, np.einsum("hn,hnp->hp", c, state).ravel()

        self._set(out, self._recur(op.layer, advance, inputs))

    def unfold(self, x: Rows, out: Rows) -> None:
        padded = np.pad(self._get(x), [(0, 1), (0, 0)])  # so that row -1 is zeros
        windows = self._step.windows(cast(Unfolded, out.rows))
        self._values[out] = padded[windows].reshape(-1, out.width)

    def top_k(self, logits: Rows, out: Rows) -> None:
        each = zip(self._step.wants(logits.width), self._step.runs(out.rows).counts, strict=True)
        wants = [want for want, count in each for _ in range(count)]
        rows = zip(self._get(logits), wants, strict=True)
        self._set(out, (arithmetic.top_k(row, *want) for row, want in rows))

    def _interpret(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            super().lower(node)

    def _get(self, x: Rows) -> Floats:
        if isinstance(x.rows, PerHead):  # Here a token's heads follow each other.
            return self._values[x]
        count = len(self._experts) if isinstance(x.rows, Routed) else self._step.count(x.rows)
        return self._values[x][:count]

    def _set(self, out: Rows, rows: Iterable[Floats]) -> None:
        self._values[out] = np.array(list(rows), np.float32).reshape(-1, out.width)

    def _tokens(self, rows: RowSet) -> Iterator[tuple[Entry, int]]:
        """Each row's entry, and its place in the sequence."""
        counts, starts, _ = self._step.runs(rows)
        for entry, count, start in zip(self._step.entries, counts, starts, strict=True):
            yield from ((entry, place) for place in range(start, start + count))

    def _heads(self, x: Rows, size: int, rope: Rope | None) -> list[Floats]:
        rows = zip(self._get(x), self._step.positions(x.rows).tolist(), strict=True)
        rotary = self.rotary(rope)
        return [arithmetic.with_rope(row.reshape(-1, size), rotary, at) for row, at in rows]

    def _pairs(self, k: Rows, v: Rows, layer: Attention, rope: Rope | None) -> list[Floats]:
        keys, values = self._heads(k, layer.head_size, rope), self._heads(v, layer.value_size, None)
        pairs = zip(keys, values, strict=True)
        return [np.hstack(pair)[None] if layer.latent else np.stack(pair) for pair in pairs]

    def _recur(
        self, layer: Cache, advance: Callable[..., tuple[Floats, Floats]], inputs: Sequence[Rows]
    ) -> Iterator[Floats]:
        """`advance` takes the state and a row of each input, and gives a new state and a row."""
        slots, tokens = cache_view(self._caches, layer), self._tokens(ALL)
        for (entry, place), save, *rows in zip(
            tokens, self._step.saves, *map(self._get, inputs), strict=True
        ):
            if place == entry.start:
                state = slots[entry.state] if entry.start else np.zeros_like(slots[0])
            state, y = advance(state, *rows)
            if save >= 0:
                slots[save] = state
            yield y


def _in_pages(pages: Sequence[int], places: Sequence[int]) -> tuple[list[int], list[int]]:
    """The page of each place, and its index there."""
    return [pages[p // PAGE_TOKENS] for p in places], [p % PAGE_TOKENS for p in places]
