"""Checks of a batch against its runner, since generated code has none of its own."""

import math
from collections.abc import Sequence, Sized

import numpy as np

from tokenmill.graph.ops import AXES
from tokenmill.graph.tensor import Floats
from tokenmill.runtime.batch import (
    MAX_TOP_K,
    PAGE_TOKENS,
    Batch,
    Cross,
    Entry,
    Kind,
    Move,
    Runner,
    first_seen,
    pages_for,
)
from tokenmill.runtime.page_list import PageList, all_below


def check(batch: Batch, runner: Runner, max_rows: int | None = None) -> None:
    """Refuse whatever would take generated code, which checks nothing, out of its buffers."""
    rows = 0
    for entry in batch.entries:
        tokens, start, pages, want = entry.tokens, entry.start, entry.pages, entry.want
        rows += len(tokens)
        end = start + len(tokens)
        if not tokens or min(tokens) < 0 or max(tokens) >= runner.vocab_size:
            raise ValueError("an entry has no tokens, or one outside the vocabulary")
        if start < 0 or end > runner.context:
            raise ValueError(f"positions {start} to {end} are outside the context")
        if len(pages) * PAGE_TOKENS < end or not all_below(pages, runner.pages):
            raise ValueError("an entry's pages are too few, or outside the cache")
        if not (0 <= want.rows <= len(tokens) and 1 <= want.top_k <= MAX_TOP_K):
            raise ValueError(f"{want} is out of range")
        if runner.window:
            _check_window(entry, runner)
        if runner.states:
            _check_states(entry, runner)
        if want.hidden or entry.adapters or entry.positions or entry.embeddings or entry.cross:
            _check_extras(entry, runner)
    if rows > (most := runner.max_rows if max_rows is None else max_rows):
        raise ValueError(f"{rows} rows are more than the {most} that a batch holds")
    for copies, count in (batch.copies, runner.pages), (batch.window_copies, runner.window_pages):
        if copies and any(not 0 <= page < count for copy in copies for page in copy):
            raise ValueError("a copied page is outside the cache")
    if runner.cross_context and not all(entry.cross for entry in batch.entries):
        raise ValueError("an entry lacks the encoder's output that this model attends to")
    for move in batch.moves:
        _check_move(move, runner)
    for values, pages in batch.projections:
        check_floats(values, runner.cross_width)
        _check_cross(Cross(pages, len(values)), runner)


def check_floats(values: Floats | None, width: int) -> None:
    if not width:
        raise ValueError("this model takes no rows of floats")
    if values is None or values.dtype != np.float32 or values.shape[1:] != (width,):
        raise ValueError(f"this model takes rows of {width} float32 values")


def check_positions(positions: Sequence[Sequence[int]], rows: int, context: int) -> None:
    if len(positions) > AXES or any(len(axis) != rows for axis in positions):
        raise ValueError(f"positions have up to {AXES} axes, each with a number for every row")
    if min(map(min, positions)) < 0 or max(map(max, positions)) >= context:
        raise ValueError("a position is outside the context")


def check_slot(kind: Kind, slot: int, runner: Runner, data: Sized | None = None) -> None:
    count = {"page": runner.pages, "window_page": runner.window_pages, "state": runner.states}[kind]
    if not (runner.pages and 0 <= slot < count):
        raise ValueError(f"{kind} {slot} is outside the cache")
    if data is not None and len(data) != runner.slot_bytes(kind):
        raise ValueError(f"a {kind} has {runner.slot_bytes(kind)} bytes, and not {len(data)}")


def _check_extras(entry: Entry, runner: Runner) -> None:
    if entry.want.hidden and not runner.hidden_width:
        raise ValueError("this model offers no hidden states")
    if entry.adapters:
        indices = [-1, *(adapting.adapter for adapting in entry.adapters), runner.adapters]
        if indices != sorted(set(indices)):
            raise ValueError("an entry names an adapter twice, out of order, or that is not loaded")
        if not all(math.isfinite(adapting.scale) for adapting in entry.adapters):
            raise ValueError("an adapter's scale is not a finite number")
    if entry.positions:
        check_positions(entry.positions, len(entry.tokens), runner.context)
    end = 0
    for offset, values in entry.embeddings:
        check_floats(values, runner.embedding_width)
        if not end <= offset <= len(entry.tokens) - len(values):
            raise ValueError("an entry's embeddings overlap, or lie outside its tokens")
        end = offset + len(values)
    if entry.cross:
        _check_cross(entry.cross, runner)


def _check_cross(cross: Cross, runner: Runner) -> None:
    if not 0 < cross.rows <= runner.cross_context:
        raise ValueError(f"this model cannot attend to an encoder's output of {cross.rows} rows")
    _check_pages(cross.pages, 0, cross.rows, runner.pages)


def _check_move(move: Move, runner: Runner) -> None:
    if not runner.movable:
        raise ValueError("this model's keys cannot be moved")
    _check_pages(move.source_pages, move.source, len(move.turns), runner.pages)
    _check_pages(move.target_pages, move.target, len(move.turns), runner.pages)


def _check_pages(pages: Sequence[int], start: int, tokens: int, count: int) -> None:
    used = pages[start // PAGE_TOKENS : pages_for(start + tokens)] if tokens else ()
    if start < 0 or len(pages) < pages_for(start + tokens) or not all(0 <= p < count for p in used):
        raise ValueError("the pages are too few, or outside the cache")


def _check_window(entry: Entry, runner: Runner) -> None:
    pages, count = entry.window_pages, pages_for(entry.start + len(entry.tokens))
    first = first_seen(entry.start, runner.window)
    used = pages if isinstance(pages, PageList) else pages[first:count]
    if len(pages) < count or not all_below(used, runner.window_pages):
        raise ValueError("an entry's window pages are too few, or outside the cache")


def _check_states(entry: Entry, runner: Runner) -> None:
    if not all(0 <= slot < runner.states for _, slot in [(0, entry.state), *entry.saves]):
        raise ValueError("an entry's state is outside the cache")
    counts = [0, *(count for count, _ in entry.saves), len(entry.tokens) + 1]
    if counts != sorted(set(counts)):
        raise ValueError("an entry saves a state twice, out of order, or that it does not reach")
