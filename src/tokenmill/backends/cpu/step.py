"""A batch as the kernels read it: records of 64-bit integers, written before each step."""

from collections.abc import Iterable

import numpy as np

from tokenmill.backends.batch import Entry, pages_for
from tokenmill.backends.cpu.ir import I64, Code, Value

MAX_ROWS = 256
SEGMENT = 256
BLOCK_TOKENS = 16
MAX_PARTIALS = 4 * MAX_ROWS
"""Rows times splits: what the buffer of attention's partial results holds."""


class Record:
    def __init__(self, *fields: str) -> None:
        self.fields = fields

    def array(self, count: int) -> np.ndarray:
        return np.zeros(count * len(self.fields), np.int64)

    def offset(self, field: str) -> int:
        return 8 * self.fields.index(field)

    def at(self, records: Value, index: Value | int, field: str) -> Value:
        return records + index * (8 * len(self.fields)) + self.offset(field)

    def read(self, k: Code, records: Value, index: Value | int, field: str) -> Value:
        return k.load(I64, self.at(records, index, field))

    def write(self, k: Code, records: Value, index: Value | int, **fields: Value) -> None:
        for field, value in fields.items():
            k.store(self.at(records, index, field), value)


HEADER = Record("rows", "blocks", "splits", "attention_tasks")
ROW = Record("source", "position", "table")
"""The source is a token id; for a wanted or routed row, the row's number among all rows."""
BLOCK = Record("first", "tokens")
"""Consecutive rows of one sequence and one segment, which attend together."""
RUN = Record("first", "tokens", "state")
"""A sequence's rows, and the slot of its recurrent state, which is -1 at its start."""


class RowList:
    """All the rows of a step, or its wanted rows."""

    def __init__(self, capacity: int = MAX_ROWS) -> None:
        self.capacity = capacity
        self.header = HEADER.array(1)
        self.rows = ROW.array(capacity)
        self.blocks = BLOCK.array(capacity)

    def counter(self, field: str) -> int:
        return int(self.header.ctypes.data + HEADER.offset(field))

    def write(self, runs: Iterable[tuple[Iterable[int], int, int]], busy_blocks: int) -> None:
        """A run is a sequence's sources, first position and table. With fewer blocks than
        `busy_blocks`, threads would be short of work, so each segment becomes a task."""
        rows: list[int] = []
        blocks: list[int] = []
        count = deepest = 0
        for sources, start, table in runs:
            for position, source in enumerate(sources, start):
                if position == start or position % SEGMENT == 0 or blocks[-1] == BLOCK_TOKENS:
                    blocks += (count, 0)
                    deepest = max(deepest, position)
                blocks[-1] += 1
                count += 1
                rows += (source, position, table)
        block_count, splits = len(blocks) // 2, deepest // SEGMENT + 1
        if block_count >= busy_blocks or count * splits > MAX_PARTIALS:
            splits = 1
        self.rows[: len(rows)] = rows
        self.blocks[: len(blocks)] = blocks
        self.header[:] = count, block_count, splits, block_count * splits


class Step:
    def __init__(self, context: int, vocab_size: int) -> None:
        self.context, self.vocab_size = context, vocab_size
        self.all, self.wanted = RowList(), RowList()
        self.tables = np.zeros(MAX_ROWS * pages_for(context), np.int32)
        self.window_tables = np.zeros(len(self.tables), np.int32)
        self.run_count, self.runs = np.zeros(1, np.int64), RUN.array(MAX_ROWS)
        self.saves = np.zeros(MAX_ROWS, np.int64)
        """For each row, the slot that takes the state after it, or -1."""
        self.wants = np.zeros(2 * MAX_ROWS, np.float32)

    def write(self, entries: list[Entry], busy_blocks: int) -> None:
        runs, wanted = [], []
        tables: list[int] = []
        wants: list[float] = []
        row = 0
        for tokens, start, pages, (count, top_k, temperature, _), *_ in entries:
            row, end = row + len(tokens), start + len(tokens)
            runs.append((tokens, start, len(tables)))
            wanted.append((range(row - count, row), end - count, len(tables)))
            wants += (min(top_k, self.vocab_size), temperature and max(temperature, 1e-30)) * count
            tables += pages[: pages_for(end)]
        self.all.write(runs, busy_blocks)
        self.wanted.write(wanted, busy_blocks)
        self.tables[: len(tables)] = tables
        self.wants[: len(wants)] = wants

    def write_windows(self, entries: list[Entry]) -> None:
        """The tables lie at the same offsets as those of the other pages."""
        tables: list[int] = []
        for entry in entries:
            tables += entry.window_pages[: pages_for(entry.start + len(entry.tokens))]
        self.window_tables[: len(tables)] = tables

    def write_states(self, entries: list[Entry]) -> None:
        runs: list[int] = []
        row, self.saves[:] = 0, -1
        for entry in entries:
            runs += (row, len(entry.tokens), entry.state if entry.start else -1)
            for count, slot in entry.saves:
                self.saves[row + count - 1] = slot
            row += len(entry.tokens)
        self.runs[: len(runs)], self.run_count[0] = runs, len(entries)
