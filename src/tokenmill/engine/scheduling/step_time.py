"""Predicts how long a step will take, and so how many rows of a prompt fit in one."""

from collections.abc import Iterable

from tokenmill.runtime.batch import Entry

DECODE_STEP_SECONDS = 0.25
"""The target for a step in which some sequence is waiting for its next token."""
PREFILL_STEP_SECONDS = 1.0
"""The target for any other step, and so the longest that a new request goes unnoticed."""


class StepTimeModel:
    """A model of one runner's step time, fitted to the steps so far.

    It has three costs: reading the weights once, multiplying each row by them, and attending to
    each position. The first two overlap, so the model takes a smooth maximum of them. The third is
    proportional to the step's `depth`: the sum of the positions of its rows.
    """

    def __init__(self, row: float = 0.002, min_chunk: int = 0) -> None:
        """`min_chunk` is the runner's. While answers are running, a quarter of it applies."""
        self._min_chunk = min_chunk
        # Only the proportions matter: the first step sets the scale.
        self._weights, self._row, self._position = 4 * row, row, row / 3000
        self._widest = 0
        self.steps, self.latest = 0, (0, 0.0)
        """How many steps it has seen, and the last one's rows and seconds."""

    def seconds(self, rows: int, depth: int) -> float:
        matmul: float = (self._weights**3 + (self._row * rows) ** 3) ** (1 / 3)
        return matmul + self._position * depth

    def observe(self, rows: int, depth: int, seconds: float) -> None:
        """Scale each cost by the prediction's error, weighted by its share of the prediction."""
        self.steps, self.latest = self.steps + 1, (rows, seconds)
        if rows == 1 and self.steps > 64 and self.steps % 8:
            return  # Single-row steps are all alike, so most skip the cost of this method.
        predicted = self.seconds(rows, depth)
        error = max(seconds, 1e-6) / predicted
        # The first steps may be slowed many times over by reading the weights from disk.
        if self.steps == 1 or (self.steps <= 4 and error < 0.5):
            self._weights *= error
            self._row *= error
            self._position *= error
            self._widest = rows
            return
        # Short steps are noisy and frequent, so each of them corrects less.
        error = min(max(error, 0.25), 4.0) ** (0.1 + 0.7 * rows / (rows + 32))
        attention = self._position * depth / predicted
        weights = (1 - attention) / (1 + (self._row * rows / self._weights) ** 3)
        self._weights *= error**weights
        self._row *= error ** (1 - attention - weights)
        self._position *= error**attention
        self._widest = max(self._widest, rows)

    def rows_within(self, seconds: float, position: int) -> int:
        """How many consecutive rows, from `position` on, add this much time to a step."""
        rows = max(seconds, 0.0) / (self._row + self._position * position)
        rows = seconds / (self._row + self._position * (position + rows / 2))
        # Do not extrapolate far beyond the largest step that has been measured.
        return min(max(int(rows), 0), max(32, 2 * self._widest))

    def prefill_rows(self, rows: int, depth: int, position: int, *, first: bool) -> int:
        """How many rows of a prompt, from `position` on, may join a step of `rows` and `depth`.

        The `first` prompt of a step always gets some, however slow decoding is.
        """
        target = DECODE_STEP_SECONDS if rows else PREFILL_STEP_SECONDS
        left = target - self._row * rows - self._position * depth
        if not first:
            return max(self.rows_within(left, position), self._min_chunk // 4 - rows)
        least = self._min_chunk // 4 if rows else self._min_chunk
        seconds = max(left, DECODE_STEP_SECONDS / 3, self._weights)
        return max(self.rows_within(seconds, position), least, 1)


def media_seconds(step_seconds: float, *, decoding: bool) -> float:
    """How long to work on media after a step: as long as a prompt could have added to it.

    However slow the steps are, media get a quarter of the time.
    """
    target = DECODE_STEP_SECONDS if decoding else PREFILL_STEP_SECONDS
    return max(target - step_seconds, step_seconds / 3)


def depth_of(start: int, rows: int) -> int:
    """The sum of the positions of consecutive rows."""
    return rows * start + rows * (rows - 1) // 2


def load_of(entries: Iterable[Entry]) -> tuple[int, int]:
    """The rows and the depth of a step."""
    rows = depth = 0
    for entry in entries:
        rows += len(entry.tokens)
        depth += depth_of(entry.start, len(entry.tokens))
    return rows, depth
