"""Reads one chunk of a packed matrix back into floats: the inverse of `coding`."""

import triton
import triton.language as tl

STRIP, CHUNK = tl.constexpr(128), tl.constexpr(64)
"""Each part of a matrix lies as [strip of outputs][chunk of inputs][output][field]. Where an
output's fields in a chunk take less than a word, a word serves several chunks."""
# The places in `CODING`, which `coding.Constants` explains.
BITS, ENTRY, GROUP, OFFSET, BLOCK, SCALE_BITS = map(tl.constexpr, range(6))
SUBSCALE_BITS, SUBSCALE_STEP, SUBSCALE_OFFSET = map(tl.constexpr, range(6, 9))
# The places in `packed`, behind the three planes of the codes.
SIGNS, SCALES, MINIMUMS, SUBSCALES, SUBMINIMUMS, ROW_SCALES, TABLE = map(tl.constexpr, range(3, 10))


@triton.jit
def weights(
    packed: tl.tuple,
    output: tl.tensor,
    chunk: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One chunk of some outputs, but for their rows' scales: value * scale + minimum."""
    if packed[SCALES] is None:
        w = tl.load(_cells(packed[0], output, chunk, INPUTS, CHUNK, CHUNK))
    else:
        w = _values(packed, output, chunk, INPUTS, CODING)
        group: tl.constexpr = min(CODING[GROUP], CHUNK)
        w = tl.reshape(w.to(DTYPE), (output.shape[0], CHUNK // group, group))
        w *= _factors(packed[SCALES], packed[SUBSCALES], output, chunk, INPUTS, CODING).to(DTYPE)
        if packed[MINIMUMS] is not None:
            low = _factors(packed[MINIMUMS], packed[SUBMINIMUMS], output, chunk, INPUTS, CODING)
            w += low.to(DTYPE)
        w = tl.reshape(w, (output.shape[0], CHUNK))
    return w.to(DTYPE)


@triton.jit
def _values(
    packed: tl.tuple,
    output: tl.tensor,
    chunk: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
) -> tl.tensor:
    """As halves: code - offset, or table[code], where an entry may hold several weights."""
    bits: tl.constexpr = CODING[BITS]
    width: tl.constexpr = CODING[ENTRY]
    codes = _plane(packed[0], output, chunk, INPUTS, width, bits, 0)
    if packed[1] is not None:
        codes |= _plane(packed[1], output, chunk, INPUTS, width, bits, 1)
    if packed[2] is not None:
        codes |= _plane(packed[2], output, chunk, INPUTS, width, bits, 2)
    if packed[TABLE] is None:
        # These are the bits of the half 1024 + code. A card's own conversion is far slower.
        w = (codes | 0x6400).to(tl.float16, bitcast=True) - (1024.0 + CODING[OFFSET])
    elif width == 1:
        w = tl.load(packed[TABLE] + codes.to(tl.int32))
    else:
        entries = packed[TABLE] + codes.to(tl.int32)[:, :, None] * width
        w = tl.load(entries + tl.arange(0, width)[None, None, :])
        w = tl.reshape(w, (output.shape[0], CHUNK))
    if packed[SIGNS] is not None:
        signs = _fields(packed[SIGNS], output, chunk, INPUTS, 1, 1)
        w = (w.to(tl.uint16, bitcast=True) ^ signs << 15).to(tl.float16, bitcast=True)
    return w


@triton.jit
def _plane(
    plane: tl.tensor,
    output: tl.tensor,
    chunk: tl.tensor,
    INPUTS: tl.constexpr,
    EVERY: tl.constexpr,
    CODE_BITS: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Some bits of each code, in their place. The planes have 8, 4, 2 or 1 bits, widest first."""
    low: tl.constexpr = _lowest_bit(CODE_BITS, INDEX)
    bits: tl.constexpr = _lowest_bit(CODE_BITS, INDEX + 1) - low
    if bits == 8:
        x = tl.load(
            _cells(
                plane.to(tl.pointer_type(tl.uint8)), output, chunk, INPUTS, CHUNK, CHUNK // EVERY
            )
        )
    elif bits == 4 and EVERY == 1:
        x = tl.load(
            _cells(plane.to(tl.pointer_type(tl.uint8)), output, chunk, INPUTS, CHUNK, CHUNK // 2)
        )
        x = tl.interleave(x & 15, x >> 4)
    else:
        x = _fields(plane, output, chunk, INPUTS, EVERY, bits)
    return x.to(tl.uint16) << low


@triton.constexpr_function
def _lowest_bit(code_bits: int, plane: int) -> int:
    return sum([bits for bits in (8, 4, 2, 1) if code_bits & bits][:plane])


@triton.jit
def _factors(
    scales: tl.tensor,
    subscales: tl.tensor,
    output: tl.tensor,
    chunk: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
) -> tl.tensor:
    """The scales, or the minimums, of each group in the chunk, as halves."""
    x = _fields(scales, output, chunk, INPUTS, CODING[BLOCK], CODING[SCALE_BITS])
    if CODING[SCALE_BITS] == 8:  # E4M3, moved into a half, whose exponent's bias is 8 more
        x = (x << 7).to(tl.float16, bitcast=True) * (2**8 * 0.5)
    else:
        x = x.to(tl.float16, bitcast=True)
    if subscales is not None:
        own = _fields(subscales, output, chunk, INPUTS, CODING[GROUP], CODING[SUBSCALE_BITS])
        x = x.to(tl.float32) * (
            own.to(tl.float32) * CODING[SUBSCALE_STEP] - CODING[SUBSCALE_OFFSET]
        )
        x = tl.clamp(x, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
    return x[:, :, None]


@triton.jit
def _fields(
    words: tl.tensor,
    output: tl.tensor,
    chunk: tl.tensor,
    INPUTS: tl.constexpr,
    EVERY: tl.constexpr,
    FIELD_BITS: tl.constexpr,
) -> tl.tensor:
    """The chunk's fields of a part that has one for `EVERY` columns.

    They are read as words, since Triton does not fetch ahead what has fewer than 32 bits.
    """
    span: tl.constexpr = max(CHUNK, 32 // FIELD_BITS * EVERY)
    x = tl.load(_cells(words, output, chunk, INPUTS, span, span // EVERY * FIELD_BITS // 32))
    if span > CHUNK:
        x >>= tl.cast(chunk * CHUNK % span // EVERY * FIELD_BITS, tl.uint32)
    used: tl.constexpr = min(max(CHUNK // EVERY, 1) * FIELD_BITS, 32)
    for level in tl.static_range(1, 6):
        if used >> level >= FIELD_BITS:
            x = tl.interleave(x, x >> (used >> level))
    return (x & (1 << FIELD_BITS) - 1).to(tl.uint16)


@triton.jit
def _cells(
    part: tl.tensor,
    output: tl.tensor,
    chunk: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The addresses of a part that has `COUNT` items for each output and each `SPAN` of columns."""
    spans: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    cell = (output // STRIP * (spans * STRIP) + output % STRIP) + chunk // (SPAN // CHUNK) * STRIP
    return part + cell[:, None] * COUNT + tl.arange(0, COUNT)[None, :]
