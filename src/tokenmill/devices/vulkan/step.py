"""A step as the kernels read it: lists that the host writes into memory which the card can see.

A list is made when lowering first asks for it, and from then on it is written for every step. Most
depend only on `Step.outline`, so they are worked out ahead, while the card runs the step before.
"""

from collections.abc import Callable, Hashable
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.vulkan.cache import Slots
from tokenmill.devices.vulkan.gpu import Arena, Gpu, mapped
from tokenmill.devices.vulkan.ir import Array
from tokenmill.devices.vulkan.kernels.attention import QUERIES, STRETCH
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.graph.graph import ALL, Routed, RowSet, Unfolded
from tokenmill.graph.ops import Rotary
from tokenmill.runtime.batch import PAGE_TOKENS, pages_for
from tokenmill.runtime.page_list import PageList
from tokenmill.runtime.step import Step, StepLimits, TableKind

Mask = Literal["causal", "bidirectional", "cross", "input"]
"""The keys that a query sees: up to its own, up to its entry's last, an encoder's output, or all
rows of its own input to an encoder."""

Bound = Callable[[], int]
"""Gives one of the current step's counts, rounded up to a power of two."""

_BY_CONTENTS = {"tokens", "types", "page", "window_page", "cross", "states", "saves", "scales"}
"""The lists that a step's outline does not decide."""


class _List(NamedTuple):
    array: Array
    target: NDArray[Any]
    """The same memory, as the host sees it."""
    compute: Callable[[Step], Any]


class _PlannedStep(NamedTuple):
    """All that a step's outline decides, ready to be copied."""

    outline: object
    copies: list[tuple[memoryview, bytes]]
    bounds: dict[Hashable, int]


class StepLists:
    def __init__(self, gpu: Gpu, limits: StepLimits) -> None:
        self._arena, self._limits = Arena(gpu, "upload"), limits
        self._lists: dict[Hashable, _List] = {}
        self._counts: dict[Hashable, Callable[[Step], int]] = {}
        self._by_outline: list[_List] = []
        self._by_contents: list[_List] = []
        self._plan = self._written = _PlannedStep(None, [], {})
        self._is_adapted = False

    def plan(self, step: Step) -> None:
        """Works out the lists for a step that may come. The card's are left as they are."""
        copies = []
        for each in self._by_outline:
            if len(values := np.asarray(each.compute(step), each.target.dtype)):
                copies.append((each.target[: len(values)].data.cast("B"), values.tobytes()))
        counts = ((key, count(step)) for key, count in self._counts.items())
        bounds = {key: n and 1 << (n - 1).bit_length() for key, n in counts}
        self._plan = _PlannedStep(step.outline, copies, bounds)

    def write(self, step: Step) -> None:
        if not self._plan.outline or self._plan.outline != step.outline:
            self.plan(step)
        self._written = self._plan
        for target, content in self._written.copies:
            target[:] = content
        for each in self._by_contents:
            if len(values := each.compute(step)):
                each.target[: len(values)] = values
        self._is_adapted = any(entry.adapters for entry in step.entries)

    def size(self) -> Hashable:
        """Steps of one size have the same grids."""
        return self._is_adapted, *self._written.bounds.values()

    # For the grids.

    def bound(self, rows: RowSet) -> Bound:
        if isinstance(rows, Routed):
            tokens = self.bound(rows.parent)
            return lambda: tokens() * rows.top_k
        return self._bound(rows, lambda step: step.count(rows))

    def block_bound(self, rows: RowSet) -> Bound:
        def count(step: Step) -> int:
            return sum(-(-count // QUERIES) for count in step.runs(rows).counts)

        return self._bound(("blocks", rows), count)

    def entry_bound(self) -> Bound:
        return self._bound("entries", lambda step: len(step.entries))

    def stretch_bound(self, most: int) -> Bound:
        """The longest sequence's number of `STRETCH` keys, but at most `most`."""

        def count(step: Step) -> int:
            return min(-(-max(step.position_limit, *step.cross_lengths) // STRETCH), most)

        return self._bound(("stretches", most), count)

    def is_adapted(self) -> Bound:
        return lambda: self._is_adapted

    # For the kernels.

    def count(self, rows: RowSet) -> RowCount:
        if isinstance(rows, Routed):
            return self.count(rows.parent)._replace(times=rows.top_k)
        return RowCount(self._list("count", rows, lambda step: [step.count(rows)], length=1))

    def sources(self, rows: RowSet) -> Array:
        """Each row's token, or the row of the parent that it was picked from."""
        name = "sources" if rows.parent else "tokens"
        return self._list(name, rows, lambda step: step.runs(rows).sources)

    def types(self, rows: RowSet) -> Array:
        return self._list("types", rows, lambda step: step.types)

    def positions(self, rows: RowSet) -> Array:
        return self._list("positions", rows, lambda step: step.positions(rows)[:, 0])

    def given(self) -> Array:
        """1 for each row whose entry brings its embedding."""

        def compute(step: Step) -> list[int]:
            flags = [0] * step.count(ALL)
            for first, values in step.given:
                flags[first : first + len(values)] = [1] * len(values)
            return flags

        return self._list("given", ALL, compute)

    def windows(self, rows: Unfolded) -> Array:
        return self._list("windows", rows, lambda step: step.windows(rows), rows.how.size)

    def angles(self, rows: RowSet, rotary: Rotary) -> Array:
        """Each row's cosines and sines. A card's own are too coarse at far positions."""
        pairs = len(rotary.frequencies)

        def compute(step: Step) -> NDArray[Any]:
            if not step.has_positions:
                return rotary.table([place for _, place in _places(step, rows)])
            on_axes = np.stack([rotary.table(axis) for axis in step.positions(rows).T.tolist()])
            return on_axes[(rotary.axes or (0,) * pairs) * 2, :, np.arange(2 * pairs)].T

        return self._list(rotary, rows, compute, 2 * pairs, np.float32)

    def pages(self, kind: TableKind, slots: Slots) -> Array:
        """The addresses of all entries' pages, end to end."""
        known: dict[Hashable, NDArray[Any]] = {}

        def compute(step: Step) -> NDArray[Any]:
            before, runs = known.copy(), []
            known.clear()
            for ids, count in zip(*step.page_table(kind)[:2], strict=True):
                key = (ids.identity, ids.edits, count) if isinstance(ids, PageList) else object()
                if (run := before.get(key)) is None:  # Ids before a window may be any number.
                    run = slots.addresses.take(np.array(ids[:count], int), mode="clip")
                runs.append(known.setdefault(key, run))
            return np.concatenate(runs)

        tokens = self._limits.cross_context if kind == "cross" else self._limits.context
        return self._list(
            kind, ALL, compute, 0, np.uint64, self._limits.entries * pages_for(tokens)
        )

    def places(self, rows: RowSet, mask: Mask, keys: RowSet = ALL) -> Array:
        """For each row: where its entry's keys start among the tokens of `pages`, its place in its
        sequence, and the place after the last key that it sees."""

        def compute(step: Step) -> list[tuple[int, int, int, int]]:
            if mask == "input":
                ends = sizes = step.runs(keys).counts
            else:
                ends = [entry.start + len(entry.tokens) for entry in step.entries]
                ends = step.cross_lengths if mask == "cross" else ends
                sizes = [PAGE_TOKENS * pages_for(end) for end in ends]
            starts, causal = [0, *accumulate(sizes)], mask == "causal"
            return [(starts[i], p, p + 1 if causal else ends[i], 0) for i, p in _places(step, rows)]

        return self._list((mask, keys), rows, compute, 4)

    def blocks(self, rows: RowSet) -> Array:
        """The number of blocks, and then each one's first row and its rows, all of one entry."""

        def compute(step: Step) -> list[tuple[int, int]]:
            counts = step.runs(rows).counts
            blocks = [
                (end - left, min(left, QUERIES))
                for end, count in zip(accumulate(counts), counts, strict=True)
                for left in range(count, 0, -QUERIES)
            ]
            return [(len(blocks), 0), *blocks]

        return self._list("blocks", rows, compute, 2, length=self._limits.capacity(rows) + 1)

    def entries(self) -> Array:
        """The number of entries, each one's first row, and the number of all rows."""

        def compute(step: Step) -> list[int]:
            return [len(step.entries), 0, *accumulate(step.runs(ALL).counts)]

        return self._list("entries", ALL, compute, length=self._limits.entries + 2)

    def states(self, which: Literal["states", "saves"], slots: Slots) -> Array:
        """`Step.states` or `Step.saves`, as addresses."""
        return self._list(
            which, ALL, lambda step: slots.addresses[getattr(step, which)], 0, np.uint64
        )

    def wants(self, rows: RowSet, vocab_size: int) -> Array:
        """Each row's top_k and temperature."""

        def compute(step: Step) -> list[tuple[int, float]]:
            wants = step.wants(vocab_size)
            return [wants[entry] for entry, _ in _places(step, rows)]

        return self._list(("wants", vocab_size), rows, compute, 2, np.float32)

    def scales(self, rows: RowSet, adapters: int) -> Array:
        """Each row's scale for each adapter."""

        def compute(step: Step) -> NDArray[np.float32]:
            scales = np.zeros((step.count(rows), adapters), np.float32)
            for users, adapter, scale in step.adapters(rows):
                scales[users.start : users.stop, adapter] = scale
            return scales

        return self._list("scales", rows, compute, adapters, np.float32)

    def _bound(self, key: Hashable, count: Callable[[Step], int]) -> Bound:
        self._counts.setdefault(key, count)
        return lambda: self._written.bounds[key]

    def _list(
        self,
        name: Hashable,
        rows: RowSet,
        compute: Callable[[Step], Any],
        width: int = 0,
        dtype: type = np.int32,
        length: int = 0,
    ) -> Array:
        """By default it has an item for each row."""
        if (key := (name, rows)) not in self._lists:
            count = (length or self._limits.capacity(rows)) * max(width, 1)
            array = self._arena.take(count * np.dtype(dtype).itemsize).holding(dtype, width)
            target = mapped(array, count, dtype).reshape((-1, width) if width else -1)
            self._lists[key] = new = _List(array, target, compute)
            (self._by_contents if name in _BY_CONTENTS else self._by_outline).append(new)
        return self._lists[key].array


def _places(step: Step, rows: RowSet) -> list[tuple[int, int]]:
    """Each row's entry, and its place in its sequence."""
    runs = enumerate(zip(*step.runs(rows)[:2], strict=True))
    return [(i, place) for i, (count, start) in runs for place in range(start, start + count)]
