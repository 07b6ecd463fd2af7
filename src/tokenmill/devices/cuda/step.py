"""A step as the kernels read it: lists of rows, page tables and adapters' scales, on the card."""

from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import ArrayLike
from triton import next_power_of_2

from tokenmill.devices.cuda.kernels import attention, experts
from tokenmill.devices.cuda.kernels import records as r
from tokenmill.devices.cuda.program import send
from tokenmill.graph.graph import ALL, Routed, RowSet, Unfolded
from tokenmill.graph.ops import AXES
from tokenmill.runtime.batch import pages_for
from tokenmill.runtime.device import Shard
from tokenmill.runtime.step import Step, StepLimits, TableKind

MOST_LANES = 16
GRAPH_ROWS = 128
"""Steps up to this size have their grids rounded up to a power of two, and replay a CUDA graph."""

_BLOCK, _STRETCH, _AXES = int(attention.BLOCK), int(attention.STRETCH), int(r.AXES)
TABLE_FIELDS: dict[TableKind, int] = {
    "page": int(r.TABLE),
    "window_page": int(r.WINDOW_TABLE),
    "cross": int(r.CROSS_TABLE),
}


class HostRecords:
    """A list of rows while it is written: so many for each entry, from a position on."""

    def __init__(self, counts: ArrayLike, starts: ArrayLike = 0) -> None:
        counts = np.asarray(counts, np.int32)
        self.count, firsts = int(counts.sum()), counts.cumsum() - counts
        self.words = np.zeros((1 + max(self.count, len(counts)), int(r.WORDS)), np.int32)
        self.rows, self.entries = self.words[1 : 1 + self.count], self.words[1 : 1 + len(counts)]
        entry, number = np.repeat(np.arange(len(counts)), counts), np.arange(self.count)
        offset = number - firsts[entry]
        self.entries[:, r.FIRST], self.entries[:, r.TOKENS] = firsts, counts
        self.rows[:, r.ENTRY], self.rows[:, r.ORIGIN] = entry, number
        self.rows[:, r.POSITION] = number + (starts - firsts)[entry]
        self.axes = self.rows[:, _AXES : _AXES + AXES]
        self.axes[:] = self.rows[:, r.POSITION, None]
        [opening] = np.nonzero(offset % _BLOCK == 0)
        blocks = self.rows[: len(opening)]
        blocks[:, r.BLOCK_FIRST] = opening
        blocks[:, r.BLOCK_ROWS] = np.minimum(counts[entry] - offset, _BLOCK)[opening]
        self.words[0, :4] = self.count, len(opening), len(counts), 1


class CardRows:
    """A row set's records on the card, and how many of them the next step's grids cover."""

    def __init__(self, capacity: int, entries: int, device: torch.device) -> None:
        self.capacity, size = capacity, 1 + max(capacity, entries)
        self.records = torch.zeros(size, int(r.WORDS), dtype=torch.int32, device=device)
        self.rows = self.blocks = self.entries = 0

    def send(self, records: HostRecords, bound: int | None = None) -> None:
        send(self.records, records.words)
        counts = [bound] * 3 if bound else records.words[0, :3].tolist()
        self.rows, self.blocks, self.entries = counts


class RoutedRows(CardRows):
    """Its records are written by the kernel that sorts rows by expert."""

    def __init__(self, rows: Routed, capacity: int, device: torch.device) -> None:
        super().__init__(capacity, 0, device)
        self._routed = rows
        self.chosen, self.places = self.records.new_zeros(2, capacity)
        self.weights = torch.zeros(capacity, device=device)

    def cover(self, tokens: int) -> None:
        self.rows = tokens * self._routed.top_k
        self.blocks = min(self.rows, self._routed.experts + self.rows // int(experts.BLOCK))


class StepRecords:
    def __init__(self, limits: StepLimits, shard: Shard, device: torch.device) -> None:
        self._limits, self._shard, self._device = limits, shard, device
        self._lists: dict[RowSet, CardRows] = {}
        self._windows: dict[Unfolded, CardRows] = {}
        self.adapted = False
        self.most_lanes = self.lanes = 1
        if not shard.is_encoder:
            context, cross = limits.context, limits.cross_context
            self.most_lanes = min(-(-max(context, cross) // _STRETCH), MOST_LANES)
            size = limits.entries * (2 * pages_for(context) + pages_for(cross))
            self.tables = torch.zeros(size, dtype=torch.int32, device=device)
        self.scales = torch.zeros(limits.rows, max(shard.adapters, 1), device=device)
        """For each row, the scale of each adapter."""

    def rows(self, rows: RowSet) -> CardRows:
        """From now on, these rows are written for each step."""
        if rows not in self._lists:
            if rows.parent:
                self.rows(rows.parent)  # which has to be written first
            capacity = self._limits.capacity(rows)
            self._lists[rows] = (
                RoutedRows(rows, capacity, self._device)
                if isinstance(rows, Routed)
                else CardRows(capacity, self._limits.entries, self._device)
            )
        return self._lists[rows]

    def windows(self, rows: Unfolded) -> CardRows:
        """The parts of each unfolded row, as rows that name their sources."""
        if rows not in self._windows:
            capacity = self._limits.capacity(rows) * rows.how.size
            self._windows[rows] = CardRows(capacity, 1, self._device)
        return self._windows[rows]

    def write(self, step: Step) -> Hashable:
        """Returns what decides the grids, or None if the step is not to replay a CUDA graph."""
        count, decodes = step.count(ALL), not self._shard.is_encoder
        bound = next_power_of_2(count) if decodes and count <= GRAPH_ROWS else None
        ends = (entry.start + len(entry.tokens) for entry in step.entries)
        lanes = min(-(-max(*ends, *step.cross_lengths) // _STRETCH), self.most_lanes)
        self.lanes = next_power_of_2(lanes) if bound else lanes
        written: dict[RowSet, HostRecords] = {}
        for rows, on_card in self._lists.items():
            if isinstance(on_card, RoutedRows) and rows.parent:
                on_card.cover(self._lists[rows.parent].rows)
                continue
            counts, starts, sources = step.runs(rows)
            written[rows] = records = HostRecords(counts, starts)
            records.words[0, r.LANES] = lanes
            records.rows[: len(sources), r.SOURCE] = sources
            if step.has_positions:
                records.axes[:] = step.positions(rows)
            if rows.parent is None:
                self._write_entries(step, records)
            elif sources:
                records.rows[:, r.ORIGIN] = written[rows.parent].rows[sources, r.ORIGIN]
            on_card.send(records, bound)
        for unfolded, on_card in self._windows.items():
            parts = step.windows(unfolded).ravel()
            records = HostRecords([len(parts)])
            records.rows[:, r.SOURCE] = parts
            on_card.send(records)
        return bound and (bound, self.lanes, self.adapted)

    def write_empty(self, bound: int) -> None:
        """No rows, under grids that would cover so many."""
        self.adapted = True
        for rows, on_card in self._lists.items():
            if isinstance(on_card, RoutedRows) and rows.parent:
                on_card.cover(self._lists[rows.parent].rows)
            else:
                on_card.send(HostRecords([]), bound)

    def _write_entries(self, step: Step, records: HostRecords) -> None:
        """What only the list of all rows has."""
        rows, entries = records.rows, records.entries
        for first, values in step.given:
            rows[first : first + len(values), r.IS_GIVEN] = 1
        self.adapted = any(entry.adapters for entry in step.entries)
        if self.adapted:
            scales = np.zeros((records.count, self.scales.shape[1]), np.float32)
            for users, adapter, scale in step.adapters(ALL):
                scales[users.start : users.stop, adapter] = scale
            send(self.scales, scales)
        if self._shard.is_encoder:
            rows[:, r.TYPE] = step.types
            return
        tables: list[int] = []
        for kind, field in TABLE_FIELDS.items():
            lists, counts, _ = step.page_table(kind)
            entries[:, field] = np.cumsum(counts) - counts + len(tables)
            for pages, count in zip(lists, counts, strict=True):
                tables += pages[:count]
        send(self.tables, np.array(tables, np.int32))
        entries[:, r.CROSS_ROWS] = step.cross_lengths
        entries[:, r.END] = [entry.start + len(entry.tokens) for entry in step.entries]
        if any(layer.kind == "state" for layer in self._shard.caches):
            entries[:, r.STATE], rows[:, r.SAVE] = step.states, step.saves
        entries[:, r.TOP_K], temperatures = zip(*step.wants(2**31 - 1), strict=True)
        entries[:, r.TEMPERATURE] = np.array(temperatures, np.float32).view(np.int32)
