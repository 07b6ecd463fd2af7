"""A batch as the kernels read it: records of 64-bit integers, written before each step."""

from collections.abc import Iterable

import numpy as np

from tokenmill.backends.batch import PAGE_TOKENS, Entry
from tokenmill.backends.cpu.ir import I64, Code, Value

MAX_ROWS = 256
SEGMENT = 256
BLOCK_TOKENS = 16
MAX_STATES = 4 * MAX_ROWS
"""Rows times splits: what the buffer of attention's partial results holds."""


class Record:
    def __init__(self, *fields: str) -> None:
        self.fields = fields

    def array(self, count: int) -> np.ndarray:
        return np.zeros(count * len(self.fields), np.int64)

    def offset(self, field: str) -> int:
        return 8 * self.fields.index(field)

    def read(self, k: Code, records: Value, index: Value | int, field: str) -> Value:
        return k.load(I64, records + index * (8 * len(self.fields)) + self.offset(field))


HEADER = Record("rows", "blocks", "splits", "attention_tasks")
ROW = Record("source", "position", "table")
"""The source is a token id; for a wanted row, it is the row's number among all rows."""
BLOCK = Record("first", "tokens")
"""Consecutive rows of one sequence and one segment, which attend together."""


class RowList:
    """All the rows of a step, or its wanted rows."""

    def __init__(self) -> None:
        self.header = HEADER.array(1)
        self.rows = ROW.array(MAX_ROWS)
        self.blocks = BLOCK.array(MAX_ROWS)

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
        if block_count >= busy_blocks or count * splits > MAX_STATES:
            splits = 1
        self.rows[: len(rows)] = rows
        self.blocks[: len(blocks)] = blocks
        self.header[:] = count, block_count, splits, block_count * splits


class Step:
    def __init__(self, context: int) -> None:
        self.all, self.wanted = RowList(), RowList()
        self.tables = np.zeros(MAX_ROWS * -(-context // PAGE_TOKENS), np.int32)
        self.wants = np.zeros(2 * MAX_ROWS, np.float32)

    def write(self, entries: list[Entry], vocab_size: int, busy_blocks: int) -> None:
        runs, wanted = [], []
        tables: list[int] = []
        wants: list[float] = []
        row = 0
        for tokens, start, pages, (count, top_k, temperature) in entries:
            row, end = row + len(tokens), start + len(tokens)
            runs.append((tokens, start, len(tables)))
            wanted.append((range(row - count, row), end - count, len(tables)))
            wants += (min(top_k, vocab_size), temperature and max(temperature, 1e-30)) * count
            tables += pages[: -(-end // PAGE_TOKENS)]
        self.all.write(runs, busy_blocks)
        self.wanted.write(wanted, busy_blocks)
        self.tables[: len(tables)] = tables
        self.wants[: len(wants)] = wants
