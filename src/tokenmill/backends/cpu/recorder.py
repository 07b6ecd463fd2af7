"""The ops, recorded as a program. Nothing is computed here; this is where ops are fused."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tokenmill.backends.cpu import memory
from tokenmill.backends.cpu.cache import Angles, Pages
from tokenmill.backends.cpu.jit import Source
from tokenmill.backends.cpu.kernels import attention, matmul, pages, prepare, rows, scores
from tokenmill.backends.cpu.panels import CHUNK, round_up
from tokenmill.backends.cpu.pool import SCRATCH_BYTES
from tokenmill.backends.cpu.program import Argument, Program, Tasks
from tokenmill.backends.cpu.step import MAX_ROWS, MAX_STATES, RowList, Step
from tokenmill.backends.cpu.weights import Weights
from tokenmill.backends.ops import Attention, Linear, Rotary
from tokenmill.backends.tensor import Bytes, Tensor
from tokenmill.errors import ModelError


class Lease:
    """The use of a buffer. Once the model drops the last value in it, a later op may have it."""

    def __init__(self, buffer: Bytes) -> None:
        self.buffer = buffer


class Stored(NamedTuple):
    """Rows of floats in memory. Kernels may read up to 32 floats past the end of each."""

    rows: RowList
    width: int
    lease: Lease
    stride: int
    offset: int = 0

    def named(self, name: str) -> dict[str, Argument]:
        return {name: self.lease.buffer[self.offset :], f"{name}_stride": self.stride}


class Pending(NamedTuple):
    """A norm or an activation, which runs as part of the next matmul's `prepare` kernel."""

    x: Stored
    kernel: Source
    tasks_per_row: int
    constants: tuple[Hashable, ...] = ()
    weight: np.ndarray | None = None
    up: Stored | None = None


Value = Stored | Pending


class Recorder:
    def __init__(
        self, program: Program, step: Step, weights: Weights, cache: Pages, context: int
    ) -> None:
        self.program, self.step, self.weights, self.cache = program, step, weights, cache
        self.context = context
        self.angles: dict[Rotary, Angles] = {}
        self._free: defaultdict[int, list[Bytes]] = defaultdict(list)

    def embed(self, table: Tensor) -> Value:
        out = self._rows(self.step.all, table.shape[1])
        self.program.add(
            "embed",
            Tasks(out.rows.counter("rows")),
            rows.embed,
            self.weights.formats[table],
            rows=out.rows.rows,
            table=self.weights.place([table]),
            groups=-(-out.width // 32),
            **out.named("out"),
        )
        return out

    def rms_norm(self, x: Value, weight: Tensor, eps: float) -> Value:
        return Pending(_stored(x), prepare.rms_norm, 1, (eps,), weight=_joined([weight], 32))

    def swiglu(self, gate: Value, up: Value) -> Value:
        x = _stored(gate)
        return Pending(x, prepare.swiglu, -(-x.width // CHUNK), up=_stored(up))

    def linear(self, x: Value, layer: Linear, residual: Value | None = None) -> Value:
        return self._matmul(x, [layer], {}, None if residual is None else _stored(residual))[0]

    def linears(self, x: Value, *layers: Linear) -> Sequence[Value]:
        """Neighbours of one format become one matrix."""
        inputs: dict[prepare.Input, Lease] = {}
        runs = groupby(layers, lambda layer: (self.weights.formats[layer.weight], not layer.bias))
        return [out for _, run in runs for out in self._matmul(x, list(run), inputs)]

    def attention(self, q: Value, k: Value, v: Value, layer: Attention, rotary: Rotary) -> Value:
        q, k, v, heads = _stored(q), _stored(k), _stored(v), self.cache.heads[layer]
        if attention.scratch_bytes(heads) > SCRATCH_BYTES:
            raise ModelError(f"{heads.queries} heads of size {heads.size} are too large a group")
        if rotary not in self.angles:
            self.angles[rotary] = Angles(rotary, self.context)
        pairs = len(rotary.frequencies)
        paging: dict[str, Argument] = {
            "tables": self.step.tables,
            "angles": self.angles[rotary].table,
            "cache": self.cache.start_of(layer),
            "page_bytes": self.cache.page_bytes,
        }
        self.program.add(
            "cache keys and values",
            Tasks(k.rows.counter("rows")),
            pages.store,
            heads,
            pairs,
            rows=k.rows.rows,
            **k.named("keys") | v.named("values") | paging,
        )
        states = self._lease(MAX_STATES * layer.heads * attention.state_bytes(heads))
        shared = {"header": q.rows.header, "rows": q.rows.rows, "states": states.buffer}
        self.program.add(
            "attention",
            Tasks(q.rows.counter("attention_tasks"), across=heads.count),
            attention.attend,
            heads,
            pairs,
            layer.scale,
            blocks=q.rows.blocks,
            **q.named("q") | paging | shared,
        )
        out = self._rows(q.rows, q.width)
        tasks = Tasks(q.rows.counter("rows"))
        self.program.add(
            "merge segments", tasks, attention.merge, heads, **out.named("out") | shared
        )
        return out

    def wanted(self, x: Value) -> Value:
        x = _stored(x)
        out = self._rows(self.step.wanted, x.width)
        self.program.add(
            "gather",
            Tasks(out.rows.counter("rows")),
            rows.gather,
            rows=out.rows.rows,
            size=4 * x.width,
            **x.named("x") | out.named("out"),
        )
        return out

    def finish(self, logits: Value, results: np.ndarray) -> np.ndarray:
        """Have the best tokens put in `results`. Returns where the logits will be."""
        x = _stored(logits)
        tasks = Tasks(x.rows.counter("rows"))
        arguments = x.named("x") | {"wants": self.step.wants, "out": results}
        self.program.add("top k", tasks, scores.top_k, x.width, **arguments)
        return x.lease.buffer.view(np.float32).reshape(MAX_ROWS, -1)[:, : x.width]

    def _matmul(
        self,
        x: Value,
        layers: list[Linear],
        inputs: dict[prepare.Input, Lease],
        residual: Stored | None = None,
    ) -> list[Stored]:
        if isinstance(x, Stored):
            x = Pending(x, prepare.plain, -(-x.width // CHUNK))
        isa, format = self.program.isa, self.weights.formats[layers[0].weight]
        form = prepare.Input.of(format, isa)
        if form not in inputs:
            inputs[form] = self._prepare(x, form)
        widths = [round_up(layer.weight.rows, isa.strip) for layer in layers]
        out, count = self._rows(x.x.rows, sum(widths)), x.x.rows.counter("rows")
        biases = [layer.bias for layer in layers if layer.bias]
        self.program.add(
            f"matmul {out.width} x {x.x.width} {format}",
            Tasks(count, across=out.width // isa.strip, per_task=matmul.BLOCK),
            matmul.matmul,
            format,
            bool(biases),
            residual is not None,
            rows=count,
            weights=self.weights.place([layer.weight for layer in layers]),
            strips=out.width // isa.strip,
            groups=-(-x.x.width // 32),
            x=inputs[form].buffer,
            bias=_joined(biases, isa.strip) if biases else 0,
            **out.named("out") | (residual or out).named("residual"),
        )
        return [
            out._replace(width=layer.weight.rows, offset=4 * sum(widths[:i]))
            for i, layer in enumerate(layers)
        ]

    def _prepare(self, pending: Pending, form: prepare.Input) -> Lease:
        x = pending.x
        out = self._lease(-(-x.width // CHUNK) * form.chunk_bytes)
        arguments = x.named("x") | (pending.up.named("up") if pending.up else {})
        if pending.weight is not None:
            arguments["weight"] = pending.weight
        self.program.add(
            f"prepare: {pending.kernel.__name__}",
            Tasks(x.rows.counter("rows"), across=pending.tasks_per_row),
            pending.kernel,
            form,
            x.width,
            *pending.constants,
            out=out.buffer,
            **arguments,
        )
        return out

    def _rows(self, rows: RowList, width: int) -> Stored:
        # An odd number of cache lines, so that a column's rows do not share one cache set.
        stride = 4 * (round_up(width, 32) + 48)
        return Stored(rows, width, self._lease(MAX_ROWS * stride), stride)

    def _lease(self, size: int) -> Lease:
        free = self._free[size]
        lease = Lease(free.pop() if free else memory.allocate(size))
        weakref.finalize(lease, free.append, lease.buffer)
        return lease


def _stored(x: Value) -> Stored:
    assert isinstance(x, Stored), "a norm or an activation has to feed a linear layer"
    return x


def _joined(vectors: list[Tensor], multiple: int) -> np.ndarray:
    """Vectors end to end, each filled with zeros to a multiple of some length."""
    joined = np.zeros(sum(round_up(v.shape[0], multiple) for v in vectors), np.float32)
    start = 0
    for vector in vectors:
        joined[start : start + vector.shape[0]] = vector.floats()[0]
        start += round_up(vector.shape[0], multiple)
    return joined
