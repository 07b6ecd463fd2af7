"""Layers with a state for each sequence. The state stays in registers while its tokens go by."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.ir import Array, Value, Variable, select, when
from tokenmill.graph.ops import DeltaRule, StateSpace

CHANNELS = 128
"""What a workgroup of `convolve` covers."""
_SHARING, COLUMNS = 8, 8
"""So many threads share a column of a head's matrix, and a workgroup takes so many columns."""


class States(NamedTuple):
    entries: Array
    """`StepLists.entries`"""
    sources: Array
    saves: Array
    """`StepLists.states`"""
    layer: Array
    """Its address is the layer's offset in a slot."""

    def rows(
        self, entry: Value, state: Sequence[Variable], cells: Sequence[tuple[Value, Value]]
    ) -> Iterator[Value]:
        """Loops over an entry's rows. Loads the state first, and saves it after any row that asks.

        `cells` has each variable's index in the layer's state, and whether that exists.
        """
        for variable, (index, exists) in zip(state, cells, strict=True):
            with when(exists & ~self.sources[entry].equals(0)):
                variable.set(Array(self.sources[entry] + self.layer.address)[index])
        for row in ir.loop(self.entries[entry + 1], self.entries[entry + 2]):
            yield row
            with when(~self.saves[row].equals(0)):
                for variable, (index, exists) in zip(state, cells, strict=True):
                    with when(exists):
                        Array(self.saves[row] + self.layer.address)[index] = variable.get()


def convolve(states: States, taps: int, weights: Array, x: Array, out: Array) -> None:
    """The grid is (entries, `CHANNELS`). `weights` has a row for each tap."""
    thread, entry, part, _ = ir.workgroup(CHANNELS)
    channel, channels = part * CHANNELS + thread, weights.stride
    ir.exit_if((entry >= states.entries[0]) | (channel >= channels))
    state = [Variable(0.0) for _ in range(taps - 1)]
    cells = [(channel + i * channels, channel < channels) for i in range(taps - 1)]
    factors = [weights[i, channel] for i in range(taps)]
    for row in states.rows(entry, state, cells):
        inputs = [*(variable.get() for variable in state), x[row, channel]]
        out[row, channel] = sum(map(Value.__mul__, inputs, factors), ir.value(0.0))
        for variable, later in zip(state, inputs[1:], strict=True):
            variable.set(later)


class _Column:
    """A thread's share of a column of a head's matrix. The grid is (entries, heads, `COLUMNS`)."""

    def __init__(self, states: States, height: int, width: int) -> None:
        thread, entry, self.head, part = ir.workgroup(_SHARING * COLUMNS)
        column, self._turn = part * COLUMNS + thread // _SHARING, thread % _SHARING
        ir.exit_if((entry >= states.entries[0]) | (column >= width))
        self.index, self._height = self.head * width + column, height
        self._rows = [self._turn + i for i in range(0, height, _SHARING)]
        self.state = [Variable(0.0) for _ in self._rows]
        cells = [((self.head * height + i) * width + column, i < height) for i in self._rows]
        self.tokens = states.rows(entry, self.state, cells)

    def read(self, x: Array, row: Value, head: Value) -> list[Value]:
        """The thread's share of one head of x."""
        first, last = head * self._height, self._height - 1
        return [select(i <= last, x[row, first + ir.minimum(i, last)], 0.0) for i in self._rows]

    def dot(self, vector: Sequence[Value]) -> Value:
        total = ir.value(0.0)
        for x, variable in zip(vector, self.state, strict=True):
            total = ir.fma(x, variable.get(), total)
        return ir.across(_SHARING, total)

    def update(self, decay: Value, vector: Sequence[Value], gain: Value) -> None:
        for x, variable in zip(vector, self.state, strict=True):
            variable.set(ir.fma(x, gain, variable.get() * decay))

    def emit(self, out: Array, row: Value, vector: Sequence[Value]) -> None:
        result = self.dot(vector)
        with when(self._turn.equals(0)):
            out[row, self.index] = result


def delta_rule(states: States, layer: DeltaRule, inputs: tuple[Array, ...], out: Array) -> None:
    (q, k, v, decays, beta), column = inputs, _Column(states, layer.key_size, layer.value_size)
    head, group = column.head, layer.value_heads // layer.key_heads
    key_head = head % layer.key_heads if layer.tiled else head // group
    for row in column.tokens:
        key, decay = column.read(k, row, key_head), decays[row, head]
        column.update(
            decay, key, beta[row, head] * (v[row, column.index] - decay * column.dot(key))
        )
        column.emit(out, row, column.read(q, row, key_head))


def selective_scan(
    states: States, layer: StateSpace, inputs: tuple[Array, ...], out: Array
) -> None:
    (x, b, c, step, decay), column = inputs, _Column(states, layer.state_size, layer.head_size)
    head, group = column.head, column.head // (layer.heads // layer.groups)
    for row in column.tokens:
        gain = step[row, head] * x[row, column.index]
        column.update(decay[row, head], column.read(b, row, group), gain)
        column.emit(out, row, column.read(c, row, group))
