"""Calls the Vulkan loader through ctypes.

A C struct is given by its layout in the notation of `struct`, in the order of `vulkan_core.h`.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import Any

from tokenmill.errors import DeviceError

Struct = ctypes.Array[ctypes.c_char]

VERSION_1_3 = 1 << 22 | 3 << 12
_LOADERS = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        f"{folder}/lib/{name}.dylib"
        for name in ("libvulkan.1", "libMoltenVK")
        for folder in ("/usr/local", "/opt/homebrew")
    ],
}
_FAILURES = {-1: "the host is out of memory", -2: "it is out of memory", -4: "it was lost"}
_ENUMERATE_PORTABILITY = 1


class Type(IntEnum):
    """`VkStructureType`"""

    APPLICATION, INSTANCE, QUEUE, DEVICE, SUBMIT, MEMORY = range(6)
    FENCE, BUFFER, SHADER, STAGE, PIPELINE, PIPELINE_LAYOUT = 8, 12, 16, 18, 29, 30
    COMMAND_POOL, COMMAND_BUFFER, BEGIN, BARRIER = 39, 40, 42, 46
    PROPERTIES_1_1, FEATURES_1_2, FEATURES_1_3 = 50, 51, 53
    FEATURES, PROPERTIES, MEMORY_PROPERTIES = 1000059000, 1000059001, 1000059006
    MEMORY_FLAGS, DRIVER, MEMORY_BUDGET = 1000060000, 1000196000, 1000237000
    SUBGROUP_SIZES, REQUIRED_SUBGROUP_SIZE, BUFFER_ADDRESS = 1000225000, 1000225001, 1000244001
    MATRIX_FEATURES, MATRIX_PROPERTIES = 1000506000, 1000506001


def pack(layout: str, *values: int | float | bytes | Struct, size: int = 0) -> Struct:
    """Bytes and structs go in as pointers, and live as long as the result. Zeros fill `size`."""
    kept = [ctypes.create_string_buffer(v) if isinstance(v, bytes) else v for v in values]
    fields = [v if isinstance(v, int | float) else ctypes.addressof(v) for v in kept]
    data = struct.pack(f"{layout}0P", *fields)
    result = ctypes.create_string_buffer(data, max(len(data), size))
    vars(result)["pointees"] = kept
    return result


def info(
    type: Type, layout: str = "", *values: int | bytes | Struct, then: Struct | int = 0
) -> Struct:
    """A struct that starts with its type and the next of its chain. It has room for any answer."""
    return pack(f"IP{layout}", type, then, *values, size=1024)


def names(strings: list[str]) -> tuple[int, Struct]:
    return len(strings), pack(f"{len(strings)}P", *map(str.encode, strings))


def text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


@cache
def _loader() -> ctypes.CDLL:
    for name in _LOADERS.get(sys.platform, ["libvulkan.so.1"]):
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise DeviceError("Vulkan is not installed. It comes with a GPU's driver, or with MoltenVK")


@cache
def _function(name: str, arguments: int) -> Callable[..., int]:
    """Every argument is an integer or a pointer, so each is passed as 64 bits."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_void_p] * arguments)
    if name.endswith("KHR"):  # The loader does not export an extension's functions.
        return prototype(call("vkGetInstanceProcAddr", instance(), name.encode()))
    if not hasattr(_loader(), name):
        raise DeviceError("this machine's Vulkan loader is too old. Update the GPU's driver")
    return prototype((name, _loader()))


@cache
def _first_caller() -> int:
    return os.getpid()


def is_forked() -> bool:
    """A forked child has its parent's handles to the driver, but not the driver's threads."""
    return _first_caller() != os.getpid()


def call(name: str, *arguments: Any) -> int:
    if is_forked():
        raise DeviceError('Vulkan does not survive os.fork(): use the "spawn" start method')
    return _function(name, len(arguments))(*arguments)


def check(name: str, *arguments: Any) -> None:
    """For a function that returns a `VkResult`."""
    if (result := ctypes.c_int32(call(name, *arguments)).value) < 0:
        reason = _FAILURES.get(result, f"its driver gave the error {result}")
        raise DeviceError(f"the Vulkan device failed: {reason} ({name})")


def create(name: str, *arguments: Any) -> int:
    """For a function whose last argument receives a handle or a pointer."""
    handle = ctypes.c_uint64()
    check(name, *arguments, ctypes.byref(handle))
    return handle.value


def listing(name: str, layout: str, *arguments: Any, type: int = 0) -> list[tuple[Any, ...]]:
    """For a function that is called twice: to count its items, and then to fill them in."""
    count = ctypes.c_uint32()
    call(name, *arguments, ctypes.byref(count), None)
    empty = struct.pack("I", type).ljust(struct.calcsize(layout), b"\0")
    items = ctypes.create_string_buffer(empty * count.value)
    call(name, *arguments, ctypes.byref(count), items)
    return list(struct.iter_unpack(layout, items.raw[: len(empty) * count.value]))


def extensions(name: str, *arguments: Any) -> set[str]:
    return {text(extension) for extension, _ in listing(name, "256sI", *arguments, None)}


@cache
def instance() -> int:
    """MoltenVK is listed only for a program that asks for drivers which do not conform in full."""
    offered = extensions("vkEnumerateInstanceExtensionProperties")
    wanted = list(offered & {"VK_KHR_portability_enumeration"})
    application = info(Type.APPLICATION, "PIPII", b"tokenmill", 0, 0, 0, VERSION_1_3)
    flags = _ENUMERATE_PORTABILITY if wanted else 0
    request = info(Type.INSTANCE, "IPIPIP", flags, application, 0, 0, *names(wanted))
    return create("vkCreateInstance", request, None)
