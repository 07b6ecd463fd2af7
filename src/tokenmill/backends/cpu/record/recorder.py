"""The ops that look back along a sequence, and the end of a program. With them, all the ops."""

import numpy as np

from tokenmill.backends.batch import PAGE_TOKENS
from tokenmill.backends.cpu.cache import Angles, Caches
from tokenmill.backends.cpu.kernels import attention, pages, recurrent, scores
from tokenmill.backends.cpu.kernels.arithmetic import LOG2_E
from tokenmill.backends.cpu.panels import CHUNK
from tokenmill.backends.cpu.pool import SCRATCH_BYTES
from tokenmill.backends.cpu.program import Argument, Program, Tasks
from tokenmill.backends.cpu.record.matrices import MatrixOps
from tokenmill.backends.cpu.record.values import Value
from tokenmill.backends.cpu.step import MAX_PARTIALS, MAX_ROWS, Step
from tokenmill.backends.cpu.weights import Weights
from tokenmill.backends.ops import Attention, Convolution, DeltaRule, Rotary
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError


class Recorder(MatrixOps):
    def __init__(self, program: Program, step: Step, weights: Weights, caches: Caches) -> None:
        super().__init__(program, step, weights)
        self.caches, self.context = caches, step.context
        self.angles: dict[Rotary, Angles] = {}

    def cache(self, k: Value, v: Value, layer: Attention, rotary: Rotary | None) -> None:
        self._expect_all_rows(layer.kv_heads * layer.head_size, k, v)
        k, v = self.stored(k), self.stored(v)
        self.program.add(
            "cache keys and values",
            Tasks(k.rows.counter("rows")),
            pages.store,
            self.caches.heads(layer),
            _pairs(layer, rotary),
            rows=k.rows.rows,
            **k.named("keys") | v.named("values") | self._paging(layer, rotary),
        )

    def attend(
        self, q: Value, layer: Attention, rotary: Rotary | None, sinks: Tensor | None = None
    ) -> Value:
        q, heads = self.stored(q), self.caches.heads(layer)
        assert q.width == layer.heads * layer.head_size
        assert sinks is None or sinks.shape == (layer.heads,)
        if attention.scratch_bytes(heads) > SCRATCH_BYTES:
            raise ModelError(f"{heads.queries} heads of size {heads.size} are too large a group")
        position_bytes = heads.groups * heads.head_bytes // PAGE_TOKENS
        self.work.add_attention(layer, position_bytes, q.rows is self.step.all)
        partials = self.buffers.lease(MAX_PARTIALS * layer.heads * attention.partial_bytes(heads))
        shared = {"header": q.rows.header, "rows": q.rows.rows, "partials": partials.buffer}
        self.program.add(
            "attention",
            Tasks(q.rows.counter("attention_tasks"), across=heads.groups),
            attention.attend,
            heads,
            _pairs(layer, rotary),
            layer.scale,
            blocks=q.rows.blocks,
            **q.named("q") | self._paging(layer, rotary) | shared,
        )
        out = self.buffers.rows(q.rows, q.width)
        self.program.add(
            "merge segments",
            Tasks(q.rows.counter("rows")),
            attention.merge,
            heads,
            sinks is not None,
            sinks=sinks.floats() * np.float32(LOG2_E) if sinks else 0,
            **out.named("out") | shared,
        )
        return out

    def convolve(self, x: Value, weight: Tensor, layer: Convolution) -> Value:
        self._expect_all_rows(layer.channels, x)
        assert weight.shape == (layer.channels, layer.taps)
        x, out = self.stored(x), self.buffers.rows(x.rows, x.width)
        self.program.add(
            "convolution",
            Tasks(self.step.run_count, across=-(-x.width // CHUNK)),
            recurrent.convolve,
            layer.channels,
            layer.taps,
            weights=np.ascontiguousarray(np.pad(weight.floats(), [(0, -x.width % 32), (0, 0)]).T),
            **x.named("x") | out.named("out") | self._states(layer),
        )
        return out

    def delta_rule(
        self, q: Value, k: Value, v: Value, decay: Value, beta: Value, layer: DeltaRule
    ) -> Value:
        self._expect_all_rows(layer.key_heads * layer.key_size, q, k)
        self._expect_all_rows(layer.value_heads * layer.value_size, v)
        self._expect_all_rows(layer.value_heads, decay, beta)
        assert layer.value_heads % layer.key_heads == 0
        if 4 * layer.key_size * layer.value_size > SCRATCH_BYTES:
            raise ModelError(f"a state of {layer.key_size} x {layer.value_size} is too large")
        inputs = [self.stored(x) for x in (q, k, v, decay, beta)]
        out = self.buffers.rows(v.rows, v.width)
        self.program.add(
            "delta rule",
            Tasks(self.step.run_count, across=layer.value_heads),
            recurrent.delta_rule,
            layer._replace(layer=0),
            inputs=[word for x in inputs for word in (x.start, x.stride)],
            **out.named("out") | self._states(layer),
        )
        return out

    def wanted(self, x: Value) -> Value:
        self._expect_all_rows(x.width, x)
        return self.picked(x, self.step.wanted)

    def finish(self, logits: Value, results: np.ndarray) -> np.ndarray:
        """Have the best tokens put in `results`. Returns where the logits will be."""
        x = self.stored(logits)
        tasks = Tasks(x.rows.counter("rows"))
        arguments = x.named("x") | {"wants": self.step.wants, "out": results}
        self.program.add("top k", tasks, scores.top_k, x.width, **arguments)
        rows = x.lease.buffer.view(np.float32).reshape(MAX_ROWS, -1)
        return rows[:, x.offset // 4 :][:, : x.width]

    def _expect_all_rows(self, width: int, *values: Value) -> None:
        assert all(x.rows is self.step.all and x.width == width for x in values)

    def _paging(self, layer: Attention, rotary: Rotary | None) -> dict[str, Argument]:
        if rotary and rotary not in self.angles:
            self.angles[rotary] = Angles(rotary, self.context)
        slots = self.caches.slots_of(layer)
        return {
            "tables": self.step.window_tables if layer.window else self.step.tables,
            "angles": self.angles[rotary].table if rotary else 0,
            "cache": slots.start_of(layer),
            "page_bytes": slots.bytes,
        }

    def _states(self, layer: Convolution | DeltaRule) -> dict[str, Argument]:
        return {
            "runs": self.step.runs,
            "saves": self.step.saves,
            "states": self.caches.states.start_of(layer),
            "slot_bytes": self.caches.states.bytes,
        }


def _pairs(layer: Attention, rotary: Rotary | None) -> int:
    pairs = len(rotary.frequencies) if rotary else 0
    assert 2 * pairs <= layer.head_size
    return pairs
