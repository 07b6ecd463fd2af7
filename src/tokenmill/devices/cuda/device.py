"""An NVIDIA or AMD card as a device: Triton's kernels, over torch's memory and streams."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch
import triton

from tokenmill.devices.cuda import cache, card, lora
from tokenmill.devices.cuda.chains import chain_of
from tokenmill.devices.cuda.executable import CudaExecutable
from tokenmill.devices.cuda.program import CardStream
from tokenmill.devices.cuda.step import MOST_LANES
from tokenmill.devices.cuda.weights import CardWeights
from tokenmill.errors import DeviceError
from tokenmill.graph.graph import Node
from tokenmill.graph.ops import Attention, Cache, Formula, Kind, Linear, Rotary
from tokenmill.graph.tensor import Bytes, Tensor
from tokenmill.runtime.batch import Move
from tokenmill.runtime.device import Device, Shard
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.sizing import MemoryLimit
from tokenmill.runtime.step import StepLimits


class CudaFusion:
    def __init__(self, weights: CardWeights) -> None:
        self._weights = weights

    def packing(self, layer: Linear) -> Hashable:
        return self._weights.coding(layer.weight)

    def encoding(self, layer: Linear) -> Hashable:
        return self._weights.coding(layer.weight).inputs

    def accepts(self, formula: Formula, width: int) -> bool:
        return chain_of(formula.term) is not None


class CudaDevice(Device[torch.Tensor]):
    max_rows = 512
    pack_rows = 4096

    def __init__(self, shard: Shard, options: RunnerOptions) -> None:
        super().__init__(shard, options)
        self.card = card.find(options.device)
        # Other threads read and write slots, and should not wait for a step to end.
        self._stream, self._transfers = CardStream(self.card), CardStream(self.card)
        self.weights = CardWeights(shard, options, self.card)
        self.formats, self.fusion = self.weights.formats, CudaFusion(self.weights)
        adapters = lora.size_of(shard.matrices, options.weights == "f32")
        self.weight_bytes = self.weights.bytes + adapters * options.replica[1]
        self.memory = MemoryLimit(self.weights.memory)
        if not shard.is_encoder:
            integrated = card.is_integrated(self.card)
            self.memory = MemoryLimit(self.weights.memory, self._activation_bytes(), integrated)
        self.name = card.name_of(self.card)
        self.layout = f"cuda {self.name} {self.cache_type} {_version()}"

    def matrix_bytes(self, matrix: Tensor) -> int:
        return self.weights.size_of(matrix)

    def cache_bytes(self, layer: Cache) -> int:
        return cache.layer_bytes(layer, self.cache_type)

    def zeros(self, slots: int, slot_bytes: int) -> torch.Tensor:
        return torch.zeros(slots, slot_bytes, dtype=torch.uint8, device=self.card)

    def load(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.matrices:
                self.weights.place(node.matrices)

    def executable(self, limits: StepLimits) -> CudaExecutable:
        cache_type = self.cache_type
        return CudaExecutable(
            limits, self.shard, self._stream, self.weights, self.caches, cache_type
        )

    def read_slot(self, kind: Kind, slot: int) -> Bytes:
        with self._transfers.current():
            return self.caches.slots[kind][slot].to("cpu", copy=True).numpy()

    def write_slot(self, kind: Kind, slot: int, data: Bytes) -> None:
        with self._transfers.current():
            self.caches.slots[kind][slot] = torch.from_numpy(data.copy())
        self._transfers.wait()

    def clear_tokens(self, layer: Attention, page: Bytes, first: int) -> None:
        for view in cache.views(layer, self.cache_type, torch.from_numpy(page)[None]):
            view[..., first:, :] = 0

    def move_keys(self, moves: Sequence[Move], rotaries: Mapping[Attention, Rotary | None]) -> None:
        with self._stream.current():
            cache.move_keys(self.caches, self.cache_type, moves, rotaries)

    def copy_slots(self, kind: Kind, copies: Sequence[tuple[int, int]]) -> None:
        with self._stream.current():
            super().copy_slots(kind, copies)

    def loading(self) -> AbstractContextManager[None]:
        return self._stream.loading()

    def wait(self) -> None:
        self._stream.wait()

    def close(self) -> None:
        del self.weights, self.fusion, self.caches
        with suppress(DeviceError), card.reporting_failures():  # A lost card gives nothing back.
            card.release()

    def _activation_bytes(self) -> int:
        """For a step's logits, attention's lanes, and a share for the rest."""
        queries = {c.heads * c.value_size for c in self.shard.caches if isinstance(c, Attention)}
        return 4 * self.max_rows * (2 * self.shard.vocab_size + MOST_LANES * sum(queries)) + 2**29


def _version() -> str:
    """Changes with anything that could change a bit."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join([triton.__version__.encode(), *sources])).hexdigest()
