"""Flash attention over pages. One kernel serves prompts and decoding, so their bits are equal.

A workgroup takes `QUERIES` queries of one entry that share a key head, and reads a page's worth of
keys at a time. Keys are cut into stretches by their place, and the stretches are dealt out to
lanes: each lane is a workgroup of its own, so that a single token keeps a card busy. `merge` joins
the lanes in order.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import cycle
from typing import NamedTuple

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.cache import PagePart
from tokenmill.devices.vulkan.ir import Array, Shared, Value, Variable, loop, select, when
from tokenmill.devices.vulkan.kernels import products
from tokenmill.devices.vulkan.kernels.pages import Pages, rotated
from tokenmill.devices.vulkan.kernels.rows import RowCount, element
from tokenmill.graph.ops import Attention

QUERIES, KEYS, STRETCH = 16, 32, 128
_QUERY_WORDS = 288
"""Shared memory has room for so many words of each query. Longer ones are read for every page."""
_MASKED = -1e30


class Partials(NamedTuple):
    """For each row, lane and head: the weighted values; the peak score and the weights' sum."""

    sums: Array
    statistics: Array
    lanes: int


class Scoring(NamedTuple):
    """What changes a query's scores, beside its product with the keys."""

    angles: Array | None = None
    bias: Array | None = None
    """By distance: a row for each head, or for each profile if there is a `mixture`."""
    mixture: Array | None = None
    profiles: int = 0
    chosen: Array | None = None
    """For sparse attention, whether a row sees each block of `block` keys."""
    block: int = 0


class _Slice(NamedTuple):
    part: PagePart
    first: int
    width: int
    """Padded to whole matrices."""


def _slices(part: PagePart) -> list[_Slice]:
    """What is in shared memory at a time. A wide head's sums leave registers for less of it."""
    padded, step = part.size + -part.size % 32, 128 if part.size <= 128 else 64
    return [_Slice(part, at, min(padded - at, step)) for at in range(0, padded, step)]


def attend(
    blocks: Array,
    layer: Attention,
    pages: Pages,
    parts: tuple[PagePart, PagePart],
    q: Array,
    scoring: Scoring,
    out: Partials,
) -> None:
    """The grid is (blocks of rows, tiles of a block's queries for each key head, lanes)."""
    card, group = ir.current().card, layer.heads // layer.kv_heads
    thread, number, y, lane = ir.workgroup(max(64, 2 * card.subgroup_size))
    ir.exit_if(number >= blocks[0])
    first_row, rows = blocks.load((number + 1, 0), 2)
    kv_head, first_query = y % layer.kv_heads, y // layer.kv_heads * QUERIES
    ir.exit_if(first_query >= rows * group)

    def query(index: ir.Int) -> tuple[Value, Value]:
        """Its row and head. Past the block's end, the last query is repeated."""
        own = ir.minimum(first_query + index, rows * group - 1)
        return first_row + own // group, kv_head * group + own % group

    def first_seen(place: Value) -> Value:
        return ir.maximum(place + 1 - layer.window, 0) if layer.window else ir.value(0)

    start, earliest = pages.places.load((query(0)[0], 0), 2)
    low, high = first_seen(earliest), pages.places[query(QUERIES - 1)[0], 2]
    ir.exit_if(lane * STRETCH >= high)
    # In the softmax, a few neighbouring threads share a query.
    sharing = ir.current().threads // QUERIES
    mine, turn = thread // sharing, thread % sharing
    row, head = query(mine)
    _, place, end, _ = pages.places.load((row, 0), 4)

    shape = card.f16_matrices if parts[0].type != "f32" else None
    per_word = 2 if shape else 1
    value_slices = _slices(parts[1])
    key_slices = _slices(parts[0]) + (value_slices if layer.latent else [])
    widest = max(each.width for each in key_slices + value_slices) // per_word
    keeps_queries = len(key_slices) * widest <= _QUERY_WORDS
    staged = key_slices if keeps_queries else key_slices[:1]
    queries = [products.tile(QUERIES, widest, "float", shape) for _ in staged]
    cached = products.tile(KEYS, widest, "float", shape)
    weights = products.tile(QUERIES, KEYS // per_word, "float", shape)
    scores, decays = Shared(QUERIES, KEYS + 1, "float"), Shared(QUERIES, kind="float")
    scored = products.Product(QUERIES, KEYS, "float", shape)
    widths = dict.fromkeys(each.width for each in value_slices)
    weighing = {width: products.Product(QUERIES, width, "float", shape) for width in widths}
    sums = [[Variable(0.0) for _ in weighing[each.width].cells] for each in value_slices]
    peak, mass = Variable(_MASKED), Variable(0.0)

    def put(tile: Shared, row: Value, column: Value, items: Sequence[Value]) -> None:
        if shape:
            items = [ir.pack_halves(*items[i : i + 2]) for i in range(0, len(items), 2)]
        for i, item in enumerate(items):
            tile[row, column // per_word + i] = item

    def stage_queries(piece: _Slice, tile: Shared) -> None:
        is_key, size = piece.part.start == 0, piece.part.size
        first = head * (layer.head_size + layer.latent) + (0 if is_key else layer.head_size)
        own, angles = q.after(4 * (row * q.stride + first)), scoring.angles if is_key else None
        for column in loop(turn * per_word, piece.width, sharing * per_word):
            at = [column + (piece.first + i) for i in range(per_word)]
            items = [rotated(own.__getitem__, ir.minimum(i, size - 1), angles, row) for i in at]
            items = [select(i < size, x, 0.0) for i, x in zip(at, items, strict=True)]
            put(tile, mine, column, items)

    def stage_cached(piece: _Slice, first_key: Value) -> None:
        """The nearest key stands in for one that no query sees, whose page may hold NaN."""
        quads = piece.width // 4
        for i in ir.spread(KEYS * quads):
            key, quad = first_key + i // quads, i % quads + piece.first // 4
            seen = start + ir.clamp(key, low, high - 1)
            items = pages.read(piece.part, kv_head, seen, ir.minimum(quad, piece.part.quads - 1))
            put(cached, i // quads, i % quads * 4, items)

    def masked(score: Value, key: Value) -> Value:
        seen = (key >= first_seen(place)) & (key < end)
        if scoring.chosen:
            seen &= scoring.chosen[row, ir.minimum(key, place) // scoring.block] > 0
        return select(seen, score * layer.scale + _bias(scoring, row, head, key - place), _MASKED)

    if keeps_queries:
        for piece, tile in zip(key_slices, queries, strict=True):
            stage_queries(piece, tile)
    stride = STRETCH * out.lanes
    for stretch in loop(low // stride * stride + lane * STRETCH, high, stride):
        stop = ir.minimum(stretch + STRETCH, high)
        for first_key in loop(ir.maximum(stretch, low // KEYS * KEYS), stop, KEYS):
            dots = [ir.value(0.0)] * len(scored.cells)
            for piece, tile in zip(key_slices, cycle(queries)):
                if not keeps_queries:
                    stage_queries(piece, tile)
                stage_cached(piece, first_key)
                ir.barrier()
                added = scored(tile, cached, 0, piece.width // per_word)
                dots = list(map(Value.__add__, dots, added))
                ir.barrier()
            for cell, dot in zip(scored.cells, dots, strict=True):
                scores[cell] = dot
            ir.barrier()

            keys = [turn * (KEYS // sharing) + i for i in range(KEYS // sharing)]
            logits = [masked(scores[mine, key], first_key + key) for key in keys]
            decay, exponentials = _softmax_step(logits, peak, mass, sharing)
            put(weights, mine, keys[0], exponentials)
            with when(turn.equals(0)):
                decays[mine] = decay

            for piece, totals in zip(value_slices, sums, strict=True):
                stage_cached(piece, first_key)
                ir.barrier()
                product = weighing[piece.width]
                added = product(weights, cached, 0, KEYS // per_word, b_by_depth=True)
                for total, x, (index, _) in zip(totals, added, product.cells, strict=True):
                    total.set(ir.fma(total.get(), decays[index], x))
                ir.barrier()

    def record(row: Value, head: Value) -> Value:
        return (row * out.lanes + lane) * layer.heads + head

    with when(turn.equals(0) & (first_query + mine < rows * group)):
        out.statistics.store(2 * record(row, head), [peak.get(), mass.get()])
    for piece, totals in zip(value_slices, sums, strict=True):
        for total, (index, column) in zip(totals, weighing[piece.width].cells, strict=True):
            column += piece.first
            with when((first_query + index < rows * group) & (column < layer.value_size)):
                out.sums[record(*query(index)) * layer.value_size + column] = total.get()


def _softmax_step(
    logits: Sequence[Value], peak: Variable, mass: Variable, sharing: int
) -> tuple[Value, list[Value]]:
    """Takes in more logits. Gives the factor for the earlier weights, and the new weights.

    Logits that are all masked leave every bit as it was.
    """
    highest = peak.get()
    for logit in logits:
        highest = ir.maximum(highest, logit)
    highest = ir.across(sharing, highest, ir.maximum)
    decay = _relative(peak.get(), highest)
    exponentials = [select(x > _MASKED, _relative(x, highest), 0.0) for x in logits]
    mass.set(ir.fma(mass.get(), decay, ir.across(sharing, reduce(Value.__add__, exponentials))))
    peak.set(highest)
    return decay, exponentials


def _relative(logit: Value, peak: Value) -> Value:
    return select(logit < peak, ir.exp(ir.maximum(logit - peak, -100.0)), 1.0)


def _bias(scoring: Scoring, row: Value, head: Value, distance: Value) -> ir.Number:
    if not (bias := scoring.bias):
        return 0.0
    column = ir.clamp(distance + bias.stride // 2, 0, bias.stride - 1)
    if not scoring.mixture:
        return bias[head, column]
    total = Variable(0.0)
    for i in loop(0, scoring.profiles):
        total.add(scoring.mixture[row, head * scoring.profiles + i] * bias[i, column])
    return total.get()


def merge(
    count: RowCount,
    layer: Attention,
    places: Array,
    partials: Partials,
    sinks: Array | None,
    out: Array,
) -> None:
    row, column = element(count, layer.heads * layer.value_size)
    head, size = column // layer.value_size, layer.value_size
    peak, mass = Variable(sinks[row, head] if sinks else _MASKED), Variable(float(bool(sinks)))
    total = Variable(0.0)
    for lane in loop(0, ir.minimum((places[row, 2] + (STRETCH - 1)) // STRETCH, partials.lanes)):
        record = (row * partials.lanes + lane) * layer.heads + head
        own_peak, own_mass = partials.statistics.load(2 * record, 2)
        highest = ir.maximum(peak.get(), own_peak)
        old, new = _relative(peak.get(), highest), _relative(own_peak, highest)
        mass.set(mass.get() * old + own_mass * new)
        total.set(total.get() * old + partials.sums[record * size + column % size] * new)
        peak.set(highest)
    out[row, column] = total.get() / mass.get()
