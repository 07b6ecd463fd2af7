"""Serves a `RowsRequest`, to embed, rerank or score: a model's output rows, and no tokens.

An encoder's inputs bypass the scheduler, and are batched here. A decoder's inputs are sequences
like any others.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from operator import getitem

import numpy as np

from tokenmill.engine.features.media import encode_groups
from tokenmill.engine.loop import EngineLoop, EngineTask, SequenceTask, now
from tokenmill.engine.request import Client, RowsRequest
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.engine.scheduling.step_time import StepTimeModel
from tokenmill.engine.stats import Stats
from tokenmill.errors import EngineError, TokenmillError
from tokenmill.graph.tensor import Floats
from tokenmill.runtime.batch import Entry, Scores
from tokenmill.runtime.encoder import Encoder

RowsCallback = Callable[[list[object] | TokenmillError], None]
_STEP_SECONDS = 0.5
"""The target for an encoder's step, and so the longest that a new request goes unnoticed."""
_MAX_ROWS = 8192


class RowsTask(EngineTask):
    """Collects a result for each input, and sends them all at once."""

    def __init__(self, request: RowsRequest, callback: RowsCallback, client: Client) -> None:
        super().__init__(callback, client)
        self.request = request
        self.next_input = 0
        """The index of the first input that has not been started."""
        self._results: dict[int, object] = {}
        self._ended = False

    def cancel(self) -> None:
        if not self._ended:
            self.fail(EngineError("the request was cancelled"))

    def abort(self) -> None:
        self._ended = True

    def add_output(self, index: int, rows: Floats) -> None:
        if self._ended:
            return
        try:
            self._results[index] = self.request.reduce(index, rows)
        except Exception as error:
            self.fail(error)
            return
        if len(self._results) == len(self.request.inputs):
            self.abort()  # Nothing is left to do, so this only releases the task.
            self.send([[self._results[index] for index in range(len(self._results))]])


class DecoderRowsTask(RowsTask, SequenceTask):
    """A request for a decoder's hidden states, or its logits."""

    def __init__(
        self,
        request: RowsRequest,
        callback: RowsCallback,
        client: Client,
        loop: EngineLoop,
        make_sequence: Callable[[int], Sequence],
    ) -> None:
        """`make_sequence` is given an input's index."""
        super().__init__(request, callback, client)
        self._loop, self._make_sequence = loop, make_sequence
        self._live: dict[Sequence, tuple[int, list[Floats]]] = {}  # the index, and the rows so far
        self._live_tokens = 0

    def start(self) -> None:
        """Queue enough inputs to fill the next step, and no more: there may be thousands."""
        loop, inputs = self._loop, len(self.request.inputs)
        while self.next_input < inputs and self._live_tokens < 2 * loop.runner.max_rows:
            sequence = self._make_sequence(self.next_input)
            self._live[sequence] = self.next_input, []
            self.next_input += 1
            self._live_tokens += len(sequence.tokens)
            loop.register(sequence, self)
            loop.scheduler.add(sequence)

    def advance(self, sequence: Sequence, entry: Entry, rows: list[Scores]) -> None:
        loop, (index, parts) = self._loop, self._live[sequence]
        end = entry.start + len(entry.tokens)
        if entry.want.rows:
            if entry.want.hidden:
                parts.append(loop.runner.hidden(loop.scheduler.scheduled.index(sequence)))
            else:
                parts.append(np.stack([scores.logits() for scores in rows]))
            sequence.next_unscored = end + 1
        loop.scheduler.commit(sequence, entry, end)
        if end == len(sequence.tokens):
            del self._live[sequence]
            self._live_tokens -= end
            loop.totals.prompt_tokens += end - sequence.cached
            loop.totals.cached_tokens += sequence.cached
            loop.remove(sequence, failed=False)
            self.start()
            self.add_output(index, np.concatenate(parts))

    def abort(self) -> None:
        super().abort()
        while self._live:
            self._loop.remove(self._live.popitem()[0], failed=True)


class EncoderTask(RowsTask):
    """A request for an encoder's output."""

    def __init__(
        self,
        request: RowsRequest,
        callback: RowsCallback,
        client: Client,
        batcher: "EncoderBatcher",
    ) -> None:
        super().__init__(request, callback, client)
        self._batcher = batcher

    def start(self) -> None:
        self._batcher.tasks.insert(0, self)

    def abort(self) -> None:
        super().abort()
        if self in self._batcher.tasks:
            self._batcher.tasks.remove(self)


class EncoderBatcher:
    """Fills each of an encoder's steps with inputs from all of its tasks."""

    def __init__(self, encoder: Encoder, totals: Stats) -> None:
        self._encoder, self._totals = encoder, totals
        self._step_time = StepTimeModel(row=0.0002)
        self.tasks: list[EncoderTask] = []
        """In the order of their next turns."""
        self._served: set[str] = set()  # the API keys that had an input in the latest step

    def step(self) -> None:
        parts, rows = self._schedule()
        started = now()
        groups = [partial(getitem, task.request.inputs, part) for task, part in parts.items()]
        outputs = encode_groups(self._encoder, groups)
        seconds = now() - started
        self._step_time.observe(rows, 0, seconds)
        totals = self._totals
        totals.steps += 1
        totals.entries += sum(part.stop - part.start for part in parts.values())
        totals.computed_tokens += rows
        totals.prompt_tokens += rows
        totals.runner_seconds += seconds
        totals.prompt_seconds += seconds
        for (task, part), output in zip(parts.items(), outputs, strict=True):
            if isinstance(output, Exception):
                task.fail(output)
                continue
            for index, own in enumerate(output, part.start):
                task.add_output(index, own)
        totals.step_seconds += now() - started

    def _schedule(self) -> tuple[dict[EncoderTask, slice], int]:
        """The inputs of each task for the next step, and their total rows.

        Inputs are taken round-robin among API keys, and within a key among its tasks, newest first.
        """
        max_rows = min(self._step_time.rows_within(_STEP_SECONDS, 0), _MAX_ROWS)
        by_key: dict[str, deque[EncoderTask]] = {}
        for task in self.tasks:
            by_key.setdefault(task.client.key, deque()).append(task)
        keys = deque(sorted(by_key, key=lambda key: key in self._served))
        parts: dict[EncoderTask, slice] = {}
        rows, exhausted, self._served = 0, list[EncoderTask](), set()
        while keys and (not parts or rows < max_rows):
            tasks = by_key[key := keys.popleft()]
            task = tasks.popleft()
            rows += task.request.inputs[task.next_input].rows
            first = parts[task].start if task in parts else task.next_input
            task.next_input += 1
            parts[task] = slice(first, task.next_input)
            (tasks if task.next_input < len(task.request.inputs) else exhausted).append(task)
            self._served.add(key)
            if tasks:
                keys.append(key)
        # A task with no inputs left stays listed until it gets its outputs, in case the step fails.
        self.tasks = [task for key in keys for task in by_key[key]] + exhausted
        return parts, rows
