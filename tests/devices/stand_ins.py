"""GPUs that are the CPU's kernels with a memory of their own. A split then changes no bit."""

from dataclasses import replace

import pytest

from tokenmill import devices
from tokenmill.devices import choice, gpus, verdicts
from tokenmill.devices.cpu.device import CpuDevice
from tokenmill.devices.gpus import GpuInfo
from tokenmill.errors import DeviceError, ModelError
from tokenmill.runtime import split
from tokenmill.runtime.sizing import MemoryLimit


class StandIn(CpuDevice):
    def __init__(self, shard, options, machine):
        super().__init__(shard, replace(options, fingerprint=None))
        self._machine, self.gpu = machine, machine.find(options.device)
        self.name, self.taken = self.gpu.title, 0
        # As on a real one, a later replica sees what was free before the first.
        earlier = [own for own in machine.loaded if own.formats.keys() == self.formats.keys()]
        earlier = [own.memory for own in earlier if own.gpu == self.gpu and options.replica[0]]
        self.memory = earlier[0] if earlier else MemoryLimit(machine.free_bytes(self.gpu.name), 0)

    def load(self, nodes):
        caches = sum(slots.nbytes for slots in self.caches.slots.values())
        size = self.options.charged(self.weight_bytes) + caches
        if size > self._machine.free_bytes(self.gpu.name) or self._machine.full:
            raise DeviceError("the GPU has no memory left")
        self.taken = size
        self._machine.loaded.append(self)
        super().load(nodes)

    def wait(self):
        if self._machine.lose_next:
            self._machine.lose_next = False
            raise DeviceError("the GPU was lost")

    def close(self):
        if self in self._machine.loaded:
            self._machine.loaded.remove(self)


class Machine:
    def __init__(self):
        self.gpus, self.loaded = [], []
        self.lose_next = self.full = False

    def install(self, *sizes, kind="discrete", driver="acme 1.0"):
        self.gpus = [
            GpuInfo(f"vulkan:{n}", f"Card {n}", kind, driver, str(n), int(size))
            for n, size in enumerate(sizes)
        ]
        return self.gpus

    def find(self, name):
        for gpu in self.gpus:
            if name in (gpu.name, gpu.interface):
                return gpu
        raise ModelError(f"there is no {name}")

    def free_bytes(self, name):
        gpu = self.find(name)
        return gpu.total_bytes - sum(own.taken for own in self.loaded if own.gpu == gpu)


@pytest.fixture
def machine(monkeypatch, own_verdicts):
    machine, real = Machine(), devices._open

    def open_device(shard, options):
        return StandIn(shard, options, machine) if options.on_card else real(shard, options)

    monkeypatch.setattr(devices, "_open", open_device)
    monkeypatch.setattr(
        gpus, "found", lambda kind: [g for g in machine.gpus if g.interface == kind]
    )
    monkeypatch.setattr(gpus, "find", machine.find)
    monkeypatch.setattr(gpus, "free_bytes", machine.free_bytes)
    monkeypatch.setattr(split, "_MARGIN", 0)
    return machine


@pytest.fixture
def own_verdicts(monkeypatch, tmp_path):
    """The cache folder may be shared, for its kernels. Lines that are logged once come again."""
    path = verdicts._path
    monkeypatch.setattr(verdicts, "_path", lambda: tmp_path / "devices" / path().name)
    choice._point_to_command.cache_clear()
    choice._warn_unchecked.cache_clear()
