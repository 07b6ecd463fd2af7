"""Turns the option `device` into GPUs that may be used, by the verdicts of `tokenmill devices`."""

import logging
import sys
from collections.abc import Iterable
from ctypes.util import find_library
from functools import cache
from pathlib import Path

from tokenmill.devices import gpus, verdicts
from tokenmill.devices.gpus import GpuInfo
from tokenmill.devices.verdicts import Verdict
from tokenmill.errors import ModelError, TokenmillError

log = logging.getLogger(__name__)

_SLOWEST_PARTNER = 0.5
"""Beside the fastest GPU, "auto" uses those with at least this share of its speed."""


def named(name: str) -> GpuInfo:
    """A GPU that the user names need not have been checked, but must not have failed."""
    gpu = gpus.find(name)
    if (verdict := verdicts.on(gpu)) is None:
        _warn_unchecked(gpu)
    elif verdict.failure:
        raise ModelError(
            f"device {name!r} ({gpu.title}) failed its check: {verdict.failure}. Choose another "
            "device, or update its driver and run `tokenmill devices` again"
        )
    return gpu


def all_of(interface: str) -> list[str]:
    """As in llama.cpp, only the discrete GPUs count if there are any."""
    present = gpus.found(interface) or [gpus.find(interface)]  # which says what is missing
    discrete = [gpu for gpu in present if gpu.kind == "discrete"]
    return [gpu.name for gpu in _once_each(discrete or present)]


def automatic() -> list[GpuInfo]:
    """The GPUs for "auto", the fastest first. No driver is loaded unless one has passed before."""
    if (known := verdicts.read()) is None:
        if _may_have_gpu():
            _point_to_command()
        return []
    good = [verdict for verdict in known if verdict.suits_auto]
    for interface in dict.fromkeys(verdict.gpu.interface for verdict in _fastest_first(good)):
        try:
            usable = best(filter(None, map(verdicts.on, gpus.found(interface))))
            for gpu in usable:
                gpus.free_bytes(gpu.name)  # which fails for one that has been lost
        except TokenmillError as error:
            log.warning("Not using %s: %s.", interface, error)
            continue
        if usable:
            return usable
    if good:  # It has gone, or has another driver.
        _point_to_command()
    return []


def best(known: Iterable[Verdict]) -> list[GpuInfo]:
    """The fastest GPU that suits "auto", and those of its interface that are not much slower."""
    good = _fastest_first(verdict for verdict in known if verdict.suits_auto)
    return _once_each(
        verdict.gpu
        for verdict in good
        if verdict.gpu.interface == good[0].gpu.interface
        and verdict.speedup >= _SLOWEST_PARTNER * good[0].speedup
    )


def _once_each(found: Iterable[GpuInfo]) -> list[GpuInfo]:
    """A card is listed once for each of its drivers, as with RADV and AMDVLK. The first stays."""
    first: dict[str, GpuInfo] = {}
    for gpu in found:
        first.setdefault(gpu.uuid, gpu)
    return list(first.values())


def _fastest_first(known: Iterable[Verdict]) -> list[Verdict]:
    return sorted(known, key=lambda verdict: -verdict.speedup)


def may_be_automatic() -> bool:
    """Whether "auto" is likely to take a GPU, as far as can be told without loading a driver."""
    return any(verdict.suits_auto for verdict in verdicts.read() or ())


def _may_have_gpu() -> bool:
    """Asking a driver could take seconds, wake a sleeping card, or crash."""
    if sys.platform == "linux":
        names = "nvidiactl", "dri/renderD*", "dxg"  # The last is a GPU under WSL.
        return any(any(Path("/dev").glob(name)) for name in names)
    return any(map(find_library, ("vulkan-1", "vulkan", "MoltenVK")))


@cache
def _warn_unchecked(gpu: GpuInfo) -> None:
    log.warning(
        "%s (%s) has not been checked: `tokenmill devices` compares it with the CPU.",
        *(gpu.name, gpu.title),
    )


@cache
def _point_to_command() -> None:
    """A person at a terminal should see it, though `tokenmill run` shows only warnings."""
    log.log(
        logging.WARNING if sys.stderr and sys.stderr.isatty() else logging.INFO,
        "Running on the CPU. Run `tokenmill devices` once to check your GPU and have it used.",
    )
