"""A model's work for a card: command buffers that run one after another, and copies."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.vulkan import binding as vk
from tokenmill.devices.vulkan.binding import Type
from tokenmill.devices.vulkan.gpu import Arena, Gpu, mapped
from tokenmill.devices.vulkan.ir import Array
from tokenmill.errors import DeviceError
from tokenmill.graph.tensor import Bytes

_STAGING_BYTES, _RESETTABLE, _FOREVER = 2**23, 2, 2**64 - 1
_SHADER, _TRANSFER, _HOST = 0x800, 0x1000, 0x4000
_SHADER_WRITE, _SHADER_ACCESS = 0x40, 0x60
_BARRIERS = {
    False: (_SHADER, _SHADER, vk.info(Type.BARRIER, "II", _SHADER_WRITE, _SHADER_ACCESS)),
    True: (
        _SHADER | _TRANSFER,
        _SHADER | _TRANSFER | _HOST,
        vk.info(Type.BARRIER, "II", 0x10000, 0x18000),  # any write, before any read or write
    ),
}
_in_flight: dict["GpuStream", object] = {}
"""Each busy stream, and what holds the arrays that it works on. An exception can leave a step
running with no other reference to them, and a card faults on memory that is freed under it."""


def barrier(commands: int, whole: bool) -> None:
    """Orders kernels; or if `whole`, also copies and the host's reads."""
    before, after, memory = _BARRIERS[whole]
    vk.call("vkCmdPipelineBarrier", commands, before, after, 0, 1, memory, 0, None, 0, None)


class GpuStream:
    """Any thread may use it. Each `submit` first waits for the one before it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._lock = gpu, threading.RLock()
        pool = vk.info(Type.COMMAND_POOL, "II", _RESETTABLE, gpu.family)
        self._pool = vk.create("vkCreateCommandPool", gpu.handle, pool, None)
        self._fence = vk.create("vkCreateFence", gpu.handle, vk.info(Type.FENCE), None)
        gpu.destroy_with(self, "vkDestroyCommandPool", self._pool)
        gpu.destroy_with(self, "vkDestroyFence", self._fence)
        self._fences = vk.pack("Q", self._fence)
        self._staging = Arena(gpu, "download").take(_STAGING_BYTES)
        self._staged = mapped(self._staging, _STAGING_BYTES, np.uint8)
        self._copying = self.allocate()

    def allocate(self) -> vk.Struct:
        """A command buffer, in the struct that submits it."""
        request = vk.info(Type.COMMAND_BUFFER, "QII", self._pool, 0, 1)
        with self._lock:
            commands = vk.create("vkAllocateCommandBuffers", self.gpu.handle, request)
        submission = vk.info(Type.SUBMIT, "IPPIP", 0, 0, 0, 1, vk.pack("P", commands))
        vars(submission)["commands"] = commands
        return submission

    @contextmanager
    def recording(self, submission: vk.Struct) -> Iterator[int]:
        """Gives the command buffer, emptied. What is recorded ends in a barrier."""
        commands = vars(submission)["commands"]
        with self._lock:
            self.wait()
            vk.check("vkBeginCommandBuffer", commands, vk.info(Type.BEGIN))
            try:
                yield commands
            finally:
                barrier(commands, whole=True)
                vk.check("vkEndCommandBuffer", commands)

    def submit(self, submissions: Sequence[vk.Struct], holder: object) -> None:
        """Each gets a call of its own, since a driver may join those of one call into one job."""
        with self._lock:
            self.wait()
            for each in submissions:
                fence = self._fence if each is submissions[-1] else 0
                with self.gpu.queue_lock:
                    self._check("vkQueueSubmit", self.gpu.queue, 1, each, fence)
            if submissions:
                _in_flight[self] = holder

    def wait(self) -> None:
        with self._lock:
            if self in _in_flight:
                self._check("vkWaitForFences", self.gpu.handle, 1, self._fences, 1, _FOREVER)
                self._check("vkResetFences", self.gpu.handle, 1, self._fences)
                del _in_flight[self]

    def close(self) -> None:
        with suppress(DeviceError):  # A lost card runs nothing.
            self.wait()
        _in_flight.pop(self, None)

    def copy(self, pairs: Sequence[tuple[Array, Array]], size: int) -> None:
        """So many bytes from each source to its target, in order."""
        with self._lock:
            with self.recording(self._copying) as commands:
                for source, target in pairs:
                    region = vk.pack("3Q", source.offset, target.offset, size)
                    buffers = source.allocation.buffer, target.allocation.buffer
                    vk.call("vkCmdCopyBuffer", commands, *buffers, 1, region)
                    barrier(commands, whole=True)
            self.submit([self._copying], pairs)
            self.wait()

    def upload(self, target: Array, values: NDArray[Any]) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for first in range(0, len(data), _STAGING_BYTES):
            part = data[first : first + _STAGING_BYTES]
            with self._lock:
                self._staged[: len(part)] = part
                self.copy([(self._staging, target.after(first))], len(part))

    def download(self, source: Array, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        for first in range(0, size, _STAGING_BYTES):
            part = data[first : first + _STAGING_BYTES]
            with self._lock:
                self.copy([(source.after(first), self._staging)], len(part))
                part[:] = self._staged[: len(part)]
        return data

    def constant(self, arena: Arena, values: NDArray[Any]) -> Array:
        """A new array with these values, of four or eight bytes each."""
        self.upload(array := arena.take(values.nbytes), values)
        return array.holding(values.dtype.type, values.shape[-1])

    def _check(self, name: str, *arguments: Any) -> None:
        try:
            vk.check(name, *arguments)
        except DeviceError:
            self.gpu.is_lost = True
            raise
