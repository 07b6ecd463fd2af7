"""Chooses each matmul's tiles by a short timing on the card, and remembers them on disk.

All tiles give the same bits, so the choice changes only the speed. A tile that does not is a
driver's fault, and is never chosen.
"""

import logging
from time import perf_counter

import numpy as np

from tokenmill import storage
from tokenmill.devices.vulkan import packing
from tokenmill.devices.vulkan.card import Card
from tokenmill.devices.vulkan.gpu import Arena
from tokenmill.devices.vulkan.kernels.experts import BLOCK
from tokenmill.devices.vulkan.kernels.formula import encoded_stride
from tokenmill.devices.vulkan.kernels.matmul import Operands, Tile
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.devices.vulkan.kernels.unpack import Packed
from tokenmill.devices.vulkan.program import GpuProgram
from tokenmill.devices.vulkan.stream import GpuStream
from tokenmill.errors import DeviceError

log = logging.getLogger(__name__)

SIZES = {1: range(1, 2), 4: range(2, 9), BLOCK: range(9, 65), 256: range(65, 2**31)}
"""The numbers of tokens at which tiles are timed, and the steps that each choice serves."""
_VERSION, _TIMED_OUTPUTS, _REPEATS, _ROUNDS = 1, 8192, 4, 3


def candidates(card: Card, format: str, tokens: int) -> list[Tile]:
    """The first is taken where nothing is timed."""
    if tokens == 1:
        return [Tile(1, 8, 64), Tile(1, 16, 64), Tile(1, 16, 128), Tile(1, 64, 128)]
    if tokens < BLOCK:
        return [Tile(4, 8, 64), Tile(4, 16, 64), Tile(4, 32, 128)]
    sizes = [(BLOCK, 32, 128), (BLOCK, 64, 128)]
    sizes += [(64, 64, 128), (64, 128, 256)] if tokens > BLOCK else []
    tiled, shape = [Tile(*size) for size in sizes], card.int8_matrices
    if not shape or packing.multiplies_floats(format):
        return tiled
    each = shape.rows * shape.columns // card.subgroup_size  # A subgroup needs a matrix at least.
    return [Tile(m, n, t, True) for m, n, t in sizes if m * n >= t * each] + tiled


class Tuner:
    def __init__(self, stream: GpuStream, layout: str) -> None:
        """`layout` names the card, its driver and the kernels' code."""
        self._stream, self._card, self._layout = stream, stream.gpu.card, layout
        self._chosen: dict[str, dict[int, int]] = {}

    def tile(self, format: str, tokens: int) -> Tile:
        return candidates(self._card, format, tokens)[self._chosen.get(format, {}).get(tokens, 0)]

    def tune(self, weights: Packed) -> None:
        """Times the tiles for a format on this matrix, unless that was done before."""
        if weights.format not in self._chosen:
            path = storage.cache_path("tiles", _VERSION, self._layout, weights.format)
            best = storage.read_or_build(
                path, lambda: bytes(self._fastest(weights, n) for n in SIZES)
            )
            self._chosen[weights.format] = dict(zip(SIZES, best, strict=True))

    def _fastest(self, weights: Packed, tokens: int) -> int:
        stream, arena, rng = self._stream, Arena(self._stream.gpu), np.random.default_rng(0)
        floats = packing.multiplies_floats(weights.format)
        width = min(weights.outputs, _TIMED_OUTPUTS)
        # Read as bytes and their scales, these floats are a valid input too.
        stride = encoded_stride("floats" if floats else "bytes", weights.columns)
        x = rng.random((tokens, stride), np.float32)
        count = RowCount(stream.constant(arena, np.array([tokens], np.int32)))
        inputs = stream.constant(arena, x if floats else x.view(np.int32))

        def run(tile: Tile, repeats: int, rounds: int) -> tuple[bytes, float]:
            out = stream.constant(arena, np.zeros((tokens, width), np.float32))
            program = GpuProgram(stream)
            grid = -(-width // tile.outputs), -(-tokens // tile.tokens)
            for _ in range(repeats):
                program.add(
                    lambda: grid, tile.kernel, tile, Operands(count, inputs, weights, out, width)
                )
            seconds = []
            for _ in range(rounds):
                started = perf_counter()
                program.run()
                stream.wait()
                seconds.append(perf_counter() - started)
            return stream.download(out, 4 * tokens * width).tobytes(), min(seconds)

        expected, _ = run(candidates(self._card, weights.format, 1)[0], 1, 1)
        valid = []
        for index, tile in enumerate(candidates(self._card, weights.format, tokens)):
            bits, seconds = run(tile, _REPEATS, _ROUNDS)
            if bits == expected:
                valid.append((seconds, index))
            else:
                log.warning("%s gets %s wrong for %s.", self._card.name, tile, weights.format)
        if not valid:
            raise DeviceError(f"{self._card.name} multiplies {weights.format} wrongly")
        return min(valid)[1]
