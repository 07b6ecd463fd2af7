"""What `tokenmill devices` has found out about this machine's GPUs, kept in the cache folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tokenmill import storage
from tokenmill.devices.gpus import GpuInfo
from tokenmill.version import __version__

_VERSION = 1


class Verdict(NamedTuple):
    gpu: GpuInfo
    failure: str | None = None
    """Why it must not be used. None if it passed."""
    speedup: float = 0.0
    """The CPU's time for a typical request, over this GPU's."""

    @property
    def suits_auto(self) -> bool:
        """A software renderer runs on the CPU's own cores, whatever one timing may say."""
        return self.failure is None and self.gpu.kind != "software" and self.speedup > 1


def read() -> list[Verdict] | None:
    """None if this version of tokenmill has made none, or if their file is damaged."""
    try:
        content = _path().read_bytes()
    except OSError:
        return None
    if content[:4] != storage.checksum(content[4:]):
        return None
    return [Verdict(GpuInfo(*gpu), *rest) for gpu, *rest in json.loads(content[4:])]


def on(gpu: GpuInfo) -> Verdict | None:
    """With the GPU's present name. A verdict no longer holds once its driver changes."""
    own = (verdict for verdict in read() or () if verdict.gpu.identity == gpu.identity)
    return next((verdict._replace(gpu=gpu) for verdict in own), None)


def save(verdicts: Iterable[Verdict]) -> bool:
    """Those on other GPUs stay, since several machines or containers may share the folder."""
    kept = {_card(verdict.gpu): verdict for verdict in (*(read() or ()), *verdicts)}
    content = json.dumps(list(kept.values())).encode()
    return storage.write_whole(_path(), [storage.checksum(content), content])


def _card(gpu: GpuInfo) -> tuple[str, ...]:
    """Without the driver's version, so that a new verdict replaces that for an older driver."""
    return gpu.interface, gpu.title, gpu.uuid, *gpu.driver.split()[:1]


def _path() -> Path:
    return storage.cache_path("devices", _VERSION, __version__)
