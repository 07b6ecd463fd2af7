"""The CPU as a device: kernels generated for its instruction set, over packed weights."""

from collections.abc import Hashable, Mapping, Sequence

from tokenmill.devices.cpu import isa, jit, memory
from tokenmill.devices.cpu.executable import CpuExecutable
from tokenmill.devices.cpu.kernels import recurrent
from tokenmill.devices.cpu.kernels.formula import SPANNED, span_of
from tokenmill.devices.cpu.kernels.pages import Heads
from tokenmill.devices.cpu.moves import KeyMover
from tokenmill.devices.cpu.pool import pool_for
from tokenmill.devices.cpu.program import Launcher
from tokenmill.devices.cpu.weights import PackedWeights
from tokenmill.graph.graph import Node
from tokenmill.graph.ops import Attention, Cache, Formula, Indexer, Kind, Linear, Rotary
from tokenmill.graph.tensor import Bytes, Tensor
from tokenmill.runtime.batch import Move
from tokenmill.runtime.device import Device, Shard
from tokenmill.runtime.index_page import IndexPage
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.step import StepLimits


class CpuFusion:
    def __init__(self, weights: PackedWeights) -> None:
        self._weights = weights

    def packing(self, layer: Linear) -> Hashable:
        return self._weights.formats[layer.weight], self.encoding(layer), layer.bias is None

    def encoding(self, layer: Linear) -> Hashable:
        return self._weights.input_format(layer.weight)

    def accepts(self, formula: Formula, width: int) -> bool:
        """The kernel walks a row in spans of one length, and reads a norm's operand twice."""
        terms = list(formula.term.walk())
        from_memory = [t for t in terms if t.operation in (*SPANNED, "pick", "repeat", "gather")]
        spans = {span_of(term) for term in from_memory} - {0}
        stored = all(term.terms[0].operation == "input" for term in from_memory)
        return stored and len(spans) <= 1


class CpuDevice(Device[Bytes]):
    max_rows = 256
    pack_rows = 512  # enough to share the weights, and few enough for the processor's caches

    def __init__(self, shard: Shard, options: RunnerOptions) -> None:
        self.launcher = launcher = Launcher(isa.choose(), *pool_for(options))
        super().__init__(shard, options, "q16" if launcher.isa.has_pairs else "f16")
        self.weights = PackedWeights(shard, options, launcher.isa)
        self.formats, self.weight_bytes = self.weights.formats, self.weights.bytes
        if options.fingerprint:  # Without one, there is no copy on disk to read them from.
            self.pageable_bytes = sum(map(self.matrix_bytes, shard.experts))
        self.fusion = CpuFusion(self.weights)
        self.name = f"{launcher.isa.name}, {launcher.threads} threads"
        self.layout = f"cpu {launcher.isa.name} {self.cache_type} {jit.version()}"
        self._mover: KeyMover | None = None
        has_experts = any(len(matrix.shape) == 3 for matrix in shard.matrices)
        if has_experts:
            # An expert gets few of a step's rows, and with too few, reading it takes the longest.
            self.max_rows *= 2

    def matrix_bytes(self, matrix: Tensor) -> int:
        return self.weights.size_of(matrix)

    def cache_bytes(self, layer: Cache) -> int:
        if isinstance(layer, Attention):
            return layer.kv_heads * Heads.of(layer, self.cache_type).head_bytes
        if isinstance(layer, Indexer):
            return IndexPage.of(layer).bytes
        return recurrent.state_bytes(layer)

    def zeros(self, slots: int, slot_bytes: int) -> Bytes:
        return memory.allocate(slots * slot_bytes, huge=True).reshape(slots, slot_bytes)

    def page_experts(self, room: int) -> None:
        self.weights.page_experts(room)
        self.weight_bytes -= self.pageable_bytes - room

    def load(self, nodes: Sequence[Node]) -> None:
        self.weights.load(nodes)

    def executable(self, limits: StepLimits) -> CpuExecutable:
        return CpuExecutable(limits, self.launcher, self.weights, self.caches, self.cache_type)

    def read_slot(self, kind: Kind, slot: int) -> Bytes:
        data: Bytes = self.caches.slots[kind][slot].copy()
        return data

    def write_slot(self, kind: Kind, slot: int, data: Bytes) -> None:
        self.caches.slots[kind][slot] = data

    def clear_tokens(self, layer: Attention, page: Bytes, first: int) -> None:
        Heads.of(layer, self.cache_type).clear(page, first)

    def move_keys(self, moves: Sequence[Move], rotaries: Mapping[Attention, Rotary | None]) -> None:
        if self._mover is None:  # compiled when first needed, as most runs never move a key
            self._mover = KeyMover(self.launcher, self.caches, self.cache_type, rotaries)
        self._mover.run(moves)
