"""Decides what each step computes. It reads no clock and touches no tensor.

A sequence waits, then its prompt is read in chunks, then it streams. When the cache runs out it is
pre-empted: it waits again, and all that it knows by then is its prompt. Tokens that a grammar
forces are read like a prompt, ahead of all others. A prompt whose next chunk has media that is not
yet encoded is passed over, and left for the loop to see to.
"""

from bisect import bisect_left, insort
from itertools import count
from operator import attrgetter

from tokenmill.backends.batch import PAGE_TOKENS, Batch, Entry, Want
from tokenmill.engine.cache import Cache, Match
from tokenmill.engine.cache.reuse import Reuse
from tokenmill.engine.extras import Media
from tokenmill.engine.pacing import Pace, depth_of
from tokenmill.engine.seats import Seats
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation import Speculator

# Shorter prompts overtake one until this many times its own length has been read.
_PATIENCE = 4
# A prompt waits a step for another that is computing more than this many of its next tokens.
_WORTH_SHARING = 8
_FORESEEN = 32  # A prompt marks where this many of those that wait will leave it.
_rank = attrgetter("rank")


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        max_rows: int,
        pace: Pace,
        speculator: Speculator | None,
        parallel: int | None,
    ) -> None:
        self.cache = cache
        self.waiting: list[Sequence] = []  # by rank; these hold no pages
        self.reading: list[Sequence] = []  # by rank; these hold pages for their whole prompt
        self.streams: list[Sequence] = []  # oldest first; one token short of computed
        self.paused: list[Sequence] = []  # They wait for something other than a step.
        self.planned: list[Sequence] = []  # one for each entry of the latest batch
        self.lacking: dict[Sequence, Media] = {}  # what the latest batch could not have
        self.preemptions = 0
        seats = min(parallel or max_rows, cache.states.seats if cache.states else max_rows)
        self._seats, self._reuse = Seats(max_rows, seats), Reuse(cache)
        self._max_rows, self._pace, self._speculator = max_rows, pace, speculator
        self._arrivals = count()
        self._rows_read = 0
        self._full = False  # The next to wait did not fit, and nothing has come or gone since.

    @property
    def busy(self) -> bool:
        return bool(self.streams or self.reading or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self._take_out(sequence)
        unread = len(sequence.tokens) - self.cache.find(sequence, sequence.reusable).length
        sequence.rank = (self._rows_read + _PATIENCE * unread, next(self._arrivals))
        insort(self.waiting, sequence, key=_rank)
        self._full = False

    def pause(self, sequence: Sequence) -> None:
        """Plan nothing for a sequence until it is resumed. It keeps its pages, if it has any."""
        self._take_out(sequence)
        self.paused.append(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Go on with an answer that has begun, in the next step if there is room.

        Further choices start here too, and find their prompt in the cache.
        """
        self._take_out(sequence)
        if sequence.pages and sequence.computed == len(sequence.tokens) - 1:
            self.streams.append(sequence)
        else:
            sequence.rank = (-1, next(self._arrivals))
            insort(self.reading if sequence.pages else self.waiting, sequence, key=_rank)
        self._full = False  # A stream holds fewer window pages and slots than a chunk.

    def remove(self, sequence: Sequence, *, failed: bool = False) -> None:
        """Take a sequence out, in whatever state. If its step `failed`, keep only full pages."""
        self._take_out(sequence)
        self.lacking.pop(sequence, None)
        if sequence.least_run:
            self._reuse.remember(sequence)
        self.cache.release(sequence, failed=failed)
        if self._speculator:
            self._speculator.forget(sequence, failed=failed)
        self._full = False

    def unseat(self, sequence: Sequence) -> None:
        """Free a sequence's seat and pages. It goes on later from what is then left of them."""
        paused = sequence in self.paused
        sequence.reached = max(sequence.reached, sequence.computed)
        swapped = self.cache.copy_out(sequence) if sequence.computed >= sequence.public else None
        self.remove(sequence)
        if swapped:
            sequence.swap(swapped)
        if paused:
            self.paused.append(sequence)
        else:
            insort(self.waiting, sequence, key=_rank)

    def plan(self) -> Batch:
        """A token for each stream, then prompts as time allows, or else drafts."""
        batch, self.planned, cache = Batch([], [], []), [], self.cache
        if self._full and (crowd := self._seats.crowding(self.waiting, self._seated())):
            self._thin(crowd)
        for stream in self.streams:  # Pre-emption shortens the list, but only from its end.
            last, start, want = [stream.tokens[-1]], stream.computed, stream.want
            if start < len(stream.pages) * PAGE_TOKENS and not cache.parts:  # most steps
                batch.entries.append(Entry(last, start, stream.pages, want))
            elif self._make_room(stream):
                batch.entries.append(cache.entry(stream, last, start, want))
            else:
                break
            self.planned.append(stream)
        if self.reading or self.waiting:
            self._plan_prompts(batch)
            while not (self.planned or self.lacking):  # Each needs what the others hold.
                self._preempt()
                self._plan_prompts(batch)
        if self._speculator and len(self.planned) == len(self.streams):
            self._plan_drafts(batch, self._speculator)
        return batch

    def commit(self, sequence: Sequence, entry: Entry, computed: int) -> None:
        """Record that an entry was computed, once the tokens that it yielded are appended.

        Rows past `computed` are wrong drafts, and will be written over.
        """
        self.cache.commit(sequence, computed)
        gap = len(sequence.tokens) - computed
        if self.reading and sequence in self.reading:
            self.cache.publish(sequence)
            if entry.want.rows and sequence.generated and gap:
                self.resume(sequence)
        elif gap > 1:
            self.resume(sequence)
        if sequence.layout:
            if computed == sequence.public:
                self.unseat(sequence)  # It comes back in pages of its own.
                if sequence.generated:
                    self.resume(sequence)
            if computed == sequence.fallback_at:
                sequence.fallback = self.cache.copy_out(sequence)

    def _take_out(self, sequence: Sequence) -> None:
        at = bisect_left(self.waiting, sequence.rank, key=_rank)
        if self.waiting[at : at + 1] == [sequence]:
            del self.waiting[at]
        for queue in self.paused, self.reading, self.streams:
            if sequence in queue:
                queue.remove(sequence)

    def _make_room(self, stream: Sequence) -> bool:
        """Find a stream room for its next token, pre-empting others and at last itself."""
        while stream.pages and self.cache.extend(stream, len(stream.tokens)) == stream.computed:
            self._preempt()
        return bool(stream.pages)

    def _preempt(self) -> None:
        self.unseat(self._seated()[-1])
        self.preemptions += 1

    def _thin(self, group: int) -> None:
        """Pre-empt one choice of a request, and send those that wait to the back of the line."""
        self.unseat([sequence for sequence in self._seated() if sequence.group == group][-1])
        self.preemptions += 1
        last = self.waiting[-1].rank[0]
        for sequence in self.waiting:
            if sequence.group == group:
                sequence.rank = (last, next(self._arrivals))
        self.waiting.sort(key=_rank)

    def _seated(self) -> list[Sequence]:
        """The last is the first to be pre-empted."""
        return [*self.streams, *self.reading, *(s for s in self.paused if s.pages)]

    def _plan_prompts(self, batch: Batch) -> None:
        rows, depth = len(self.streams), sum(stream.place for stream in self.streams)
        newcomers = [] if self._full else self._seats.next_in(self.waiting, self._seated())
        under_way, self.lacking = set(), {}
        for sequence in sorted(self.reading + newcomers, key=_rank):
            if self._full and not sequence.pages:
                continue
            match = self.cache.find(sequence, sequence.reusable)
            place = min(match.length, sequence.room)
            room = self._pace.room(rows, depth, place, first=rows == len(self.streams))
            room, work = min(room, self._max_rows - rows), _next_work(sequence, match)
            shares = sequence.reusable - match.length > _WORTH_SHARING and work in under_way
            if not room or shares or (sequence.swapped and batch.copies):
                break
            if self._lacks(sequence, match.length, match.length + room):
                continue
            if not self._seat(sequence, match, batch):
                self._full = True
                continue
            unread = len(sequence.tokens) - sequence.computed
            chunks = -(-unread // room)  # even, since a tiny last one would cost a whole step
            size = self._plan_chunk(sequence, -(-unread // chunks), batch)
            if size < unread:
                break
            rows, depth = rows + size, depth + depth_of(place, size)
            under_way.add(work)
        self._reuse.let_go()

    def _lacks(self, sequence: Sequence, start: int, end: int) -> bool:
        extras, cached = sequence.extras, self.cache.holds_source(sequence)
        if extras and (media := extras.lacks(start, end, source_cached=cached)):
            self.lacking[sequence] = media
        return sequence in self.lacking

    def _seat(self, sequence: Sequence, match: Match, batch: Batch) -> bool:
        """Give a prompt its pages, with all that the cache has of it by now."""
        waited, had = not sequence.pages, max(sequence.computed, sequence.reached)
        # A newcomer that took the streams' next pages would only be pre-empted.
        if not self.cache.adopt(sequence, match, batch, len(self.streams) if waited else 0):
            return False
        if waited:
            self.waiting.remove(sequence)
            insort(self.reading, sequence, key=_rank)
            if sequence.least_run and not sequence.private:
                self._reuse.move_up(sequence, sequence.least_run, sequence.reusable, batch)
        sequence.cached += max(min(sequence.computed, sequence.prompt_length) - had, 0)
        return True

    def _plan_chunk(self, sequence: Sequence, size: int, batch: Batch) -> int:
        """Add up to `size` rows of a seated prompt to the batch, and say how many."""
        cache, start = self.cache, sequence.computed
        if cache.parts:
            cache.expect(sequence, start + size, self.reading + self.waiting[:_FORESEEN])
        end = cache.extend(sequence, start + size)
        rows = end - max(start, sequence.first_wanted)
        silent = sequence.unscored >= sequence.limit == len(sequence.tokens)  # It is only cached.
        want = sequence.want._replace(rows=rows) if rows > 0 and not silent else Want()
        batch.entries.append(cache.entry(sequence, sequence.tokens[start:end], start, want))
        self.planned.append(sequence)
        self._rows_read += end - start
        return end - start

    def _plan_drafts(self, batch: Batch, speculator: Speculator) -> None:
        rows = min(self._max_rows - len(self.streams), self.cache.draft_rows)
        for number, draft in speculator.propose(self.streams, rows).items():
            stream = self.streams[number]
            end = self.cache.extend(stream, len(stream.tokens) + len(draft))
            tokens = [stream.tokens[-1], *draft][: end - stream.computed]
            want = stream.want._replace(rows=len(tokens))
            batch.entries[number] = self.cache.entry(stream, tokens, stream.computed, want)
            stream.drafted += len(tokens) - 1


def _next_work(sequence: Sequence, match: Match) -> tuple[int, ...]:
    """What is equal for prompts that are about to compute the same tokens."""
    if sequence.private:
        return ()
    start = match.length
    return match.parent, *sequence.keys(start - start % PAGE_TOKENS, start + _WORTH_SHARING)
