"""A program: dispatches over fixed arrays, recorded once for each size of step and replayed."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, ParamSpec

from tokenmill.devices.vulkan import binding as vk
from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.gpu import COMPUTE_STAGE, Gpu
from tokenmill.devices.vulkan.ir import Array
from tokenmill.devices.vulkan.stream import Stream, barrier

Arguments = ParamSpec("Arguments")
Grid = Callable[[], tuple[int, ...]]
"""Gives the workgroups on up to three axes, for the next step. With a 0, there is no dispatch."""

_LONGEST_AXIS, _COMPUTE, _MOST_RECORDINGS = 65535, 1, 256


class Dispatch(NamedTuple):
    grid: Grid
    kernel: Callable[..., None]
    arguments: tuple[Any, ...]

    def pipeline(self, gpu: Gpu) -> int:
        """Dispatches that differ only in their arrays' addresses share one."""
        unplaced = partial(replace, address=0, block=None)
        key = self.kernel, _with_arrays(self.arguments, unplaced)
        if key not in gpu.pipelines:
            with ir.emitting(gpu.card) as module:
                self.kernel(*_with_arrays(self.arguments, ir.argument))
            gpu.pipelines[key] = gpu.compile(module.assemble())
        return gpu.pipelines[key]

    def addresses(self) -> vk.Struct:
        arrays: list[Array] = []
        _with_arrays(self.arguments, arrays.append)
        return vk.pack(f"{len(arrays)}Q", *(array.address for array in arrays))


def _with_arrays(value: Any, change: Callable[[Array], Any]) -> Any:
    """A copy in which each array is changed, also within tuples."""
    if isinstance(value, Array):
        return change(value)
    if isinstance(value, tuple):
        items = [_with_arrays(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


class Program:
    def __init__(self, stream: Stream, size: Callable[[], Hashable] = tuple) -> None:
        """`size` gives all that decides the next step's grids."""
        self._stream, self._size = stream, size
        self.dispatches: list[Dispatch] = []
        self._bound: dict[int, tuple[int, vk.Struct]] = {}
        self._recordings: dict[Hashable, vk.Struct] = {}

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
            self._recordings[size] = self._record()
        self._stream.submit(self._recordings[size])

    def _bind(self, index: int) -> tuple[int, vk.Struct]:
        if index not in self._bound:
            dispatch = self.dispatches[index]
            self._bound[index] = dispatch.pipeline(self._stream.gpu), dispatch.addresses()
        return self._bound[index]

    def _record(self) -> vk.Struct:
        grids = [(i, dispatch.grid()) for i, dispatch in enumerate(self.dispatches)]
        planned = [(*self._bind(i), (*grid, 1, 1)[:3]) for i, grid in grids if all(grid)]
        old, layout = self._recordings, self._stream.gpu.layout
        is_full = len(old) >= _MOST_RECORDINGS
        submission = old.pop(next(iter(old))) if is_full else self._stream.allocate()
        with self._stream.recording(submission) as commands:
            for pipeline, addresses, (x, y, z) in planned:
                vk.call("vkCmdBindPipeline", commands, _COMPUTE, pipeline)
                constants = COMPUTE_STAGE, 0, len(addresses), addresses
                vk.call("vkCmdPushConstants", commands, layout, *constants)
                for first in range(0, x, _LONGEST_AXIS):
                    count = min(x - first, _LONGEST_AXIS)
                    vk.call("vkCmdDispatchBase", commands, first, 0, 0, count, y, z)
                barrier(commands, whole=False)
        return submission
