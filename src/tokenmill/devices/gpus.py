"""The GPUs that each interface finds, described alike."""

from typing import NamedTuple

from tokenmill.errors import ModelError
from tokenmill.runtime import host

INTERFACES = ("vulkan", "cuda")


class GpuInfo(NamedTuple):
    name: str
    """As the option `device` takes it: "vulkan:0". The number may change when the machine does."""
    title: str
    kind: str
    """One of "discrete", "integrated", "virtual", "software" and "other"."""
    driver: str
    uuid: str
    total_bytes: int

    @property
    def interface(self) -> str:
        return self.name.partition(":")[0]

    @property
    def identity(self) -> tuple[str, str, str, str]:
        """What a verdict on it holds for."""
        return self.interface, self.title, self.uuid, self.driver

    @property
    def uses_host_memory(self) -> bool:
        return host.shares_memory_with(self.kind, self.total_bytes)


def found(interface: str) -> list[GpuInfo]:
    """Including those that tokenmill cannot use. It loads the drivers, and for cuda also torch."""
    if interface == "cuda":
        from tokenmill.devices.cuda import card

        return [GpuInfo(f"cuda:{index}", *facts) for index, facts in enumerate(card.descriptions())]
    from tokenmill.devices.vulkan.card import cards

    return [
        GpuInfo(f"vulkan:{c.index}", c.name, c.kind, c.driver, c.uuid, c.total_bytes)
        for c in cards()
    ]


def find(name: str) -> GpuInfo:
    """The GPU of this name, or an error that says why it cannot be used."""
    interface, _, number = name.partition(":")
    if interface == "cuda":
        from tokenmill.devices.cuda import card

        card.find(name)
        index = int(number or 0)
    else:
        from tokenmill.devices.vulkan import card as vulkan

        index = vulkan.find(name).index
    for gpu in found(interface):
        if gpu.name == f"{interface}:{index}":
            return gpu
    raise ModelError(f"device {name!r} was not found: see `tokenmill devices`")


def free_bytes(name: str) -> int:
    if name.startswith("cuda"):
        from tokenmill.devices.cuda import card

        return card.free_bytes(card.find(name))
    from tokenmill.devices.vulkan import card as vulkan

    return vulkan.free_bytes(vulkan.find(name))
