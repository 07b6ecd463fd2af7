"""Layers that carry a state from token to token. Prompts take the same steps as answers."""

import math
from collections.abc import Iterator
from functools import reduce

from tokenmill.devices.cpu.ir import F32, I64, Integer, Pointer, Type, Value, Variable, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels.formula import GROUP, operand_row
from tokenmill.devices.cpu.kernels.records import RUN
from tokenmill.devices.cpu.panels import CHUNK, round_up
from tokenmill.graph.ops import Cache, Convolution, DeltaRule, StateSpace


def state_bytes(layer: Cache) -> int:
    if isinstance(layer, Convolution):
        return 4 * round_up(layer.channels, 32) * (layer.taps - 1)
    return round_up(4 * math.prod(layer.shape), 64)


def _tokens(k: Kernel, runs: Value, run: Value, saves: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over a run's rows, each with the slot to save its state in, or -1."""
    first = RUN.read(k, runs, run, "first")
    for row in k.range(first, first + RUN.read(k, runs, run, "tokens")):
        yield row, k.load(I64, saves + row * 8)


def convolve(
    k: Kernel,
    channels: int,
    taps: int,
    *,
    runs: Pointer,
    saves: Pointer,
    states: Pointer,
    slot_bytes: Integer,
    weights: Pointer,
    x: Pointer,
    x_stride: Integer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """A task is one chunk of one run's channels. Weights and states are [tap][channel]."""
    chunks, tap_bytes = -(-channels // CHUNK), 4 * round_up(channels, 32)
    for task in k.tasks():
        run, start = task // chunks, task % chunks * (4 * CHUNK)
        source = RUN.read(k, runs, run, "state")
        for offset in k.range(start, k.min(start + 4 * CHUNK, tap_bytes), 128):
            past = [Variable(k.value(0, GROUP)) for _ in range(taps - 1)]
            with k.when(source >= 0):
                for tap, earlier in enumerate(past):
                    at = states + source * slot_bytes + offset + tap * tap_bytes
                    earlier.value = k.load(GROUP, at)
            for row, slot in _tokens(k, runs, run, saves):
                window = [*(v.value for v in past), k.load(GROUP, x + row * x_stride + offset)]
                total = k.value(0, GROUP)
                for tap, values in enumerate(window):
                    weight = k.load(GROUP, weights + offset + tap * tap_bytes)
                    total = k.isa.fma(values, weight, total)
                k.store(out + row * out_stride + offset, total)
                for earlier, values in zip(past, window[1:], strict=True):
                    earlier.value = values
                with k.when(slot >= 0):
                    for tap, values in enumerate(window[1:]):
                        k.store(states + slot * slot_bytes + offset + tap * tap_bytes, values)


def delta_rule(
    k: Kernel,
    layer: DeltaRule,
    *,
    runs: Pointer,
    saves: Pointer,
    states: Pointer,
    slot_bytes: Integer,
    inputs: Pointer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """A task is one value head of one run.

    The columns of a state do not affect each other, so it is kept, and taken through the run, in
    bands that stay in the L1 cache. A token reads a band wherever the one before left it.
    """
    width = max(n for n in range(1, 4 * k.isa.lanes + 1) if layer.value_size % n == 0)
    band, band_bytes = vector(F32, width), 4 * width * layer.key_size
    for task in k.tasks():
        run, head = task // layer.value_heads, task % layer.value_heads
        shared = layer.value_heads // layer.key_heads
        key_at = (head % layer.key_heads if layer.tiled else head // shared) * (4 * layer.key_size)
        source = RUN.read(k, runs, run, "state")
        for column in k.range(head * layer.value_size, (head + 1) * layer.value_size, width):
            home = states + column * (4 * layer.key_size)
            state = _first_state(k, source, home + source * slot_bytes, band, band_bytes)

            for row, slot in _tokens(k, runs, run, saves):
                query, key, value, decays, betas = (
                    operand_row(k, inputs, i, row) for i in range(5)
                )
                decay, beta = k.load(F32, decays + head * 4), k.load(F32, betas + head * 4)
                recalled, output = Variable(k.value(0, band)), Variable(k.value(0, band))
                for i in k.range(0, 4 * layer.key_size, 4):
                    k.prefetch(state.value + i * width + 4096)
                    old, address = k.load(band, state.value + i * width), key + key_at + i
                    recalled.value = k.isa.fma(old, k.load(F32, address), recalled.value)
                delta = (k.load(band, value + column * 4) - recalled.value * decay) * beta
                target = k.select(slot >= 0, home + slot * slot_bytes, k.scratch)
                for i in k.range(0, 4 * layer.key_size, 4):
                    old = k.load(band, state.value + i * width) * decay
                    new = k.isa.fma(delta, k.load(F32, key + key_at + i), old)
                    k.store(target + i * width, new)
                    output.value = k.isa.fma(new, k.load(F32, query + key_at + i), output.value)
                k.store(out + row * out_stride + column * 4, output.value)
                state.value = target


def scan_width(layer: StateSpace, lanes: int) -> int:
    """The columns of a head that one task of `selective_scan` takes: whole vectors if possible."""
    widths = (n for n in range(1, min(4 * lanes, 32) + 1) if layer.head_size % n == 0)
    return max(widths, key=lambda n: (n % lanes == 0, n))


def selective_scan(
    k: Kernel,
    layer: StateSpace,
    *,
    runs: Pointer,
    saves: Pointer,
    states: Pointer,
    slot_bytes: Integer,
    inputs: Pointer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """A task takes a few columns of one head through one run.

    That band of the state is stored in one piece, and stays in the L1 cache from token to token.
    Each lane is a column, so no sum crosses lanes.
    """
    width, size = scan_width(layer, k.isa.lanes), layer.state_size
    band, bands = vector(F32, width), layer.heads * layer.head_size // width
    # The output is summed in four vectors or more, so that no FMA waits for the one before.
    chains = math.gcd(size, 4 // -(-width // k.isa.lanes))
    for task in k.tasks():
        run, column = task // bands, task % bands * width
        head, home = column // layer.head_size, states + column * (4 * size)
        group = head // (layer.heads // layer.groups)
        source = RUN.read(k, runs, run, "state")
        state = _first_state(k, source, home + source * slot_bytes, band, 4 * width * size)

        for row, slot in _tokens(k, runs, run, saves):
            starts = column, group * size, group * size, head, head
            x, b, c, step, decay = (
                operand_row(k, inputs, i, row) + start * 4 for i, start in enumerate(starts)
            )
            for i, count in enumerate((width, size, size, 1, 1)):  # Rows lie pages apart.
                for line in range(0, 4 * count, 64):
                    k.prefetch(operand_row(k, inputs, i, row + 2) + starts[i] * 4 + line)
            written, kept = k.load(band, x) * k.load(F32, step), k.load(F32, decay)
            target = k.select(slot >= 0, home + slot * slot_bytes, k.scratch)
            totals = [Variable(k.value(0, band)) for _ in range(chains)]
            for first in k.range(0, 4 * size, 4 * chains):
                for chain, total in enumerate(totals):
                    at = first + 4 * chain
                    old = k.load(band, state.value + at * width) * kept
                    new = k.isa.fma(written, k.load(F32, b + at), old)
                    k.store(target + at * width, new)
                    total.value = k.isa.fma(new, k.load(F32, c + at), total.value)
            output = reduce(Value.__add__, (total.value for total in totals))
            k.store(out + row * out_stride + column * 4, output)
            state.value = target


def _first_state(k: Kernel, slot: Value, saved: Value, band: Type, size: int) -> Variable:
    """Where a run finds a band of `size` bytes: at `saved`, or with no slot as zeros in scratch."""
    with k.when(slot < 0):
        for offset in k.range(0, size, 4 * band.count):
            k.store(k.scratch + offset, k.value(0, band))
    return Variable(k.select(slot >= 0, saved, k.scratch))
