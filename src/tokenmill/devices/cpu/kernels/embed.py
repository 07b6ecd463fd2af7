"""Fetches rows by their numbers: of a packed matrix, or of activations."""

from tokenmill.devices.cpu.ir import F32, I8, I32, I64, Integer, Pointer, Value, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels import unpack
from tokenmill.devices.cpu.panels import FLOAT_BYTES, strip_group_bytes
from tokenmill.graph.formats import FORMATS


def embed(
    k: Kernel,
    format: str,
    *,
    ids: Pointer,
    ids_stride: Integer,
    table: Pointer,
    groups: Integer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """Reads each token's lane of the packed matrix, so that tied embeddings need no copy."""
    group_bytes = strip_group_bytes(format, k.isa.strip)
    for row in k.tasks():
        token = k.load(I64, ids + row * ids_stride)
        strip = unpack.strip_at(k, format, table, token // k.isa.strip, groups)
        place, target = token % k.isa.strip, out + row * out_stride
        if format in FLOAT_BYTES:
            for column in k.range(0, groups * 32):
                source = strip + (column * k.isa.strip + place) * FLOAT_BYTES[format]
                k.store(target + column * 4, unpack.floats(k, format, source, 1))
            continue
        layout, row_scales = FORMATS[format], unpack.row_scales(k, format, strip, groups)
        for first in k.range(0, groups, 8):
            start, count = strip + first * group_bytes, k.min(groups - first, 8)
            chunk = unpack.chunk_type(layout)(k, layout, start, count, k.scratch)
            for group in k.range(0, count):
                for step in range(8):
                    four = _dequantize(k, chunk, group, step, place)
                    if row_scales is not None:
                        four *= k.load(F32, row_scales + place * 4)
                    k.store(target + (first + group) * 128 + 16 * step, four)


def _dequantize(k: Kernel, chunk: unpack.Chunk, group: Value, step: int, place: Value) -> Value:
    panel, lane = place // k.isa.lanes, place % k.isa.lanes
    if chunk.format.float_codes:
        four = k.value(0, vector(F32, 4))
        for i in range(4):
            column = chunk.floats(group * 32 + (4 * step + i), panel)
            four = four.with_lane(i, column[lane])
        return four * chunk.factor(group, step, panel)[lane]
    word = chunk.integers(group, step, panel).view(I32)[lane]
    integers = k.value(word, vector(I32, 1)).view(I8).to(I32) - chunk.format.offset
    weights = integers.to(F32) * chunk.factor(group, step, panel)[lane]
    if chunk.format.minimum:
        weights += chunk.factor(group, step, panel, minimum=True)[lane]
    return weights


def gather(
    k: Kernel,
    width: int,
    count: int,
    *,
    sources: Pointer,
    x: Pointer,
    x_stride: Integer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """A task is a row: `count` rows of x side by side, or zeros where the source is -1."""
    for row in k.tasks():
        for part in k.range(0, count):
            source = k.load(I64, sources + (row * count + part) * 8)
            for at in k.range(0, 4 * width, 4 * k.isa.lanes):
                values = k.load(k.floats, x + k.max(source, 0) * x_stride + at)
                target = out + row * out_stride + part * (4 * width) + at
                k.store(target, k.select(source < 0, 0.0, values))
