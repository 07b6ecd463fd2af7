"""Attention's relative bias, as a table in which any run of distances is one load."""

import numpy as np

from tokenmill.devices.cpu.ir import F32, Value, Variable, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels.arithmetic import LOG2_E
from tokenmill.graph.tensor import Floats

_MARGIN = 32
"""The longest run."""


def table(values: Floats) -> Floats:
    return np.pad(values * np.float32(LOG2_E), [(0, 0), (_MARGIN, _MARGIN)], "edge").copy("C")


def read(k: Kernel, table: Value, reach: int, head: Value, distance: Value, count: int) -> Value:
    """The bias at `count` rising distances, in units of log2."""
    first = k.min(k.max(distance, -reach - _MARGIN), reach) + (reach + _MARGIN)
    return k.load(vector(F32, count), table + (head * (2 * (reach + _MARGIN) + 1) + first) * 4)


def mixed(
    k: Kernel, table: Value, reach: int, weights: Value, profiles: int, distance: Value, count: int
) -> Value:
    """As `read`, for a weighted sum of the table's rows, which are 0 beyond their reach."""
    total = Variable(k.value(0, vector(F32, count)))
    with k.when(distance + count > -reach):
        for profile in k.range(0, profiles):
            values = read(k, table, reach, profile, distance, count)
            total.value = k.isa.fma(values, k.load(F32, weights + profile * 4), total.value)
    return total.value
