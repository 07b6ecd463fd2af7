"""Activations times a packed matrix, for every weight format and instruction set.

A task is one strip of output rows, for a block of tokens. It goes through the strip chunk by
chunk, and `tiles` multiplies each.
"""

from tokenmill.devices.cpu.ir import I64, Integer, Pointer
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels import lora, unpack
from tokenmill.devices.cpu.kernels.prepare import InputFormat
from tokenmill.devices.cpu.kernels.records import Record
from tokenmill.devices.cpu.kernels.tiles import tiles_for

BLOCK = 128
"""Tokens in a task: enough to pay for unpacking, and few enough to stay in the L2 cache."""
EXPERT_BLOCK = Record("first", "tokens", "expert")


def matmul(
    k: Kernel,
    format: str,
    form: InputFormat,
    has_experts: bool,
    has_bias: bool,
    has_residual: bool,
    adapter_format: str | None,
    *,
    rows: Pointer,
    weights: Pointer,
    strips: Integer,
    groups: Integer,
    x: Pointer,
    out: Pointer,
    out_stride: Integer,
    bias: Pointer,
    residual: Pointer,
    residual_stride: Integer,
    adapters: Pointer,
) -> None:
    """`rows` points to the number of rows or, with experts, to their blocks."""
    isa = k.isa
    tiles = tiles_for(format)(k, format, form, BLOCK)
    for task in k.tasks():
        block, strip = task // strips, task % strips
        if has_experts:
            first, count, expert = (
                EXPERT_BLOCK.read(k, rows, block, f) for f in EXPERT_BLOCK.fields
            )
            packed = expert * strips + strip
        else:
            first, packed = block * BLOCK, strip
            count = k.min(k.load(I64, rows) - first, BLOCK)
        for token in k.range(0, count):
            for panel in range(isa.panels):
                k.store(tiles.total(token, panel), k.value(0, k.floats))

        places = [(out, out_stride), (residual, residual_stride)][: 1 + has_residual]
        tiles.outputs = [(at + first * step + strip * (4 * isa.strip), step) for at, step in places]
        start = unpack.strip_at(k, format, weights, packed, groups)
        for group in k.range(0, groups, 8):
            chunk = start + group * tiles.group_bytes
            tiles.run(chunk, k.min(groups - group, 8), form.at(x, first, group), count)

        up = lora.Up(k, adapter_format, adapters, strip) if adapter_format else None
        row_scales = unpack.row_scales(k, format, start, groups)
        for token in k.range(0, count):
            row = first + token
            totals = [k.load(k.floats, tiles.total(token, panel)) for panel in range(isa.panels)]
            if row_scales is not None:
                for panel in range(isa.panels):
                    totals[panel] *= k.load(k.floats, row_scales + panel * 4 * isa.lanes)
            for panel, y in enumerate(up.added(row, totals) if up else totals):
                column = (strip * isa.strip + panel * isa.lanes) * 4
                if has_bias:
                    y += k.load(k.floats, bias + (packed * isa.strip + panel * isa.lanes) * 4)
                if has_residual:
                    y += k.load(k.floats, residual + row * residual_stride + column)
                k.store(out + row * out_stride + column, y)
