"""Routes tokens to experts on the card, and adds up what those make of them."""

from typing import NamedTuple

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.ir import Array, Shared, Value, Variable, loop, select, spread, when
from tokenmill.devices.vulkan.kernels.ranking import LOWEST, ordered, ranked
from tokenmill.devices.vulkan.kernels.rows import RowCount, element
from tokenmill.graph.ops import Routing

BLOCK = 32
"""The most rows of one expert that a matmul takes at a time."""


class Choices(NamedTuple):
    experts: Array
    """Each routed row's expert."""
    sorted_rows: Array
    """The routed rows, by expert. The order within an expert changes no result."""
    blocks: Array
    """Their number, and then each block's expert, its start in `sorted_rows` and its length."""


def choose(
    count: RowCount,
    routing: Routing,
    scores: Array,
    gains: Array,
    bias: Array | None,
    chosen: Array,
    shares: Array,
) -> None:
    """A workgroup takes a token. Its experts are distinct even if their scores are NaN."""
    thread, row, _, _ = ir.workgroup(32)
    ir.exit_if(row >= count.get())
    experts, top_k = gains.stride, routing.top_k
    biased, best = Shared(experts, kind="float"), Shared(top_k)
    for i in spread(experts):
        biased[i] = scores[row, i] + bias[i] if bias else scores[row, i]
    ir.barrier()
    eligible = _best_groups(biased, experts, routing) if routing.groups > 1 else None

    def item(i: Value) -> tuple[Value, Value]:
        key, size = ordered(biased[i]), experts // routing.groups
        return select(eligible[i // size] > 0, key, LOWEST) if eligible else key, i

    for rank, _, expert in ranked(top_k, experts, item):
        with when(thread.equals(0)):
            best[rank] = expert
    ir.barrier()

    def weight(expert: Value) -> Value:
        score = scores[row, expert]
        return score if routing.sigmoid else ir.exp(score - scores[row, best[0]])

    total = Variable(0.0)
    for i in spread(top_k if routing.among_chosen else experts):
        total.add(weight(best[i] if routing.among_chosen else i))
    divisor = ir.reduce(total.get()) + routing.eps * routing.sigmoid
    for i in spread(top_k):
        share = weight(best[i]) * gains[best[i]]
        shares[row, i] = share / divisor if routing.among_chosen or not routing.sigmoid else share
        chosen[row * top_k + i] = best[i]


def _best_groups(biased: Shared, experts: int, routing: Routing) -> Shared:
    """1 for each of the groups whose two best experts have the highest sum."""
    groups, size = routing.groups, experts // routing.groups
    group_keys, eligible = Shared(groups), Shared(groups)
    for group in spread(groups):
        first, second = Variable(-3e38), Variable(-3e38)
        for i in loop(0, size):
            score = biased[group * size + i]
            second.set(ir.maximum(second.get(), ir.minimum(first.get(), score)))
            first.set(ir.maximum(first.get(), score))
        group_keys[group] = ordered(first.get() + second.get())
    ir.barrier()
    for group in spread(groups):
        ahead, own = Variable(0), group_keys[group]
        for i in loop(0, groups):
            ahead.add(select((group_keys[i] > own) | group_keys[i].equals(own) & (i < group), 1, 0))
        eligible[group] = select(ahead.get() < routing.top_groups, 1, 0)
    ir.barrier()
    return eligible


def sort(count: RowCount, experts: int, choices: Choices) -> None:
    """A counting sort, in one workgroup."""
    ir.workgroup(128)
    counts, starts = Shared(experts), Shared(experts)
    for expert in spread(experts):
        counts[expert] = 0
    ir.barrier()
    for row in spread(count.get()):
        counts.increment(choices.experts[row])
    ir.barrier()
    for expert in spread(experts):
        start, block = Variable(0), Variable(0)
        for earlier in loop(0, expert):
            start.add(counts[earlier])
            block.add((counts[earlier] + (BLOCK - 1)) // BLOCK)
        starts[expert] = start.get()
        for done in loop(0, counts[expert], BLOCK):
            block.add(1)
            size = ir.minimum(counts[expert] - done, BLOCK)
            choices.blocks.store((block.get(), 0), [expert, start.get() + done, size, size])
        with when(expert.equals(experts - 1)):
            choices.blocks[0] = block.get()
    ir.barrier()
    for row in spread(count.get()):
        choices.sorted_rows[starts.increment(choices.experts[row])] = row


def combine(count: RowCount, shares: Array, y: Array, out: Array, width: int) -> None:
    row, column = element(count, width)
    total, top_k = Variable(0.0), shares.stride
    for i in loop(0, top_k):
        total.set(ir.fma(shares[row, i], y[row * top_k + i, column], total.get()))
    out[row, column] = total.get()
