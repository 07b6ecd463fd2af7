"""A step's entries as lists of rows, pages and positions, for a device to pack for its kernels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tokenmill.graph.graph import ALL, FIRST, SCORED, WANTED, Routed, RowSet, Unfolded
from tokenmill.graph.ops import AXES
from tokenmill.graph.tensor import Floats, Integers
from tokenmill.runtime.batch import Entry, Want, pages_for

TableKind = Literal["page", "window_page", "cross"]


class StepLimits(NamedTuple):
    """What no step of a graph exceeds. Buffers are sized by it."""

    rows: int
    entries: int
    context: int
    cross_context: int = 0
    sliced: bool = False
    """Whether its steps can run in slices, for which each node is a program of its own."""

    def capacity(self, rows: RowSet) -> int:
        """The most rows that a row set has."""
        if isinstance(rows, Routed):
            return self.capacity(rows.parent) * rows.top_k
        if isinstance(rows, Unfolded):
            whole, (size, stride, padding) = self.capacity(rows.parent), rows.how
            return min(
                whole, (whole + self.entries * max(stride + 2 * padding - size, 0)) // stride
            )
        return self.entries if rows is FIRST else self.rows


class Runs(NamedTuple):
    """A row set in one step. Each entry has one run of consecutive rows, which may be empty."""

    counts: list[int]
    starts: list[int]
    """For each entry, the place of its first row in its sequence."""
    sources: list[int]
    """For each row, its token's id; or in a picked row set, the row's number in the parent."""


class PageLists(NamedTuple):
    lists: list[Sequence[int]]
    """Each entry's pages."""
    counts: list[int]
    """How many of them the step uses."""
    offsets: list[int]
    """Where they start in one table for all entries, in which each has `room_for` its pages."""


def room_for(tokens: int) -> int:
    """A power of two of pages, so that a growing sequence seldom moves the ones after it."""
    return 1 << (pages_for(tokens) - 1).bit_length() if tokens else 0


class Step:
    """Works each list out when it is first asked for, since a model needs only a few of them."""

    def __init__(
        self, entries: Sequence[Entry], meanwhile: Callable[[], None] | None = None
    ) -> None:
        self.entries, self.meanwhile = entries, meanwhile
        self.has_positions = False
        """Whether any position differs from its token's place in the sequence."""
        self.position_limit = 0
        """All places and positions are below this."""
        self.given: list[tuple[int, Floats]] = []
        """The floats that entries bring, each with its first row among all rows."""
        self.shape: list[tuple[int, Want]] = []
        """Each entry's number of rows and what it wants, usually as in the previous step."""
        self.starts: list[int] = []
        """For each entry, the place of its first token in its sequence."""
        self._runs: dict[RowSet, Runs] = {}
        self._tables: dict[TableKind, PageLists] = {}
        first = 0
        for entry in entries:
            count = len(entry.tokens)
            self.shape.append((count, entry.want))
            self.starts.append(entry.start)
            self.position_limit = max(self.position_limit, entry.start + count)
            for axis in entry.positions:
                self.has_positions = True
                self.position_limit = max(self.position_limit, max(axis) + 1)
            for offset, values in entry.embeddings:
                self.given.append((first + offset, values))
            first += count

    @property
    def outline(self) -> object:
        """Equal for steps with the same rows at the same places. None if there is more to it."""
        is_plain = not (self.has_positions or self.given)
        return (self.shape, self.starts, self.cross_lengths) if is_plain else None

    def successor(self) -> "Step | None":
        """After a step of decoding, one with the outline that the next will most likely have."""
        if not self.outline or any(count > 1 for count, _ in self.shape):
            return None
        return Step([Entry([0], e.start + 1, (), e.want, cross=e.cross) for e in self.entries])

    def runs(self, rows: RowSet) -> Runs:
        """Routed rows have none: the device sorts them itself, once it has the scores."""
        if rows not in self._runs:
            self._runs[rows] = self._find_runs(rows)
        return self._runs[rows]

    def count(self, rows: RowSet) -> int:
        return sum(self.runs(rows).counts)

    def page_table(self, kind: TableKind) -> PageLists:
        """The tables of "page" and "window_page" have the same offsets."""
        if kind not in self._tables:
            lists, counts, offsets = self._tables[kind] = PageLists([], [], [])
            offset = 0
            for entry in self.entries:
                own = entry.window_pages if kind == "window_page" else entry.pages
                tokens = entry.start + len(entry.tokens)
                if kind == "cross":
                    own, tokens = entry.cross or ((), 0)
                lists.append(own)
                counts.append(min(pages_for(tokens), len(own)))
                offsets.append(offset)
                offset += room_for(tokens)
        return self._tables[kind]

    @property
    def cross_lengths(self) -> list[int]:
        """For each entry, the rows of the encoder's output that it attends to."""
        return [entry.cross.rows if entry.cross else 0 for entry in self.entries]

    def places(self, rows: RowSet) -> Integers:
        """Each row's place in its sequence."""
        counts, starts, _ = self.runs(rows)
        shifts = np.array(starts, np.int64) - np.cumsum(counts, dtype=np.int64) + counts
        return np.arange(sum(counts)) + np.repeat(shifts, counts)

    def positions(self, rows: RowSet) -> Integers:
        """Each row's position on every axis, as RoPE and position tables take it."""
        positions = np.repeat(self.places(rows)[:, None], AXES, axis=1)
        if self.has_positions and not isinstance(rows, Unfolded):
            for entry, first, count, start in self._each_run(rows):
                offset = start - entry.start
                for axis, given in enumerate(entry.positions):  # The last serves those beyond it.
                    positions[first : first + count, axis:].T[:] = given[offset : offset + count]
        return positions

    @property
    def types(self) -> list[int]:
        return [
            kind
            for e in self.entries
            for kind in (e.types if len(e.types) else [0] * len(e.tokens))
        ]

    @property
    def states(self) -> list[int]:
        """For each entry, the slot of its recurrent state, or -1 at the start of a sequence."""
        return [entry.state if entry.start else -1 for entry in self.entries]

    @property
    def saves(self) -> list[int]:
        """For each row, the slot that takes the recurrent state after it, or -1."""
        slots = [-1] * self.count(ALL)
        for entry, first, _, _ in self._each_run(ALL):
            for count, slot in entry.saves:
                slots[first + count - 1] = slot
        return slots

    def wants(self, vocab_size: int) -> list[tuple[int, float]]:
        """For each entry, its top_k, and a temperature that is 0 or safe to divide by."""
        wants = (entry.want for entry in self.entries)
        return [
            (min(w.top_k, vocab_size), w.temperature and max(w.temperature, 1e-30)) for w in wants
        ]

    def adapters(self, rows: RowSet) -> Iterator[tuple[range, int, float]]:
        """Which of these rows use which adapter, at what scale. A row's adapters come in order."""
        for entry, first, count, start in self._each_run(rows):
            for adapter, scale, applies_from in entry.adapters:
                yield range(first + max(applies_from - start, 0), first + count), adapter, scale

    def windows(self, rows: Unfolded) -> Integers:
        """For each unfolded row, the parent's rows that it is made of, with -1 for padding."""
        size, stride, padding = rows.how
        counts, whole = self.runs(rows).counts, self.runs(rows.parent).counts
        lengths = np.repeat(whole, counts)[:, None]
        firsts = np.repeat(np.cumsum(whole), counts)[:, None] - lengths
        places = self.places(rows)[:, None] * stride - padding + np.arange(size)
        return np.where((places >= 0) & (places < lengths), firsts + places, -1)

    def _each_run(self, rows: RowSet) -> Iterator[tuple[Entry, int, int, int]]:
        """Each entry with its first row, its number of rows, and the first one's place."""
        (counts, starts, _), first = self.runs(rows), 0
        for entry, count, start in zip(self.entries, counts, starts, strict=True):
            yield entry, first, count, start
            first += count

    def _find_runs(self, rows: RowSet) -> Runs:
        runs = counts, starts, sources = Runs([], [], [])
        if rows.parent is None:
            for entry in self.entries:
                counts.append(len(entry.tokens))
                starts.append(entry.start)
                sources.extend(entry.tokens)
        elif isinstance(rows, Unfolded):
            counts += map(rows.how.count, self.runs(rows.parent).counts)
            starts += [0] * len(counts)
        else:
            for entry, first, whole, start in self._each_run(rows.parent):
                if rows is WANTED:
                    skipped, count = whole - entry.want.rows, entry.want.rows
                elif rows is SCORED:
                    skipped, count = 0, 0 if entry.want.hidden else whole
                else:
                    skipped, count = 0, 1
                counts.append(count)
                starts.append(start + skipped)
                sources += range(first + skipped, first + skipped + count)
        return runs
