"""A program: dispatches over fixed arrays, recorded once for each size of step and replayed."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, ParamSpec

from tokenmill.devices.vulkan import binding as vk
from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.gpu import COMPUTE_STAGE, Gpu
from tokenmill.devices.vulkan.ir import Array
from tokenmill.devices.vulkan.stream import GpuStream, barrier

Arguments = ParamSpec("Arguments")
Grid = Callable[[], tuple[int, ...]]
"""Gives the workgroups on up to three axes, for the next step. With a 0, there is no dispatch."""

_LONGEST_AXIS, _COMPUTE, _MOST_RECORDINGS = 65535, 1, 256
_ROWS_OF_A_SHORT_STEP, _DISPATCHES_IN_A_PART = 32, 16
"""A driver resets a GPU that one submission keeps busy for seconds, so a longer step is submitted
in parts of about a layer each."""


class Dispatch(NamedTuple):
    grid: Grid
    kernel: Callable[..., None]
    arguments: tuple[Any, ...]

    def pipeline(self, gpu: Gpu) -> int:
        """Dispatches that differ only in their arrays' addresses share one."""
        unplaced = partial(replace, address=0, allocation=None)
        key = self.kernel, _with_arrays(self.arguments, unplaced)
        if key not in gpu.pipelines:
            with ir.emitting(gpu.card) as module:
                self.kernel(*_with_arrays(self.arguments, ir.argument))
            gpu.pipelines[key] = gpu.compile(module.assemble())
        return gpu.pipelines[key]

    def addresses(self) -> list[int]:
        arrays: list[Array] = []
        _with_arrays(self.arguments, arrays.append)
        return [array.address for array in arrays]


def _with_arrays(value: Any, change: Callable[[Array], Any]) -> Any:
    """A copy in which each array is changed, also within tuples."""
    if isinstance(value, Array):
        return change(value)
    if isinstance(value, tuple):
        items = [_with_arrays(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


class GpuProgram:
    def __init__(
        self, stream: GpuStream, size: Callable[[], Hashable] = tuple, rows: Callable[[], int] = int
    ) -> None:
        """`size` gives all that decides the next step's grids, and `rows` a bound on its rows."""
        self._stream, self._size, self._rows = stream, size, rows
        self.dispatches: list[Dispatch] = []
        self._bound: dict[int, tuple[int, list[int]]] = {}
        self._recordings: dict[Hashable, list[vk.Struct]] = {}
        self._spare: list[vk.Struct] = []

    def add(
        self,
        grid: Grid,
        kernel: Callable[Arguments, None],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> None:
        self.dispatches.append(Dispatch(grid, kernel, arguments))

    def compile(self) -> None:
        """Every kernel at once, rather than when a step first needs it."""
        for index in range(len(self.dispatches)):
            self._bind(index)

    def run(self) -> None:
        if (size := self._size()) not in self._recordings:
            if len(self._recordings) >= _MOST_RECORDINGS:
                self._spare += self._recordings.pop(next(iter(self._recordings)))
            grids = ((i, dispatch.grid()) for i, dispatch in enumerate(self.dispatches))
            planned = [(*self._bind(i), (*grid, 1, 1)[:3]) for i, grid in grids if all(grid)]
            each = _DISPATCHES_IN_A_PART if self._rows() > _ROWS_OF_A_SHORT_STEP else len(planned)
            firsts = range(0, len(planned), each or 1)
            self._recordings[size] = [self._record(planned[i : i + each]) for i in firsts]
        self._stream.submit(self._recordings[size], self)

    def _bind(self, index: int) -> tuple[int, list[int]]:
        if index not in self._bound:
            dispatch = self.dispatches[index]
            self._bound[index] = dispatch.pipeline(self._stream.gpu), dispatch.addresses()
        return self._bound[index]

    def _record(self, planned: list[tuple[int, list[int], tuple[int, ...]]]) -> vk.Struct:
        """Takes each dispatch's pipeline, addresses and grid."""
        submission = self._spare.pop() if self._spare else self._stream.allocate()
        with self._stream.recording(submission) as commands:
            for pipeline, addresses, (x, y, z) in planned:
                vk.call("vkCmdBindPipeline", commands, _COMPUTE, pipeline)
                for first in range(0, x, _LONGEST_AXIS):
                    values = vk.pack(f"{1 + len(addresses)}Q", first, *addresses)
                    constants = self._stream.gpu.layout, COMPUTE_STAGE, 0, len(values), values
                    vk.call("vkCmdPushConstants", commands, *constants)
                    vk.call("vkCmdDispatch", commands, min(x - first, _LONGEST_AXIS), y, z)
                barrier(commands, whole=False)
        return submission
