"""A list of rows as the kernels read it: a header, and then records of 32-bit integers.

Record i describes row i, block i and entry i, each as far as the list has so many.
"""

import triton
import triton.language as tl

WORDS = tl.constexpr(24)

# The header. Lanes are explained in `attention`.
ROWS, BLOCKS, ENTRIES, LANES = map(tl.constexpr, range(4))

# A row. Its source is a token id, or its number in the list that it was picked from, and its origin
# is its number among all rows. AXES are three positions for RoPE. SAVE is a slot, or -1.
SOURCE, ORIGIN, ENTRY, POSITION, TYPE, IS_GIVEN, SAVE, AXES = map(tl.constexpr, range(8))

# A block: consecutive rows of one entry, or of one expert, which are computed together.
BLOCK_FIRST, BLOCK_ROWS, BLOCK_EXPERT = map(tl.constexpr, range(10, 13))

# An entry. Its state is -1 at the start of a sequence, and its temperature is a float.
FIRST, TOKENS, STATE, TOP_K, TEMPERATURE = map(tl.constexpr, range(13, 18))
TABLE, WINDOW_TABLE, CROSS_TABLE, CROSS_ROWS = map(tl.constexpr, range(18, 22))
END = tl.constexpr(22)  # the position after its last token


@triton.jit
def at(records: tl.tensor, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return records + (index * WORDS + (WORDS + FIELD))


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Floats as another type. Halves saturate, where they would become infinite."""
    if DTYPE.is_fp16():
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x.to(DTYPE)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. Halves go through the tensor cores, and floats keep all their bits."""
    return tl.dot(a, b, total, input_precision="ieee")
