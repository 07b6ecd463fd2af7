"""Multiplies rows by a packed matrix, in two kernels that give the same bits.

An output is the sum, in order, of `LANES` partial sums. Lane i takes the chunks i, i + LANES and so
on, and adds each group's exact integer sum times its scales. `stream_weights` gives each lane a
thread, and `multiply_tiles` takes the lanes one after another.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.card import MatrixShape
from tokenmill.devices.vulkan.ir import Array, Shared, Value, Variable, loop, minimum, when
from tokenmill.devices.vulkan.kernels import products
from tokenmill.devices.vulkan.kernels.experts import Choices
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.devices.vulkan.kernels.unpack import Group, Packed

LANES = 8


class Tile(NamedTuple):
    """What a workgroup computes. The grid is (tiles of outputs, blocks of tokens)."""

    tokens: int
    outputs: int
    threads: int
    uses_matrices: bool = False

    @property
    def kernel(self) -> Callable[["Tile", "Operands"], None]:
        return stream_weights if self.tokens < 8 else multiply_tiles


class Operands(NamedTuple):
    rows: RowCount
    x: Array
    weights: Packed
    out: Array
    width: int
    bias: Array | None = None
    residual: Array | None = None
    choices: Choices | None = None
    """For routed rows. If there are none and `rows` has several rows a token, those are heads."""


class _Block(NamedTuple):
    """Rows that one expert's matrix multiplies."""

    expert: Value
    size: Value
    row: Callable[[ir.Int], Value]


def stream_weights(tile: Tile, operands: Operands) -> None:
    """For few tokens, where bandwidth is the limit: weights go straight into registers."""
    thread, part, number, _ = ir.workgroup(tile.threads)
    block, weights, lane = _block(operands, number, tile.tokens), operands.weights, thread % LANES
    first = part * tile.outputs + thread // LANES
    outputs = [first + i for i in range(0, tile.outputs, tile.threads // LANES)]
    stored = [_stored(weights, block, output) for output in outputs]
    rows = [block.row(minimum(block.size - 1, i)) for i in range(tile.tokens)]
    sums = [[Variable(0.0) for _ in outputs] for _ in rows]
    for chunk in loop(lane, weights.chunks, LANES):
        matrix = [weights.read(output, chunk) for output in stored]
        for row, own in zip(rows, sums, strict=True):
            inputs = weights.read_input(operands.x, row, chunk)
            for groups, total in zip(matrix, own, strict=True):
                for w, x in zip(groups, inputs, strict=True):
                    dot = ir.value(0, x.items[0].kind)
                    for pair in zip(x.items, w.items, strict=True):
                        dot = products.multiply_add(*pair, dot)
                    _accumulate(total, dot, _factors(x), _factors(w))
    leader = thread % ir.current().card.subgroup_size - lane
    for i, (row, own) in enumerate(zip(rows, sums, strict=True)):
        for output, total in zip(outputs, own, strict=True):
            lanes = (ir.shuffle(total.get(), leader + j) for j in range(LANES))
            result = reduce(Value.__add__, lanes, ir.value(0.0))
            with when(lane.equals(0) & (block.size > i)):
                _store(operands, block, row, output, result)


def multiply_tiles(tile: Tile, operands: Operands) -> None:
    """For many tokens: a chunk of each operand is unpacked into shared memory, and used by all."""
    _, part, number, _ = ir.workgroup(tile.threads)
    block, weights, kind = _block(operands, number, tile.tokens), operands.weights, operands.x.kind
    shape = ir.current().card.int8_matrices if tile.uses_matrices else None
    product = products.Product(tile.tokens, tile.outputs, kind, shape)
    inputs, matrix = (_Staged(rows, weights, kind, shape) for rows in (tile.tokens, tile.outputs))
    totals = [Variable(0.0) for _ in product.cells]
    for lane in loop(0, min(LANES, weights.chunks)):
        sums = [Variable(0.0) for _ in product.cells]
        for chunk in loop(lane, weights.chunks, LANES):
            for i in ir.spread(tile.outputs):
                matrix.put(i, weights.read(_stored(weights, block, part * tile.outputs + i), chunk))
            for i in ir.spread(tile.tokens):
                row = block.row(minimum(block.size - 1, i))
                inputs.put(i, weights.read_input(operands.x, row, chunk))
            ir.barrier()
            for group in range(matrix.groups):
                dots = product(inputs.items, matrix.items, group * matrix.span, matrix.span)
                for total, dot, (token, output) in zip(sums, dots, product.cells, strict=True):
                    _accumulate(total, dot, inputs.get(token, group), matrix.get(output, group))
            ir.barrier()
        for total, own in zip(totals, sums, strict=True):
            total.add(own.get())
    for total, (token, output) in zip(totals, product.cells, strict=True):
        with when(token < block.size):
            _store(operands, block, block.row(token), part * tile.outputs + output, total.get())


class _Staged:
    """A chunk of some rows in shared memory. Zeros pad a group to the depth of the matrices."""

    def __init__(
        self, rows: int, weights: Packed, kind: ir.Kind, shape: MatrixShape | None
    ) -> None:
        self.groups = 32 // weights.group
        self.span = max(weights.group, shape.depth if shape else 0) // (4 if kind == "int" else 1)
        self.items = products.tile(rows, self.groups * self.span, kind, shape)
        self._factors, self._count = Shared(2 * self.groups, rows, "float"), 0
        self.get = cache(self._get)

    def put(self, row: Value, groups: Sequence[Group]) -> None:
        for index, group in enumerate(groups):
            for i in range(self.span):
                self.items[row, index * self.span + i] = (
                    group.items[i] if i < len(group.items) else 0
                )
            self._count = len(_factors(group))
            for i, factor in enumerate(_factors(group)):
                self._factors[2 * index + i, row] = factor

    def _get(self, row: Value, group: int) -> list[Value]:
        return [self._factors[2 * group + i, row] for i in range(self._count)]


def _factors(group: Group) -> list[Value]:
    return [factor for factor in (group.scale, group.minimum) if factor is not None]


def _accumulate(total: Variable, dot: Value, x: Sequence[Value], w: Sequence[Value]) -> None:
    """Adds a group's product, given the factors of both its sides."""
    if dot.kind == "float":
        total.set(ir.fma(dot, w[0], total.get()) if w else total.get() + dot)
        return
    total.set(ir.fma(dot.to("float"), x[0] * w[0], total.get()))
    if len(w) > 1:
        total.set(ir.fma(x[1], w[1], total.get()))


def _block(operands: Operands, number: Value, tokens: int) -> _Block:
    """The workgroup's rows. It exits if the step has too few for it."""
    count, choices = operands.rows, operands.choices
    if choices and tokens == 1:
        ir.exit_if(number >= count.get())
        return _Block(choices.experts[number], ir.value(1), lambda i: number)
    if choices:
        ir.exit_if(number >= choices.blocks[0])
        expert, first, size, _ = choices.blocks.load((number + 1, 0), 4)
        return _Block(expert, size, lambda i: choices.sorted_rows[first + i])
    heads = count.times
    first, head = number // heads * tokens, number % heads
    ir.exit_if(first >= count.tokens[0])
    size = minimum(count.tokens[0] - first, tokens)
    return _Block(head, size, lambda i: (first + i) * heads + head)


def _stored(weights: Packed, block: _Block, output: Value) -> Value:
    """The output's row in the packed matrix. Those past the end read the last."""
    return block.expert * weights.outputs + minimum(output, weights.outputs - 1)


def _store(operands: Operands, block: _Block, row: Value, output: Value, result: Value) -> None:
    with when(output < operands.width):
        if operands.bias:
            result += operands.bias[block.expert, output]
        if operands.residual:
            result += operands.residual[row, output]
        operands.out[row, output] = result
