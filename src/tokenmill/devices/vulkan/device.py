"""A card with a Vulkan driver, as a device."""

import gc
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from functools import cache as cached
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.devices.vulkan import cache, card
from tokenmill.devices.vulkan.executable import PARTIAL_FLOATS, VulkanExecutable
from tokenmill.devices.vulkan.gpu import open_gpu
from tokenmill.devices.vulkan.kernels import formula
from tokenmill.devices.vulkan.stream import GpuStream
from tokenmill.devices.vulkan.tuning import Tuner
from tokenmill.devices.vulkan.weights import GpuWeights
from tokenmill.graph import lora
from tokenmill.graph.graph import Node
from tokenmill.graph.ops import Attention, Cache, Formula, Kind, Linear, MatMul, Rotary
from tokenmill.graph.tensor import Bytes, Tensor
from tokenmill.runtime import host
from tokenmill.runtime.batch import Move
from tokenmill.runtime.device import Device, Shard
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.sizing import MemoryLimit
from tokenmill.runtime.step import StepLimits


class VulkanFusion:
    def __init__(self, weights: GpuWeights) -> None:
        self._weights = weights

    def packing(self, layer: Linear) -> Hashable:
        return self._weights.formats[layer.weight], self.encoding(layer)

    def encoding(self, layer: Linear) -> Hashable:
        return self._weights.encoding(layer.weight)

    def accepts(self, op: Formula, width: int) -> bool:
        return formula.fits(op.term, bool(op.encoding), width)


class VulkanDevice(Device[Any]):
    pack_rows = 2048

    def __init__(self, shard: Shard, options: RunnerOptions) -> None:
        super().__init__(shard, options)
        self.card = own = card.find(options.device)
        # Even one layer must not keep a slow GPU busy for seconds: see `program.py`.
        self.max_rows = 512 if own.kind == "discrete" else 256
        self.weights = GpuWeights(shard, options, own)
        self.formats, self.fusion = self.weights.formats, VulkanFusion(self.weights)
        adapters = sum(
            4 * a.rows * (a.shape[1] + b.rows) for _, a, b, _ in lora.updates(self.formats)
        )
        self.weight_bytes = self.weights.bytes + adapters * options.replica[1]
        integrated = host.shares_memory_with(own.kind, own.total_bytes)
        self.memory = MemoryLimit(self.weights.memory, self._activation_bytes(), integrated)
        self.name = f"{own.name} on Vulkan"
        units = own.subgroup_size, own.int8_matrices, own.f16_matrices
        self._kernels = f"vulkan {own.name} {own.driver} {units} {_version()}"
        self.layout = f"{self._kernels} {self.cache_type}"

    def _activation_bytes(self) -> int:
        """For logits before and after a soft cap, attention's lanes, a few buffers of the widest
        rows, and a share for the rest."""
        shard = self.shard
        widths = [c.heads * c.shape[-1] for c in shard.caches if isinstance(c, Attention)]
        widths += [2 * matrix.shape[-1] for matrix in shard.matrices]  # gate and up, side by side
        rows = self.pack_rows if shard.is_encoder else self.max_rows
        logits = 0 if shard.is_encoder else shard.vocab_size
        return 4 * rows * (2 * logits + PARTIAL_FLOATS + 5 * max(widths, default=0)) + 2**28

    @cached_property
    def stream(self) -> GpuStream:
        """The card is opened only now, since a device may be made just to be measured."""
        return GpuStream(open_gpu(self.card))

    def matrix_bytes(self, matrix: Tensor) -> int:
        return self.weights.size_of(matrix)

    def cache_bytes(self, layer: Cache) -> int:
        return cache.layer_bytes(layer, self.cache_type)

    def zeros(self, slots: int, slot_bytes: int) -> cache.Slots:
        """They are not cleared: no kernel reads what has not been written."""
        return cache.Slots(self.stream, slots, slot_bytes)

    def load(self, nodes: Sequence[Node]) -> None:
        self.weights.load(self.stream, nodes)
        self.tuner = Tuner(self.stream, self._kernels)
        if self.card.kind != "software":
            matmuls = [node.matrices for node in nodes if isinstance(node.op, MatMul)]
            packed = [self.weights.of(self.stream.gpu, matrices, True) for matrices in matmuls]
            for weights in sorted(packed, key=lambda each: -each.outputs * each.columns):
                self.tuner.tune(weights)

    def executable(self, limits: StepLimits) -> VulkanExecutable:
        shared = self.shard, self.stream, self.weights, self.tuner, self.caches, self.cache_type
        return VulkanExecutable(limits, *shared)

    def read_slot(self, kind: Kind, slot: int) -> Bytes:
        data: Bytes = self.caches.slots[kind][slot]
        return data

    def write_slot(self, kind: Kind, slot: int, data: Bytes) -> None:
        self.caches.slots[kind][slot] = data

    def clear_tokens(self, layer: Attention, page: Bytes, first: int) -> None:
        for part in cache.parts(layer, self.cache_type):
            for view in part.views(page):
                view[:, first:] = 0

    def move_keys(self, moves: Sequence[Move], rotaries: Mapping[Attention, Rotary | None]) -> None:
        spans = {layer: self.caches.spans[layer] for layer in self.caches.attention_layers("page")}
        for move in moves if spans else ():
            cache.move_keys(self.caches.slots["page"], spans, self.cache_type, move, rotaries)

    def copy_slots(self, kind: Kind, copies: Sequence[tuple[int, int]]) -> None:
        self.caches.slots[kind].copy(copies)

    def wait(self) -> None:
        self.stream.wait()

    def close(self) -> None:
        """Memory is freed with the last reference to it."""
        if "stream" in vars(self):
            self.stream.close()
        for name in "weights", "fusion", "caches", "tuner", "stream":
            vars(self).pop(name, None)
        gc.collect()


@cached
def _version() -> str:
    """Changes with anything that could change a bit."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
