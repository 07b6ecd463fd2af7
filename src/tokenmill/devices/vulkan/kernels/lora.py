"""Adds adapters' updates to a linear layer's output. The ranks of all its adapters are stacked."""

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.ir import Array, Variable, when
from tokenmill.devices.vulkan.kernels.rows import RowCount, element
from tokenmill.devices.vulkan.packing import CHUNK


def down(count: RowCount, scales: Array, ranks: Array, a: Array, x: Array, low: Array) -> None:
    """The grid is (rows, ranks). `ranks` has each one's adapter and gain; x is encoded."""
    _, row, rank, _ = ir.workgroup(64)
    ir.exit_if(row >= count.get())
    adapter, gain = ranks.load((rank, 0), 2)
    scale, total = scales[row, adapter.to("int")], Variable(0.0)
    for quad in ir.spread(ir.select(scale.equals(0.0), 0, a.stride // 4)):
        if x.kind == "float":
            inputs = x.load((row, 4 * quad), 4)
        else:
            size = x[row, a.stride // 4 + quad // (CHUNK // 4)].bits_as("float")
            inputs = [byte * size for byte in ir.unpack_bytes(x[row, quad])]
        for pair in zip(inputs, a.load((rank, 4 * quad), 4), strict=True):
            total.set(ir.fma(*pair, total.get()))
    result = ir.reduce(total.get()) * (gain * scale)
    with when(ir.current().thread.equals(0)):
        low[row, rank] = result


def up(count: RowCount, low: Array, b: Array, out: Array) -> None:
    """A row that uses no adapter keeps its bits."""
    row, column = element(count, b.stride)
    total = Variable(out[row, column])
    for rank in ir.loop(0, low.stride):
        with when(ir.absolute(weight := low[row, rank]) > 0.0):
            total.set(ir.fma(weight, b[rank, column], total.get()))
    out[row, column] = total.get()
