"""Expands a chunk's codebook indices, or ternary digits, to a byte for each weight.

That takes too many registers to be done within a matmul's tile. The bytes go to scratch memory, as
[step][row of the strip], and stay in the L1 cache while the tiles read them.
"""

from collections.abc import Callable

import numpy as np

from tokenmill.devices.cpu.ir import I8, I16, Value, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.panels import CHUNK, block_bytes, high_bits, strip_group_bytes
from tokenmill.graph.formats import Codebook, Format

Ahead = Callable[[Value, int], list[Value]]
"""The lines to prefetch while so many bytes at an address are read."""


def expand(k: Kernel, format: Format, chunk: Value, out: Value, ahead: Ahead) -> None:
    if format.codebook:
        _expand_indices(k, format, format.codebook, chunk, out, ahead)
    else:
        _expand_digits(k, chunk + format.scale_bytes * k.isa.strip, out, ahead)


def values_of(k: Kernel, format: Format, codes: Value) -> Value:
    """table[code] for each byte."""
    return k.isa.lookup((*format.table, *[0] * 16)[:16], codes)


def _expand_digits(k: Kernel, fractions: Value, out: Value, ahead: Ahead) -> None:
    """A fraction's first digit is the third that it lies in, and tripling it drops that digit.

    The last word's spare digit is written too, as a step past the chunk's end.
    """
    word_bytes, panel_bytes = 4 * k.isa.strip, 4 * k.isa.lanes
    for word in k.range(0, -(-CHUNK // 20)):
        for line in ahead(fractions + word * word_bytes, word_bytes):
            k.prefetch(line)
        for panel in range(0, word_bytes, panel_bytes):
            # Less 128, for signed comparisons. Tripling keeps that difference, modulo 256.
            x = k.load(vector(I8, panel_bytes), fractions + word * word_bytes + panel) ^ -128
            for digit in range(5):
                code = (x > 85 - 128).to(I8, signed=False) - (x > 170 - 128).to(I8)
                k.store(out + word * (5 * word_bytes) + (digit * word_bytes + panel), code)
                x = k.isa.pin(x + x) + x  # left free, LLVM would multiply in 16 bits


def _expand_indices(
    k: Kernel, format: Format, book: Codebook, chunk: Value, out: Value, ahead: Ahead
) -> None:
    """Works on pairs of indices, which are the two halves of each lane."""
    isa, halves = k.isa, vector(I16, 2 * k.isa.lanes)
    word_bytes, pairs, steps = 4 * isa.strip, 16 // book.width, book.width // 4
    high, sign_bit, entries = high_bits(book), format.bits - 1, _entries(book)
    group_words = pairs // 2 + (not book.shared_sign)
    lows = chunk + (block_bytes(format) * isa.strip - 8 * group_words * word_bytes)
    highs = lows + -(8 * pairs * high // 16 * word_bytes)
    share = strip_group_bytes(format.name, isa.strip)

    for group in k.range(0, 8):
        for line in ahead(chunk + group * share, share):
            k.prefetch(line)
        for panel in k.range(0, word_bytes, 4 * isa.lanes):
            own = lows + (group * (group_words * word_bytes) + panel)
            target = out + (group * (8 * word_bytes) + panel)
            if high:
                bit = group * (pairs * high)
                tops = k.load(halves, highs + (bit // 16 * word_bytes + panel)) >> (bit % 16).to(
                    I16
                )
            for pair in range(pairs):
                low = k.load(halves, own + pair // 2 * word_bytes)
                indices = low >> 8 if pair % 2 else low & 255
                if high:
                    indices |= tops << 8 - pair * high & ~255
                found = isa.lookup_words(entries, indices)
                for half in range(2):
                    levels = _side_by_side(found, found >> 4, half)
                    for part in range(steps):
                        step = (2 * pair + half) * steps + part
                        if book.shared_sign:
                            shared = (indices >> book.index_bits & 1) * (0x0101 << sign_bit)
                            signs = _side_by_side(shared, shared, half)
                        else:
                            plane = k.load(halves, own + pairs // 2 * word_bytes)
                            signs = _moved(plane, step, sign_bit) & 0x0101 << sign_bit
                        codes = levels >> 2 * part & 0x0101 * ((1 << sign_bit) - 1) | signs
                        k.store(target + step * word_bytes, values_of(k, format, codes.view(I8)))


def _entries(book: Codebook) -> list[int]:
    """Each in 16 bits, such that it and itself shifted by four make a lane with a level at the
    bottom of each byte. Eight levels take two bits each, and the second step's lie above."""
    shifts = [0, 8, 4, 12, 2, 10, 6, 14][: book.width]
    words = (book.levels().astype(np.int32) << shifts).sum(1).astype(np.int16)
    return list(map(int, words))


def _side_by_side(a: Value, b: Value, half: int) -> Value:
    """In each lane, one of its halves from `a`, and then the same half from `b`."""
    return a.pick((lane + half + other for lane in range(0, len(a), 2) for other in (0, len(a))), b)


def _moved(x: Value, source: int, target: int) -> Value:
    return x >> source - target if source >= target else x << target - source
