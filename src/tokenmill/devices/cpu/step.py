"""A step as the CPU's kernels read it. Each class holds some arrays, and `write`s them anew.

Token ids and positions change in every step, and are written through memoryviews: the kernels have
pushed NumPy's code out of the CPU's caches, and fetching it takes longer than the work.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill.devices.cpu import memory
from tokenmill.devices.cpu.kernels import experts, key_blocks, matmul
from tokenmill.devices.cpu.kernels.lora import USE
from tokenmill.devices.cpu.kernels.records import BLOCK, BLOCK_TOKENS, HEADER, ROW, RUN, SEGMENT
from tokenmill.graph.graph import ALL, SCORED, PerHead, Routed, RowSet, Unfolded
from tokenmill.graph.ops import AXES, Rotary
from tokenmill.runtime.batch import PAGE_TOKENS
from tokenmill.runtime.page_list import PageList, common_length
from tokenmill.runtime.step import Step, StepLimits, TableKind, room_for

MAX_PARTIALS = 1024
"""Rows times splits: what the buffer of attention's partial results holds."""
_SPLITS_PER_PART, _MOST_PARTS = 4, 16
"""Merging many splits takes long enough to share a row's heads among threads."""


class StepArrays(Protocol):
    def write(self, step: Step) -> None: ...


class ByShape:
    """Arrays that `Step.shape` alone decides. They are not written again while that is the same."""


class RowList(ByShape):
    """How many rows a row set has, and for picked rows the source of each."""

    def __init__(self, limits: StepLimits, rows: RowSet) -> None:
        self._rows, capacity = rows, limits.capacity(rows)
        self.header, self.records = HEADER.array(1), ROW.array(capacity)
        self.count = HEADER.view(self.header, "rows")

    def write(self, step: Step) -> None:
        if not isinstance(self._rows, Routed):  # The kernel that chooses experts writes those.
            counts, _, sources = step.runs(self._rows)
            self.count[0] = sum(counts)
            if self._rows.parent:
                self.records[:: len(ROW.fields)][: len(sources)] = sources


class TokenIds:
    def __init__(self, limits: StepLimits) -> None:
        self.ids = np.zeros(limits.rows, np.int64)
        self._words = self.ids.data

    def write(self, step: Step) -> None:
        row = 0
        for entry in step.entries:
            for token in entry.tokens:
                self._words[row] = token
                row += 1


class ExpertChoices(ByShape):
    def __init__(self, limits: StepLimits, rows: Routed) -> None:
        self.blocks = matmul.EXPERT_BLOCK.array(limits.capacity(rows))
        self.choices = experts.CHOICE.array(limits.capacity(rows))

    def write(self, step: Step) -> None:
        """The kernel that chooses experts does that."""


class HeadBlocks(ByShape):
    """The rows of heads, counted and cut into blocks as a kernel does for the rows of experts."""

    def __init__(self, limits: StepLimits, rows: PerHead, listed: RowList) -> None:
        self._rows, self._header = rows, listed.header
        self.blocks = matmul.EXPERT_BLOCK.array(limits.capacity(rows))

    def write(self, step: Step) -> None:
        tokens, heads = step.count(self._rows.parent), self._rows.experts
        words = [
            word
            for head in range(heads)
            for first in range(0, tokens, matmul.BLOCK)
            for word in (head * tokens + first, min(tokens - first, matmul.BLOCK), head)
        ]
        self.blocks[: len(words)] = words
        self._header[:2] = heads * tokens, len(words) // len(matmul.EXPERT_BLOCK.fields)


class RowPositions:
    """If the first word is 1, each row's axes follow. Otherwise `PagedRows` has the positions."""

    def __init__(self, limits: StepLimits, rows: RowSet, always: bool) -> None:
        self._rows, self._always = rows, always
        self.words = np.zeros(1 + AXES * limits.capacity(rows), np.int64)
        self._listed = self.words.data

    def write(self, step: Step) -> None:
        self._listed[0] = listed = self._always or step.has_positions
        if listed:
            positions = step.positions(self._rows)
            self.words[1 : 1 + positions.size] = positions.ravel()


class _BlockRecord(NamedTuple):
    """A record of `BLOCK`."""

    first: int
    tokens: int
    shared: int
    segments: int


class PagedRows:
    """Rows that read or write the cache: their places, page tables and blocks.

    With fewer blocks than `busy_blocks`, threads would be short of work, so each segment of a
    sequence becomes a task of its own. If it `shares`, the single rows of neighbouring sequences
    with a common prefix form one block, which reads those pages once.
    """

    def __init__(
        self, limits: StepLimits, rows: RowSet, shares: bool, cross: bool, busy_blocks: int
    ) -> None:
        self._rows, self._shares, self._cross, self._busy_blocks = rows, shares, cross, busy_blocks
        self.header = HEADER.array(1)
        self.records, self.blocks = ROW.array(limits.rows), BLOCK.array(limits.rows)
        self._positions = ROW.view(self.records, "position")[:: len(ROW.fields)].data
        self._count = 0
        self._successor: object = None
        """The shape and starts of a step that would differ from the last only in its positions."""

    def write(self, step: Step) -> None:
        if (step.shape, step.starts) == self._successor:
            for row in range(self._count):
                self._positions[row] += 1
        elif not self._plan(step):
            self._successor = None
            return
        # Blocks, splits and the page table's offsets change only where a page starts.
        self._successor = step.shape, [n + 1 for n in step.starts if (n + 1) % PAGE_TOKENS]

    def _plan(self, step: Step) -> bool:
        """Writes all the arrays. Tells whether they would hold for any pages a token later."""
        counts, starts, _ = step.runs(self._rows)
        tables = step.page_table("cross" if self._cross else "page").offsets
        runs = list(zip(counts, starts, tables, step.entries, strict=True))
        if self._cross:
            # Causal attention from the encoder's last position sees all of its output.
            each = zip(runs, step.cross_lengths, strict=True)
            runs = [(1, end - 1, *run[2:]) for run, end in each for _ in range(run[0])]
        count = sum(counts)
        splits = max([(start + n - 1) // SEGMENT for n, start, _, _ in runs if n], default=0) + 1
        most_sharing = BLOCK_TOKENS
        if count * splits > MAX_PARTIALS:  # Only blocks can then keep the threads busy.
            splits, most_sharing = 1, min(count // self._busy_blocks, BLOCK_TOKENS)

        records: list[int] = []
        blocks: list[_BlockRecord] = []
        first_pages: Sequence[int] = ()  # Of the last block's first row, while others may join it.
        first_start = 0
        for length, start, table, entry in runs:
            row, end = len(records) // len(ROW.fields), start + length
            for position in range(start, end):
                records += (0, position, table)
            if length == 1 and first_pages and (last := blocks[-1]).tokens < most_sharing:
                in_same_pages = common_length(entry.pages, first_pages) * PAGE_TOKENS
                common = min(start, first_start, in_same_pages) // SEGMENT
                if common and (last.tokens == 1 or common >= last.shared):
                    segments = max(last.segments, start // SEGMENT + 1)
                    blocks[-1] = _BlockRecord(
                        last.first, last.tokens + 1, min(last.shared, common), segments
                    )
                    continue
            if length:
                first_pages, first_start = (
                    entry.pages if length == 1 and self._shares else (),
                    start,
                )
            while start < end:
                tokens = min(end - start, SEGMENT - start % SEGMENT, BLOCK_TOKENS)
                blocks.append(_BlockRecord(row, tokens, start // SEGMENT + 1, start // SEGMENT + 1))
                row, start = row + tokens, start + tokens

        block_count = len(blocks)
        splits = 1 if block_count >= self._busy_blocks else splits
        self.records[: len(records)] = records
        self.blocks[: block_count * len(BLOCK.fields)] = [word for b in blocks for word in b]
        parts = min(-(-splits // _SPLITS_PER_PART), _MOST_PARTS)
        self.header[:] = count, block_count, splits, block_count * splits, count * parts
        self._count = count
        decodes = all(len(entry.tokens) == 1 for entry in step.entries)
        return decodes and block_count == count and not self._cross


class PageIds:
    """The page table. Of a `PageList` that has only grown, just the new ids are written."""

    def __init__(self, limits: StepLimits, kind: TableKind) -> None:
        self._kind, tokens = kind, limits.cross_context if kind == "cross" else limits.context
        self.pages = np.zeros(limits.entries * room_for(tokens), np.int32)
        self._held: dict[int, tuple[PageList, int, int]] = {}
        """By offset: the list that the last step had there, its edits, and the ids written."""

    def write(self, step: Step) -> None:
        before, self._held = self._held, {}
        for pages, count, offset in zip(*step.page_table(self._kind), strict=True):
            done = 0
            if isinstance(pages, PageList):
                if (held := before.get(offset)) and held[0] is pages and held[1] == pages.edits:
                    done = held[2]
                self._held[offset] = pages, pages.edits, count
            if done < count:
                self.pages[offset + done : offset + count] = pages[done:count]


class Angles:
    """RoPE's cosines and sines, filled in as far as sequences reach. They are always computed in
    the same blocks, and so to the same bits."""

    _BLOCK = 256

    def __init__(self, limits: StepLimits, rotary: Rotary) -> None:
        self._rotary, self._filled = rotary, 0
        shape = limits.context + self._BLOCK, 2 * len(rotary.frequencies)
        self.table = memory.allocate(4 * shape[0] * shape[1]).view(np.float32).reshape(shape)

    def write(self, step: Step) -> None:
        while (start := self._filled) < step.position_limit:
            self._filled += self._BLOCK
            self.table[start : self._filled] = self._rotary.table(range(start, self._filled))


class StateRuns:
    """For recurrent layers: each sequence's rows, and the slots that it reads and saves to."""

    def __init__(self, limits: StepLimits) -> None:
        self.count, self.runs = np.zeros(1, np.int64), RUN.array(limits.entries)
        self.saves = np.zeros(limits.rows, np.int64)

    def write(self, step: Step) -> None:
        runs: list[int] = []
        first = 0
        for count, state in zip(step.runs(ALL).counts, step.states, strict=True):
            runs += (first, count, state)
            first += count
        self.count[0], self.runs[: len(runs)] = len(step.entries), runs
        self.saves[:first] = step.saves


class GivenRows:
    """1 for each row whose embedding an entry brings, and else 0."""

    def __init__(self, limits: StepLimits) -> None:
        self.flags = np.zeros(limits.rows, np.float32)
        self._any_set = False

    def write(self, step: Step) -> None:
        if self._any_set:
            self.flags.fill(0)
        self._any_set = bool(step.given)
        for first, values in step.given:
            self.flags[first : first + len(values)] = 1


class TokenTypes:
    def __init__(self, limits: StepLimits) -> None:
        self.types = np.zeros(limits.rows, np.int64)

    def write(self, step: Step) -> None:
        self.types[: step.count(ALL)] = step.types


class TopKSettings(ByShape):
    """Two floats for each scored row: its k, and its temperature."""

    def __init__(self, limits: StepLimits, vocab_size: int) -> None:
        self._vocab_size, self.wants = vocab_size, np.zeros(2 * limits.rows, np.float32)

    def write(self, step: Step) -> None:
        wants: list[float] = []
        for want, count in zip(step.wants(self._vocab_size), step.runs(SCORED).counts, strict=True):
            wants += want * count
        self.wants[: len(wants)] = wants


class AdapterUses:
    """The adapters of a row set: row by row for the product with B, and by adapter for the product
    with A, so that a thread reads each A once. A use is one adapter on two rows."""

    def __init__(self, limits: StepLimits, rows: RowSet, adapters: int) -> None:
        self._rows, capacity = rows, limits.capacity(rows)
        self.count = np.zeros(1, np.int64)
        self.records = USE.array(capacity * adapters).reshape(-1, len(USE.fields))
        self.lists = np.zeros((capacity, 1 + adapters), np.int64)
        self._scales = self.records.view(np.float32)[:, USE.offset("scale 0") // 4 :: 2]

    def write(self, step: Step) -> None:
        lists, by_adapter = self.lists, defaultdict[int, list[tuple[int, float]]](list)
        lists[:, 0] = 0
        for rows, adapter, scale in step.adapters(self._rows):
            for row in rows:
                lists[row, 0] = taken = lists.item(row, 0) + 1
                lists[row, taken] = adapter
                by_adapter[adapter].append((row, scale))
        uses = [
            (adapter, one[0], other[0], one[1], other[1])
            for adapter, own in by_adapter.items()
            for one, other in zip(own[::2], [*own[1::2], own[-1]], strict=False)
        ]
        self.count[0] = count = len(uses)
        if uses:
            self.records[:count, :3], self._scales[:count] = np.hsplit(np.array(uses), [3])


class WindowSources:
    def __init__(self, limits: StepLimits, rows: Unfolded) -> None:
        self._rows = rows
        self.sources = np.zeros((limits.capacity(rows), rows.how.size), np.int64)

    def write(self, step: Step) -> None:
        self.sources[: step.count(self._rows)] = step.windows(self._rows)


class EncoderBlocks:
    """How an encoder's attention is cut into tasks, for queries and keys of these rows."""

    def __init__(self, limits: StepLimits, queries: RowSet, keys: RowSet, size: int) -> None:
        """`size` is the number of queries in a block."""
        self._queries, self._keys, self._size = queries, keys, size
        self.layout = key_blocks.LAYOUT.array(1)
        self.key_blocks = key_blocks.KEY_BLOCK.array(limits.capacity(keys))
        self.query_blocks = key_blocks.QUERY_BLOCK.array(limits.capacity(queries))
        one_input = key_blocks.slots_for(limits.capacity(keys))
        self.most_slots = max(one_input, limits.entries * key_blocks.slots_for(1))

    def write(self, step: Step) -> None:
        keys: list[int] = []
        queries: list[int] = []
        first_query = first_key = slot = 0
        counts = step.runs(self._queries).counts, step.runs(self._keys).counts
        for count, length in zip(*counts, strict=True):
            for place in range(0, count, self._size):
                queries += (
                    first_query + place,
                    min(count - place, self._size),
                    place,
                    length,
                    slot,
                )
            for place in range(0, length, key_blocks.KEYS):
                size = min(length - place, key_blocks.KEYS)
                keys += (first_key + place, size, slot)
                slot += key_blocks.slots_for(size)
            first_query, first_key = first_query + count, first_key + length
        self.key_blocks[: len(keys)], self.query_blocks[: len(queries)] = keys, queries
        self.layout[:] = (
            len(keys) // len(key_blocks.KEY_BLOCK.fields),
            len(queries) // len(key_blocks.QUERY_BLOCK.fields),
            slot,
        )
