"""The inner loops of a matmul: one chunk of a strip, times some tokens, tile by tile.

Integer sums are exact, and each output takes its float steps in column order, so the shape of a
tile never changes a bit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product

from tokenmill.devices.cpu.ir import F32, I8, I32, Value, Variable, vector
from tokenmill.devices.cpu.isa import Amx
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels import unpack
from tokenmill.devices.cpu.kernels.arithmetic import ROUNDER
from tokenmill.devices.cpu.kernels.prepare import InputFormat
from tokenmill.devices.cpu.panels import CHUNK, strip_group_bytes
from tokenmill.graph.formats import FORMATS

_MEMORY_PAGE, _LEAST_AHEAD = 4096, 8192


class Tiles:
    """Adds one chunk's products to the totals, which are at the start of the scratch memory."""

    MOST_TOKENS = 8
    """In a tile."""

    def __init__(self, k: Kernel, format: str, form: InputFormat, task_tokens: int) -> None:
        self.k, self.name, self.form = k, format, form
        self.tokens = min(k.isa.tokens, self.MOST_TOKENS)
        self.totals_bytes = task_tokens * 4 * k.isa.strip
        self.group_bytes = strip_group_bytes(format, k.isa.strip)
        self.panels = range(k.isa.panels)
        self.outputs: list[tuple[Value, Value]] = []
        """The first rows that the task will write or add, and their strides."""

    def run(self, chunk: Value, groups: Value, x: Value, count: Value) -> None:
        raise NotImplementedError

    def total(self, token: Value, panel: int) -> Value:
        return self.k.scratch + token * (4 * self.k.isa.strip) + panel * 4 * self.k.isa.lanes

    def prefetch_outputs(self, token: Value) -> None:
        """Many rows of outputs do not stay in the caches, and the CPU cannot foresee a strip's."""
        for (first, stride), line in product(self.outputs, range(0, 4 * self.k.isa.strip, 64)):
            self.k.prefetch(first + token * stride + line, locality=2)

    def ahead(self, reading: Value, size: int) -> list[Value]:
        """The lines to prefetch while `size` bytes are read.

        While one set of `Isa.streams` memory pages is read, a later set is fetched side by side.
        """
        streams = self.k.isa.streams
        span = streams * _MEMORY_PAGE
        done = reading.address % span
        start = reading + (done // streams - done) + max(span, _LEAST_AHEAD)
        lines = product(range(0, size // streams, 64), range(0, span, _MEMORY_PAGE))
        return [start + (line + page) for line, page in lines]

    def remainder(self, count: Value, tile: Callable[[Value, int], None]) -> None:
        """One smaller tile for the tokens that fill no whole one."""
        left = count % self.tokens
        for size in range(1, self.tokens):
            with self.k.when(left.equals(size)):
                tile(count - size, size)


class _FloatTiles(Tiles):
    def run(self, chunk: Value, groups: Value, x: Value, count: Value) -> None:
        self.chunk_start = chunk

        def tile(first: Value, size: int) -> None:
            self._tile(x + first * self.form.row_bytes, first, size, groups * 32)

        for first in self.k.range(0, count - (self.tokens - 1), self.tokens):
            tile(first, self.tokens)
        self.remainder(count, tile)

    def _tile(self, inputs: Value, first: Value, size: int, columns: Value) -> None:
        for (t, p), products in self._sums(inputs, size, 0, columns).items():
            total = self.total(first + t, p)
            self.k.store(total, self.k.load(self.k.floats, total) + products)

    def _sums(
        self, inputs: Value, size: int, start: Value | int, stop: Value
    ) -> dict[tuple[int, int], Value]:
        """For each token and panel, the products of these columns."""
        k = self.k
        sums = {cell: Variable(k.value(0, k.floats)) for cell in product(range(size), self.panels)}
        for column in k.range(start, stop, 4):
            reading = self.chunk_start + column * (self.group_bytes // 32)
            for line in self.ahead(reading, 4 * (self.group_bytes // 32)):
                k.prefetch(line)
            for c in range(4):
                w = [self._weights(column + c, p) for p in self.panels]
                for t in range(size):
                    a = k.load(F32, inputs + column * 4 + (t * self.form.row_bytes + 4 * c))
                    for p in self.panels:
                        sums[t, p].value = k.isa.pin(k.isa.fma(w[p], a, sums[t, p].value))
        return {cell: each.value for cell, each in sums.items()}

    def _weights(self, column: Value, panel: int) -> Value:
        return unpack.float_column(self.k, self.name, self.chunk_start, column, panel)


class _Fp8Tiles(_FloatTiles):
    """The columns that share a scale are summed, and then scaled."""

    def run(self, chunk: Value, groups: Value, x: Value, count: Value) -> None:
        scratch = self.k.scratch + self.totals_bytes
        self.chunk = unpack.Chunk(self.k, FORMATS[self.name], chunk, groups, scratch)
        super().run(chunk, groups, x, count)

    def _tile(self, inputs: Value, first: Value, size: int, columns: Value) -> None:
        k, group = self.k, self.chunk.format.group
        for start in k.range(0, columns, group):
            for (t, p), products in self._sums(inputs, size, start, start + group).items():
                total, scale = self.total(first + t, p), self.chunk.factor(start // 32, 0, p)
                k.store(total, k.isa.fma(products, scale, k.load(k.floats, total)))

    def _weights(self, column: Value, panel: int) -> Value:
        return self.chunk.floats(column, panel)


Weights = Callable[[Value, int, int], list[Value]]
"""From a group, a step and a panel to the operands of `Isa.dot`."""


class _QuantizedTiles(Tiles):
    """Takes the integer sums of a span of steps, and leaves it to a subclass to scale them.

    The first tile keeps the weights that it unpacks, and the later ones only load them.
    """

    def __init__(self, k: Kernel, format: str, form: InputFormat, task_tokens: int) -> None:
        super().__init__(k, format, form, task_tokens)
        self.format = FORMATS[format]
        self.span = min(k.isa.span(self.format.peak), self.format.group // 4)
        self.bytes = vector(I8, 4 * k.isa.lanes)
        self.operands = len(k.isa.operands(k.value(0, self.bytes), self.format.peak))
        self.sums = k.scratch + self.totals_bytes
        self.factors = self.sums + k.isa.matrix_tokens * 4 * k.isa.strip
        self.kept = self.factors + unpack.Chunk.SCRATCH * k.isa.strip
        """Also where a chunk expands its weights, if it does, and in the same order."""
        if isinstance(k.isa, Amx):
            k.isa.configure(self.sums, self.span)

    def run(self, chunk: Value, groups: Value, x: Value, count: Value) -> None:
        k, size = self.k, self.tokens
        kind = unpack.chunk_type(self.format)
        self.chunk = kind(k, self.format, chunk, groups, self.factors, self.ahead)

        def tile(first: Value, size: int, weights: Weights = self._unpacked) -> None:
            with self._tile(x, first, size):
                for group in k.range(0, groups):
                    if size == self.tokens:
                        self.prefetch_outputs(first + group % size)
                    self._group(x, group, first, size, weights)

        with k.when(count >= size):
            tile(k.value(0), size, self._unpacked if self.chunk.is_expanded else self._kept)
            rest = k.value(size)
            if isinstance(k.isa, Amx):
                rest += (count - size) // k.isa.matrix_tokens * k.isa.matrix_tokens
                self._matrix_tiles(k.isa, x, groups, rest)
            for first in k.range(rest, count - (size - 1), size):
                tile(first, size, self._loaded)
        self.remainder(count, tile)

    @contextmanager
    def _tile(self, x: Value, first: Value, size: int) -> Iterator[None]:
        """Surrounds the loop over a tile's groups."""
        yield

    def _start(self, x: Value, step: int) -> Value | None:
        """What a span's integer sums start from, if not from zero."""
        return None

    def _factors(self, group: Value, step: int) -> list[list[Value]]:
        """For each panel, what `_add` needs of the weights' scales."""
        raise NotImplementedError

    def _add(
        self,
        first: Value,
        t: int,
        x: Value,
        step: int,
        sums: list[Value],
        factors: list[list[Value]],
    ) -> None:
        """Scales a span's sums for the t-th token of a tile, whose group of inputs is at x."""
        raise NotImplementedError

    def _group(self, x: Value, group: Value, first: Value, size: int, weights: Weights) -> None:
        k, isa = self.k, self.k.isa
        inputs = [self._input(x, first, group) + t * self.form.row_bytes for t in range(size)]
        reading = self.chunk.address + group * self.group_bytes
        lines = [] if self.chunk.is_expanded else self.ahead(reading, self.group_bytes)
        if weights == self._loaded:
            # Memory would be idle. Four tiles in a row fetch four lines each for the next chunk.
            later = reading + 8 * self.group_bytes + first // size % 4 * 256
            lines = self.ahead(later, 256)
        for start in range(0, 8, self.span):
            starts = [self._start(own, start) for own in inputs]
            sums: dict[tuple[int, int], Value] = {}
            for step in range(start, start + self.span):
                for line in lines[step * len(lines) // 8 : (step + 1) * len(lines) // 8]:
                    k.prefetch(line)
                w = [weights(group, step, p) for p in self.panels]
                for t in range(size):
                    four = k.value(k.load(I32, inputs[t] + 4 * step), k.ints).view(I8)
                    for p in self.panels:
                        total = sums.get((t, p), starts[t])
                        sums[t, p] = isa.pin(isa.dot(total, w[p], four, self.format.peak))
            factors = self._factors(group, start)
            for t in range(size):
                self._add(first, t, inputs[t], start, [sums[t, p] for p in self.panels], factors)

    def _matrix_tiles(self, isa: Amx, x: Value, groups: Value, stop: Value) -> None:
        k = self.k
        for first in k.range(self.tokens, stop, isa.matrix_tokens):
            with self._tile(x, first, isa.matrix_tokens):
                for group in k.range(0, groups):
                    self._matrix_group(isa, self._input(x, first, group), group, first)

    def _matrix_group(self, isa: Amx, inputs: Value, group: Value, first: Value) -> None:
        for start in range(0, 8, self.span):
            weights = self._kept_at(group, start, 0, 0)
            isa.multiply(inputs + 4 * start, self.form.row_bytes, weights, self.sums)
            factors = self._factors(group, start)
            for t in range(isa.matrix_tokens):
                row, own = self.sums + t * 4 * isa.strip, inputs + t * self.form.row_bytes
                sums = [self.k.load(self.k.ints, row + 64 * p) for p in self.panels]
                if (primer := self._start(own, start)) is not None:
                    sums = [total + primer for total in sums]
                self._add(first, t, own, start, sums, factors)

    def _input(self, x: Value, token: Value, group: Value) -> Value:
        return x + token * self.form.row_bytes + group * self.form.group_bytes

    def _unpacked(self, group: Value, step: int, panel: int) -> list[Value]:
        return self.k.isa.operands(self.chunk.integers(group, step, panel), self.format.peak)

    def _kept(self, group: Value, step: int, panel: int) -> list[Value]:
        operands = self._unpacked(group, step, panel)
        for index, operand in enumerate(operands):
            self.k.store(self._kept_at(group, step, panel, index), operand)
        return operands

    def _loaded(self, group: Value, step: int, panel: int) -> list[Value]:
        places = (self._kept_at(group, step, panel, index) for index in range(self.operands))
        return [self.k.load(self.bytes, place) for place in places]

    def _kept_at(self, group: Value, step: int, panel: int, operand: int) -> Value:
        step_bytes = 4 * self.k.isa.strip * self.operands
        within = step * step_bytes + (panel * self.operands + operand) * 4 * self.k.isa.lanes
        return self.kept + group * (8 * step_bytes) + within


class _BlockTiles(_QuantizedTiles):
    """The activations have a scale for each 32 columns, so each span ends in floats."""

    def _start(self, x: Value, step: int) -> Value | None:
        k = self.k
        if not self.form.primed:
            return None
        if self.form.starts:
            return k.value(k.load(I32, x + self.form.sum_at(4 * step)), k.ints)
        return k.value(k.value(ROUNDER, F32).view(I32), k.ints)

    def _factors(self, group: Value, step: int) -> list[list[Value]]:
        kinds = (False, True)[: 1 + self.format.minimum]
        factors = [[self.chunk.factor(group, step, p, kind) for kind in kinds] for p in self.panels]
        if self.format.minimum and (offset := self.k.isa.offset(self.format)):
            # The inputs' sums apply the minimum, so that has to undo the offset too.
            return [[scale, minimum - scale * offset] for scale, minimum in factors]
        return factors

    def _add(
        self,
        first: Value,
        t: int,
        x: Value,
        step: int,
        sums: list[Value],
        factors: list[list[Value]],
    ) -> None:
        k, fma = self.k, self.k.isa.fma
        x_scale = k.value(k.load(F32, x + 32), k.floats)
        x_sum = None
        if self.form.factor and not 4 * step % self.form.summed and not self.form.starts:
            x_sum = k.value(k.load(F32, x + self.form.sum_at(4 * step)), k.floats)
        if self.form.primed:
            undo = k.value(k.load(F32, x + (self.form.group_bytes - 4)), k.floats)
        for panel, (scale, *minimum) in enumerate(factors):
            exact, at = k.isa.exact(sums[panel]), self.total(first + t, panel)
            if self.form.primed:
                products = fma(exact.view(F32), x_scale, undo)
            elif x_sum is None or minimum:
                products = exact.to(F32) * x_scale
            else:
                products = fma(exact.to(F32), x_scale, x_sum)
            total = fma(products, scale, k.load(k.floats, at))
            if x_sum is not None and minimum:
                total = fma(minimum[0], x_sum, total)
            k.store(at, total)


class _SuperBlockTiles(_QuantizedTiles):
    """Subscales are integers, and the activations have one scale for the chunk. So a span's sums
    are only multiplied by a subscale, and all the rest is done once in 256 columns."""

    MOST_TOKENS = 4  # Each output has two sums in registers: the span's and the chunk's.
    chunk: unpack.SuperBlock

    @contextmanager
    def _tile(self, x: Value, first: Value, size: int) -> Iterator[None]:
        zero = self.k.value(0, self.chunk.multiplier_type)
        self._partials = {cell: Variable(zero) for cell in product(range(size), self.panels)}
        yield
        for t in range(size):
            self._finish(x + (first + t) * self.form.row_bytes, first, t)

    def _factors(self, group: Value, step: int) -> list[list[Value]]:
        return [[self.chunk.multiplier(group, step, p)] for p in self.panels]

    def _add(
        self,
        first: Value,
        t: int,
        x: Value,
        step: int,
        sums: list[Value],
        factors: list[list[Value]],
    ) -> None:
        for panel, [multiplier] in enumerate(factors):
            partial = self._partials[t, panel]
            partial.value = self.k.isa.add_scaled(partial.value, sums[panel], multiplier)

    def _finish(self, x: Value, first: Value, t: int) -> None:
        """Applies the scales, and the minimums or the offset, which need the inputs' sums."""
        k, isa, chunk, minimum = self.k, self.k.isa, self.chunk, self.format.minimum
        offset = isa.offset(self.format)
        corrections = [k.value(0, k.ints) for _ in self.panels]
        for index in range(chunk.pairs if minimum or offset else 0):
            sums = k.value(k.load(I32, x + (CHUNK + 4 + 4 * index)), k.ints)
            for p in self.panels:
                pair = chunk.pair(index, p, minimum)
                corrections[p] = isa.pin(isa.dot_of_pairs(pair, sums, corrections[p]))
        x_scale = k.value(k.load(F32, x + CHUNK), k.floats)
        for p, correction in enumerate(corrections):
            products, at = self._partials[t, p].value, self.total(first + t, p)
            y = products if products.is_float else products.to(F32)
            if offset:
                y = isa.fma(correction.to(F32), k.value(-offset, k.floats), y)
            y *= chunk.scale(p)
            if minimum:
                y = isa.fma(correction.to(F32), chunk.scale(p, minimum), y)
            k.store(at, isa.fma(y, x_scale, k.load(k.floats, at)))


def tiles_for(format: str) -> type[Tiles]:
    if format not in FORMATS:
        return _FloatTiles
    if FORMATS[format].float_codes:
        return _Fp8Tiles
    return _SuperBlockTiles if FORMATS[format].subscale_bits else _BlockTiles
