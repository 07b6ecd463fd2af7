"""Lowers a graph's nodes to calls of the CPU's kernels."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar, cast

import numpy as np

from tokenmill.devices.cpu import memory
from tokenmill.devices.cpu import step as arrays
from tokenmill.devices.cpu.kernels import (
    attention,
    attention_tile,
    bias,
    embed,
    experts,
    indexer,
    key_blocks,
    latent,
    lora,
    matmul,
    pages,
    prepare,
    recurrent,
    scores,
    unmasked,
)
from tokenmill.devices.cpu.kernels.formula import span_of
from tokenmill.devices.cpu.kernels.records import HEADER, SEGMENT
from tokenmill.devices.cpu.kernels.rotation import pairs_of
from tokenmill.devices.cpu.paging import PagedMatmul
from tokenmill.devices.cpu.panels import CHUNK, round_up, row_bytes
from tokenmill.devices.cpu.pool import SCRATCH_BYTES
from tokenmill.devices.cpu.program import Argument, Launcher, Program, Tasks
from tokenmill.devices.cpu.weights import PackedWeights
from tokenmill.errors import ModelError
from tokenmill.graph import ops
from tokenmill.graph.graph import PerHead, Routed, Rows, RowSet
from tokenmill.graph.ops import AXES, Attention, Bias, Cache, Indexer, Rope, Term
from tokenmill.graph.tensor import Bytes, Floats
from tokenmill.runtime.batch import PAGE_TOKENS
from tokenmill.runtime.cache import CacheStorage
from tokenmill.runtime.device import Executable
from tokenmill.runtime.index_page import IndexPage
from tokenmill.runtime.slices import SLICE_PRODUCTS
from tokenmill.runtime.step import Step, StepLimits, TableKind

Arrays = TypeVar("Arrays", bound=arrays.StepArrays)
Arguments = dict[str, Argument]


class Strided(NamedTuple):
    """Where a value's rows lie. Kernels may read up to 48 floats past the end of each."""

    start: Bytes
    stride: int

    def columns(self, first: int) -> "Strided":
        return Strided(self.start[4 * first :], self.stride)


class CpuExecutable(Executable[Bytes]):
    def __init__(
        self,
        limits: StepLimits,
        launcher: Launcher,
        weights: PackedWeights,
        caches: CacheStorage[Bytes],
        cache_type: str,
    ) -> None:
        # A decoder often has a single row, for which huge pages would waste memory.
        super().__init__(limits, partial(memory.allocate, huge=weights.is_encoder))
        self._launcher, self._isa, self._program = launcher, launcher.isa, launcher.program()
        self._weights, self._caches, self._cache_type = weights, caches, cache_type
        self._stages: list[Callable[[], None]] = []
        """What runs before the program being recorded, if paged experts have interrupted it."""
        self._paged: tuple[PagedMatmul, Program] | None = None
        """The latest matmul of paged experts, with the program that each of its waves runs."""
        self._stored: dict[Rows, Strided] = {}
        self._views: dict[Rows, Floats] = {}
        self._bytes: dict[Rows, tuple[memoryview, int]] = {}
        self._step_arrays: dict[Hashable, arrays.StepArrays] = {}
        self._changing: list[arrays.StepArrays] = []
        """Those of them that may change while the steps keep their shape."""
        self._shape: object = None
        self._meanwhile: Callable[[], None] | None = None
        self._bias_table = cache(_bias_table)
        kv_heads = [layer.kv_heads for layer in caches.spans if isinstance(layer, Attention)]
        self._busy_blocks = -(-8 * launcher.threads // min(kv_heads, default=1))

    def cut(self) -> Callable[[], None]:
        stages, self._stages = [*self._stages, self._end_program()], []
        return partial(_in_turn, stages) if stages[1:] else stages[0]

    def _end_program(self) -> Callable[[], None]:
        program, self._program = self._program, self._launcher.program()
        program.link()
        return lambda: self._launcher.run(program, self._meanwhile)

    def cut_in_slices(self) -> Callable[[int], Iterator[None]]:
        """The node's program runs in ranges of tasks, and with paged experts once for each wave."""
        launcher, (paged, program) = self._launcher, self._paged or (None, self._program)
        self._paged = None
        self.cut()

        def run(products: int) -> Iterator[None]:
            count = -(-products // (SLICE_PRODUCTS * launcher.threads))
            for _ in paged.waves() if paged else [None]:
                for part in program.parts(count, launcher.threads) if count > 1 else [program]:
                    launcher.run(part)
                    yield

        return run

    def feed(self, step: Step) -> None:
        self._meanwhile = step.meanwhile
        for each in self._changing if step.shape == self._shape else self._step_arrays.values():
            each.write(step)
        self._shape = step.shape

    def write(self, x: Rows, first: int, values: Floats) -> None:
        self._floats(x, first, len(values))[:] = values

    def read(self, x: Rows, first: int, count: int) -> Floats:
        return self._floats(x, first, count).copy()

    def peek(self, x: Rows, count: int) -> tuple[memoryview, int]:
        if x not in self._bytes:
            self._bytes[x] = self._stored[x].start.data, self._stored[x].stride
        return self._bytes[x]

    def placeholder(self, out: Rows) -> None:
        self._new(out)

    def embed(self, op: ops.Embed, out: Rows) -> None:
        if op.by == "token":
            ids, words = self._arrays(arrays.TokenIds).ids, 1
        elif op.by == "type":
            ids, words = self._arrays(arrays.TokenTypes).types, 1
        else:
            ids, words = self._arrays(arrays.RowPositions, out.rows, True).words[1:], AXES
        self._program.add(
            "embed",
            self._each_row(out),
            embed.embed,
            self._weights.formats[op.table],
            ids=ids,
            ids_stride=8 * words,
            table=self._weights.table(op.table),
            groups=-(-out.width // 32),
            **self._new(out),
        )

    def columns(self, op: ops.Columns, x: Rows, out: Rows) -> None:
        self._stored[out] = self._stored[x].columns(op.start)

    def formula(self, op: ops.Formula, inputs: Sequence[Rows], out: Rows) -> None:
        operands: list[Argument] = [word for x in inputs for word in self._stored[x]]
        term, span, form = self._lowered(op.term, out.width, operands), span_of(op.term), None
        if op.encoding:
            _check_scratch(4 * (out.width + 32) * bool(span), f"a norm of {out.width} columns")
            form = self._input_format(op.encoding, out.rows)
            self._stored[out] = Strided(self.buffers.take(form.size(out.width), out), 0)
        self._program.add(
            "norm" if span else "element-wise",
            self._each_row(out, across=prepare.tasks_per_row(out.width, span)),
            prepare.evaluate,
            term,
            out.width,
            span,
            form,
            rows=self._rows(out.rows).records,
            operands=operands,
            **self._named(out=out) if form else self._new(out),
        )

    def _lowered(self, term: Term, width: int, operands: list[Argument]) -> Term:
        """With its vectors added to `operands`, so that all layers share one kernel.

        A recursive closure would be a reference cycle, and keep a closed model's weights mapped.
        """

        def operand(values: np.ndarray, stride: int) -> Term:
            operands.extend((values, stride))
            return Term.input(len(operands) // 2 - 1)

        if term.operation == "vector":
            return operand(np.resize(term.constants[0].floats(), width + 32), 0)
        terms = tuple(self._lowered(each, width, operands) for each in term.terms)
        if term.operation == "gather":
            order = np.pad(np.frombuffer(term.constants[0], np.int32), (0, 32))
            return Term("gather", (*terms, operand(order, 0)))
        if term.operation == "substitute":
            is_given = operand(self._arrays(arrays.GivenRows).flags, 4)
            return Term("choose", (Term("repeat", (is_given,)), terms[1], terms[0]))
        return term._replace(terms=terms)

    def matmul(
        self, op: ops.MatMul, x: Rows, residual: Rows | None, outputs: Sequence[Rows]
    ) -> None:
        strip, weights, rows = self._isa.strip, self._weights, self._rows(x.rows)
        matrices = tuple(layer.weight for layer in op.layers)
        format = weights.formats[matrices[0]]
        form = self._input_format(weights.input_format(matrices[0]), x.rows)
        widths = [round_up(out.width, strip) for out in outputs]
        whole, strips = self._allocate(x.rows, sum(widths), *outputs), sum(widths) // strip
        for i, out in enumerate(outputs):
            self._stored[out] = whole.columns(sum(widths[:i]))
        biases = [_padded(layer.bias.floats(), strip) for layer in op.layers if layer.bias]
        adapted = any(matrix.updates for matrix in matrices)
        adapters = self._adapters(op, x, form) if adapted else 0
        tasks, blocks = Tasks(rows.count, strips, per_task=matmul.BLOCK), rows.count
        if routed := isinstance(x.rows, Routed):
            tasks = Tasks(HEADER.view(rows.header, "blocks"), strips)
            blocks = self._blocks(x.rows)
        paged = None
        if weights.pager and weights.offset(matrices) in weights.pager.later:
            self._stages.append(self._end_program())
            paged = PagedMatmul(weights.pager, weights.offset(matrices), tasks.units, blocks)
            tasks, blocks = tasks._replace(units=paged.count), paged.blocks
        self._program.add(
            f"{'experts' if routed else 'matmul'} {sum(widths)} x {x.width} {format}",
            tasks._replace(weight_bytes=strip * row_bytes(format, x.width)),
            matmul.matmul,
            format,
            form,
            routed,
            bool(biases),
            residual is not None,
            weights.adapters.format if adapted else None,
            rows=blocks,
            weights=weights.matrix(matrices),
            strips=strips,
            groups=-(-x.width // 32),
            x=self._stored[x].start,
            bias=np.hstack(biases) if biases else 0,
            adapters=adapters,
            **self._named(out=outputs[0], residual=residual or outputs[0]),
        )
        if paged:
            self._paged = paged, self._program
            self._stages.append(partial(paged.run, self._end_program()))

    def choose_experts(self, op: ops.ChooseExperts, scores: Rows) -> None:
        count, routing, top_k = scores.width, op.routing, op.routing.top_k
        if count > experts.MOST:
            raise ModelError(f"{count} experts are too many")
        routed = Routed(scores.rows, count, top_k)
        rows, chosen = self._rows(routed), self._arrays(arrays.ExpertChoices, routed)
        self._program.add(
            "choose experts",
            self._each_row(scores),
            experts.choose,
            count,
            routing._replace(gains=None, bias=None),  # so that all layers share one kernel
            gains=routing.factors(count),
            bias=_padded(routing.bias.floats() if routing.bias else np.zeros((1, count), "f"), 32),
            choices=chosen.choices,
            **self._named(scores=scores),
        )
        self._program.add(
            "sort by expert",
            Tasks(np.ones(1, np.int64)),
            experts.sort,
            count,
            top_k,
            tokens=self._rows(scores.rows).count,
            choices=chosen.choices,
            header=rows.header,
            rows=rows.records,
            blocks=chosen.blocks,
        )

    def combine_experts(self, y: Rows, out: Rows) -> None:
        self._program.add(
            "combine experts",
            self._each_row(out),
            experts.combine,
            cast(Routed, y.rows).top_k,
            y.width,
            choices=self._arrays(arrays.ExpertChoices, y.rows).choices,
            **self._named(y=y) | self._new(out),
        )

    def split_heads(self, x: Rows, out: Rows) -> None:
        self._new(out)
        self._blocks(cast(PerHead, out.rows))  # They also keep the count of its rows.
        self._copy_heads(x, 0, out, joins=False)

    def join_heads(self, parts: Sequence[Rows], out: Rows) -> None:
        self._new(out)
        for i, part in enumerate(parts):
            self._copy_heads(out, sum(x.width for x in parts[:i]), part, joins=True)

    def cache_keys(self, op: ops.CacheKeys, k: Rows, v: Rows) -> None:
        self._program.add(
            "cache keys and values",
            self._each_row(k),
            pages.store,
            pages.Heads.of(op.layer, self._cache_type),
            pairs_of(self.rotary(op.rope)),
            rows=self._paged_rows(k.rows, shares=not op.layer.window).records,
            **self._named(keys=k, values=v) | self._rope(k.rows, op.rope) | self._pages(op.layer),
        )

    def attend(
        self,
        op: ops.Attend,
        q: Rows,
        out: Rows,
        relative: Sequence[Rows],
        mask: Strided | None = None,
    ) -> None:
        layer, biases = op.layer, op.biases()
        mixture, sinks = [self._stored[x] for x in relative] or (None, None)
        if op.sinks:  # All rows have the same.
            sinks = Strided(op.sinks.floats().view(np.uint8), 0)
        # A window and a bias depend on each row's position, even in pages that all rows share.
        rows = self._paged_rows(q.rows, not (layer.window or biases or op.cross), op.cross)
        heads = pages.Heads.of(layer, self._cache_type)
        if layer.latent:
            heads = latent.in_groups(heads, SCRATCH_BYTES)
        scratch = (latent if layer.latent else attention_tile).scratch_bytes(heads)
        _check_scratch(scratch, f"{heads.queries} heads of {heads.value_size}")
        partials = max(arrays.MAX_PARTIALS, self.limits.rows)
        size = partials * layer.heads * attention_tile.partial_bytes(heads)
        shared = {"header": rows.header, "rows": rows.records, "partials": self.buffers.take(size)}
        self._program.add(
            "attention",
            Tasks(HEADER.view(rows.header, "attention_tasks"), across=heads.groups),
            attention.attend,
            heads,
            pairs_of(self.rotary(op.rope)),
            layer.scale,
            biases.reach if biases else None,
            op.profiles.rows if op.profiles else 0,
            mask is not None,
            op.bidirectional,
            blocks=rows.blocks,
            mask=list(mask) if mask else 0,
            bias=self._bias_table(biases, reverse=False) if biases else 0,
            mixture=list(mixture) if mixture else 0,
            **self._named(q=q)
            | self._rope(q.rows, op.rope)
            | self._pages(layer, op.cross)
            | shared,
        )
        self._program.add(
            "merge segments",
            Tasks(HEADER.view(rows.header, "merge_tasks")),
            attention.merge,
            heads,
            sinks is not None,
            op.bidirectional,
            sinks=sinks.start if sinks else 0,
            sinks_stride=sinks.stride if sinks else 0,
            **self._new(out) | shared,
        )

    def cache_blocks(self, op: ops.CacheBlocks, k: Rows) -> None:
        for only_angles in True, False:
            self._program.add(
                "cache blocks",
                self._each_row(k),
                indexer.store,
                IndexPage.of(op.layer),
                pairs_of(self.rotary(op.rope)),
                only_angles,
                rows=self._paged_rows(k.rows, shares=True).records,
                **self._named(keys=k) | self._rope(k.rows, op.rope) | self._pages(op.layer),
            )

    def attend_sparsely(self, op: ops.AttendSparsely, q: Rows, index: Rows, out: Rows) -> None:
        page, rows = IndexPage.of(op.indexer), self._paged_rows(q.rows, shares=True)
        _check_scratch(4 * index.width, f"{page.heads} indexer heads of {page.size}")
        tokens = round_up(self.limits.context, SEGMENT)
        found, mask = (self._allocate(q.rows, tokens // each) for each in (page.block, PAGE_TOKENS))
        shared: Arguments = {"scores": found.start, "scores_stride": found.stride}
        shared["rows"] = rows.records
        self._program.add(
            "score blocks",
            self._each_row(q, across=indexer.PARTS),
            indexer.score,
            page,
            pairs_of(self.rotary(op.rope)),
            header=rows.header,
            **self._named(q=index) | self._rope(q.rows, op.rope) | self._pages(op.indexer) | shared,
        )
        self._program.add(
            "choose blocks",
            self._each_row(q),
            indexer.select,
            page,
            mask=mask.start,
            mask_stride=mask.stride,
            **shared,
        )
        self.attend(ops.Attend(op.layer, op.rope), q, out, (), mask)

    def attend_all(self, op: ops.AttendAll, q: Rows, k: Rows, v: Rows, out: Rows) -> None:
        isa, layer, pairs = self._isa, op.layer, pairs_of(self.rotary(op.rope))
        narrow = isa.has_pairs and self._cache_type != "f32"
        shape = key_blocks.Shape(layer.heads, layer.kv_heads, layer.head_size, narrow)
        queries = isa.lanes * unmasked.query_vectors(isa.registers)
        scratch = 4 * queries * (3 * shape.padded + 2 * key_blocks.KEYS)
        _check_scratch(scratch, f"heads of {shape.size}")
        blocks = self._arrays(arrays.EncoderBlocks, q.rows, k.rows, queries)
        packed = self.buffers.take(blocks.most_slots * shape.kv_heads * shape.slot_bytes)
        shared = {"layout": blocks.layout, "packed": packed}
        self._program.add(
            "pack keys and values",
            Tasks(key_blocks.LAYOUT.view(blocks.layout, "key_blocks"), across=shape.kv_heads),
            key_blocks.pack,
            shape,
            pairs,
            blocks=blocks.key_blocks,
            rows=self._rows(k.rows).records,
            **self._named(keys=k, values=v) | self._rope(k.rows, op.rope, True) | shared,
        )
        self._program.add(
            "attention",
            Tasks(key_blocks.LAYOUT.view(blocks.layout, "query_blocks"), across=shape.heads),
            unmasked.attend,
            shape,
            pairs,
            layer.scale,
            op.bias.reach if op.bias else None,
            blocks=blocks.query_blocks,
            rows=self._rows(q.rows).records,
            bias=self._bias_table(op.bias, reverse=True) if op.bias else 0,
            **self._named(q=q) | self._new(out) | self._rope(q.rows, op.rope, True) | shared,
        )

    def convolve(self, op: ops.Convolve, x: Rows, out: Rows) -> None:
        taps = np.pad(op.weight.floats(), [(0, -x.width % 32), (0, 0)]).T
        self._program.add(
            "convolution",
            Tasks(self._arrays(arrays.StateRuns).count, across=-(-x.width // CHUNK)),
            recurrent.convolve,
            op.layer.channels,
            op.layer.taps,
            weights=np.ascontiguousarray(taps),
            **self._named(x=x) | self._new(out) | self._states(op.layer),
        )

    def delta_rule(self, op: ops.ApplyDeltaRule, inputs: Sequence[Rows], out: Rows) -> None:
        keys, values = op.layer.key_size, op.layer.value_size
        _check_scratch(4 * keys * values, f"a state of {keys} x {values}")
        self._program.add(
            "delta rule",
            Tasks(self._arrays(arrays.StateRuns).count, across=op.layer.value_heads),
            recurrent.delta_rule,
            op.layer._replace(layer=0),  # so that all layers share one kernel
            inputs=[word for x in inputs for word in self._stored[x]],
            **self._new(out) | self._states(op.layer),
        )

    def selective_scan(self, op: ops.SelectiveScan, inputs: Sequence[Rows], out: Rows) -> None:
        width = recurrent.scan_width(op.layer, self._isa.lanes)
        _check_scratch(4 * width * op.layer.state_size, f"a state size of {op.layer.state_size}")
        self._program.add(
            "selective scan",
            Tasks(self._arrays(arrays.StateRuns).count, across=out.width // width),
            recurrent.selective_scan,
            op.layer._replace(layer=0),
            inputs=[word for x in inputs for word in self._stored[x]],
            **self._new(out) | self._states(op.layer),
        )

    def unfold(self, x: Rows, out: Rows) -> None:
        self._program.add(
            "unfold",
            self._each_row(out),
            embed.gather,
            x.width,
            out.width // x.width,
            sources=self._arrays(arrays.WindowSources, out.rows).sources,
            **self._named(x=x) | self._new(out),
        )

    def top_k(self, logits: Rows, out: Rows) -> None:
        self._program.add(
            "top k",
            self._each_row(out),
            scores.top_k,
            logits.width,
            wants=self._arrays(arrays.TopKSettings, logits.width).wants,
            **self._named(x=logits) | self._new(out),
        )

    def _copy_heads(self, whole: Rows, column: int, apart: Rows, joins: bool) -> None:
        """In each head of `whole`, the part starts at that column."""
        heads = cast(PerHead, apart.rows).experts
        self._program.add(
            "join heads" if joins else "split heads",
            self._each_row(whole),
            latent.copy_heads,
            heads,
            apart.width,
            joins,
            tokens=self._rows(whole.rows).count,
            head_stride=4 * whole.width // heads,
            **self._named(whole=whole, apart=apart)
            | {"whole": self._stored[whole].columns(column).start},
        )

    def _adapters(self, op: ops.MatMul, x: Rows, form: prepare.InputFormat) -> list[Argument]:
        """Multiplies x with each adapter's A. Returns what the matmul needs to go on with B."""
        adapters = self._weights.adapters
        packed = adapters.pack(tuple(layer.weight for layer in op.layers))
        uses = self._arrays(arrays.AdapterUses, x.rows, adapters.count)
        low = self._allocate(x.rows, packed.width)
        self._program.keep_alive(adapters.block)  # The tables of `packed` point into it.
        self._program.add(
            "adapters",
            Tasks(uses.count, across=packed.tasks),
            lora.down,
            adapters.format,
            form,
            uses=uses.records,
            downs=packed.downs,
            across=packed.tasks,
            groups=-(-x.width // 32),
            x=self._stored[x].start,
            low=low.start,
            low_stride=low.stride,
        )
        return [packed.ups, adapters.count, uses.lists, *low]

    # Buffers.

    def _allocate(self, rows: RowSet, width: int, *values: Rows) -> Strided:
        """A row is an odd number of cache lines, so that a column spans all cache sets."""
        stride = 4 * (round_up(width, 32) + 48)
        return Strided(self.buffers.take(self.limits.capacity(rows) * stride, *values), stride)

    def _new(self, out: Rows) -> Arguments:
        """Gives the value a buffer, and returns that as a kernel's `out`."""
        self._stored[out] = self._allocate(out.rows, out.width, out)
        return self._named(out=out)

    def _named(self, **values: Rows) -> Arguments:
        """Each value as two of a kernel's arguments: where it starts, and its stride."""
        arguments: Arguments = {}
        for name, x in values.items():
            arguments[name], arguments[f"{name}_stride"] = self._stored[x]
        return arguments

    def _floats(self, x: Rows, first: int, count: int) -> Floats:
        if x not in self._views:
            (start, stride), shape = self._stored[x], (self.limits.capacity(x.rows), x.width)
            self._views[x] = np.ndarray(shape, np.float32, start, 0, (stride, 4))
        return self._views[x][first : first + count]

    def _input_format(self, encoding: Hashable, rows: RowSet) -> prepare.InputFormat:
        return cast(prepare.InputFormat, encoding)._replace(rows=self.limits.capacity(rows))

    # What a step tells the kernels.

    def _arrays(self, kind: Callable[..., Arrays], *arguments: Hashable) -> Arrays:
        """Made once for all nodes that ask for the same, and from then on written for each step."""
        if (key := (kind, *arguments)) not in self._step_arrays:
            self._step_arrays[key] = made = kind(self.limits, *arguments)
            if not isinstance(made, arrays.ByShape):
                self._changing.append(made)
        return cast(Arrays, self._step_arrays[key])

    def _rows(self, rows: RowSet) -> arrays.RowList:
        return self._arrays(arrays.RowList, rows)

    def _blocks(self, rows: Routed) -> np.ndarray:
        if isinstance(rows, PerHead):
            return self._arrays(arrays.HeadBlocks, rows, self._rows(rows)).blocks
        return self._arrays(arrays.ExpertChoices, rows).blocks

    def _paged_rows(self, rows: RowSet, shares: bool, cross: bool = False) -> arrays.PagedRows:
        return self._arrays(arrays.PagedRows, rows, shares, cross, self._busy_blocks)

    def _each_row(self, x: Rows, across: int = 1) -> Tasks:
        return Tasks(self._rows(x.rows).count, across)

    def _rope(self, rows: RowSet, rope: Rope | None, unpaged: bool = False) -> Arguments:
        if not (rotary := self.rotary(rope)):
            return {"positions": 0, "angles": 0}
        positions = self._arrays(arrays.RowPositions, rows, unpaged)
        return {"positions": positions.words, "angles": self._arrays(arrays.Angles, rotary).table}

    def _pages(self, layer: Attention | Indexer, cross: bool = False) -> Arguments:
        kind = cast(TableKind, "cross" if cross else layer.kind)
        return {
            "tables": self._arrays(arrays.PageIds, kind).pages,
            "cache": self._caches.of(layer),
            "page_bytes": self._caches.slot_bytes[layer.kind],
        }

    def _states(self, layer: Cache) -> Arguments:
        runs = self._arrays(arrays.StateRuns)
        return {
            "runs": runs.runs,
            "saves": runs.saves,
            "states": self._caches.of(layer),
            "slot_bytes": self._caches.slot_bytes["state"],
        }


def _in_turn(stages: Sequence[Callable[[], None]]) -> None:
    for stage in stages:
        stage()


def _check_scratch(size: int, what: str) -> None:
    if size > SCRATCH_BYTES:
        raise ModelError(f"too large for the CPU's kernels: {what}")


def _bias_table(values: Bias, reverse: bool) -> Floats:
    return bias.table(values.values[:, ::-1] if reverse else values.values)


def _padded(rows: Floats, multiple: int) -> Floats:
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % multiple)])
