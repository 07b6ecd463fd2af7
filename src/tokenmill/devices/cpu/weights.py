"""A model's packed matrices: one block of memory, packed once and then mapped from the disk."""

import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from weakref import WeakValueDictionary

import numpy as np

from tokenmill import storage
from tokenmill.devices.cpu import memory, numa, packed_file, panels
from tokenmill.devices.cpu.isa import Isa
from tokenmill.devices.cpu.kernels.prepare import InputFormat
from tokenmill.devices.cpu.lora import AdapterWeights
from tokenmill.devices.cpu.packed_file import NoCopyError, PackedFile
from tokenmill.devices.cpu.paging import ExpertPager
from tokenmill.devices.cpu.pieces import Pieces
from tokenmill.errors import ModelError
from tokenmill.graph import mixing
from tokenmill.graph.graph import Node
from tokenmill.graph.ops import ChooseExperts, MatMul
from tokenmill.graph.tensor import Bytes, Tensor
from tokenmill.runtime.device import Shard
from tokenmill.runtime.host import Core
from tokenmill.runtime.options import RunnerOptions

log = logging.getLogger(__name__)

Block = Bytes | ExpertPager
_shared: WeakValueDictionary[Hashable, Block] = WeakValueDictionary()
"""The blocks in use, so that the replicas of a network have one between them."""


class PackedWeights:
    def __init__(self, shard: Shard, options: RunnerOptions, isa: Isa) -> None:
        self._options, self._isa, self._strip = options, isa, isa.strip
        self.is_encoder = shard.is_encoder
        self.formats = options.formats(shard)
        self.adapters = AdapterWeights(self.formats, shard.adapters, isa)
        self.bytes = sum(map(self.size_of, self.formats)) + self.adapters.bytes
        self._mixed = {
            matrix: mixing.mixed_weight(matrix)
            for matrix, format in self.formats.items()
            if shard.is_encoder and mixing.mixes(matrix, format)
        }
        """What an encoder's matmul uses in place of a matrix that is quantized on loading."""
        self.formats |= {mixed: self.formats[matrix] for matrix, mixed in self._mixed.items()}
        self._offsets: dict[tuple[Tensor, ...], int] = {}
        """Where each group of matrices starts. A group lies end to end, expert by expert."""
        self._size = self._expert_room = 0
        self.pager: ExpertPager | None = None

    def page_experts(self, room: int) -> None:
        """Has `load` leave the experts on disk, but for the most used in `room` bytes."""
        self._expert_room = room

    def size_of(self, matrix: Tensor) -> int:
        *stack, rows, columns = matrix.shape
        row_bytes = panels.row_bytes(self.formats[matrix], columns)
        return math.prod(stack) * panels.round_up(rows, self._strip) * row_bytes

    def input_format(self, matrix: Tensor) -> InputFormat:
        """How a matmul with it takes its activations. The number of rows is left at 0."""
        return InputFormat.of(self.formats[matrix], self._isa, 0, matrix in self._mixed)

    def load(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            key = self._for_matmul(node.matrices) if isinstance(node.op, MatMul) else node.matrices
            if key and key not in self._offsets:
                self._offsets[key] = self._size
                self._size += panels.round_up(sum(map(self.size_of, key)), 64)
        cores = numa.thread_cores(self._options)
        groups = tuple(node.matrices for node in nodes if node.matrices)
        later = self._expert_matmuls(nodes) if self._expert_room else {}
        identity = groups, tuple(self.formats.values()), self._strip, *cores, bool(later)
        if (block := _shared.get(identity)) is None:
            block = _shared[identity] = self._pack(later, cores)
        if isinstance(block, ExpertPager):
            self.pager, block = block, block.block
        self.block = block

    def table(self, table: Tensor) -> Bytes:
        return self.block[self._offsets[(table,)] :]

    def matrix(self, matrices: tuple[Tensor, ...]) -> Bytes:
        """The weights of one matmul."""
        return self.block[self.offset(matrices) :]

    def offset(self, matrices: tuple[Tensor, ...]) -> int:
        return self._offsets[self._for_matmul(matrices)]

    def _for_matmul(self, matrices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(self._mixed.get(matrix, matrix) for matrix in matrices)

    def _pack(self, later: Mapping[int, Sequence[int]], cores: Sequence[Core]) -> Block:
        groups = {
            offset: [matrix.converted(self.formats[matrix]) for matrix in key]
            for key, offset in self._offsets.items()
        }
        pieces = Pieces(groups, self._size, self._strip)
        try:
            file = self._open(pieces, [offset for offset in groups if offset not in later])
            if later:
                return ExpertPager(file, later, self._expert_room)
            block = file.block
        except NoCopyError as error:
            advice = "Free some space, or set TOKENMILL_CACHE to a folder on another disk"
            if later:
                raise ModelError(
                    f"the model is larger than memory, so it runs from disk, and {error}. {advice}"
                ) from None
            if self._options.fingerprint:
                log.warning("Every start packs the weights anew, since %s. %s.", error, advice)
            block = memory.allocate(self._size, huge=True)
            for offset, piece in pieces.pack_all(self._options.progress):
                block[offset : offset + len(piece)] = piece
        if cores:
            block = numa.placed(block, numa.readers(list(groups), len(block), cores))
        return block

    def _open(self, pieces: Pieces, resident: Sequence[int]) -> PackedFile:
        """The cache's copy, in which the groups at the offsets `resident` are verified."""
        if not (fingerprint := self._options.fingerprint):
            raise NoCopyError("the weights have no fingerprint")
        layout = [[(m.name, m.shape, self.formats[m]) for m in key] for key in self._offsets]
        version = panels.VERSION, packed_file.VERSION
        path = storage.cache_path("weights", version, fingerprint(), self._strip, layout)
        checked = [pieces.numbers(offset).ravel() for offset in resident]
        return PackedFile(path, pieces, np.hstack([np.zeros(0, int), *checked]), self._options)

    def _expert_matmuls(self, nodes: Sequence[Node]) -> dict[int, list[int]]:
        """The offset of each, with the offsets of those that follow it under the same router."""
        by_router: list[list[int]] = []
        for node in nodes:
            if isinstance(node.op, ChooseExperts):
                by_router.append([])
            elif node.is_expert_matmul:
                by_router[-1].append(self.offset(node.matrices))
        return {offset: own[i + 1 :] for own in by_router for i, offset in enumerate(own)}
