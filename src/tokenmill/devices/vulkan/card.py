"""Finds the Vulkan devices of this machine, and what each of them offers."""

import struct
from functools import cache
from typing import NamedTuple

from tokenmill.devices.vulkan import binding as vk
from tokenmill.devices.vulkan.binding import Struct, Type
from tokenmill.errors import DeviceError, ModelError
from tokenmill.runtime import host

MATRICES = "VK_KHR_cooperative_matrix"
_KINDS = "other", "integrated", "discrete", "virtual", "software"
_INTEL, _COMPUTE_STAGE, _LOCAL_HEAP = 0x8086, 0x20, 1
_SUBGROUP_OPERATIONS = 0x11  # basic and shuffle
_SUBGROUP_SCOPE, _F16, _F32, _S8, _S32 = 3, 0, 1, 3, 5
_NEEDED = {
    "shaderInt64": (Type.FEATURES, 176),
    "bufferDeviceAddress": (Type.FEATURES_1_2, 168),
    "vulkanMemoryModel": (Type.FEATURES_1_2, 180),
    "subgroupSizeControl": (Type.FEATURES_1_3, 44),
    "computeFullSubgroups": (Type.FEATURES_1_3, 48),
    "shaderIntegerDotProduct": (Type.FEATURES_1_3, 68),
}
_FOR_MATRICES = {
    "shaderFloat16": (Type.FEATURES_1_2, 44),
    "shaderInt8": (Type.FEATURES_1_2, 48),
    "cooperativeMatrix": (Type.MATRIX_FEATURES, 16),
}
"""Each feature's struct, and its offset there."""


class MatrixShape(NamedTuple):
    """A cooperative matrix unit multiplies (rows x depth) by (depth x columns)."""

    rows: int
    columns: int
    depth: int


class Card(NamedTuple):
    index: int  # type: ignore[assignment]
    handle: int
    name: str
    kind: str
    driver: str
    uuid: str
    total_bytes: int
    largest_allocation: int
    subgroup_size: int
    sets_subgroup_size: bool
    int8_matrices: MatrixShape | None
    f16_matrices: MatrixShape | None
    extensions: frozenset[str]
    lacks: tuple[str, ...]

    @property
    def has_matrices(self) -> bool:
        return bool(self.int8_matrices or self.f16_matrices)


@cache
def cards() -> list[Card]:
    try:
        handles = vk.listing("vkEnumeratePhysicalDevices", "P", vk.instance())
    except DeviceError:  # no loader, or no driver
        return []
    return [_describe(index, handle) for index, (handle,) in enumerate(handles)]


def find(name: str) -> Card:
    """The card of "vulkan:N". Plain "vulkan" takes the first of the best kind."""
    found, (_, _, number) = cards(), name.partition(":")
    if not found:
        raise ModelError("no Vulkan device was found. Install the GPU's driver, or MoltenVK")
    if number and int(number) >= len(found):
        raise ModelError(f"there is no {name}: the last Vulkan device is vulkan:{len(found) - 1}")
    best = min(found, key=lambda c: (bool(c.lacks), c.kind != "discrete", c.kind == "software"))
    card = found[int(number)] if number else best
    if card.lacks:
        raise ModelError(f"{card.name} cannot run models: it lacks {', '.join(card.lacks)}")
    return card


def free_bytes(card: Card) -> int:
    heaps = _heaps(card.handle, card.extensions)
    if host.shares_memory_with(card.kind, card.total_bytes):
        return min(sum(free for _, free, _ in heaps), host.usable_memory())
    return max(free for _, free, flags in heaps if flags & _LOCAL_HEAP)


def features(with_matrices: bool) -> Struct:
    """The chain that asks for all that the kernels use."""
    wanted = _NEEDED | (_FOR_MATRICES if with_matrices else {})
    chain = _feature_chain(with_matrices)
    for type, offset in wanted.values():
        struct.pack_into("I", chain[type], offset, 1)
    return chain[Type.FEATURES]


def _feature_chain(with_matrices: bool) -> dict[Type, Struct]:
    chain: dict[Type, Struct] = {}
    last: Struct | int = 0
    types = Type.MATRIX_FEATURES, Type.FEATURES_1_3, Type.FEATURES_1_2, Type.FEATURES
    for type in types[not with_matrices :]:
        last = chain[type] = vk.info(type, then=last)
    return chain


def _describe(index: int, handle: int) -> Card:
    extensions = frozenset(vk.extensions("vkEnumerateDeviceExtensionProperties", handle))
    sizes = vk.info(Type.SUBGROUP_SIZES)
    driver = vk.info(Type.DRIVER, then=sizes)
    more = vk.info(Type.PROPERTIES_1_1, then=driver)
    properties = vk.info(Type.PROPERTIES, then=more)
    vk.call("vkGetPhysicalDeviceProperties2", handle, properties)
    version, _, vendor, _, kind, name = struct.unpack_from("5I256s", properties, 16)
    (shared_bytes,) = struct.unpack_from("I", properties, 528)
    uuid, subgroup, operations, largest = struct.unpack_from("16s32xI4xI28xQ", more, 16)
    least, most, _, stages = struct.unpack_from("4I", sizes, 16)
    if sets_size := bool(stages & _COMPUTE_STAGE):
        # Intel's matrix units need its narrowest subgroups. AMD's are fastest with 32.
        subgroup = max(least, 8 if vendor == _INTEL else min(32, most))

    chain = _feature_chain(MATRICES in extensions)
    vk.call("vkGetPhysicalDeviceFeatures2", handle, chain[Type.FEATURES])
    has = {
        feature: type in chain and struct.unpack_from("I", chain[type], offset)[0]
        for feature, (type, offset) in (_NEEDED | _FOR_MATRICES).items()
    }
    needs = {feature: has[feature] for feature in _NEEDED} | {
        "32 KB of shared memory": shared_bytes >= 2**15,
        "subgroups of 8 to 64": 8 <= subgroup <= 64,
        "subgroup shuffles": operations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS,
    }
    lacks = [need for need, met in needs.items() if not met]
    has_matrices = all(has[feature] for feature in _FOR_MATRICES)
    has_matrices &= _KINDS[kind] != "software" or subgroup == 8  # Otherwise lavapipe crashes.
    heaps = _heaps(handle, extensions)
    return Card(
        index,
        handle,
        vk.text(name),
        _KINDS[kind],
        " ".join(map(vk.text, struct.unpack_from("256s256s", driver, 20))),
        uuid.hex(),
        max((size for size, _, flags in heaps if flags & _LOCAL_HEAP), default=0),
        largest,
        subgroup,
        sets_size,
        _matrix_shape(handle, _S8, _S32, subgroup) if has_matrices else None,
        _matrix_shape(handle, _F16, _F32, subgroup) if has_matrices else None,
        extensions,
        tuple(lacks if version >= vk.VERSION_1_3 else ["Vulkan 1.3"]),
    )


def _matrix_shape(handle: int, inputs: int, sums: int, subgroup: int) -> MatrixShape | None:
    """The largest shape that gives each subgroup a part of attention's 16 x 32 scores."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    shapes = [
        MatrixShape(m, n, k)
        for _, _, m, n, k, *rest in vk.listing(name, "IP9I0P", handle, type=Type.MATRIX_PROPERTIES)
        if rest == [inputs, inputs, sums, sums, 0, _SUBGROUP_SCOPE]
        if {m, n} <= {8, 16} and k in (8, 16, 32) and m * n * max(64 // subgroup, 2) <= 512
    ]
    return max(shapes, default=None)


def _heaps(handle: int, extensions: frozenset[str]) -> list[tuple[int, int, int]]:
    """Each heap's size, its free bytes, and its flags."""
    budget, has_budget = vk.info(Type.MEMORY_BUDGET), "VK_EXT_memory_budget" in extensions
    memory = vk.info(Type.MEMORY_PROPERTIES, then=budget if has_budget else 0)
    vk.call("vkGetPhysicalDeviceMemoryProperties2", handle, memory)
    count, *heaps = struct.unpack_from("=I" + 16 * "QI4x", memory, 276)
    limits = struct.unpack_from("32Q", budget, 16)
    return [
        (size, max(limits[i] - limits[16 + i], 0) if has_budget else size, heaps[2 * i + 1])
        for i, size in enumerate(heaps[: 2 * count : 2])
    ]
