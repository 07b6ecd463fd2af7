"""Runs networks that read each input whole and keep nothing: BERT, towers, T5's encoder."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill.graph.placement import Placement
from tokenmill.graph.tensor import Floats
from tokenmill.graph.trace import EncoderNetwork, trace_encoder
from tokenmill.runtime.batch import KINDS, Entry
from tokenmill.runtime.bounds import check_floats, check_positions
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.runner import GraphRunner, OpenDevice, PlacedNetwork, SlicedRunner
from tokenmill.runtime.sizing import check_weights
from tokenmill.runtime.slices import Slices, row_ranges
from tokenmill.runtime.step import Step, StepLimits


class Input(NamedTuple):
    """A text, an image or a stretch of sound. Each part that it has covers all its rows."""

    tokens: Sequence[int] = ()
    values: Floats | None = None
    """Rows of `input_width` floats."""
    types: Sequence[int] = ()
    """All 0 if not given."""
    positions: Sequence[Sequence[int]] = ()
    """As in `Entry`. If not given, they count up from 0."""

    @property
    def rows(self) -> int:
        return len(self.tokens if self.values is None else self.values)


class Encoder(Protocol):
    """An encoder that is ready to run. One thread at a time uses it."""

    context: int
    memory_bytes: int
    """The weights. Activations take more, in proportion to the longest input so far."""
    summary: str

    def run(self, inputs: Sequence[Input]) -> list[Floats]:
        """The rows that `forward` gives for each input, whose bits depend on that input alone.

        There may be any number of inputs. An invalid one is a ValueError, before any work is done.
        """
        ...

    def close(self) -> None: ...


class EncoderRunner:
    """An `Encoder` on any devices."""

    def __init__(
        self,
        network: EncoderNetwork,
        options: RunnerOptions,
        placement: Placement,
        open_device: OpenDevice,
        sliced: bool = False,
    ) -> None:
        """Only one that is `sliced` has `run_in_slices`."""
        self._network, self.context = network, network.context
        placed = PlacedNetwork(network, [trace_encoder(network)], options, placement, open_device)
        for group in placed.sharing_memory():
            weights = sum(device.weight_bytes for device in group)
            check_weights(group[0].options, weights, group[0].memory)
        self.devices = placed.devices
        self.device_bytes = {n: options.charged(d.weight_bytes) for n, d in self.devices.items()}
        self.memory_bytes = sum(self.device_bytes.values())
        self.summary = f"{placed.summary}, context {self.context}"
        self._pack_rows = min(device.pack_rows for device in self.devices.values())
        limits = StepLimits(max(self.context, self._pack_rows), self._pack_rows, self.context)
        self.graphs = placed.load([limits._replace(sliced=sliced)], dict.fromkeys(KINDS, 0))

    def run(self, inputs: Sequence[Input]) -> list[Floats]:
        runner, outputs = self._runner_for(inputs), []
        for pack in packs(inputs, self._pack_rows):
            runner.run(step := Step([_entry(given) for given in pack]))
            first = 0
            for count in step.runs(runner.graph.outputs["rows"].rows).counts:
                outputs.append(runner.read("rows", first, count))
                first += count
        return outputs

    def run_in_slices(self, given: Input) -> Slices[Floats]:
        """The rows for one input, with all of the graph's outputs side by side."""
        runner, step = self._runner_for([given]), Step([_entry(given)])
        assert isinstance(runner, SlicedRunner)
        yield from runner.slices(step)
        outputs = runner.graph.outputs
        count, width = step.count(outputs["rows"].rows), sum(x.width for x in outputs.values())
        rows = np.empty((count, width), np.float32)
        for part in row_ranges(count, width):
            yield True
            columns = [runner.read(name, part.start, part.stop - part.start) for name in outputs]
            np.concatenate(columns, axis=1, out=rows[part])
        return rows

    def close(self) -> None:
        self.graphs = []
        while self.devices:
            self.devices.popitem()[1].close()

    def _runner_for(self, inputs: Sequence[Input]) -> GraphRunner:
        if not self.graphs:
            raise ValueError("the encoder is closed")
        check(inputs, self._network)
        return self.graphs[0]


def _entry(given: Input) -> Entry:
    return Entry(
        given.tokens if len(given.tokens) else [0] * given.rows,
        0,
        (),
        positions=given.positions,
        embeddings=() if given.values is None else [(0, given.values)],
        types=given.types,
    )


def check(inputs: Sequence[Input], network: EncoderNetwork) -> None:
    """Refuse whatever would take generated code, which checks nothing, out of its buffers."""
    for given in inputs:
        rows = given.rows
        if not 0 < rows <= network.context:
            raise ValueError(f"an input has {rows} rows, and not from 1 to {network.context}")
        if network.vocab_size or len(given.tokens):
            _check_ids("tokens", given.tokens, rows, network.vocab_size)
        if len(given.types):
            _check_ids("types", given.types, rows, network.type_count)
        if network.input_width or given.values is not None:
            check_floats(given.values, network.input_width)
        if len(given.positions):
            check_positions(given.positions, rows, network.context)


def _check_ids(name: str, ids: Sequence[int], rows: int, count: int) -> None:
    if len(ids) != rows or min(ids) < 0 or max(ids) >= count:
        raise ValueError(f"an input needs {rows} {name}, each from 0 to below {count}")


def packs(inputs: Sequence[Input], rows: int) -> Iterator[list[Input]]:
    """The inputs in order, so many at a time that they have at most `rows` rows, or else alone."""
    pack: list[Input] = []
    total = 0
    for given in inputs:
        if pack and total + given.rows > rows:
            yield pack
            pack, total = [], 0
        pack.append(given)
        total += given.rows
    if pack:
        yield pack
