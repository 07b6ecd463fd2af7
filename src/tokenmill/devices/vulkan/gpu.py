"""An open card: its queue, its pipelines and its memory, which all models of a process share."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.vulkan import binding as vk
from tokenmill.devices.vulkan import card as cards
from tokenmill.devices.vulkan.binding import Struct, Type
from tokenmill.devices.vulkan.ir import PUSH_CONSTANTS, Array
from tokenmill.errors import DeviceError

Usage = Literal["device", "upload", "download"]
"""The host writes "upload" memory for the kernels, and reads what they leave in "download"."""

COMPUTE_STAGE = 0x20
_COMPUTE_QUEUE, _FULL_SUBGROUPS = 2, 2
_BUFFER_USAGE, _ADDRESSABLE = 0x20023, 2  # transfers, storage, and a device address
_LOCAL, _MAPPABLE, _CACHED = 1, 2 | 4, 8  # Mappable is host-visible and host-coherent.
_SPECIAL = ~(_LOCAL | _MAPPABLE | _CACHED)  # lazily allocated, protected, and vendors' own types
_PREFERENCES = {
    "device": (_LOCAL,),
    "upload": (_LOCAL | _MAPPABLE, _MAPPABLE),
    "download": (_MAPPABLE | _CACHED, _MAPPABLE),
}
_ALIGNMENT, _LARGEST_SHARED = 256, 2**27


class Gpu:
    def __init__(self, card: cards.Card) -> None:
        self.card, self.is_lost = card, False
        self.pipelines: dict[Hashable, int] = {}
        self.queue_lock = threading.Lock()
        families = vk.listing("vkGetPhysicalDeviceQueueFamilyProperties", "I20x", card.handle)
        self.family = next(i for i, (flags,) in enumerate(families) if flags & _COMPUTE_QUEUE)
        queue = vk.info(Type.QUEUE, "3IP", 0, self.family, 1, vk.pack("f", 1.0))
        extensions, features = self._wanted()
        fields = 0, 1, queue, 0, 0, *vk.names(extensions), 0
        request = vk.info(Type.DEVICE, "IIPIPIPP", *fields, then=features)
        self.handle = vk.create("vkCreateDevice", card.handle, request, None)
        self.queue = ctypes.c_void_p()
        vk.call("vkGetDeviceQueue", self.handle, self.family, 0, ctypes.byref(self.queue))
        constants = vk.pack("3I", COMPUTE_STAGE, 0, 8 * PUSH_CONSTANTS)
        layout = vk.info(Type.PIPELINE_LAYOUT, "IIPIP", 0, 0, 0, 1, constants)
        self.layout = vk.create("vkCreatePipelineLayout", self.handle, layout, None)
        memory = vk.pack("", size=520)
        vk.call("vkGetPhysicalDeviceMemoryProperties", card.handle, memory)
        count, *flags = struct.unpack_from("I" + 32 * "I4x", memory)
        self.memory_types: list[int] = flags[:count]

    def compile(self, code: bytes, flags: int = 0) -> int:
        """A pipeline from a SPIR-V module. The driver keeps the machine code on disk."""
        source = vk.info(Type.SHADER, "INP", 0, len(code), code)
        shader = vk.create("vkCreateShaderModule", self.handle, source, None)
        size = vk.info(Type.REQUIRED_SUBGROUP_SIZE, "I", self.card.subgroup_size)
        stage = Type.STAGE, size if self.card.sets_subgroup_size else 0, _FULL_SUBGROUPS
        fields = flags, *stage, COMPUTE_STAGE, shader, b"main", 0, self.layout
        request = vk.info(Type.PIPELINE, "I0P IPIIQPP Q", *fields)
        try:
            return vk.create("vkCreateComputePipelines", self.handle, 0, 1, request, None)
        finally:
            vk.call("vkDestroyShaderModule", self.handle, shader, None)

    def destroy_with(self, owner: object, function: str, handle: int) -> None:
        """Calls the function on the handle when the owner is collected, in this process only."""

        def destroy() -> None:
            if not vk.is_forked():
                vk.call(function, self.handle, handle, None)

        weakref.finalize(owner, destroy).atexit = False

    def _wanted(self) -> tuple[list[str], Struct]:
        """The extensions and the features to enable."""
        names = {"VK_KHR_portability_subset", cards.MATRICES if self.card.has_matrices else ""}
        return list(names & self.card.extensions), cards.features(self.card.has_matrices)


_open: dict[cards.Card, Gpu] = {}
_opening = threading.Lock()


def open_gpu(card: cards.Card) -> Gpu:
    """After a card was lost, the next model opens it anew."""
    with _opening:
        if card not in _open or _open[card].is_lost:
            _open[card] = Gpu(card)
        return _open[card]


class Allocation:
    """One allocation, as one buffer. It is freed with the last `Array` that lies in it."""

    def __init__(self, gpu: Gpu, size: int, usage: Usage) -> None:
        if size > (most := gpu.card.largest_allocation):
            raise DeviceError(f"{gpu.card.name} allocates {most:,} bytes at once, and not {size:,}")
        self.size, device = size, gpu.handle
        request = vk.info(Type.BUFFER, "IQI", 0, size, _BUFFER_USAGE)
        self.buffer = vk.create("vkCreateBuffer", device, request, None)
        gpu.destroy_with(self, "vkDestroyBuffer", self.buffer)
        memory = self._allocate(gpu, usage)
        gpu.destroy_with(self, "vkFreeMemory", memory)
        vk.check("vkBindBufferMemory", device, self.buffer, memory, 0)
        named = vk.info(Type.BUFFER_ADDRESS, "Q", self.buffer)
        self.address = vk.call("vkGetBufferDeviceAddress", device, named)
        self.mapped = usage != "device" and vk.create("vkMapMemory", device, memory, 0, size, 0)

    def _allocate(self, gpu: Gpu, usage: Usage) -> int:
        """Tries each fitting type of memory: the heap of the best one may be small."""
        needs = vk.pack("", size=24)
        vk.call("vkGetBufferMemoryRequirements", gpu.handle, self.buffer, needs)
        size, _, allowed = struct.unpack_from("QQI", needs)
        # An integrated GPU's own heap may be small, and the host's memory serves it as well.
        any_type = (0,) if usage == "device" and gpu.card.kind != "discrete" else ()
        failure = DeviceError(f"{gpu.card.name} has no memory for {usage} buffers")
        for wanted in _PREFERENCES[usage] + any_type:
            for index, flags in enumerate(gpu.memory_types):
                if allowed >> index & 1 and flags & (wanted | _SPECIAL) == wanted:
                    addressable = vk.info(Type.MEMORY_FLAGS, "I", _ADDRESSABLE)
                    request = vk.info(Type.MEMORY, "QI", size, index, then=addressable)
                    try:
                        return vk.create("vkAllocateMemory", gpu.handle, request, None)
                    except DeviceError as error:
                        failure = error
        raise failure


class Arena:
    """Cuts small arrays from shared allocations, of which a driver may allow only 4,096."""

    def __init__(self, gpu: Gpu, usage: Usage = "device") -> None:
        self._gpu, self._usage = gpu, usage
        self._allocation: Allocation | None = None
        self._used, self._next_size = 0, 2**20

    def take(self, size: int) -> Array:
        """So many bytes, with any contents."""
        size = max(size + -size % _ALIGNMENT, _ALIGNMENT)
        if size > self._next_size // 8:
            self._next_size = min(2 * self._next_size, _LARGEST_SHARED)
            allocation = Allocation(self._gpu, size, self._usage)
            return Array(allocation.address, allocation=allocation)
        if not self._allocation or self._used + size > self._allocation.size:
            self._allocation, self._used = Allocation(self._gpu, self._next_size, self._usage), 0
        self._used += size
        return Array(self._allocation.address + self._used - size, allocation=self._allocation)


def mapped(array: Array, count: int, dtype: type) -> NDArray[Any]:
    """The first items of an array in "upload" or "download" memory, for the host."""
    size = count * np.dtype(dtype).itemsize
    data = (ctypes.c_char * size).from_address(array.allocation.mapped + array.offset)
    vars(data)["allocation"] = array.allocation
    return np.frombuffer(memoryview(data), dtype)
