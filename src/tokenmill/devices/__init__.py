"""The devices, each of which is its kernels, its packing of weights and a launcher."""

import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill import budget, storage
from tokenmill.devices import choice, gpus
from tokenmill.devices.gpus import GpuInfo
from tokenmill.errors import ModelError
from tokenmill.graph import EncoderNetwork, Network
from tokenmill.graph.placement import Placement
from tokenmill.runtime import host
from tokenmill.runtime.decoder import DecoderRunner
from tokenmill.runtime.device import Device, Shard
from tokenmill.runtime.encoder import EncoderRunner
from tokenmill.runtime.options import RunnerOptions, device_names
from tokenmill.runtime.split import CPU, ModelPart, Offload, Plan, Splitter

__all__ = [
    "Chosen",
    "ModelPart",
    "Placement",
    "RunnerOptions",
    "choose",
    "device_for",
    "memory_of",
    "memory_with_cpu",
    "plan",
    "release_sources",
    "start",
    "start_encoder",
    "takes_gpu",
]

log = logging.getLogger(__name__)

_LEAST_FREE = 3 * 2**29
"""With less free on its GPUs, "auto" runs mostly on the CPU, so the CPU's memory counts."""


class Chosen(NamedTuple):
    """The devices that a model may use."""

    options: RunnerOptions
    """For the first of them."""
    gpus: Mapping[str, GpuInfo] = {}
    """By the names that the user gave, if any."""
    offload: Offload = Offload()
    automatic: bool = False


def device_for(given: Mapping[str, Any]) -> str:
    """The option `device` of `load`, or "cpu" if its other options rule out a GPU."""
    needs_cpu = given["numa"] or given["kv_type"] == "q16"  # Both exist only on the CPU.
    if given["gpu_layers"] == 0 or (given["device"] == "auto" and needs_cpu):
        return CPU
    return str(given["device"])


def choose(given: Mapping[str, Any], options: RunnerOptions) -> Chosen:
    """From the options of `load`. It refuses what this machine lacks, before any download."""
    for name in device_names(given["device"]):
        replace(options, device=name)  # which checks the name, also where the CPU is to be used
    device, shares = device_for(given), given["tensor_split"] or ()
    options = replace(options, device=device_names(device)[0])
    names = _gpu_names(device, shares)
    found: Mapping[str, GpuInfo | None] = dict.fromkeys(names)
    if automatic := device == "auto":
        found = {gpu.name: gpu for gpu in choice.automatic()}
        names = sorted(found, key=lambda name: int(name.partition(":")[2])) if shares else [*found]
    if not found:
        offloads = shares or given["gpu_layers"] or given["cpu_moe"] or given["n_cpu_moe"]
        if offloads and given["gpu_layers"] != 0:
            log.warning("No GPU is in use, so nothing is offloaded: see `tokenmill devices`.")
        return Chosen(replace(options, device=CPU) if automatic else options)
    if any(shares[len(names) :]):
        raise ModelError(f"tensor_split has more shares than there are GPUs: {', '.join(names)}")
    if shares:
        names = [name for name, share in zip(names, shares, strict=False) if share]
    experts = sys.maxsize if given["cpu_moe"] else given["n_cpu_moe"] or 0
    return Chosen(
        replace(options, device=names[0]),
        {name: found[name] or choice.named(name) for name in names},
        Offload(given["gpu_layers"], experts, tuple(filter(None, shares))),
        automatic,
    )


def plan(name: str, parts: Mapping[str, ModelPart], chosen: Chosen) -> list[Plan]:
    """Where each copy of a model runs. It is divided among the GPUs only if it has to be.

    Each GPU that the user names gets a copy, if all can hold one, and the first copy has the least
    room. "auto" makes a single copy.
    """
    if not chosen.gpus:
        return [{key: part.options for key, part in parts.items()}]
    names, memory = list(chosen.gpus), chosen.options.memory
    integrated = [key for key, gpu in chosen.gpus.items() if gpu.uses_host_memory]
    splitter = Splitter(parts, names, integrated, chosen.offload, _open)
    if len(chosen.offload.tensor_split) < 2:
        if chosen.automatic:
            whole = [found for gpu in names if (found := splitter.whole(gpu, memory))][:1]
        else:
            whole = splitter.copies(memory)
        if whole:
            return whole
    return [splitter.divided(name, memory)]


def takes_gpu(device: str) -> bool:
    """Whether a model would run on a GPU, as far as can be told without loading a driver."""
    return choice.may_be_automatic() if device == "auto" else device.startswith(gpus.INTERFACES)


def memory_of(device: str, shares: Sequence[float] = ()) -> int:
    """The bytes that models could take, on all the GPUs of a name such as "cuda:0,1"."""
    if device == "auto":
        free = sum(gpus.free_bytes(gpu.name) for gpu in choice.automatic())
        return free if free >= _LEAST_FREE else host.usable_memory()
    if not (names := _gpu_names(device, shares)):
        return host.usable_memory()
    if shares:
        return sum(gpus.free_bytes(n) for n, share in zip(names, shares, strict=False) if share)
    return len(names) * min(map(gpus.free_bytes, names))  # Each gets a copy of each model.


def memory_with_cpu(device: str) -> int:
    """The bytes that one model could take, if it is split between these GPUs and the CPU."""
    found = choice.automatic() if device == "auto" else map(gpus.find, _gpu_names(device))
    own = (gpus.free_bytes(gpu.name) for gpu in found if not gpu.uses_host_memory)
    return host.usable_memory() + sum(own)


def _gpu_names(device: str, shares: Sequence[float] = ()) -> list[str]:
    """The GPUs that `device` names. With `shares`, plain "vulkan" or "cuda" names all of them."""
    names = [name for name in device_names(device) if RunnerOptions(device=name).on_card]
    return choice.all_of(device) if shares and device in gpus.INTERFACES else names


def release_sources(chosen: Chosen, parts: Iterable[ModelPart]) -> None:
    """Call it after loading, so that an integrated GPU has the only copy of the weights in RAM."""
    if any(gpu.uses_host_memory for gpu in chosen.gpus.values()):
        host.drop_from_page_cache({path for part in parts for path in part.options.sources})
        budget.return_freed_memory()


def start(
    network: Network, options: RunnerOptions, placement: Placement | None = None
) -> DecoderRunner:
    """Make a model ready to run on the options' device, but for the parts that are placed."""
    runner = DecoderRunner(network, options, placement or options.placement, _open)
    storage.evict_if_due()  # only now, so that what this model needs counts as just used
    return runner


def start_encoder(
    network: EncoderNetwork,
    options: RunnerOptions,
    placement: Placement | None = None,
    sliced: bool = False,
) -> EncoderRunner:
    """As `start`. The options for the context and the cache do not apply."""
    encoder = EncoderRunner(network, options, placement or options.placement, _open, sliced)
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
        from tokenmill.devices.cuda import card

        card.find(options.device)  # which names what is missing, before an import fails
        from tokenmill.devices.cuda.device import CudaDevice

        return CudaDevice(shard, options)
    from tokenmill.devices.cpu.device import CpuDevice

    return CpuDevice(shard, options)
