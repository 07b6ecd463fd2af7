"""One pass over rows: picks them, normalizes them, and takes a chain of element-wise steps."""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.records import IS_GIVEN, ROWS, SOURCE, at, narrowed

# The names of steps, as numbers: Triton 3.6 takes no text within a tuple.
ADD, MULTIPLY, SUBSTITUTE, CLAMP = map(tl.constexpr, range(4))
RELU, SIGMOID, SILU, GELU, GELU_TANH, TANH, SOFTPLUS, EXP = map(tl.constexpr, range(4, 12))
SIGNED_SQRT, RELU2 = map(tl.constexpr, range(12, 14))


@triton.jit
def evaluate(
    rows: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    operands: tl.tuple,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PICKS: tl.constexpr,
    TILED: tl.constexpr,
    STRETCH: tl.constexpr,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    FLOOR: tl.constexpr,
    STEPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """A program takes `SPAN` columns, and normalizes over them unless `EPS` is None.

    A step is a name and two numbers: the limits of a clamp, or else the strides of its operand
    along the rows and the columns. A source of -1 picks zeros. Each column of x fills `STRETCH`
    columns, and x starts again after `TILED` of them, unless that is 0. If there is an `order`, it
    lists the column of x that each column reads.
    """
    first, count = tl.program_id(0) * TILE_ROWS, tl.load(rows + ROWS)
    if first < count:
        row = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        within = tl.arange(0, TILE_COLUMNS)[None, :]
        column = tl.program_id(1) * SPAN + within
        live = (row < count) & (within < SPAN) & (column < WIDTH)
        source = row
        if PICKS:
            source = tl.load(at(rows, row, SOURCE), row < count, -1).to(tl.int64)
        read = column % TILED if TILED > 0 else column // STRETCH
        if order is not None:
            read = tl.load(order + column, column < WIDTH, 0)
        y = tl.load(x + source * X_STRIDE + read, live & (source >= 0), 0.0).to(tl.float32)
        if EPS is not None:
            if CENTERED:
                y = tl.where(live, y - tl.sum(y, 1, keep_dims=True) / SPAN, 0.0)
            square = tl.sum(y * y, 1, keep_dims=True) / SPAN
            if FLOOR > 0:
                square = tl.maximum(square, FLOOR)
            y *= 1.0 / tl.sqrt(square + EPS)
        for i in tl.static_range(len(operands)):
            y = _step(
                y, rows, row, column, live, operands[i], STEPS[i][0], STEPS[i][1], STEPS[i][2]
            )
        tl.store(out + row * WIDTH + column, narrowed(y, out.dtype.element_ty), live)


@triton.jit
def _step(
    y: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    operand: tl.tensor,
    NAME: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    if NAME == ADD:
        y += tl.load(operand + row * A + column * B, live, 0.0).to(tl.float32)
    elif NAME == MULTIPLY:
        y *= tl.load(operand + row * A + column * B, live, 0.0).to(tl.float32)
    elif NAME == SUBSTITUTE:
        given = live & (tl.load(at(rows, row, IS_GIVEN), row < tl.load(rows + ROWS), 0) > 0)
        y = tl.where(given, tl.load(operand + row * A + column * B, given, 0.0), y)
    elif NAME == CLAMP:
        y = tl.minimum(tl.maximum(y, A), B)
    elif NAME == RELU:
        y = tl.maximum(y, 0.0)
    elif NAME == RELU2:
        y *= tl.maximum(y, 0.0)
    elif NAME == SIGMOID:
        y = _sigmoid(y)
    elif NAME == SILU:
        y *= _sigmoid(y)
    elif NAME == GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif NAME == GELU_TANH:
        y *= _sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif NAME == TANH:
        y = 2.0 * _sigmoid(2.0 * y) - 1.0
    elif NAME == SOFTPLUS:
        y = tl.maximum(y, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(y)))
    elif NAME == SIGNED_SQRT:
        root = tl.sqrt(tl.maximum(tl.abs(y), 1e-6))
        y = tl.where(y > 0, root, tl.where(y < 0, -root, y))
    else:
        tl.static_assert(NAME == EXP)
        y = tl.exp(tl.minimum(y, 88.0))
    return y


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 80.0)))
