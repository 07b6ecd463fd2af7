"""Records of 64-bit integers, through which Python tells the kernels what a step holds."""

import numpy as np

from tokenmill.devices.cpu.ir import I64, Code, Value

SEGMENT = 256
"""Attention reduces so many positions at a time, counted from the start of the sequence."""
BLOCK_TOKENS = 16


class Record:
    def __init__(self, *fields: str) -> None:
        self.fields = fields

    def array(self, count: int) -> np.ndarray:
        return np.zeros(count * len(self.fields), np.int64)

    def offset(self, field: str) -> int:
        return 8 * self.fields.index(field)

    def view(self, record: np.ndarray, field: str) -> np.ndarray:
        """An array that starts at a field of the first record."""
        return record[self.fields.index(field) :]

    def at(self, records: Value, index: Value | int, field: str) -> Value:
        return records + index * (8 * len(self.fields)) + self.offset(field)

    def read(self, k: Code, records: Value, index: Value | int, field: str) -> Value:
        return k.load(I64, self.at(records, index, field))

    def write(self, k: Code, records: Value, index: Value | int, **fields: Value) -> None:
        for field, value in fields.items():
            k.store(self.at(records, index, field), value)


HEADER = Record("rows", "blocks", "splits", "attention_tasks", "merge_tasks")
ROW = Record("source", "position", "table")
"""The source is a picked row's number among the rows that it is picked from. The table is where its
sequence's pages start in the step's page table."""
BLOCK = Record("first", "tokens", "shared", "segments")
"""Consecutive rows that attend together to the first `shared` segments, and each alone to the rest.
They lie in one segment of one sequence, or else each is of another sequence, and those have the
same pages in the shared segments."""
RUN = Record("first", "tokens", "state")
"""A sequence's rows, and the slot of its recurrent state, which is -1 at its start."""
