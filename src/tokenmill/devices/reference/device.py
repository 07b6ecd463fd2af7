"""Holds weights and caches as plain arrays of floats."""

import math
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from tokenmill.devices.reference.arithmetic import as_cached, rotated
from tokenmill.devices.reference.executable import FloatMatrix, ReferenceExecutable, cache_view
from tokenmill.graph import mixing
from tokenmill.graph.formats import FORMATS
from tokenmill.graph.graph import Node
from tokenmill.graph.ops import Attention, Cache, Indexer, Kind, Rotary
from tokenmill.graph.tensor import FLOAT_FORMATS, Bytes, Floats, Tensor
from tokenmill.runtime.batch import PAGE_TOKENS, Move
from tokenmill.runtime.device import Device, Shard
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.step import StepLimits


class ReferenceDevice(Device[Bytes]):
    name = "NumPy reference"
    max_rows = pack_rows = 256

    def __init__(self, shard: Shard, options: RunnerOptions) -> None:
        super().__init__(shard, options)
        self.layout = f"reference {self.cache_type}"
        self.formats = options.formats(shard)
        self.weight_bytes = sum(map(self.matrix_bytes, shard.matrices))
        self._matrices: dict[Tensor, FloatMatrix] = {}
        if not shard.matrices:  # It only looks up n-grams for another device, which sizes a step.
            self.name, self.max_rows = "n-grams from the file", sys.maxsize

    def matrix_bytes(self, matrix: Tensor) -> int:
        return 4 * math.prod(matrix.shape)

    def cache_bytes(self, layer: Cache) -> int:
        return 4 * math.prod(layer.shape) * (1 if layer.kind == "state" else PAGE_TOKENS)

    def zeros(self, slots: int, slot_bytes: int) -> Bytes:
        return np.zeros((slots, slot_bytes), np.uint8)

    def load(self, nodes: Sequence[Node]) -> None:
        for matrix, format in self.formats.items():
            mixed = None
            if self.shard.is_encoder and mixing.mixes(matrix, format):
                mixed = _rounded(mixing.mixed_weight(matrix), format)
            block = 0 if format in FLOAT_FORMATS else FORMATS[format].input_block
            self._matrices[matrix] = FloatMatrix(_rounded(matrix, format), block, mixed)

    def executable(self, limits: StepLimits) -> ReferenceExecutable:
        return ReferenceExecutable(limits, self._matrices, self.caches, self.cache_type)

    def read_slot(self, kind: Kind, slot: int) -> Bytes:
        data: Bytes = self.caches.slots[kind][slot].copy()
        return data

    def write_slot(self, kind: Kind, slot: int, data: Bytes) -> None:
        self.caches.slots[kind][slot] = data

    def clear_tokens(self, layer: Attention | Indexer, page: Bytes, first: int) -> None:
        page.reshape(PAGE_TOKENS, -1)[first:] = 0

    clear_blocks = clear_tokens

    def move_keys(self, moves: Sequence[Move], rotaries: Mapping[Attention, Rotary | None]) -> None:
        for layer in self.caches.attention_layers("page"):
            pages, rotary = cache_view(self.caches, layer), rotaries.get(layer)
            for move in moves:
                for (source, target), turn in zip(move.places(), move.turns, strict=True):
                    pair = pages[divmod(source, PAGE_TOKENS)].copy()
                    if rotary and turn:
                        keys = rotated(pair[0], rotary.turns([turn]))
                        pair[0] = as_cached(keys, self.cache_type, layer.latent)
                    pages[divmod(target, PAGE_TOKENS)] = pair


def _rounded(matrix: Tensor, format: str) -> Floats:
    return matrix.converted(format).floats()[:, : matrix.shape[-1]].reshape(matrix.shape)
