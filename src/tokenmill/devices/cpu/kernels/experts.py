"""Sorts a step's tokens by the experts that they choose, and adds up what those make of them."""

import math

from tokenmill.devices.cpu.ir import F32, I32, I64, Integer, Pointer, Value, Variable, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels.arithmetic import LOG2_E, exp2, fold, lane_numbers
from tokenmill.devices.cpu.kernels.formula import GROUP
from tokenmill.devices.cpu.kernels.matmul import BLOCK, EXPERT_BLOCK
from tokenmill.devices.cpu.kernels.records import HEADER, ROW, Record
from tokenmill.graph.ops import Routing

MOST = 2**14
"""Experts whose counts and scores fit in the scratch memory."""
CHOICE = Record("expert", "row", "weight")
"""One of a token's experts, where its routed row is, and its weight as a float."""


def choose(
    k: Kernel,
    experts: int,
    routing: Routing,
    *,
    scores: Pointer,
    scores_stride: Integer,
    gains: Pointer,
    bias: Pointer,
    choices: Pointer,
) -> None:
    """A task is one token. Its experts come best first."""
    top_k = routing.top_k
    for token in k.tasks():
        row, own = scores + token * scores_stride, CHOICE.at(choices, token * top_k, "expert")
        for first in k.range(0, experts, 32):
            values = k.load(GROUP, row + first * 4) + k.load(GROUP, bias + first * 4)
            counts = (lane_numbers(k, values) + first.to(I32) < experts) & (values > -math.inf)
            k.store(k.scratch + first * 4, k.select(counts, values, -math.inf))
        if routing.top_groups < routing.groups:
            _keep_best_groups(k, experts // routing.groups, routing.groups, routing.top_groups)
        for choice in k.range(0, top_k):
            CHOICE.write(k, own, choice, expert=_take_best(k, k.scratch, experts))
        _weigh(k, experts, routing, row, gains, own)


def _keep_best_groups(k: Kernel, size: int, groups: int, kept: int) -> None:
    """Of the scores at the start of the scratch memory, strikes out those of all other groups."""
    sums, lowest = k.scratch + 4 * MOST, k.value(-math.inf, F32)
    k.store(sums + 4 * groups, k.value(-math.inf, GROUP))
    for group in k.range(0, groups):
        best, second = Variable(lowest), Variable(lowest)
        for expert in k.range(group * size, (group + 1) * size):
            score = k.load(F32, k.scratch + expert * 4)
            second.value = k.max(k.min(score, best.value), second.value)
            best.value = k.max(score, best.value)
        k.store(sums + group * 4, k.max(best.value + second.value, -3e38))
    for _ in k.range(0, kept):
        _take_best(k, sums, groups)
    for group in k.range(0, groups):
        with k.when(k.load(F32, sums + group * 4) > -math.inf):  # It was not taken.
            for expert in k.range(group * size, (group + 1) * size):
                k.store(k.scratch + expert * 4, lowest)


def _take_best(k: Kernel, scores: Value, experts: int) -> Value:
    """The first expert with the highest score, which is struck out. With none left, it is 0."""
    tops = Variable(k.value(-math.inf, GROUP))
    for first in k.range(0, experts, 32):
        tops.value = k.max(k.load(GROUP, scores + first * 4), tops.value)
    top, places = fold(tops.value, k.max), Variable(k.value(experts, vector(I32, 32)))
    for first in k.range(0, experts, 32):
        values = k.load(GROUP, scores + first * 4)
        found = k.select(values.equals(top), lane_numbers(k, values) + first.to(I32), experts)
        places.value = k.min(found, places.value)
    best = fold(places.value, k.min).to(I64)
    k.store(scores + best * 4, k.value(-math.inf, F32))
    return best


def _weigh(
    k: Kernel, experts: int, routing: Routing, scores: Value, gains: Value, choices: Value
) -> None:
    top_k, among_chosen = routing.top_k, routing.among_chosen

    def chosen(choice: Value | int) -> Value:
        return CHOICE.read(k, choices, choice, "expert")

    def odds(expert: Value) -> Value:
        score = k.load(F32, scores + expert * 4)
        return score if routing.sigmoid else exp2(k, (score - peak) * LOG2_E)

    peak = k.load(F32, scores + chosen(0) * 4)
    total = Variable(k.value(1, F32))
    if among_chosen or not routing.sigmoid:
        total.value = routing.eps if routing.sigmoid else 0
        for index in k.range(0, top_k if among_chosen else experts):
            total.value += odds(chosen(index) if among_chosen else index)
    for choice in k.range(0, top_k):
        gain = k.load(F32, gains + chosen(choice) * 4)
        CHOICE.write(k, choices, choice, weight=odds(chosen(choice)) / total.value * gain)


def sort(
    k: Kernel,
    experts: int,
    top_k: int,
    *,
    tokens: Pointer,
    choices: Pointer,
    header: Pointer,
    rows: Pointer,
    blocks: Pointer,
) -> None:
    """One task: a counting sort."""
    count = k.load(I64, tokens)

    def advance(expert: Value) -> Value:
        before = k.load(I64, k.scratch + expert * 8)
        k.store(k.scratch + expert * 8, before + 1)
        return before

    for expert in k.range(0, experts):
        k.store(k.scratch + expert * 8, k.value(0))
    for choice in k.range(0, count * top_k):
        advance(CHOICE.read(k, choices, choice, "expert"))

    start, block = Variable(k.value(0)), Variable(k.value(0))
    for expert in k.range(0, experts):
        end = start.value + k.load(I64, k.scratch + expert * 8)
        k.store(k.scratch + expert * 8, start.value)
        for first in k.range(start.value, end, BLOCK):
            tokens_in_block = k.min(end - first, BLOCK)
            EXPERT_BLOCK.write(
                k, blocks, block.value, first=first, tokens=tokens_in_block, expert=expert
            )
            block.value += 1
        start.value = end
    HEADER.write(k, header, 0, rows=start.value, blocks=block.value)

    for choice in k.range(0, count * top_k):
        row = advance(CHOICE.read(k, choices, choice, "expert"))
        CHOICE.write(k, choices, choice, row=row)
        ROW.write(k, rows, row, source=choice // top_k)


def combine(
    k: Kernel,
    top_k: int,
    width: int,
    *,
    choices: Pointer,
    y: Pointer,
    y_stride: Integer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """A task is one token."""
    for token in k.tasks():
        for offset in k.range(0, 4 * width, 128):
            total = Variable(k.value(0, GROUP))
            for choice in k.range(token * top_k, (token + 1) * top_k):
                values = k.load(
                    GROUP, y + CHOICE.read(k, choices, choice, "row") * y_stride + offset
                )
                weight = k.load(F32, CHOICE.at(choices, choice, "weight"))
                total.value = k.isa.fma(values, weight, total.value)
            k.store(out + token * out_stride + offset, total.value)
