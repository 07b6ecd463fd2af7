"""Multiplies two tiles in shared memory: on cooperative matrices, or else thread by thread."""

from itertools import product

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.card import MatrixShape
from tokenmill.devices.vulkan.ir import Kind, Shared, Value, Variable
from tokenmill.devices.vulkan.spirv import FUNCTION, Op

_A, _B, _ACCUMULATOR = range(3)
_BY_ROWS, _BY_COLUMNS, _ALL_SIGNED = 0, 1, 0xF


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """Of floats, or of quads of bytes."""
    return ir.fma(a, b, total) if a.kind == "float" else total + ir.dot4(a, b)


def tile(rows: int, words: int, kind: Kind, shape: MatrixShape | None) -> Shared:
    """An operand. Its rows are padded, so that a column's items lie in different banks."""
    return Shared(rows, words + 4, "int") if shape else Shared(rows, words + 1, kind)


class Product:
    """Divides the cells of a result among the workgroup's threads.

    With `kind` "int", operands hold four bytes in a word. With "float" they hold a float, or two
    halves if there is a `shape` of matrices.
    """

    def __init__(self, rows: int, columns: int, kind: Kind, shape: MatrixShape | None) -> None:
        emitter = ir.current()
        self._kind, self._shape = kind, shape
        height, width, _ = shape or (1, 1, 1)
        size = emitter.card.subgroup_size if shape else 1
        workers, worker = emitter.threads // size, emitter.thread // size
        # Each worker, a subgroup or a thread, takes a share that is as square as can be.
        down = min(
            (n for n in (1, 2, 4, 8, 16, 32) if workers % n == 0 == rows % (n * height)),
            key=lambda n: (columns % (workers // n * width) > 0, rows / n + columns * n / workers),
        )
        along = workers // down
        assert columns % (along * width) == 0
        self._rows = [(worker // along + i) * height for i in range(0, rows // height, down)]
        self._columns = [(worker % along + i) * width for i in range(0, columns // width, along)]
        owned = self._owned(shape) if shape else [(0, 0)]
        row_of = [[first + row for row, _ in owned] for first in self._rows]
        column_of = [[first + column for _, column in owned] for first in self._columns]
        self.cells: list[tuple[Value, Value]] = [
            cell for r, c in product(row_of, column_of) for cell in zip(r, c, strict=True)
        ]
        """This thread's rows and columns of the result."""

    def __call__(
        self, a: Shared, b: Shared, first: int, words: int, b_by_depth: bool = False
    ) -> list[Value]:
        """For each cell, a's row times b's row, over some of their words.

        If `b_by_depth`, it is b's column that is taken.
        """
        if self._shape:
            return self._on_matrices(self._shape, a, b, first, words, b_by_depth)
        totals = [Variable(ir.value(0, self._kind)) for _ in self.cells]
        for k in ir.loop(first, first + words):
            left = [a[row, k] for row in self._rows]
            right = [b[k, column] if b_by_depth else b[column, k] for column in self._columns]
            for total, pair in zip(totals, product(left, right), strict=True):
                total.set(multiply_add(*pair, total.get()))
        return [total.get() for total in totals]

    def _on_matrices(
        self, shape: MatrixShape, a: Shared, b: Shared, first: int, words: int, b_by_depth: bool
    ) -> list[Value]:
        emitter, per_word = ir.current(), 4 if self._kind == "int" else 2
        sums = self._type(shape, _ACCUMULATOR)
        zeros = emitter.constant(sums, ir.value(0, self._kind).id, op=Op.ConstantComposite)
        totals = [emitter.variable(sums, FUNCTION) for _ in product(self._rows, self._columns)]
        for total in totals:
            emitter.emit(Op.Store, total, zeros)
        signs = [_ALL_SIGNED] * (self._kind == "int")
        for k in ir.loop(first, first + words, shape.depth // per_word):
            left = [self._load(shape, _A, a, (row, k), _BY_ROWS) for row in self._rows]
            right = [
                self._load(shape, _B, b, (k * per_word, column // per_word), _BY_ROWS)
                if b_by_depth
                else self._load(shape, _B, b, (column, k), _BY_COLUMNS)
                for column in self._columns
            ]
            for total, pair in zip(totals, product(left, right), strict=True):
                operands = *pair, emitter.compute(Op.Load, sums, total), *signs
                emitter.emit(Op.Store, total, emitter.compute(Op.MatrixMulAdd, sums, *operands))
        results = (emitter.compute(Op.Load, sums, total) for total in totals)
        return [x for result in results for x in self._elements(shape, result)]

    def _owned(self, shape: MatrixShape) -> list[tuple[ir.Int, ir.Int]]:
        """The cells that this thread holds of a matrix. The driver chooses them, so we load a
        matrix in which each cell holds its own index."""
        numbers = Shared(shape.rows, shape.columns, self._kind)
        for i in ir.spread(shape.rows * shape.columns):
            numbers[i] = i if self._kind == "int" else i.to("float")
        ir.barrier()
        held = self._elements(shape, self._load(shape, _ACCUMULATOR, numbers, 0, _BY_ROWS))
        held = held if self._kind == "int" else [x.to("int") for x in held]
        return [(i // shape.columns, i % shape.columns) for i in held]

    def _elements(self, shape: MatrixShape, matrix: int) -> list[Value]:
        count = shape.rows * shape.columns // ir.current().card.subgroup_size
        return ir.elements(matrix, self._kind, count)

    def _type(self, shape: MatrixShape, use: int) -> int:
        emitter, (m, n, k) = ir.current(), shape
        emitter.uses_matrices = True
        if use == _ACCUMULATOR:
            item = emitter.type_of(self._kind)
        else:
            is_int = self._kind == "int"
            item = emitter.type(Op.TypeInt, 8, 1) if is_int else emitter.type(Op.TypeFloat, 16)
        numbers = ir.SUBGROUP_SCOPE, *((m, k), (k, n), (m, n))[use], use
        return emitter.type(Op.TypeMatrix, item, *(ir.value(x).id for x in numbers))

    def _load(self, shape: MatrixShape, use: int, source: Shared, at: ir.Index, order: int) -> int:
        operands = source.pointer(at), ir.value(order).id, ir.value(source.stride).id
        return ir.current().compute(
            Op.MatrixLoad, self._type(shape, use), *operands, ir.NON_PRIVATE
        )
