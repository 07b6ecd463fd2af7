"""Finds a card, or says what is missing. The rest of this folder may be imported after that."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tokenmill import storage
from tokenmill.errors import DeviceError, ModelError
from tokenmill.runtime import host

if TYPE_CHECKING:
    import torch

_OLDEST = (8, 0)
_AMD_WITH_MATRIX_UNITS = re.compile(r"gfx(90a|9[4-9]\w|1[1-9]\w\w)\b")
_DRIVER_ERROR = re.compile(r"\b(CUDA|HIP)( \w+)? error|Triton Error \[(CUDA|HIP)\]")
CAPTURING = threading.Lock()
"""torch can capture one graph at a time, and must give no memory back meanwhile."""


def find(name: str) -> "torch.device":
    """The card that "cuda" or "cuda:N" names; or the host, where Triton interprets its kernels.

    ROCm's torch offers AMD's cards under the same names.
    """
    if missing := [package for package in ("torch", "triton") if not find_spec(package)]:
        raise ModelError(
            f"device {name!r} needs {' and '.join(missing)}, of the cuda extra: "
            "pip install '.[cuda]' in tokenmill's checkout"
        )
    import torch

    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not (torch.version.cuda or torch.version.hip):
        raise ModelError(
            f"device {name!r}: no CUDA card was found, since torch {torch.__version__} is built "
            "without CUDA or ROCm. Install a build that has one"
        )
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        found = f"the last card is cuda:{count - 1}" if count else "no CUDA card was found"
        raise ModelError(f"device {name!r}: {found}")
    with reporting_failures():
        card = torch.cuda.get_device_properties(index)
    if torch.version.hip and not _AMD_WITH_MATRIX_UNITS.match(card.gcnArchName):
        raise ModelError(
            f"device {name!r} ({card.name}, {card.gcnArchName}) has no matrix units: it must be "
            "RDNA 3, CDNA 2 or later. Try the device vulkan"
        )
    if not torch.version.hip and (card.major, card.minor) < _OLDEST:
        raise ModelError(
            f"device {name!r} ({card.name}) is too old: it must be Ampere "
            "(compute capability 8.0) or later. Try the device vulkan"
        )
    os.environ.setdefault("TRITON_CACHE_DIR", str(storage.cache_root() / "triton"))
    return torch.device("cuda", index)


def descriptions() -> list[tuple[str, str, str, str, int]]:
    """Each card's name, kind, driver, UUID and memory."""
    if not (find_spec("torch") and find_spec("triton")):
        return []
    import torch
    import triton

    if os.environ.get("TRITON_INTERPRET") == "1":
        return [(name_of(torch.device("cpu")), "software", "NumPy", "", host.usable_memory())]
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    driver = f"{toolkit}, torch {torch.__version__}, Triton {triton.__version__}"
    with reporting_failures():
        cards = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    kinds = ["discrete", "integrated"]
    return [(c.name, kinds[c.is_integrated], driver, str(c.uuid), c.total_memory) for c in cards]


@contextmanager
def reporting_failures() -> Iterator[None]:
    """torch and Triton report a driver's errors as RuntimeError, with its name in the message."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DeviceError(f"the GPU has no memory left: {_first_line(error)}") from None
    except RuntimeError as error:
        if not _DRIVER_ERROR.search(str(error)):
            raise
        raise DeviceError(f"the GPU has failed: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def name_of(device: "torch.device") -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"


def is_integrated(device: "torch.device") -> bool:
    import torch

    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def free_bytes(device: "torch.device") -> int:
    import torch

    if device.type != "cuda":
        return host.usable_memory()
    with reporting_failures():
        release()
        if is_integrated(device) and not torch.version.hip:
            return host.available_memory()  # CUDA would count the system's file cache as taken.
        return torch.cuda.mem_get_info(device)[0]


def release() -> None:
    """Hand the memory of closed models back to the driver, where other processes can have it."""
    import torch

    with CAPTURING:
        torch.cuda.empty_cache()
