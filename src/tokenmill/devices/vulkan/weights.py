"""A model's matrices on a card. They go there from the file in pieces, with no other copy."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from weakref import WeakValueDictionary

from tokenmill.devices.vulkan import packing
from tokenmill.devices.vulkan.card import Card, free_bytes
from tokenmill.devices.vulkan.gpu import Arena, Gpu
from tokenmill.devices.vulkan.kernels.formula import Encoding
from tokenmill.devices.vulkan.kernels.unpack import Packed
from tokenmill.devices.vulkan.packing import STRIP
from tokenmill.devices.vulkan.stream import GpuStream
from tokenmill.graph import mixing
from tokenmill.graph.graph import Node
from tokenmill.graph.ops import MatMul
from tokenmill.graph.tensor import Tensor
from tokenmill.runtime import host
from tokenmill.runtime.device import Shard
from tokenmill.runtime.options import RunnerOptions

_PIECE = 2**22
"""Weights that a thread packs at a time, which bounds the host's memory."""


class _SharedMatrices:
    """The packed matrices that a model's replicas on one card share."""

    def __init__(self, card: Card) -> None:
        self.packed: dict[tuple[Gpu, bool, tuple[Tensor, ...]], Packed] = {}
        self.memory = free_bytes(card)


_stores: WeakValueDictionary[object, _SharedMatrices] = WeakValueDictionary()


def padded(outputs: int) -> int:
    return outputs + -outputs % STRIP


class GpuWeights:
    def __init__(self, shard: Shard, options: RunnerOptions, card: Card) -> None:
        self._options, self._is_encoder = options, shard.is_encoder
        self._threads = options.threads or min(host.usable_cores(), 8)
        self.formats = options.formats(shard)
        self.bytes = sum(map(self.size_of, self.formats))
        self._store = _stores.setdefault((card, *self.formats.items()), _SharedMatrices(card))
        self.memory = self._store.memory
        """What was free on the card before the first replica came."""

    def size_of(self, matrix: Tensor) -> int:
        *stack, rows, columns = matrix.shape
        return math.prod(stack) * padded(rows) * packing.row_bytes(self.formats[matrix], columns)

    def encoding(self, matrix: Tensor) -> Encoding:
        """The form in which a linear layer reads its input."""
        if packing.multiplies_floats(format := self.formats[matrix]):
            return "floats"
        return "mixed bytes" if self._is_encoder and mixing.mixes(matrix, format) else "bytes"

    def load(self, stream: GpuStream, nodes: Sequence[Node]) -> None:
        arena, done = Arena(stream.gpu), 0
        with ThreadPoolExecutor(self._threads) as pool:
            for node in filter(lambda node: node.matrices, nodes):
                key = self._key(stream.gpu, node.matrices, isinstance(node.op, MatMul))
                if key not in self._store.packed:
                    self._store.packed[key] = self._pack(stream, arena, *key[1:], pool)
                    done += sum(map(self.size_of, node.matrices))
                    if self._options.progress:
                        self._options.progress(min(done, self.bytes), self.bytes)

    def of(self, gpu: Gpu, matrices: Sequence[Tensor], is_linear: bool) -> Packed:
        return self._store.packed[self._key(gpu, matrices, is_linear)]

    def _key(
        self, gpu: Gpu, matrices: Sequence[Tensor], is_linear: bool
    ) -> tuple[Gpu, bool, tuple[Tensor, ...]]:
        return gpu, is_linear and self.encoding(matrices[0]) == "mixed bytes", tuple(matrices)

    def _pack(
        self,
        stream: GpuStream,
        arena: Arena,
        mixes: bool,
        matrices: Sequence[Tensor],
        pool: ThreadPoolExecutor,
    ) -> Packed:
        """Lays the matrices end to end, expert by expert."""
        (*stack, _, columns), format = matrices[0].shape, self.formats[matrices[0]]
        outputs = sum(padded(matrix.shape[-2]) for matrix in matrices)
        sizes = [4 * plane.words * plane.cells(columns) for plane in packing.planes(format)]
        planes = [arena.take(math.prod(stack) * outputs * size).holding(int) for size in sizes]
        step, pieces, done = padded(_PIECE // columns + 1), [], 0
        for expert, matrix in product(range(math.prod(stack)), matrices):
            first, end = expert * matrix.shape[-2], (expert + 1) * matrix.shape[-2]
            source = mixing.mixed_weight(matrix) if mixes else matrix
            pieces += [(source, format, at, min(at + step, end)) for at in range(first, end, step)]
        for first in range(0, len(pieces), self._threads):
            for parts in pool.map(
                lambda p: packing.pack(*p), pieces[first : first + self._threads]
            ):
                for plane, size, part in zip(planes, sizes, parts, strict=True):
                    stream.upload(plane.after(done * size), part)
                done += STRIP * len(parts[0])
        table = packing.table(format)
        lookup = None if table is None else stream.constant(arena, table)
        return Packed(format, columns, outputs, tuple(planes), lookup)
