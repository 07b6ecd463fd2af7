"""Finds the best of many scores. `best_of_parts` and `best_of_all` are the op `TopK`."""

from collections.abc import Callable, Iterator

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.ir import Array, Int, Value, Variable, select, when
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.graph.ops import MAX_TOP_K

PART = 4096
"""The logits that one workgroup ranks."""
LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def ordered(score: Value) -> Value:
    """An integer with the float's order, in which NaN has a place too, and -0 equals 0."""
    return _flipped(select(score.equals(0.0), 0, score.bits_as("int")))


def score_of(key: Value) -> Value:
    return _flipped(key).bits_as("float")


def _flipped(bits: Value) -> Value:
    return select(bits < 0, bits ^ _HIGHEST, bits)


def ranked(
    ranks: Int, count: Int, item: Callable[[Value], tuple[Value, Value]]
) -> Iterator[tuple[Value, Value, Value]]:
    """Loops over the best items, for all threads: their rank, key and id. Of equal keys, the
    lowest id comes first. `item` gives the key and the id at an index."""
    last_key, last_id = Variable(_HIGHEST), Variable(-1)
    for rank in ir.loop(0, ranks):
        best_key, best_id = Variable(LOWEST), Variable(_HIGHEST)
        for index in ir.spread(count):
            key, id = item(index)
            remains = (key < last_key.get()) | key.equals(last_key.get()) & (id > last_id.get())
            wins = (key > best_key.get()) | key.equals(best_key.get()) & (id < best_id.get())
            with when(remains & wins):
                best_key.set(key)
                best_id.set(id)
        last_key.set(top := ir.reduce(best_key.get(), ir.maximum))
        last_id.set(
            ir.reduce(select(best_key.get().equals(top), best_id.get(), _HIGHEST), ir.minimum)
        )
        yield rank, top, last_id.get()


def best_of_parts(
    count: RowCount, wants: Array, logits: Array, width: int, candidates: Array, masses: Array
) -> None:
    """The grid is (rows, parts). A candidate is a key and a token."""
    thread, row, part, _ = ir.workgroup(128)
    ir.exit_if(row >= count.get())
    top_k, temperature = wants.load((row, 0), 2)
    first, peak = part * PART, Variable(0.0)
    size = ir.minimum(width - first, PART)
    best = ranked(top_k.to("int"), size, lambda i: (ordered(logits[row, first + i]), first + i))
    for rank, key, token in best:
        peak.set(select(rank.equals(0), ir.maximum(score_of(key), -3e38), peak.get()))
        with when(thread.equals(0)):
            candidates.store((row, 2 * (part * MAX_TOP_K + rank)), [key, token])
    total = Variable(0.0)
    for i in ir.spread(select(temperature > 0, size, 0)):
        total.add(_weight(logits[row, first + i] - peak.get(), temperature))
    mass = ir.reduce(total.get())
    with when(thread.equals(0)):
        masses[row, part] = mass


def best_of_all(
    count: RowCount, wants: Array, candidates: Array, masses: Array, out: Array
) -> None:
    thread, row, _, _ = ir.workgroup(128)
    ir.exit_if(row >= count.get())
    top_k, temperature = wants.load((row, 0), 2)
    parts, peak = masses.stride, Variable(0.0)

    def candidate(i: Value) -> tuple[Value, Value]:
        key, token = candidates.load((row, 2 * (i % parts * MAX_TOP_K + i // parts)), 2)
        return key, token

    for rank, key, token in ranked(top_k.to("int"), top_k.to("int") * parts, candidate):
        peak.set(select(rank.equals(0), score_of(key), peak.get()))
        with when(thread.equals(0)):
            out[row, rank] = token
            out[row, MAX_TOP_K + rank] = score_of(key).bits_as("int")
    total = Variable(0.0)
    for part in ir.spread(select(temperature > 0, parts, 0)):
        total.add(
            masses[row, part] * _weight(score_of(candidate(part)[0]) - peak.get(), temperature)
        )
    mass = ir.reduce(total.get())
    with when(thread.equals(0)):
        out[row, 2 * MAX_TOP_K] = mass.bits_as("int")


def _weight(gap: Value, temperature: Value) -> Value:
    """exp(gap / temperature), or 0 below the least float: a card need not handle infinities."""
    return select(gap > temperature * -87.0, ir.exp(gap / temperature), 0.0)
