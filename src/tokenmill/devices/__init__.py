"""The devices, each of which is its kernels, its packing of weights and a launcher."""

import logging
import os
from functools import cache
from typing import Any

from tokenmill import storage
from tokenmill.graph import EncoderNetwork, Network
from tokenmill.graph.placement import Placement
from tokenmill.runtime import host
from tokenmill.runtime.decoder import DecoderRunner
from tokenmill.runtime.device import Device, Shard
from tokenmill.runtime.encoder import EncoderRunner
from tokenmill.runtime.options import RunnerOptions, device_names

__all__ = [
    "Placement",
    "RunnerOptions",
    "check",
    "device_names",
    "memory_of",
    "start",
    "start_encoder",
]

log = logging.getLogger(__name__)

_DRIVER = "/dev/nvidiactl"  # Asking torch would take seconds.


def check(options: RunnerOptions) -> None:
    """Refuse a device that this machine lacks, before anything is downloaded for it."""
    if options.on_card:
        from tokenmill.devices.cuda import card

        card.find(options.device)


def memory_of(device: str) -> int:
    """The bytes that models could take, on all the cards of a name such as "cuda:0,1"."""
    places = [RunnerOptions(device=each) for each in device_names(device)]
    if not places[0].on_card:
        return host.usable_memory()
    from tokenmill.devices.cuda import card

    return len(places) * min(card.free_bytes(card.find(place.device)) for place in places)


def start(
    network: Network, options: RunnerOptions, placement: Placement | None = None
) -> DecoderRunner:
    """Make a model ready to run on the options' device, but for the parts that are placed."""
    runner = DecoderRunner(network, options, placement or Placement(), _open)
    storage.evict_if_due()  # only now, so that what this model needs counts as just used
    return runner


def start_encoder(
    network: EncoderNetwork,
    options: RunnerOptions,
    placement: Placement | None = None,
    sliced: bool = False,
) -> EncoderRunner:
    """As `start`. The options for the context and the cache do not apply."""
    encoder = EncoderRunner(network, options, placement or Placement(), _open, sliced)
    storage.evict_if_due()
    return encoder


def _open(shard: Shard, options: RunnerOptions) -> Device[Any]:
    """Each is imported only when it is used: torch takes seconds, and LLVM a tenth of one."""
    if options.device == "reference":
        from tokenmill.devices.reference.device import ReferenceDevice

        return ReferenceDevice(shard, options)
    if options.device.startswith("vulkan"):
        from tokenmill.devices.vulkan.device import VulkanDevice

        return VulkanDevice(shard, options)
    if options.on_card:
        check(options)  # which names what is missing, before an import fails
        from tokenmill.devices.cuda.device import CudaDevice

        _warn_of_cuda()
        return CudaDevice(shard, options)
    from tokenmill.devices.cpu.device import CpuDevice

    if options.device == "auto":
        _point_to_card()
    return CpuDevice(shard, options)


@cache
def _warn_of_cuda() -> None:
    log.warning("The cuda device is untested on hardware. Compare its answers with the CPU's.")


@cache
def _point_to_card() -> None:
    if os.path.exists(_DRIVER):
        log.info("Running on the CPU. To try this machine's NVIDIA card, choose the device cuda.")
