"""Which cores and how much memory this process may really use."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Core(NamedTuple):
    node: int
    cpus: tuple[int, ...]
    """Its hardware threads."""


def cores(root: Path = Path("/")) -> list[Core]:
    """The physical cores within the affinity mask, by NUMA node. Only Linux tells."""
    siblings: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = max((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        core = _read(folder / "topology/thread_siblings_list") or str(cpu)
        siblings.setdefault((node, core), []).append(cpu)
    return sorted(Core(node, tuple(cpus)) for (node, _), cpus in siblings.items())


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask, capped by a container's CPU quota."""
    if sys.platform != "linux":
        import psutil

        return psutil.cpu_count(logical=False) or 1
    limits = [len(cores(root))]
    for group in _cgroups(root, "cpu"):
        old = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or old).partition(" ")
        if quota.isdigit():
            limits.append(max(1, math.floor(int(quota) / int(period))))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes of physical memory, capped by a container's limit."""
    if sys.platform != "linux":
        import psutil

        return int(psutil.virtual_memory().total)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def shares_memory_with(gpu_kind: str, gpu_bytes: int) -> bool:
    """Firmware may set memory aside for an integrated GPU, which the system never sees. One that
    has more than the system does must have such memory."""
    return gpu_kind == "software" or (gpu_kind == "integrated" and gpu_bytes <= usable_memory())


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that could be taken now, without making other programs swap."""
    if sys.platform != "linux":
        import psutil

        return int(psutil.virtual_memory().available)
    found = re.search(r"MemAvailable: *(\d+) kB", _read(root / "proc/meminfo"))
    return int(found[1]) * 1024 if found else usable_memory(root)


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    """Only Linux is told. Pages that are mapped, or not yet written, stay."""
    if sys.platform == "linux":
        for path in paths:
            with suppress(OSError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups, of either version, and their parents, which bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
