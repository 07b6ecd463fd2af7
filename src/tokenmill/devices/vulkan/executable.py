"""Lowers a graph's nodes to dispatches of kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.vulkan import cache, tuning
from tokenmill.devices.vulkan.gpu import Arena, mapped
from tokenmill.devices.vulkan.ir import Array
from tokenmill.devices.vulkan.kernels import (
    attention,
    experts,
    formula,
    indexer,
    lora,
    pages,
    ranking,
    recurrent,
    rows,
    unpack,
)
from tokenmill.devices.vulkan.kernels.attention import Partials, Scoring
from tokenmill.devices.vulkan.kernels.formula import Encoding
from tokenmill.devices.vulkan.kernels.matmul import Operands, Tile
from tokenmill.devices.vulkan.kernels.pages import Pages
from tokenmill.devices.vulkan.packing import CHUNK
from tokenmill.devices.vulkan.program import GpuProgram, Grid
from tokenmill.devices.vulkan.step import Bound, Mask, StepLists
from tokenmill.devices.vulkan.stream import GpuStream
from tokenmill.devices.vulkan.weights import GpuWeights, padded
from tokenmill.graph import ops
from tokenmill.graph.graph import ALL, PerHead, Routed, Rows, RowSet, Unfolded
from tokenmill.graph.ops import Attention, Bias, Cache, Rope, Term
from tokenmill.graph.tensor import Floats, Tensor
from tokenmill.runtime.batch import pages_for
from tokenmill.runtime.cache import CacheStorage
from tokenmill.runtime.device import Executable, Shard
from tokenmill.runtime.index_page import IndexPage
from tokenmill.runtime.step import Step, StepLimits, TableKind

PARTIAL_FLOATS = 2**16
"""Attention has as many lanes as keep a row's partial sums within so many floats, or else one."""
_MOST_LANES = 16


class VulkanExecutable(Executable[Array]):
    def __init__(
        self,
        limits: StepLimits,
        shard: Shard,
        stream: GpuStream,
        weights: GpuWeights,
        tuner: tuning.Tuner,
        caches: CacheStorage[Any],
        cache_type: str,
    ) -> None:
        self._arena = Arena(stream.gpu)
        super().__init__(limits, self._arena.take)
        self._shard, self._stream, self._weights, self._tuner = shard, stream, weights, tuner
        self._caches, self._cache_type = caches, cache_type
        self._step = StepLists(stream.gpu, limits)
        self._new_program = partial(GpuProgram, stream, self._step.size, self._step.bound(ALL))
        self._program = self._new_program()
        self.programs: list[GpuProgram] = []
        self._stored: dict[Rows, Array] = {}
        self._mapped: dict[Rows, NDArray[np.float32]] = {}
        """The results that the kernels write into the host's memory."""
        self._routing: dict[RowSet, tuple[experts.Choices, Array]] = {}

    def cut(self) -> Callable[[], None]:
        self.programs.append(self._program)
        self._program = self._new_program()
        return self.programs[-1].run

    def warm_up(self) -> None:
        if self._stream.gpu.card.kind != "software":
            for program in self.programs:
                program.compile()

    def feed(self, step: Step) -> None:
        self._stream.wait()
        self._step.write(step)

    def plan_next(self, step: Step) -> None:
        if successor := step.successor():
            self._step.plan(successor)

    def write(self, x: Rows, first: int, values: Floats) -> None:
        target = self._stored[x].after(4 * first * x.width)
        self._stream.upload(target, np.asarray(values, np.float32))

    def read(self, x: Rows, first: int, count: int) -> Floats:
        array = self._stored[x]
        size = 4 * max((count - 1) * array.stride + x.width, 0) * bool(count)
        data = self._stream.download(array.after(4 * first * array.stride), size)
        rows = np.ndarray((count, x.width), np.float32, data, strides=(4 * array.stride, 4))
        return np.ascontiguousarray(rows)

    def peek(self, x: Rows, count: int) -> tuple[memoryview, int]:
        return (self._mapped[x].data, 4 * x.width) if x in self._mapped else super().peek(x, count)

    def placeholder(self, out: Rows) -> None:
        self._new(out)

    def embed(self, op: ops.Embed, out: Rows) -> None:
        step, table = self._step, self._weights.of(self._stream.gpu, [op.table], False)
        lists = {"token": step.sources, "position": step.positions, "type": step.types}
        grid = self._grid(out.rows, -(-out.width // unpack.EMBEDDED_COLUMNS))
        target = self._new(out, table.chunks * CHUNK)
        ids = lists[op.by](out.rows)
        self._program.add(grid, unpack.embed, step.count(out.rows), ids, table, target)

    def columns(self, op: ops.Columns, x: Rows, out: Rows) -> None:
        self._stored[out] = self._stored[x].after(4 * op.start)

    def formula(self, op: ops.Formula, inputs: Sequence[Rows], out: Rows) -> None:
        encoding, term = cast(Encoding | None, op.encoding), self._placed(op.term, inputs, out.rows)
        stride = formula.encoded_stride(encoding, out.width) if encoding else out.width
        target = self._new(out, stride, np.float32 if encoding in (None, "floats") else np.int32)
        grid = self._grid(out.rows, formula.tiling(term, out.width).parts)
        count = self._step.count(out.rows)
        self._program.add(grid, formula.evaluate, count, term, target, out.width, encoding)

    def matmul(
        self, op: ops.MatMul, x: Rows, residual: Rows | None, outputs: Sequence[Rows]
    ) -> None:
        weights = self._weights.of(self._stream.gpu, [layer.weight for layer in op.layers], True)
        whole = self._buffer(self.limits.capacity(x.rows), weights.outputs, np.float32, *outputs)
        stack = x.rows.experts if isinstance(x.rows, Routed) else 1
        biases = np.zeros((stack, weights.outputs), np.float32)
        starts = [0, *accumulate(padded(out.width) for out in outputs)]
        for (_, bias), out, start in zip(op.layers, outputs, starts, strict=False):
            self._stored[out] = whole.after(4 * start)
            biases[:, start : start + out.width] = bias.floats() if bias else 0
        operands = Operands(
            self._step.count(x.rows),
            self._stored[x],
            weights,
            whole,
            starts[-2] + outputs[-1].width,
            self._constant(biases) if biases.any() else None,
            self._stored[residual] if residual else None,
            self._routing[x.rows][0] if type(x.rows) is Routed else None,
        )
        for tokens in (1, experts.BLOCK) if operands.choices else tuning.SIZES:
            tile = self._tuner.tile(weights.format, tokens)
            blocks = self._blocks(x.rows, tokens, tile)
            grid = _grid_of(-(-operands.width // tile.outputs), blocks)
            self._program.add(grid, tile.kernel, tile, operands)
        for (weight, _), out in zip(op.layers, outputs, strict=True):
            if weight.updates:
                self._add_adapters(weight, x, out)

    def choose_experts(self, op: ops.ChooseExperts, scores: Rows) -> None:
        routing, count, step = op.routing, scores.width, self._step
        routed = Routed(scores.rows, count, routing.top_k)
        if routed not in self._routing:  # All layers reuse these arrays.
            size = self.limits.capacity(routed)
            arrays = [self._arena.take(16 * (size + 1)).holding(np.int32, 4) for _ in range(4)]
            shares = arrays.pop().holding(np.float32, routing.top_k)
            self._routing[routed] = experts.Choices(*arrays), shares
        choices, shares = self._routing[routed]
        self._program.add(
            self._grid(scores.rows),
            experts.choose,
            step.count(scores.rows),
            routing._replace(gains=None, bias=None),
            self._stored[scores],
            self._constant(routing.factors(count)),
            self._constant(routing.bias.floats()) if routing.bias else None,
            choices.experts,
            shares,
        )
        grid = _grid_of(self._sorts(routed))
        self._program.add(grid, experts.sort, step.count(routed), count, choices)

    def combine_experts(self, y: Rows, out: Rows) -> None:
        arrays = self._routing[y.rows][1], self._stored[y], self._new(out)
        count = self._step.count(out.rows)
        self._program.add(self._elements(out), experts.combine, count, *arrays, out.width)

    def split_heads(self, x: Rows, out: Rows) -> None:
        self._new(out)
        self._copy_heads(self._stored[x], out, out.width, joins=False)

    def join_heads(self, parts: Sequence[Rows], out: Rows) -> None:
        whole, starts = self._new(out), [0, *accumulate(part.width for part in parts)]
        for part, start in zip(parts, starts, strict=False):
            self._copy_heads(whole.after(4 * start), part, starts[-1], joins=True)

    def cache_keys(self, op: ops.CacheKeys, k: Rows, v: Rows) -> None:
        self._store_keys(k, v, op.layer, op.rope, self._pages(op.layer, k.rows), self._cache_type)

    def attend(self, op: ops.Attend, q: Rows, out: Rows, relative: Sequence[Rows]) -> None:
        mask: Mask = "cross" if op.cross else "bidirectional" if op.bidirectional else "causal"
        scoring = self._scoring(q.rows, op.rope, op.biases())
        sinks = self._constant(op.sinks.floats()).holding(np.float32, 0) if op.sinks else None
        if op.profiles:
            mixture, sinks = (self._stored[x] for x in relative)
            scoring = scoring._replace(mixture=mixture, profiles=op.profiles.rows)
        own = self._pages(op.layer, q.rows, mask)
        self._attend(q, out, op.layer, own, self._cache_type, scoring, sinks)

    def cache_blocks(self, op: ops.CacheBlocks, k: Rows) -> None:
        shared = self._step.count(k.rows), self._pages(op.layer, k.rows), IndexPage.of(op.layer)
        angles = self._step.angles(k.rows, op.rope.rotary(self.limits.context))
        self._program.add(self._grid(k.rows), indexer.store_angles, *shared, angles)
        self._program.add(self._grid(k.rows), indexer.store_keys, *shared, self._stored[k])

    def attend_sparsely(self, op: ops.AttendSparsely, q: Rows, index: Rows, out: Rows) -> None:
        block, capacity = op.indexer.block, self.limits.capacity(q.rows)
        chosen = self._buffer(capacity, self.limits.context // block + 1, np.int32)
        shared = self._step.count(q.rows), self._pages(op.indexer, q.rows), IndexPage.of(op.indexer)
        angles = self._step.angles(q.rows, op.rope.rotary(self.limits.context))
        arrays = self._stored[index], angles, chosen
        self._program.add(self._grid(q.rows), indexer.choose_blocks, *shared, *arrays)
        scoring = Scoring(angles, chosen=chosen, block=block)
        self._attend(q, out, op.layer, self._pages(op.layer, q.rows), self._cache_type, scoring)

    def attend_all(self, op: ops.AttendAll, q: Rows, k: Rows, v: Rows, out: Rows) -> None:
        """The keys go into scratch pages, which hold all inputs' rows end to end."""
        type = "f32" if self._cache_type == "f32" else "f16"
        count, size = pages_for(self.limits.capacity(k.rows)), cache.layer_bytes(op.layer, type)
        scratch, table = self.buffers.take(count * size), np.arange(count, dtype=np.uint64) * size
        stored, read = (
            Pages(self._constant(table), self._step.places(x.rows, "input", k.rows), scratch)
            for x in (k, q)
        )
        self._store_keys(k, v, op.layer, op.rope, stored, type)
        self._attend(q, out, op.layer, read, type, self._scoring(q.rows, op.rope, op.bias))

    def convolve(self, op: ops.Convolve, x: Rows, out: Rows) -> None:
        grid = _grid_of(self._step.entry_bound(), -(-x.width // recurrent.CHANNELS))
        arrays = self._constant(op.weight.floats().T), self._stored[x], self._new(out)
        self._program.add(grid, recurrent.convolve, self._states(op.layer), op.layer.taps, *arrays)

    def delta_rule(self, op: ops.ApplyDeltaRule, inputs: Sequence[Rows], out: Rows) -> None:
        self._recur(recurrent.delta_rule, op.layer, inputs, out)

    def selective_scan(self, op: ops.SelectiveScan, inputs: Sequence[Rows], out: Rows) -> None:
        self._recur(recurrent.selective_scan, op.layer, inputs, out)

    def unfold(self, x: Rows, out: Rows) -> None:
        arrays = self._step.windows(cast(Unfolded, out.rows)), self._stored[x], self._new(out)
        count = self._step.count(out.rows)
        self._program.add(self._elements(out), rows.unfold, count, *arrays, x.width)

    def top_k(self, logits: Rows, out: Rows) -> None:
        capacity, parts = self.limits.capacity(out.rows), -(-logits.width // ranking.PART)
        best = Arena(self._stream.gpu, "download").take(4 * capacity * out.width)
        self._stored[out] = best = best.holding(np.int32, out.width)
        self._mapped[out] = mapped(best, capacity * out.width, np.float32)
        wants = self._step.count(out.rows), self._step.wants(out.rows, logits.width)
        candidates = self._buffer(capacity, 2 * parts * ops.MAX_TOP_K, np.int32)
        found, grid = (candidates, self._buffer(capacity, parts)), self._grid(out.rows, parts)
        given = self._stored[logits], logits.width
        self._program.add(grid, ranking.best_of_parts, *wants, *given, *found)
        self._program.add(self._grid(out.rows), ranking.best_of_all, *wants, *found, best)

    # Dispatches that several ops share, or that one op has several of.

    def _placed(self, term: Term, inputs: Sequence[Rows], rows: RowSet) -> Term:
        """The term as `formula.evaluate` takes it: what it reads is the first of its constants."""
        operation, terms, constants = term
        match operation:
            case "input":
                constants = (self._stored[inputs[constants[0]]],)
            case "vector":
                constants = (self._constant(constants[0].floats()),)
            case "gather":
                constants = (self._constant(np.frombuffer(constants[0], np.int32)),)
            case "substitute":
                constants = (self._step.given(),)
            case "pick":
                constants = (rows.top_k if isinstance(rows, Routed) else self._step.sources(rows),)
                rows = rows.parent or ALL
        return Term(operation, tuple(self._placed(t, inputs, rows) for t in terms), constants)

    def _sorts(self, routed: Routed) -> Bound:
        """Whether a step sorts its rows by expert, which pays once experts average several each."""
        count = self._step.bound(routed)
        return lambda: count() > max(2 * routed.experts, 4 * routed.top_k)

    def _blocks(self, rows: RowSet, tokens: int, tile: Tile) -> Bound:
        """A matmul's blocks of rows; or 0 in the steps that another of its tiles serves."""
        if isinstance(rows, Routed) and not isinstance(rows, PerHead):
            count, sorts, stack = self._step.bound(rows), self._sorts(rows), rows.experts
            if tokens == 1:
                return lambda: count() * (not sorts())
            return lambda: (stack + count() // tile.tokens) * sorts()
        own, heads = (rows.parent, rows.experts) if isinstance(rows, PerHead) else (rows, 1)
        count = self._step.bound(own)
        return lambda: -(-count() // tile.tokens) * heads * (count() in tuning.SIZES[tokens])

    def _add_adapters(self, weight: Tensor, x: Rows, out: Rows) -> None:
        step, updates = self._step, weight.updates
        ranks = [(each.adapter, each.gain) for each in updates for _ in range(each.a.rows)]
        a = np.pad(
            np.vstack([each.a.floats() for each in updates]), [(0, 0), (0, -x.width % CHUNK)]
        )
        b = np.vstack([each.b.floats().T for each in updates])
        count, low = step.count(x.rows), self._buffer(self.limits.capacity(x.rows), len(ranks))
        tokens, is_adapted = step.bound(x.rows), step.is_adapted()
        self._program.add(
            _grid_of(lambda: tokens() * is_adapted(), len(ranks)),
            lora.down,
            count,
            step.scales(x.rows, self._shard.adapters),
            self._constant(np.array(ranks, np.float32)),
            self._constant(a),
            self._stored[x],
            low,
        )
        grid = _grid_of(lambda: tokens() * is_adapted(), -(-out.width // rows.COLUMNS))
        self._program.add(grid, lora.up, count, low, self._constant(b), self._stored[out])

    def _copy_heads(self, whole: Array, heads: Rows, step: int, joins: bool) -> None:
        arrays = self._step.count(heads.rows), whole, self._stored[heads]
        self._program.add(self._elements(heads), rows.copy_heads, *arrays, heads.width, step, joins)

    def _store_keys(
        self, k: Rows, v: Rows, layer: Attention, rope: Rope | None, own: Pages, type: str
    ) -> None:
        arrays = self._stored[k], self._stored[v], self._scoring(k.rows, rope, None).angles
        grid, count = self._grid(k.rows, layer.kv_heads), self._step.count(k.rows)
        self._program.add(grid, pages.store, count, own, cache.parts(layer, type), *arrays)

    def _attend(
        self,
        q: Rows,
        out: Rows,
        layer: Attention,
        own: Pages,
        type: str,
        scoring: Scoring,
        sinks: Array | None = None,
    ) -> None:
        step, layer, capacity = self._step, layer._replace(layer=0), self.limits.capacity(q.rows)
        lanes = 1 if self._shard.is_encoder else min(PARTIAL_FLOATS // out.width, _MOST_LANES) or 1
        sums, statistics = (self._buffer(capacity * lanes, n) for n in (out.width, 2 * layer.heads))
        partials = Partials(sums, statistics, lanes)
        blocks, tokens = step.block_bound(q.rows), step.bound(q.rows)
        used = step.stretch_bound(lanes)

        def grid() -> tuple[int, ...]:
            queries = min(tokens(), attention.QUERIES) * layer.heads // layer.kv_heads
            return blocks(), -(-queries // attention.QUERIES) * layer.kv_heads, min(used(), lanes)

        read = layer, own, cache.parts(layer, type), self._stored[q], scoring
        self._program.add(grid, attention.attend, step.blocks(q.rows), *read, partials)
        merged = layer, own.places, partials, sinks, self._new(out)
        self._program.add(self._elements(out), attention.merge, step.count(q.rows), *merged)

    def _recur(
        self, kernel: Callable[..., None], layer: Any, inputs: Sequence[Rows], out: Rows
    ) -> None:
        heads, _, width = layer.shape
        grid = _grid_of(self._step.entry_bound(), heads, -(-width // recurrent.COLUMNS))
        arrays = tuple(self._stored[x] for x in inputs), self._new(out)
        self._program.add(grid, kernel, self._states(layer), layer._replace(layer=0), *arrays)

    # Grids, buffers and arguments.

    def _grid(self, rows: RowSet, *others: int) -> Grid:
        return _grid_of(self._step.bound(rows), *others)

    def _elements(self, x: Rows) -> Grid:
        return self._grid(x.rows, -(-x.width // rows.COLUMNS))

    def _buffer(self, count: int, stride: int, dtype: type = np.float32, *values: Rows) -> Array:
        return self.buffers.take(4 * count * stride, *values).holding(dtype, stride)

    def _new(self, out: Rows, stride: int = 0, dtype: type = np.float32) -> Array:
        capacity = self.limits.capacity(out.rows)
        self._stored[out] = self._buffer(capacity, stride or out.width, dtype, out)
        return self._stored[out]

    def _constant(self, values: NDArray[Any]) -> Array:
        return self._stream.constant(self._arena, values)

    def _scoring(self, rows: RowSet, rope: Rope | None, bias: Bias | None) -> Scoring:
        rotary = self.rotary(rope)
        angles = self._step.angles(rows, rotary) if rotary and len(rotary.frequencies) else None
        return Scoring(angles, self._constant(bias.values) if bias else None)

    def _pages(self, layer: Cache, rows: RowSet, mask: Mask = "causal") -> Pages:
        kind = cast(TableKind, "cross" if mask == "cross" else layer.kind)
        table = self._step.pages(kind, self._caches.slots[layer.kind])
        return Pages(table, self._step.places(rows, mask), self._offset(layer))

    def _states(self, layer: Cache) -> recurrent.States:
        step, slots = self._step, self._caches.slots["state"]
        lists = step.entries(), step.states("states", slots), step.states("saves", slots)
        return recurrent.States(*lists, self._offset(layer))

    def _offset(self, layer: Cache) -> Array:
        return Array(self._caches.span(layer).start)


def _grid_of(*axes: Bound | int) -> Grid:
    return lambda: tuple(axis if isinstance(axis, int) else axis() for axis in axes)
