"""Lowers a graph's nodes to launches of Triton's kernels."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from tokenmill.devices.cuda import cache, lora
from tokenmill.devices.cuda.chains import FormulaChain, chain_of
from tokenmill.devices.cuda.coding import CHUNK
from tokenmill.devices.cuda.kernels import (
    attention,
    experts,
    formula,
    indexer,
    matmul,
    pages,
    records,
    recurrent,
    scores,
)
from tokenmill.devices.cuda.kernels import heads as head_rows
from tokenmill.devices.cuda.kernels import lora as adapters
from tokenmill.devices.cuda.program import CardProgram, CardStream, Grid, send
from tokenmill.devices.cuda.step import TABLE_FIELDS, CardRows, RoutedRows, StepRecords
from tokenmill.devices.cuda.weights import CardWeights, padded
from tokenmill.graph import ops
from tokenmill.graph.graph import ALL, PerHead, Routed, Rows, RowSet, Unfolded
from tokenmill.graph.ops import Attention, Bias, Cache, Indexer, Rope, Rotary
from tokenmill.graph.tensor import Floats, Tensor
from tokenmill.runtime.batch import PAGE_TOKENS
from tokenmill.runtime.cache import CacheStorage
from tokenmill.runtime.device import Executable, Shard
from tokenmill.runtime.index_page import IndexPage
from tokenmill.runtime.step import Step, StepLimits, TableKind

Arguments = dict[str, Any]


class MatMulTile(NamedTuple):
    """How a matmul runs when the step has from `least` to `most` rows."""

    least: int
    most: int
    tokens: int
    outputs: int
    warps: int
    stages: int
    splits: bool = False
    """Each segment of the columns has programs of its own."""


_ANY = 2**31
_TILES = (
    MatMulTile(1, 16, 16, 64, 4, 5, True),
    MatMulTile(17, 64, 64, 64, 4, 4, True),
    MatMulTile(65, _ANY, 128, 128, 8, 3),
)
_FLOAT_TILE = MatMulTile(1, _ANY, 16, 64, 4, 2)
_BUSY, _MOST_SEGMENTS = 256, 8
"""Programs that keep a large card reading at full speed."""
_FORMULA_TILE = 1024
_EVERY_BLOCK = {"chosen": None, "CHOSEN_STRIDE": 0, "CHOSEN_TOKENS": 1}
_EMBED_FIELDS = {"token": records.SOURCE, "type": records.TYPE, "position": records.AXES}


class CudaExecutable(Executable[torch.Tensor]):
    def __init__(
        self,
        limits: StepLimits,
        shard: Shard,
        stream: CardStream,
        weights: CardWeights,
        caches: CacheStorage[torch.Tensor],
        cache_type: str,
    ) -> None:
        self._card = weights.device
        super().__init__(limits, partial(torch.zeros, dtype=torch.uint8, device=self._card))
        self._shard, self._stream, self._weights = shard, stream, weights
        self._caches, self._cache_type = caches, cache_type
        self._step = StepRecords(limits, shard, self._card)
        self._program = CardProgram(stream)
        self.programs: list[CardProgram] = []
        self._stored: dict[Rows, torch.Tensor] = {}
        """Each is (capacity, width), and may be some columns of a wider buffer."""
        self._angles: dict[tuple[RowSet, Rotary], torch.Tensor] = {}
        self._exact = all(format == "F32" for format in weights.formats.values())

    def cut(self) -> Callable[[], None]:
        self.programs.append(self._program)
        self._program = CardProgram(self._stream)
        return self.programs[-1].run

    def warm_up(self) -> None:
        if self._card.type == "cuda" and not self._shard.is_encoder:
            self.run_empty_steps()

    def run_empty_steps(self) -> None:
        """They compile every kernel, so that no request waits for one."""
        for tile in _TILES:
            with self._stream.current():
                self._step.write_empty(tile.least)
            for program in self.programs:
                program.key = None
                program.run()

    def feed(self, step: Step) -> None:
        with self._stream.current():
            key: Hashable = self._step.write(step)
        for program in self.programs:
            program.key = key

    def write(self, x: Rows, first: int, values: Floats) -> None:
        with self._stream.current():
            send(self._stored[x][first:], values)

    def read(self, x: Rows, first: int, count: int) -> Floats:
        with self._stream.current():
            return (
                self._stored[x][first : first + count].to("cpu", torch.float32, copy=True).numpy()
            )

    def placeholder(self, out: Rows) -> None:
        self._new(out)

    def embed(self, op: ops.Embed, out: Rows) -> None:
        rows = self._step.rows(out.rows)
        self._program.add(
            matmul.embed,
            lambda: (cdiv(rows.rows, 16), cdiv(out.width, CHUNK)),
            rows=rows.records,
            out=self._new(out),
            FIELD=int(_EMBED_FIELDS[op.by]),
            TOKENS=16,
            **self._weights.place([op.table]),
        )

    def columns(self, op: ops.Columns, x: Rows, out: Rows) -> None:
        self._stored[out] = self._stored[x][:, op.start : op.stop]

    def formula(self, op: ops.Formula, inputs: Sequence[Rows], out: Rows) -> None:
        chain, data = cast(FormulaChain, chain_of(op.term)), [self._stored[x] for x in inputs]
        dtype = cast(torch.dtype, op.encoding or torch.float32)
        if op.term.operation == "input" and data[0].dtype == dtype:  # Nothing is to convert.
            self.buffers.share(out, inputs[0])
            self._stored[out] = data[0]
        else:
            self._evaluate(chain, data, self._step.rows(out.rows), self._new(out, dtype))

    def matmul(
        self, op: ops.MatMul, x: Rows, residual: Rows | None, outputs: Sequence[Rows]
    ) -> None:
        matrices = [layer.weight for layer in op.layers]
        edges = np.cumsum([0, *(padded(out.width) for out in outputs)]).tolist()
        whole = self._buffer(self.limits.capacity(x.rows), edges[-1], torch.float32, *outputs)
        biases = np.zeros(
            (x.rows.experts if isinstance(x.rows, Routed) else 1, edges[-1]), np.float32
        )
        for (_, bias), out, start in zip(op.layers, outputs, edges, strict=False):
            self._stored[out] = whole[:, start : start + out.width]
            biases[:, start : start + out.width] = bias.floats() if bias else 0
        store = {
            "rows": self._step.rows(x.rows).records,
            "bias": self._constant(biases) if biases.any() else None,
            "residual": None,
            "RESIDUAL_STRIDE": 0,
            "out": whole,
            "WIDTH": edges[-2] + outputs[-1].width,
            "OUTPUTS": edges[-1],
        } | (self._named(residual=residual) if residual else {})
        self._multiply(x, matrices, store)
        if any(matrix.updates for matrix in matrices):
            self._add_adapters(x, matrices, whole)

    def choose_experts(self, op: ops.ChooseExperts, scores: Rows) -> None:
        count, routing, top_k = scores.width, op.routing, op.routing.top_k
        rows, data = self._step.rows(scores.rows), self._floats(scores)
        routed = cast(RoutedRows, self._step.rows(Routed(scores.rows, count, top_k)))
        shared = {
            "rows": rows.records,
            "chosen": routed.chosen,
            "TOP_K": top_k,
            "BINS": max(next_power_of_2(count + 1), 32),
        }
        self._program.add(
            experts.choose,
            lambda: (cdiv(rows.rows, int(experts.TOKENS)),),
            scores=data,
            gains=self._constant(routing.factors(count)),
            bias=self._constant(routing.bias.floats()[0]) if routing.bias else None,
            weights=routed.weights,
            STRIDE=data.stride(0),
            EXPERTS=count,
            AMONG_CHOSEN=routing.among_chosen,
            SIGMOID=routing.sigmoid,
            EPS=routing.eps,
            GROUPS=routing.groups,
            TOP_GROUPS=routing.top_groups,
            **shared,
        )
        self._program.add(
            experts.sort,
            lambda: (count if rows.rows else 0,),
            routed=routed.records,
            places=routed.places,
            **shared,
        )

    def combine_experts(self, y: Rows, out: Rows) -> None:
        rows, routed = self._step.rows(out.rows), cast(RoutedRows, self._step.rows(y.rows))
        data = self._floats(y)
        self._program.add(
            experts.combine,
            lambda: (cdiv(rows.rows, int(experts.TOKENS)), cdiv(y.width, int(experts.COLUMNS))),
            rows=rows.records,
            places=routed.places,
            weights=routed.weights,
            y=data,
            out=self._new(out),
            STRIDE=data.stride(0),
            WIDTH=y.width,
            TOP_K=cast(Routed, y.rows).top_k,
        )

    def split_heads(self, x: Rows, out: Rows) -> None:
        self._new(out)
        self._copy_heads(x, 0, out, joins=False)

    def join_heads(self, parts: Sequence[Rows], out: Rows) -> None:
        self._new(out)
        for i, part in enumerate(parts):
            self._copy_heads(out, sum(x.width for x in parts[:i]), part, joins=True)

    def cache_keys(self, op: ops.CacheKeys, k: Rows, v: Rows) -> None:
        self._store_keys(k, v, op.layer, op.rope, self._pages(op.layer))

    def attend(self, op: ops.Attend, q: Rows, out: Rows, relative: Sequence[Rows]) -> None:
        paging, key_count = (
            self._pages(op.layer, op.cross),
            records.CROSS_ROWS if op.cross else records.END if op.bidirectional else None,
        )
        mixture, sinks = [self._floats(x) for x in relative] or (None, None)
        if op.sinks:  # All rows have the same.
            sinks = self._constant(op.sinks.floats()).expand(self.limits.rows, -1)
        self._attend(q, out, op.layer, paging, key_count, op.rope, op.biases(), sinks, mixture)

    def cache_blocks(self, op: ops.CacheBlocks, k: Rows) -> None:
        rows, shared = self._step.rows(k.rows), self._index(k.rows, op.layer, op.rope)
        shared |= self._named(k=k)
        for only in True, False:
            self._program.add(indexer.store_block, lambda: (rows.rows,), ONLY_ANGLES=only, **shared)

    def attend_sparsely(self, op: ops.AttendSparsely, q: Rows, index: Rows, out: Rows) -> None:
        rows, block = self._step.rows(q.rows), op.indexer.block
        chosen = self._buffer(rows.capacity, self.limits.context // block + 1, torch.int32)
        shared = {"chosen": chosen, "CHOSEN_STRIDE": chosen.stride(0)}
        self._program.add(
            indexer.choose_blocks,
            lambda: (rows.rows,),
            HEADS=op.indexer.heads,
            BUDGET=op.indexer.budget,
            **self._named(q=index) | self._index(q.rows, op.indexer, op.rope) | shared,
        )
        paging = self._pages(op.layer) | shared | {"CHOSEN_TOKENS": block}
        self._attend(q, out, op.layer, paging, None, op.rope, None)

    def attend_all(self, op: ops.AttendAll, q: Rows, k: Rows, v: Rows, out: Rows) -> None:
        """The keys are cached for the moment, with each row as a page."""
        keys = self._step.rows(k.rows)
        dtype = torch.float32 if self._cache_type == "f32" else torch.float16
        paging = {
            "cache": self._buffer(keys.capacity, 2 * k.width, dtype),
            **dict.fromkeys(("scales", "latents", "latent_scales")),
            "PAGE": 1,
            "PAGE_STRIDE": 2 * k.width,
            "entries": keys.records,
            "tables": self._constant(np.arange(keys.capacity, dtype=np.int32)),
            "TABLE": int(records.FIRST),
        }
        self._store_keys(k, v, op.layer, op.rope, paging)
        self._attend(q, out, op.layer, paging, records.TOKENS, op.rope, op.bias)

    def convolve(self, op: ops.Convolve, x: Rows, out: Rows) -> None:
        rows = self._step.rows(ALL)
        self._program.add(
            recurrent.convolve,
            lambda: (rows.entries, cdiv(x.width, int(recurrent.CHANNELS))),
            weights=self._constant(op.weight.floats().T),
            WIDTH=x.width,
            TAPS=op.layer.taps,
            TILE=next_power_of_2(op.layer.taps),
            **self._named(x=x) | self._states(op.layer, out),
        )

    def delta_rule(self, op: ops.ApplyDeltaRule, inputs: Sequence[Rows], out: Rows) -> None:
        rows, layer, data = self._step.rows(ALL), op.layer, tuple(map(self._floats, inputs))
        parts = cdiv(layer.value_size, int(recurrent.VALUES))
        self._program.add(
            recurrent.delta_rule,
            lambda: (rows.entries, layer.value_heads, parts),
            inputs=data,
            STRIDES=tuple(x.stride(0) for x in data),
            KEY_HEADS=layer.key_heads,
            HEADS=layer.value_heads,
            KEY_SIZE=layer.key_size,
            SIZE=layer.value_size,
            TILED=layer.tiled,
            TILE=next_power_of_2(layer.key_size),
            **self._states(layer, out),
        )

    def selective_scan(self, op: ops.SelectiveScan, inputs: Sequence[Rows], out: Rows) -> None:
        rows, layer, data = self._step.rows(ALL), op.layer, tuple(map(self._floats, inputs))
        parts = cdiv(layer.head_size, int(recurrent.VALUES))
        self._program.add(
            recurrent.selective_scan,
            lambda: (rows.entries, layer.heads, parts),
            inputs=data,
            STRIDES=tuple(x.stride(0) for x in data),
            HEADS=layer.heads,
            GROUPS=layer.groups,
            SIZE=layer.head_size,
            STATE_SIZE=layer.state_size,
            TILE=next_power_of_2(layer.state_size),
            **self._states(layer, out),
        )

    def unfold(self, x: Rows, out: Rows) -> None:
        parts, target = self._step.windows(cast(Unfolded, out.rows)), self._new(out)
        self._evaluate(
            FormulaChain(0, picks=True), [self._stored[x]], parts, target.view(-1, x.width)
        )

    def top_k(self, logits: Rows, out: Rows) -> None:
        rows, parts = self._step.rows(logits.rows), cdiv(logits.width, int(scores.PART))
        data = self._floats(logits)
        shared = {
            "rows": rows.records,
            "entries": self._step.rows(ALL).records,
            "candidates": self._buffer(rows.capacity, parts * ops.MAX_TOP_K, torch.int64),
            "masses": self._buffer(rows.capacity, parts),
            "WIDTH": logits.width,
            "PARTS": parts,
        }
        self._program.add(
            scores.best_of_parts,
            lambda: (rows.rows, parts),
            logits=data,
            STRIDE=data.stride(0),
            **shared,
        )
        self._program.add(
            scores.best_of_all,
            lambda: (rows.rows,),
            results=self._new(out).view(torch.int32),
            TILE=next_power_of_2(parts),
            num_warps=1,
            **shared,
        )

    # Launches that several ops share, or that one op has many of.

    def _evaluate(
        self, chain: FormulaChain, inputs: Sequence[torch.Tensor], rows: CardRows, out: torch.Tensor
    ) -> None:
        width, (eps, centered, floor, span) = out.shape[1], chain.norm
        steps, operands = [], []
        for term, other in chain.steps:
            operand, a, b = out, 0.0, 0.0  # as `formula.evaluate` describes a step
            if term.operation == "clamp":
                a, b = max(float(term.constants[0]), -3e38), min(float(term.constants[1]), 3e38)
            elif other and other.operation in ("number", "vector"):
                [value] = other.constants
                vector = value.floats() if isinstance(value, Tensor) else np.float32(value)
                operand, a, b = self._constant(np.resize(vector, (1, width))), 0, 1
            elif other:
                repeats = other.operation == "repeat"
                operand = inputs[(other.terms[0] if repeats else other).constants[0]]
                a, b = operand.stride(0), int(not repeats)
            steps.append((int(getattr(formula, term.operation.upper())), a, b))
            operands.append(operand)
        span = span or min(next_power_of_2(width), _FORMULA_TILE)
        columns = next_power_of_2(span)
        tile_rows = min(max(_FORMULA_TILE // columns, 1), 16)
        self._program.add(
            formula.evaluate,
            lambda: (cdiv(rows.rows, tile_rows), cdiv(width, span)),
            rows=rows.records,
            x=inputs[chain.source],
            order=self._constant(np.frombuffer(chain.gather, np.int32)) if chain.gather else None,
            operands=tuple(operands),
            out=out,
            X_STRIDE=inputs[chain.source].stride(0),
            WIDTH=width,
            PICKS=chain.picks,
            TILED=chain.tiled,
            STRETCH=chain.stretch,
            EPS=eps,
            CENTERED=centered,
            FLOOR=floor,
            STEPS=tuple(steps),
            SPAN=span,
            TILE_ROWS=tile_rows,
            TILE_COLUMNS=columns,
            num_warps=8 if columns > 2 * _FORMULA_TILE else 4,
        )

    def _multiply(self, x: Rows, matrices: Sequence[Tensor], store: Arguments) -> None:
        """A launch for each tile, of which a step takes one."""
        rows, data, outputs = self._step.rows(x.rows), self._stored[x], store["OUTPUTS"]
        tiles: Sequence[MatMulTile] = [_FLOAT_TILE] if data.dtype == torch.float32 else _TILES
        if has_experts := isinstance(x.rows, Routed):
            block, stages = int(experts.BLOCK), min(tiles[0].stages, 4)
            tiles = [tiles[0]._replace(most=_ANY, tokens=block, stages=stages)]
        # A segment has several chunks, or the compiler would merge its sum into the total.
        segments = min(cdiv(_BUSY * 64, outputs), x.width // (4 * CHUNK), _MOST_SEGMENTS)
        segments = max(segments, 1) if len(tiles) > 1 else 1
        partials = self._buffer(_TILES[1].most, segments * outputs) if segments > 1 else None
        for tile in tiles:
            splits = tile.splits and segments > 1
            shared = store | {"SEGMENTS": segments, "partials": partials if splits else None}
            self._program.add(
                matmul.matmul,
                partial(_grid, rows, tile, tile.tokens, outputs, segments if splits else 1),
                x=data,
                X_STRIDE=data.stride(0),
                HAS_EXPERTS=has_experts,
                TOKENS=tile.tokens,
                TILE=tile.outputs,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **self._weights.place(matrices) | shared,
            )
            if splits:
                grid = partial(_grid, rows, tile, 16, outputs, 1)
                self._program.add(matmul.finish, grid, TOKENS=16, TILE=tile.outputs, **shared)

    def _add_adapters(self, x: Rows, matrices: Sequence[Tensor], out: torch.Tensor) -> None:
        """Their matrices have the type of the activations."""
        step, rows, data = self._step, self._step.rows(x.rows), self._stored[x]
        tiles, tokens, outputs = lora.tiles(matrices), int(adapters.TOKENS), out.shape[1]
        count = len(tiles.records)
        shared = {
            "rows": rows.records,
            "scales": step.scales,
            "tiles": self._constant(tiles.records),
            "low": self._buffer(rows.capacity, count * int(adapters.RANKS)),
            "ADAPTERS": step.scales.shape[1],
            "TILES": count,
        }
        self._program.add(
            adapters.down,
            lambda: (cdiv(rows.rows, tokens) * step.adapted, count),
            gains=self._constant(tiles.gains),
            a=self._constant(tiles.a).to(data.dtype),
            x=data,
            X_STRIDE=data.stride(0),
            INPUTS=x.width,
            **shared,
        )
        self._program.add(
            adapters.up,
            lambda: (cdiv(rows.rows, tokens) * step.adapted, outputs // int(adapters.COLUMNS)),
            b=self._constant(tiles.b).to(data.dtype),
            out=out,
            OUTPUTS=outputs,
            **shared,
        )

    def _copy_heads(self, whole: Rows, column: int, apart: Rows, joins: bool) -> None:
        """In each head of `whole`, the part starts at that column."""
        rows, heads = self._step.rows(whole.rows), cast(PerHead, apart.rows).experts
        columns = cdiv(apart.width, int(head_rows.COLUMNS))
        self._program.add(
            head_rows.copy,
            lambda: (cdiv(rows.rows, int(experts.BLOCK)), heads, columns),
            rows=rows.records,
            head_rows=self._step.rows(apart.rows).records,
            whole=self._stored[whole][:, column:],
            apart=self._stored[apart],
            WHOLE_STRIDE=self._stored[whole].stride(0),
            HEAD_STRIDE=whole.width // heads,
            APART_STRIDE=self._stored[apart].stride(0),
            HEADS=heads,
            WIDTH=apart.width,
            JOINS=joins,
        )

    def _store_keys(
        self, k: Rows, v: Rows, layer: Attention, rope: Rope | None, paging: Arguments
    ) -> None:
        rows = self._step.rows(k.rows)
        self._program.add(
            pages.store,
            lambda: (cdiv(rows.rows, int(pages.TOKENS)), layer.kv_heads),
            **self._named(k=k, v=v) | self._heads(k.rows, layer, rope) | paging,
        )

    def _attend(
        self,
        q: Rows,
        out: Rows,
        layer: Attention,
        paging: Arguments,
        key_count: Any,
        rope: Rope | None,
        bias: Bias | None,
        sinks: torch.Tensor | None = None,
        mixture: torch.Tensor | None = None,
    ) -> None:
        """`key_count` is the field with the number of an entry's keys, or None if it is causal."""
        step, rows, heads = self._step, self._step.rows(q.rows), self._heads(q.rows, layer, rope)
        # Tiles are as large as the registers and the shared memory of every card allow.
        exact, group = paging["cache"].dtype == torch.float32, layer.heads // layer.kv_heads
        head_bytes = heads["VALUE_TILE"] * (4 if exact else 2)
        together = 1 if exact else min(next_power_of_2(group), 4, max(1024 // head_bytes, 1))
        if layer.latent:  # A tile is so many heads of one row, and not so many rows.
            together = int(attention.BLOCK)
        shared = {
            "partials": self._buffer(rows.capacity, step.most_lanes * out.width),
            "statistics": self._buffer(rows.capacity, step.most_lanes * layer.heads * 2),
            "HEADS": layer.heads,
            "LANE_COUNT": step.most_lanes,
        }
        self._program.add(
            attention.attend,
            lambda: (
                rows.rows if layer.latent else rows.blocks,
                layer.kv_heads * cdiv(group, together),
                step.lanes,
            ),
            bias=self._constant(bias.values) if bias else None,
            KEY_COUNT=None if key_count is None else int(key_count),
            SCALE=float(layer.scale),
            WINDOW=layer.window,
            REACH=bias.reach if bias else 0,
            mixture=mixture,
            PROFILES=0 if mixture is None else mixture.shape[1] // layer.heads,
            MIXTURE_STRIDE=0 if mixture is None else mixture.stride(0),
            TOGETHER=together,
            KEYS=min(max(2**14 // head_bytes, 16), 64),
            DTYPE=tl.float32 if exact else tl.float16,
            num_stages=3 if head_bytes <= 512 else 1,
            **self._named(q=q) | heads | _EVERY_BLOCK | paging | shared,
        )
        self._program.add(
            attention.merge,
            lambda: (cdiv(rows.rows * layer.heads, int(attention.MERGED)),),
            sinks=sinks,
            SINKS_STRIDE=0 if sinks is None else sinks.stride(0),
            # In halves, the output projection can read it as it is.
            out=self._new(out, torch.float32 if self._exact else torch.float16),
            rows=rows.records,
            SIZE=layer.value_size,
            TILE=heads["VALUE_TILE"],
            **shared,
        )

    def _angles_of(self, tokens: RowSet, rotary: Rotary) -> torch.Tensor:
        """The cosines and sines of each row, worked out once for all layers."""
        if (tokens, rotary) not in self._angles:
            rows, pairs = self._step.rows(tokens), len(rotary.frequencies)
            angles = torch.zeros(rows.capacity, 2 * pairs, device=self._card)
            self._angles[tokens, rotary] = angles
            self._program.add(
                pages.turn,
                lambda: (cdiv(rows.rows, int(pages.TOKENS)),),
                rows=rows.records,
                frequencies=self._constant(rotary.frequencies.astype(np.float32)),
                axes=self._constant(np.array(rotary.axes or [0] * pairs, np.int32)),
                angles=angles,
                GAIN=float(rotary.gain),
                PAIRS=pairs,
                TILE=next_power_of_2(pairs),
            )
        return self._angles[tokens, rotary]

    # Buffers and arguments.

    def _buffer(
        self, rows: int, width: int, dtype: torch.dtype = torch.float32, *values: Rows
    ) -> torch.Tensor:
        data = self.buffers.take(rows * width * dtype.itemsize, *values)
        return data.view(dtype).view(rows, width)

    def _new(self, out: Rows, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self._stored[out] = self._buffer(self.limits.capacity(out.rows), out.width, dtype, out)
        return self._stored[out]

    def _floats(self, x: Rows) -> torch.Tensor:
        """The value in float32. Only attention's output may have to be widened."""
        data = self._stored[x]
        if data.dtype == torch.float32:
            return data
        wide = self._buffer(len(data), x.width)
        self._evaluate(FormulaChain(0), [data], self._step.rows(x.rows), wide)
        return wide

    def _named(self, **values: Rows) -> Arguments:
        """Each value as two of a kernel's arguments: its floats, and their stride."""
        arguments: Arguments = {}
        for name, x in values.items():
            arguments[name] = data = self._floats(x)
            arguments[f"{name.upper()}_STRIDE"] = data.stride(0)
        return arguments

    def _constant(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self._card)

    def _heads(self, rows: RowSet, layer: Attention, rope: Rope | None) -> Arguments:
        rotary = self.rotary(rope)
        return {
            "rows": self._step.rows(rows).records,
            "angles": self._angles_of(rows, rotary) if rotary else None,
            "KV_HEADS": layer.kv_heads,
            "SIZE": layer.head_size,
            "TILE": max(next_power_of_2(layer.head_size), 16),
            "VALUE_SIZE": layer.value_size,
            "VALUE_TILE": max(next_power_of_2(layer.value_size), 16),
            "PAIRS": len(rotary.frequencies) if rotary else 0,
        }

    def _index(self, rows: RowSet, layer: Indexer, rope: Rope) -> Arguments:
        paging = {name: value for name, value in self._pages(layer).items() if value is not None}
        return paging | {
            "rows": self._step.rows(rows).records,
            "angles": self._angles_of(rows, rope.rotary(self.limits.context)),
            "SIZE": layer.head_size,
            "TILE": next_power_of_2(layer.head_size),
            "PAIRS": layer.turned // 2,
            "BLOCK": layer.block,
            "STRIDE": IndexPage.of(layer).stride,
        }

    def _pages(self, layer: Attention | Indexer, cross: bool = False) -> Arguments:
        views = cache.views(layer, self._cache_type, self._caches.of(layer))
        values, names = views[0], ["cache", "scales", "latents", "latent_scales"]
        present = names if self._cache_type == "q8" else names[::2]
        kind = cast(TableKind, "cross" if cross else layer.kind)
        return {
            **dict.fromkeys(names) | dict(zip(present, views, strict=False)),
            "PAGE": PAGE_TOKENS,
            "PAGE_STRIDE": self._caches.slot_bytes[layer.kind] // values.element_size(),
            "entries": self._step.rows(ALL).records,
            "tables": self._step.tables,
            "TABLE": TABLE_FIELDS[kind],
        }

    def _states(self, layer: Cache, out: Rows) -> Arguments:
        [states] = cache.views(layer, self._cache_type, self._caches.of(layer))
        return {
            "rows": self._step.rows(ALL).records,
            "out": self._new(out),
            "states": states,
            "SLOT_STRIDE": self._caches.slot_bytes["state"] // states.element_size(),
        }


def _grid(rows: CardRows, tile: MatMulTile, tokens: int, outputs: int, segments: int) -> Grid:
    if not tile.least <= rows.rows <= tile.most:
        return (0,)
    blocks = rows.blocks if isinstance(rows, RoutedRows) else cdiv(rows.rows, tokens)
    return blocks, outputs // tile.outputs, segments
