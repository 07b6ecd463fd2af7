"""Causal attention over pages.

Positions are cut into segments at fixed multiples of SEGMENT. A query's softmax is taken over each
segment alone, and the segments are merged in order. `attend` does that itself when there are
blocks of queries enough for every thread. Otherwise a task is a single segment, and `merge` does
it. Merging with an empty partial is exact, so both ways give the same bits.
"""

import functools
import math

from tokenmill.devices.cpu.ir import F32, Integer, Pointer, Value, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels import bias as biases
from tokenmill.devices.cpu.kernels import latent
from tokenmill.devices.cpu.kernels.arithmetic import LOG2_E
from tokenmill.devices.cpu.kernels.attention_tile import (
    PAGES,
    Mask,
    Scratch,
    Tile,
    merge_weights,
    partial_bytes,
    put_query,
    tile_sizes,
)
from tokenmill.devices.cpu.kernels.formula import operand_row
from tokenmill.devices.cpu.kernels.pages import Heads, page_id
from tokenmill.devices.cpu.kernels.records import BLOCK, HEADER, ROW, SEGMENT
from tokenmill.devices.cpu.kernels.rotation import Pairs, angles_of, rotated
from tokenmill.runtime.batch import PAGE_TOKENS


def attend(
    k: Kernel,
    heads: Heads,
    pairs: Pairs,
    scale: float,
    reach: int | None,
    profiles: int,
    sparse: bool,
    bidirectional: bool,
    *,
    header: Pointer,
    rows: Pointer,
    positions: Pointer,
    blocks: Pointer,
    tables: Pointer,
    angles: Pointer,
    q: Pointer,
    q_stride: Integer,
    cache: Pointer,
    page_bytes: Integer,
    bias: Pointer,
    mixture: Pointer,
    mask: Pointer,
    partials: Pointer,
) -> None:
    """A task is one key-value head, one block of tokens, and all its segments or one.

    If `sparse`, `mask` holds the address and the stride of rows with a bit for each position.
    If `bias` has so many `profiles` and not a row for each head, `mixture` holds those of rows
    that weigh them.
    """
    splits, block_count = HEADER.read(k, header, 0, "splits"), HEADER.read(k, header, 0, "blocks")
    tile = latent.LatentTile if heads.latent else Tile

    def list_pages(row: Value, last: Value, segment: Value, oldest: Value, head: Value) -> None:
        """A segment's pages, then those to prefetch: the next segment's, or the next head's."""
        table = tables + ROW.read(k, rows, row, "table") * 4
        for i in k.range(0, 2 * PAGES):
            wraps = (i >= PAGES) & segment.equals(last // SEGMENT)
            index = k.select(wraps, oldest - 1, segment) * PAGES + i
            page = cache + page_id(k, table, k.min(index, last // PAGE_TOKENS)) * page_bytes
            page += k.select(wraps, head + 1, head) * (0 if heads.latent else heads.head_bytes)
            k.store(k.scratch + Scratch.PAGE_ADDRESSES + i * 8, page)

    def bias_of(first: Value, head: Value, query: Value, distance: Value) -> Value:
        number = head * heads.queries + query % heads.queries
        if not profiles:
            return biases.read(k, bias, reach or 0, number, distance, PAGE_TOKENS)
        row = operand_row(k, mixture, 0, first + query // heads.queries)
        weights = row + number * (4 * profiles)
        return biases.mixed(k, bias, reach or 0, weights, profiles, distance, PAGE_TOKENS)

    for task in k.tasks():
        split, block, head = (
            task % splits,
            task // splits % block_count,
            task // splits // block_count,
        )
        first, tokens, shared, segments = (BLOCK.read(k, blocks, block, f) for f in BLOCK.fields)
        if bidirectional:
            shared = segments = _last_seen(k, header, rows, first, True) // SEGMENT + 1
        partial = _partial_at(k, heads, header, partials, head, split, first)
        oldest = heads.earliest(k, ROW.read(k, rows, first, "position")) // SEGMENT
        start, stop = k.max(split, oldest), k.select(splits > 1, split + 1, segments)
        added = None if reach is None else functools.partial(bias_of, first, head)

        with k.when(start < k.min(stop, segments)):
            for row in k.range(0, tokens * heads.queries):
                token, number = row // heads.queries, head * heads.queries + row % heads.queries
                source = q + (first + token) * q_stride + number * (4 * (heads.size + heads.latent))
                turn = angles_of(k, pairs, angles, rows, positions, first + token)
                query = rotated(k.load(vector(F32, heads.size), source), turn)
                put_query(k, heads, row, query * (scale * LOG2_E))
                if heads.latent:
                    query = k.load(vector(F32, heads.latent), source + 4 * heads.size)
                    latent.put_query(k, heads, row, query * (scale * LOG2_E))
                _clear(k, heads, partial + row * partial_bytes(heads))

            for segment in k.range(start, stop):
                chosen = Mask.of(k, mask, first, segment) if sparse else None
                together = k.select(segment < shared, tokens, 1)
                for token in k.range(0, tokens, together):
                    position = ROW.read(k, rows, first + token, "position")
                    last = first + token + together - 1
                    last_seen = _last_seen(k, header, rows, last, bidirectional)
                    with k.when(last_seen >= segment * SEGMENT):
                        list_pages(last, last_seen, segment, oldest, head)
                        seen = position + 1 - segment * SEGMENT - token
                        end = last_seen + 1 - segment * SEGMENT if bidirectional else None
                        if heads.latent:
                            latent.transpose(k, heads, seen + token + together - 1)
                        readers = token * heads.queries, together * heads.queries
                        for row, size in tile_sizes(k, heads, *readers):
                            own = partial + row * partial_bytes(heads)
                            tile(k, heads, row, size, seen, own, added, readers, chosen, end).run()


def merge(
    k: Kernel,
    heads: Heads,
    has_sinks: bool,
    bidirectional: bool,
    *,
    sinks: Pointer,
    sinks_stride: Integer,
    header: Pointer,
    rows: Pointer,
    partials: Pointer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """A task is an equal part of one row's heads."""
    values, count = vector(F32, heads.value_size), heads.groups * heads.queries
    parts = HEADER.read(k, header, 0, "merge_tasks") // HEADER.read(k, header, 0, "rows")
    for task in k.tasks():
        row, part = task // parts, task % parts
        position, splits = ROW.read(k, rows, row, "position"), HEADER.read(k, header, 0, "splits")
        start = k.min(heads.earliest(k, position) // SEGMENT, splits - 1)
        stop = k.min(splits, _last_seen(k, header, rows, row, bidirectional) // SEGMENT + 1)
        for number in k.range(part * count // parts, (part + 1) * count // parts):
            _clear(k, heads, k.scratch)
            for split in k.range(start, stop):
                partial = _partial_at(
                    k, heads, header, partials, number // heads.queries, split, row
                )
                partial += number % heads.queries * partial_bytes(heads)
                peak, weight = (k.load(F32, partial + 4 * (heads.padded + i)) for i in range(2))
                old, new = merge_weights(k, heads, k.scratch, peak, weight)
                merged = k.isa.fma(k.load(values, k.scratch), old, k.load(values, partial) * new)
                k.store(k.scratch, merged)
            share = k.value(1, F32)
            if has_sinks:
                sink = k.load(F32, sinks + row * sinks_stride + number * 4) * LOG2_E
                share, _ = merge_weights(k, heads, k.scratch, sink, share)
            share /= k.load(F32, k.scratch + 4 * (heads.padded + 1))
            result = k.load(values, k.scratch) * share
            k.store(out + row * out_stride + number * (4 * heads.value_size), result)


def _last_seen(k: Kernel, header: Value, rows: Value, row: Value, bidirectional: bool) -> Value:
    """The last position that a row sees: its own, or that of the step's last row."""
    last = HEADER.read(k, header, 0, "rows") - 1 if bidirectional else row
    return ROW.read(k, rows, last, "position")


def _partial_at(
    k: Kernel, heads: Heads, header: Value, partials: Value, head: Value, split: Value, row: Value
) -> Value:
    splits, rows = HEADER.read(k, header, 0, "splits"), HEADER.read(k, header, 0, "rows")
    return partials + ((head * splits + split) * rows + row) * (
        heads.queries * partial_bytes(heads)
    )


def _clear(k: Kernel, heads: Heads, partial: Value) -> None:
    k.store(partial, k.value(0, vector(F32, heads.padded)))
    k.store(partial + 4 * heads.padded, k.value(-math.inf, F32))
    k.store(partial + 4 * (heads.padded + 1), k.value(0, F32))
