"""What a device implements: its weights and cache memory, and a kernel launch for each op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, NamedTuple, TypeVar, assert_never

from tokenmill.graph import ops
from tokenmill.graph.fusion import FusionRules
from tokenmill.graph.graph import Node, Rows
from tokenmill.graph.liveness import BufferPool
from tokenmill.graph.ops import Attention, Cache, Indexer, Kind, Rope, Rotary
from tokenmill.graph.tensor import Bytes, Floats, Tensor
from tokenmill.runtime.batch import Move
from tokenmill.runtime.cache import Array, CacheStorage
from tokenmill.runtime.index_page import IndexPage
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.sizing import MemoryLimit
from tokenmill.runtime.step import Step, StepLimits

Buffer = TypeVar("Buffer")


class Shard(NamedTuple):
    """The part of a network that is placed on one device; mostly all of it."""

    matrices: Sequence[Tensor]
    vocab_matrices: Sequence[Tensor]
    exact_matrices: Sequence[Tensor]
    caches: Sequence[Cache]
    vocab_size: int
    adapters: int
    """How many the whole network has."""
    is_encoder: bool
    experts: Sequence[Tensor] = ()
    """The matrices of which a token needs only the parts that a router chooses."""


class Executable(ABC, Generic[Buffer]):
    """A device's nodes of one graph, lowered to kernel launches over fixed buffers.

    `lower` calls a method for each op, with what it needs of the op, its inputs and its outputs.
    Such a method takes buffers for the outputs and records launches, but runs nothing.
    """

    def __init__(self, limits: StepLimits, allocate: Callable[[int], Buffer]) -> None:
        self.limits, self.buffers = limits, BufferPool(allocate)

    def lower(self, node: Node) -> None:
        values = node.inputs + node.outputs
        match op := node.op:
            case ops.Placeholder() | ops.DeviceCopy():
                self.placeholder(*node.outputs)
            case ops.Embed():
                self.embed(op, *values)
            case ops.EmbedNgrams():
                self.embed_ngrams(op, *values)
            case ops.Columns():
                self.buffers.share(*node.outputs, *node.inputs)
                self.columns(op, *values)
            case ops.Formula():
                self.formula(op, node.inputs, *node.outputs)
            case ops.MatMul():
                x, residual, *_ = *node.inputs, None
                self.matmul(op, x, residual, node.outputs)
            case ops.ChooseExperts():
                self.choose_experts(op, node.inputs[0])
            case ops.CombineExperts():
                self.combine_experts(node.inputs[0], *node.outputs)
            case ops.SplitHeads():
                self.split_heads(*values)
            case ops.JoinHeads():
                self.join_heads(node.inputs, *node.outputs)
            case ops.CacheKeys():
                self.cache_keys(op, *values)
            case ops.Attend():
                self.attend(op, node.inputs[0], node.outputs[0], node.inputs[1:])
            case ops.CacheBlocks():
                self.cache_blocks(op, *values)
            case ops.AttendSparsely():
                self.attend_sparsely(op, *values)
            case ops.AttendAll():
                self.attend_all(op, *values)
            case ops.Convolve():
                self.convolve(op, *values)
            case ops.ApplyDeltaRule():
                self.delta_rule(op, node.inputs, *node.outputs)
            case ops.SelectiveScan():
                self.selective_scan(op, node.inputs, *node.outputs)
            case ops.Unfold():
                self.unfold(*values)
            case ops.TopK():
                self.top_k(*values)
            case _:
                assert_never(op)

    def rotary(self, rope: Rope | None) -> Rotary | None:
        return rope.rotary(self.limits.context) if rope else None

    @abstractmethod
    def cut(self) -> Callable[[], None]:
        """End the program being recorded, start another, and return a call that runs the first."""

    def cut_in_slices(self) -> Callable[[int], Iterator[None]]:
        """As `cut`, for a program of one node. The call takes the node's multiply-adds, and yields
        after each part that it runs. By default there is only one."""
        program = self.cut()

        def run(products: int) -> Iterator[None]:
            program()
            yield

        return run

    def warm_up(self) -> None:
        """Called once, after the last cut."""

    @abstractmethod
    def feed(self, step: Step) -> None:
        """Write the step's rows, pages and positions where the kernels read them."""

    def plan_next(self, step: Step) -> None:
        """Called while a GPU works on this step, to get ahead with the next."""

    @abstractmethod
    def write(self, x: Rows, first: int, values: Floats) -> None:
        """Set some rows of a placeholder."""

    @abstractmethod
    def read(self, x: Rows, first: int, count: int) -> Floats:
        """A copy of some rows, once the programs that were launched have computed them."""

    def peek(self, x: Rows, count: int) -> tuple[memoryview, int]:
        """The bytes of the first rows, and their stride. They are valid until the next launch."""
        return memoryview(self.read(x, 0, count).tobytes()), 4 * x.width

    @abstractmethod
    def placeholder(self, out: Rows) -> None: ...

    @abstractmethod
    def embed(self, op: ops.Embed, out: Rows) -> None: ...

    def embed_ngrams(self, op: ops.EmbedNgrams, out: Rows) -> None:
        raise TypeError("n-grams are looked up on the host: see `Placement.ngrams`")

    @abstractmethod
    def columns(self, op: ops.Columns, x: Rows, out: Rows) -> None: ...

    @abstractmethod
    def formula(self, op: ops.Formula, inputs: Sequence[Rows], out: Rows) -> None: ...

    @abstractmethod
    def matmul(
        self, op: ops.MatMul, x: Rows, residual: Rows | None, outputs: Sequence[Rows]
    ) -> None: ...

    @abstractmethod
    def choose_experts(self, op: ops.ChooseExperts, scores: Rows) -> None: ...

    @abstractmethod
    def combine_experts(self, y: Rows, out: Rows) -> None: ...

    @abstractmethod
    def split_heads(self, x: Rows, out: Rows) -> None: ...

    @abstractmethod
    def join_heads(self, parts: Sequence[Rows], out: Rows) -> None: ...

    @abstractmethod
    def cache_keys(self, op: ops.CacheKeys, k: Rows, v: Rows) -> None: ...

    @abstractmethod
    def attend(self, op: ops.Attend, q: Rows, out: Rows, relative: Sequence[Rows]) -> None:
        """If the op has `profiles`, `relative` is their mixture and the sinks."""

    @abstractmethod
    def cache_blocks(self, op: ops.CacheBlocks, k: Rows) -> None: ...

    @abstractmethod
    def attend_sparsely(self, op: ops.AttendSparsely, q: Rows, index: Rows, out: Rows) -> None: ...

    @abstractmethod
    def attend_all(self, op: ops.AttendAll, q: Rows, k: Rows, v: Rows, out: Rows) -> None: ...

    @abstractmethod
    def convolve(self, op: ops.Convolve, x: Rows, out: Rows) -> None: ...

    @abstractmethod
    def delta_rule(self, op: ops.ApplyDeltaRule, inputs: Sequence[Rows], out: Rows) -> None: ...

    @abstractmethod
    def selective_scan(self, op: ops.SelectiveScan, inputs: Sequence[Rows], out: Rows) -> None: ...

    @abstractmethod
    def unfold(self, x: Rows, out: Rows) -> None: ...

    @abstractmethod
    def top_k(self, logits: Rows, out: Rows) -> None: ...


class Device(ABC, Generic[Array]):
    """Holds a shard's weights and caches. Making one reads no weights: `load` does."""

    name: str
    """For the log."""
    layout: str
    """Devices with equal layouts compute equal bits, and can read each other's cache slots."""
    max_rows: int
    """The most tokens in a decoder's step."""
    pack_rows: int
    """An encoder's inputs run together up to so many rows."""
    formats: Mapping[Tensor, str]
    """The format in which each matrix runs."""
    weight_bytes: int
    pageable_bytes = 0
    """Those of them that may stay on disk until they are needed."""
    memory: MemoryLimit | None = None
    """None if it uses the host's memory."""
    fusion: FusionRules | None = None

    def __init__(self, shard: Shard, options: RunnerOptions, default_cache: str = "f16") -> None:
        self.shard, self.options = shard, options
        self.cache_type = options.cache_type(default_cache)
        self.caches = CacheStorage[Array](shard.caches, self.cache_bytes)

    @abstractmethod
    def matrix_bytes(self, matrix: Tensor) -> int: ...

    @abstractmethod
    def cache_bytes(self, layer: Cache) -> int:
        """What the layer takes of a slot."""

    @abstractmethod
    def zeros(self, slots: int, slot_bytes: int) -> Array: ...

    @abstractmethod
    def load(self, nodes: Sequence[Node]) -> None:
        """Pack the weights for these nodes, which have been fused."""

    @abstractmethod
    def executable(self, limits: StepLimits) -> Executable[Array]: ...

    @abstractmethod
    def read_slot(self, kind: Kind, slot: int) -> Bytes:
        """A copy in the host's memory."""

    @abstractmethod
    def write_slot(self, kind: Kind, slot: int, data: Bytes) -> None: ...

    @abstractmethod
    def clear_tokens(self, layer: Attention, page: Bytes, first: int) -> None:
        """In a copy of the layer's part of a page, zero the tokens from `first` on."""

    @abstractmethod
    def move_keys(self, moves: Sequence[Move], rotaries: Mapping[Attention, Rotary | None]) -> None:
        """Apply each `Move` to the cached keys and values of the layers that have no window."""

    def clear_blocks(self, layer: Indexer, page: Bytes, first: int) -> None:
        """As `clear_tokens`, for an indexer's cache."""
        IndexPage.of(layer).clear(page, first)

    def clear_page(self, kind: Kind, page: Bytes, first: int) -> None:
        """In a copy of a slot, zero the tokens from `first` on in every layer."""
        for layer, span in self.caches.spans.items():
            if layer.kind == kind and isinstance(layer, Attention):
                self.clear_tokens(layer, page[span], first)
            elif layer.kind == kind and isinstance(layer, Indexer):
                self.clear_blocks(layer, page[span], first)

    def copy_slots(self, kind: Kind, copies: Sequence[tuple[int, int]]) -> None:
        slots = self.caches.slots[kind]
        for source, target in copies:
            slots[target] = slots[source]

    def page_experts(self, room: int) -> None:
        """Before `load`: keep no more than `room` of the pageable bytes in memory."""

    def loading(self) -> AbstractContextManager[None]:
        """Surrounds all that allocates the device's memory."""
        return nullcontext()

    def wait(self) -> None:
        """Return when all that was launched is done."""

    def close(self) -> None:
        """Called when the runner has dropped its executables."""
