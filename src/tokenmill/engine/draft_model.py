"""Guesses the next tokens with a smaller model, for as long as that saves time.

The small model has its own cache. It reads a sequence only when it is about to guess for it, so
it costs nothing while it is backed off.
"""

from time import perf_counter

from tokenmill.backends.batch import PAGE_TOKENS, Batch, Entry, Runner, Want
from tokenmill.engine.cache import PageCache, PageTable
from tokenmill.engine.lookup import Guess
from tokenmill.engine.pacing import STREAM_GAP, Pace, depth_of, load_of
from tokenmill.engine.sequence import Sequence

_LONGEST_DRAFT = 8
_PROBING = 0.015  # the share of time that may go on finding out whether guesses have improved
_HORIZON = 256  # An answer is expected to go on for this long, or for as long again as it has.


class DraftModel:
    def __init__(self, runner: Runner, target: Pace) -> None:
        self._runner, self._target, self._pace = runner, target, Pace(row=0.0001)
        self._context = min(runner.context, runner.pages * PAGE_TOKENS)
        self._cache = PageCache(runner.pages)
        self._tables: dict[Sequence, PageTable] = {}
        self._unchecked: dict[Sequence, tuple[int, list[int]]] = {}  # guesses, and from where
        self._chance, self._trials = 0.7, 4
        self._credit = 0.0  # seconds

    def improve(self, guesses: dict[Sequence, Guess], streams: list[Sequence]) -> None:
        """Guess for those streams where this model is a better bet than what is there."""
        for stream in list(self._unchecked):
            self._check(stream)
        weak = [
            stream
            for stream in streams
            if (stream not in guesses or guesses[stream][0][1] < self._chance)
            and len(stream.tokens) < min(stream.limit - 1, self._context - _LONGEST_DRAFT)
        ]
        if not weak:
            return
        rows, depth = len(streams), sum(stream.computed for stream in streams)
        length, saving = self._best_length(len(weak), rows, depth)
        if length:
            chosen = [s for s in weak if self._lag(s) <= saving * _still_to_come(s)]
        else:
            self._credit += _PROBING * self._target.seconds(rows, depth)
            probe = min(weak, key=self._lag)
            cost = self._lag(probe) + self._pace.seconds(1, probe.computed)
            if cost > self._credit:
                return
            chosen, length = [probe], 1
        started = perf_counter()
        for stream, draft in self._guess(chosen, length).items():
            self._unchecked[stream] = len(stream.tokens), draft
            guesses[stream] = [(token, self._chance**n) for n, token in enumerate(draft, 1)]
        if not saving:
            self._credit -= perf_counter() - started

    def forget(self, sequence: Sequence, *, failed: bool) -> None:
        self._check(sequence)
        if table := self._tables.pop(sequence, None):
            if failed:
                self._cache.discard(table)
            self._cache.release(table)

    def _best_length(self, drafting: int, rows: int, depth: int) -> tuple[int, float]:
        """The length of draft that gives most tokens a second, and the seconds saved on each."""
        plain = best = self._target.seconds(rows, depth) / rows
        guessing = self._pace.seconds(drafting, depth * drafting // rows)
        expected = float(rows)
        for length in range(1, _LONGEST_DRAFT + 1):
            expected += drafting * self._chance**length
            wider = rows + drafting * length
            seconds = length * guessing + self._target.seconds(wider, depth * wider // rows)
            if seconds / expected >= best:
                return length - 1, plain - best
            best = seconds / expected
        return _LONGEST_DRAFT, plain - best

    def _lag(self, stream: Sequence) -> float:
        """The seconds that it would take to catch up with a stream."""
        if stream not in self._tables:
            table = self._tables[stream] = PageTable(stream.tokens)
            # Only full pages, since nothing runs now that could copy a partial one.
            match = self._cache.find(table)
            whole = match._replace(length=len(match.pages) * PAGE_TOKENS, source=None)
            self._cache.adopt(table, whole, [])
        start = self._tables[stream].computed
        return self._extra_seconds(start, len(stream.tokens) - start)

    def _extra_seconds(self, start: int, rows: int) -> float:
        return self._pace.seconds(rows, depth_of(start, rows)) - self._pace.seconds(1, start)

    def _guess(self, streams: list[Sequence], length: int) -> dict[Sequence, list[int]]:
        """Catch up, a bounded piece at a time, and guess for the streams that are level."""
        entries: dict[Sequence, Entry] = {}
        rows, seconds = self._runner.max_rows, STREAM_GAP / 2
        for stream in streams:
            table = self._tables[stream]
            start = table.computed
            room = min(max(self._pace.rows_within(seconds, start), 2), rows)
            if room and self._cache.grow(table, len(table.tokens) + length - 1):
                tokens = table.tokens[start : start + room]
                level = start + len(tokens) == len(table.tokens)
                want = stream.sampler.want if level else Want()
                entries[stream] = Entry(tokens, start, table.pages, want)
                table.computed += len(tokens)
                rows -= len(tokens)
                seconds -= self._extra_seconds(start, len(tokens))
        drafts: dict[Sequence, list[int]] = {s: [] for s, e in entries.items() if e.want.rows}
        for _ in range(length):
            if not entries:
                break
            started = perf_counter()
            outputs = self._runner.run(Batch(list(entries.values())))
            self._pace.learn(*load_of(entries.values()), perf_counter() - started)
            ran, entries = entries, {}
            for (stream, entry), scores in zip(ran.items(), outputs, strict=True):
                if scores:
                    # With the answer's own draw, like distributions give the same token.
                    draft = drafts[stream]
                    draft.append(stream.sampler.choose(scores[0], stream.generated + len(draft)))
                    start = entry.start + len(entry.tokens)
                    entries[stream] = Entry(draft[-1:], start, entry.pages, entry.want)
        return drafts

    def _check(self, stream: Sequence) -> None:
        """Compare the latest guess with what was then sampled, whether it was drafted or not."""
        start, draft = self._unchecked.pop(stream, (0, []))
        right = 0
        for guess, token in zip(draft, stream.tokens[start : start + len(draft)], strict=False):
            self._trials = min(self._trials + 1, 64)
            self._chance += ((guess == token) - self._chance) / self._trials
            if guess != token:
                break
            right += 1
        if draft:  # The last guess was never computed, and the last token must be, for its logits.
            table = self._tables[stream]
            table.computed = min(start + min(right, len(draft) - 1), len(stream.tokens) - 1)
            if table.computed // PAGE_TOKENS > table.sealed:
                self._cache.publish(table)


def _still_to_come(stream: Sequence) -> int:
    return min(stream.limit - len(stream.tokens), max(_HORIZON, stream.generated))
