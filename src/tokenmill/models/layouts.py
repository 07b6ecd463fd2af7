"""Lazy views that split, stack and transpose stored weights into the layout that the ops take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.graph import Linear
from tokenmill.graph.formats import FORMATS
from tokenmill.graph.tensor import FLOAT_FORMATS, Bytes, Floats, Tensor


def derived(
    tensor: Tensor, change: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None
) -> Tensor:
    """A function of a small tensor, which is read whole each time."""
    shape = shape or tensor.shape

    def read(start: int, stop: int) -> Bytes:
        values = change(tensor.floats()).reshape(-1, shape[-1])
        return np.ascontiguousarray(values[start:stop], np.float32).view(np.uint8)

    return Tensor(tensor.name, "F32", shape, read)


def constant(name: str, values: np.ndarray) -> Tensor:
    """A small matrix that no checkpoint stores."""
    rows = np.ascontiguousarray(values, np.float32).view(np.uint8)
    return Tensor(name, "F32", values.shape, lambda start, stop: rows[start:stop])


def split(layer: Linear, *sizes: int) -> list[Linear]:
    """Splits a fused layer whose outputs come in runs of these sizes, which may repeat."""
    ends = np.cumsum(sizes).tolist()
    return [_runs(layer, end - size, end, ends[-1]) for size, end in zip(sizes, ends, strict=True)]


def _runs(layer: Linear, low: int, high: int, period: int) -> Linear:
    weight, bias = layer
    *experts, outputs, inputs = weight.shape
    kept = *experts, outputs // period * (high - low)

    def read(start: int, stop: int) -> Bytes:
        run, offset = np.divmod(np.arange(start, stop), high - low)
        rows = run * period + low + offset
        first = int(rows[0])
        picked: Bytes = weight.read(first, int(rows[-1]) + 1)[rows - first]
        return picked

    name = f"{weight.name}[{low}:{high} of {period}]"
    updates = tuple(
        u._replace(b=_runs(Linear(u.b), low, high, period).weight) for u in weight.updates
    )
    return Linear(
        Tensor(name, weight.format, (*kept, inputs), read, updates, order=weight.order),
        bias and derived(bias, lambda values: values.reshape(-1, period)[:, low:high], kept),
    )


def reordered(layer: Linear, order: Sequence[int]) -> Linear:
    """Each run of len(order) outputs, in that order."""
    (weight, bias), size, picks = layer, len(order), np.array(order)

    def read(start: int, stop: int) -> Bytes:
        first, rows = start - start % size, np.arange(start, stop)
        runs = weight.read(first, stop + -stop % size)
        picked: Bytes = runs[rows - rows % size + picks[rows % size] - first]
        return picked

    updates = tuple(u._replace(b=reordered(Linear(u.b), order).weight) for u in weight.updates)
    return Linear(
        replace(weight, name=f"{weight.name}, reordered", read=read, updates=updates),
        bias and derived(bias, lambda values: values.reshape(-1, size)[:, picks]),
    )


def cut(matrix: Tensor, parts: int) -> Tensor:
    """Its outputs in equal parts, along a new first axis. Such a stack takes no adapters."""
    return replace(matrix, shape=(parts, matrix.rows // parts, matrix.shape[-1]), updates=())


def as_floats(tensor: Tensor) -> Tensor:
    """A quantized tensor's values in F32."""
    if tensor.format in FLOAT_FORMATS:
        return tensor
    return Tensor(
        tensor.name, "F32", tensor.shape, lambda *rows: tensor.floats(*rows).view(np.uint8)
    )


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Parts that `split` made of one matrix, with their rows one after another."""
    ends = np.cumsum([part.rows for part in parts]).tolist()

    def read(start: int, stop: int) -> Bytes:
        pieces = []
        for part, end in zip(parts, ends, strict=True):
            first = end - part.rows
            if max(start, first) < min(stop, end):
                pieces.append(part.read(max(start, first) - first, min(stop, end) - first))
        return np.vstack(pieces)

    updates = tuple(
        each[0]._replace(b=joined([update.b for update in each]))
        for each in zip(*(part.updates for part in parts), strict=True)
    )
    name, shape = " ".join(part.name for part in parts), (ends[-1], parts[0].shape[-1])
    return Tensor(name, parts[0].format, shape, read, updates, order=parts[0].order)


def input_halves(layer: Linear) -> list[Linear]:
    """A layer over two inputs side by side, as a layer for each. Their outputs add up to its."""
    weight, bias = layer
    outputs, inputs = weight.shape
    known = FORMATS.get(weight.format)
    whole_blocks = weight.format in FLOAT_FORMATS or (known and inputs // 2 % known.block == 0)
    whole_blocks = whole_blocks and weight.order is None
    source = weight if whole_blocks else as_floats(weight)
    tail = 4 if whole_blocks and known and known.row_scale else 0

    def half(index: int) -> Tensor:
        def read(start: int, stop: int) -> Bytes:
            rows = source.read(start, stop)
            blocks, row_scales = np.hsplit(rows, [rows.shape[1] - tail])
            return np.hstack([np.hsplit(blocks, 2)[index], row_scales])

        return Tensor(f"{weight.name}[half {index}]", source.format, (outputs, inputs // 2), read)

    return [Linear(half(0), bias), Linear(half(1))]


def rows_from(table: Tensor, first: int) -> Tensor:
    if not first:
        return table
    return Tensor(
        f"{table.name}[{first}:]",
        table.format,
        (table.rows - first, table.shape[-1]),
        lambda start, stop: table.read(first + start, first + stop),
        order=table.order,
    )


def stacked(name: str, parts: Sequence[Tensor]) -> Tensor:
    """Stacks the experts' tensors along a new first axis."""
    first = parts[0]
    if len({part.format for part in parts}) > 1:
        raise ModelError(f"the experts of {name} are stored in different types")
    if any(part.order is not None for part in parts):
        raise ModelError(
            f"the experts of {name} are quantized in activation order (g_idx), which is not "
            "supported: use the original weights or a GGUF file"
        )

    def read(start: int, stop: int) -> Bytes:
        return np.vstack([parts[i].read(a, b) for i, a, b in _pieces(start, stop, first.rows)])

    return Tensor(name, first.format, (len(parts), *first.shape), read)


def transposed(tensor: Tensor) -> Tensor:
    """The last two axes, swapped."""
    if tensor.format not in FLOAT_FORMATS:
        raise ModelError(f"{tensor.name} is {tensor.format}, which cannot be transposed")
    *experts, inputs, outputs = tensor.shape

    def read(start: int, stop: int) -> Bytes:
        columns = [_matrix(tensor, i)[:, a:b] for i, a, b in _pieces(start, stop, outputs)]
        return np.ascontiguousarray(np.hstack(columns).T).view(np.uint8)

    return Tensor(
        f"{tensor.name}.T", tensor.format, (*experts, outputs, inputs), read, tensor.updates
    )


@lru_cache(maxsize=1)  # Any one column needs the whole matrix, and they are asked for in order.
def _matrix(tensor: Tensor, index: int) -> np.ndarray:
    rows = tensor.shape[-2]
    stored = tensor.read(index * rows, (index + 1) * rows)
    return stored.view(np.uint32 if tensor.format == "F32" else np.uint16)


def mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Repacks MXFP4 into GGUF's blocks: a scale, then bytes that pair element i with i + 16."""
    *rows, groups = scales.shape

    def read(start: int, stop: int) -> Bytes:
        pairs = blocks.read(start * groups, stop * groups)  # of elements 2i and 2i + 1
        low, high = pairs[:, :8], pairs[:, 8:]
        packed = np.empty((len(pairs), 17), np.uint8)
        packed[:, 0] = scales.read(start, stop).ravel()
        packed[:, 1::2] = low & 0x0F | high << 4
        packed[:, 2::2] = low >> 4 | high & 0xF0
        return packed.reshape(stop - start, -1)

    return Tensor(blocks.name, "MXFP4", (*rows, 32 * groups), read)


def _pieces(start: int, stop: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Rows [start, stop) of parts with `size` rows each: a part, and a range within it."""
    for part in range(start // size, -(-stop // size)):
        yield part, max(start - part * size, 0), min(stop - part * size, size)
