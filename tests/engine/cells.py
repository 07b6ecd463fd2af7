"""A runner with the whole contract, and the same model with no engine, token by token.

Each token leaves a cell: a hash of all that it saw, its position and its id. The logits come from
that hash, so a wrong page, position, adapter or embedding anywhere before changes them.
"""

import threading
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from tests.engine.fakes import PATIENCE, VOCAB, Letters, cpu_cost, scores_of
from tokenmill.engine import MediaSpan
from tokenmill.engine.sampling import Sampler
from tokenmill.engine.scheduling.step_time import load_of
from tokenmill.runtime.batch import PAGE_TOKENS, Batch
from tokenmill.runtime.bounds import check

WIDTH = 2
RUBBISH = -7
SLICE_SECONDS = 0.1


class Adapter(NamedTuple):
    name: str
    fingerprint: str
    invocation: tuple = ()


ADAPTERS = [
    Adapter("pirate", "a"),
    Adapter("poet", "b"),
    Adapter("judge", "c", (7,)),
    Adapter("critic", "d", (8, 9)),
]


def cell_of(views, token, position, adapters, embedding):
    given = token if embedding is None else embedding.tolist()
    digest = blake2b(repr((given, position, adapters)).encode(), digest_size=4)
    for view in views:
        digest.update(np.asarray(view, np.int64).tobytes())
    return [int.from_bytes(digest.digest()), position[0], token]


def logits_of(cells):
    """Half of the time it repeats what followed the last token before, for drafts to find."""
    tokens, logits = np.asarray(cells)[:, 2], np.random.default_rng(cells[-1][0]).normal(size=VOCAB)
    after = tokens[1:][tokens[:-1] == tokens[-1]]
    logits[after[-1:] % VOCAB] += 10 * (logits[0] > 0)
    logits[:12] += 2
    return logits


def encoded(tokens):
    """Every row depends on every token."""
    return np.float32([[sum(tokens), token] for token in tokens])


def picture(start, length, colour, calls=None, *, grid=False, bidirectional=False):
    def rows():
        if calls is not None:
            calls.append(colour)
        return np.float32([[colour, row] for row in range(length)])

    places = [[0, row // 4, row % 4] for row in range(length)] if grid else None
    extent = max(map(max, places)) + 1 if grid else None
    return MediaSpan(start, length, bytes([colour, length]), rows, places, extent, bidirectional)


class CellEncoder:
    context = 300

    def __init__(self, clock=None):
        self.clock, self.runs, self.closed = clock, [], False
        self.before_run = lambda: None

    def run(self, inputs):
        if any(max(given.tokens) >= VOCAB for given in inputs):
            raise ValueError("a token is outside the vocabulary")
        self.runs.append([given.rows for given in inputs])
        self.before_run()
        if self.clock:
            self.clock.now += 0.0005 * sum(self.runs[-1])
        return [encoded(given.tokens) for given in inputs]

    def close(self):
        self.closed = True


class CellRunner:
    head = None
    vocab_size, adapters, layout, movable = VOCAB, len(ADAPTERS), "cells", True
    embedding_width = hidden_width = cross_width = WIDTH
    min_chunk = 0
    bidirectional_rows = 100

    def __init__(
        self,
        clock,
        *,
        pages=64,
        context=256,
        max_rows=64,
        window=0,
        window_pages=0,
        states=0,
        cross_context=0,
    ):
        self.clock, self.pages, self.context, self.max_rows = clock, pages, context, max_rows
        self.window, self.window_pages, self.states = window, window_pages, states
        self.cross_context = cross_context
        self.slots = {
            "page": np.full((pages, PAGE_TOKENS, 3), RUBBISH),
            "window_page": np.full((window_pages, PAGE_TOKENS, 3), RUBBISH),
            "state": np.full((states, 1, 3), RUBBISH),
        }
        self.batches, self.rows, self.moves = [], 0, 0  # For each batch, its entries' rows.
        self.before_step = lambda number: None

    def run(self, batch):
        check(batch, self)
        self.batches.append([len(entry.tokens) for entry in batch.entries])
        self.rows += sum(self.batches[-1])
        self.moves += len(batch.moves)
        pages, twins = self.slots["page"], self.slots["window_page"]
        for slots, copies in (pages, batch.copies), (twins, batch.window_copies):
            for source, target in copies:
                slots[target] = slots[source]
        flat = pages.reshape(-1, 3)
        for move in batch.moves:
            for (source, target), turn in zip(move.places(), move.turns, strict=True):
                flat[target] = flat[source] + [0, turn, 0]
        for rows, own in batch.projections:
            flat[_places(own, 0, len(rows)), :2] = rows
        self._hidden = []
        outputs = [self._compute(entry) for entry in batch.entries]
        try:
            self.before_step(len(self.batches) - 1)
        except Exception:
            for entry in batch.entries:
                flat[_places(entry.pages, entry.start, entry.start + len(entry.tokens))] = RUBBISH
            for _, own in batch.projections:
                pages[list(own)] = RUBBISH
            raise
        self.clock.now += cpu_cost(*load_of(batch.entries))
        return outputs

    def prefill_bidirectional(self, entry):
        """A token in each slice. Each sees the span's last row, and keeps to the pages it had."""
        check(Batch([entry]), self, self.bidirectional_rows)
        [(_, rows)] = entry.embeddings
        entry = entry._replace(pages=list(entry.pages), window_pages=list(entry.window_pages))
        for n, token in enumerate(entry.tokens):
            own = [(0, [rows[n] + rows[-1]])]
            self._compute(entry._replace(tokens=[token], start=entry.start + n, embeddings=own))
            self.rows += 1
            self.clock.now += SLICE_SECONDS
            yield True

    def _compute(self, entry):
        full, twins, states = (slots.reshape(-1, 3) for slots in self.slots.values())
        end = entry.start + len(entry.tokens)
        places = _places(entry.pages, 0, end)
        cross = full[_places(entry.cross.pages, 0, entry.cross.rows), :2] if entry.cross else []
        state = [states[entry.state].copy()] if self.states and entry.start else []
        given = {at + n: row for at, rows in entry.embeddings for n, row in enumerate(rows)}
        for row, (place, token) in enumerate(enumerate(entry.tokens, entry.start)):
            axes = [axis[row] for axis in entry.positions] or [place]
            adapters = [(a.adapter, a.scale) for a in entry.adapters if place >= a.start]
            near = []
            if self.window:
                near = _places(entry.window_pages, max(place - self.window + 1, 0), place + 1)
            views = full[places[:place]], twins[near[:-1]], state, cross
            position = tuple(axes * 3)[:3]
            cell = full[places[place]] = cell_of(views, token, position, adapters, given.get(row))
            twins[near[-1:]] = cell
            state = [cell] if self.states else []
            states[[slot for count, slot in entry.saves if count == row + 1]] = cell
        wanted = range(end - entry.want.rows + 1, end + 1)
        self._hidden.append(np.float32([full[places[n - 1], :2] % 4096 for n in wanted]))
        if entry.want.hidden:
            return []
        return [scores_of(logits_of(full[places[:n]]), entry.want) for n in wanted]

    def hidden(self, entry):
        return self._hidden[entry]

    def slot_bytes(self, kind):
        return self.slots[kind][:1].nbytes

    def read(self, kind, slot, tokens=PAGE_TOKENS):
        data = self.slots[kind][slot].copy()
        data[tokens:] = 0
        return data.reshape(-1).view(np.uint8)

    def write(self, kind, slot, data):
        if len(data) != self.slot_bytes(kind):
            raise ValueError("the wrong length")
        self.slots[kind][slot] = np.frombuffer(data, np.int64).reshape(-1, 3)

    def close(self):
        pass


def _places(pages, start, end):
    return [pages[n // PAGE_TOKENS] * PAGE_TOKENS + n % PAGE_TOKENS for n in range(start, end)]


class Reader:
    """One sequence, in a list. `shift` is the context, the tokens to keep and those to drop."""

    def __init__(self, runner, request, prompt, shift=None):
        self.runner, self.request, self.shift = runner, request, shift
        self.cells, self.count, self.position = [], 0, 0
        self.offset = len(prompt) - len(request.prompt)
        self.spans = [
            span
            for span in request.spans
            if prompt[max(span.start + self.offset, 0) :] == request.prompt[span.start :]
        ]
        self.starts = {}
        for index, scale in sorted(request.lora.items()):
            wanted = ADAPTERS[index].invocation
            found = [n for n in range(len(prompt)) if prompt[n : n + len(wanted)] == wanted]
            if scale and found:
                self.starts[index, scale] = found[-1] if wanted else 0
        self.cross = encoded(request.source.input().tokens) if request.source else []
        for token in prompt:
            self.feed(token)

    def feed(self, token):
        runner, cells, t = self.runner, self.cells, self.count
        factor, width = self.request.grp_attn_n, self.request.grp_attn_w
        if factor > 1:
            for old in range(t // width * width):
                cells[old][1] = old // factor
            self.position = t - t // width * (width - width // factor)
        elif self.shift and len(cells) == self.shift[0]:
            del cells[self.shift[1] : self.shift[1] + self.shift[2]]
            for place, cell in enumerate(cells):
                cell[1] = place
            self.position = len(cells)
        position, embedding, step = (self.position,) * 3, None, 1
        for span in self.spans:
            if 0 <= (row := t - self.offset - span.start) < span.length:
                embedding = span.rows()[row] + span.bidirectional * span.rows()[-1]
                if span.positions:
                    position = tuple(self.position + own for own in span.positions[row])
                    step = span.extent * (row == span.length - 1)
        adapters = [adapter for adapter, start in self.starts.items() if t >= start]
        near = cells[max(len(cells) - runner.window + 1, 0) :] if runner.window else []
        views = cells, near, cells[-1:] if runner.states else [], self.cross
        cells.append(cell_of(views, token, position, adapters, embedding))
        self.count, self.position = t + 1, self.position + step

    def logprobs(self):
        row = np.float32(logits_of(self.cells)).astype(float)
        return row - row.max() - np.log(np.exp(row - row.max()).sum())


def expected(runner, request, choice=0):
    """The answer with no engine. `max_tokens` must be set, and with a shift `n_discard`."""
    prompts = [request.prompt]
    if request.cfg_scale > 1:
        prompts.append(request.negative_prompt)
    longest, readers = max(map(len, prompts)), []
    shifts = request.context_shift and request.grp_attn_n == 1
    for prompt in prompts:
        keep = max(request.n_keep + len(prompt) - len(request.prompt), 0)
        shift = runner.context - longest + len(prompt), keep, request.n_discard
        readers.append(Reader(runner, request, prompt, shift if shifts else None))
    tokens, form = list(request.prompt), request.grammar and request.grammar.copy()
    sampler = Sampler(request.sampling, VOCAB, Letters(), tokens, choice, masked=bool(form))
    most = request.max_tokens if shifts else min(request.max_tokens, runner.context - longest)
    for generated in range(most):
        if form and form.done:
            break
        row = logits_of(readers[0].cells)
        if len(readers) > 1:
            ours, theirs = (reader.logprobs() for reader in readers)
            row = theirs + request.cfg_scale * (ours - theirs)
        token = sampler.choose(scores := scores_of(row, sampler.want), generated)
        if form:
            if form.forced():
                token = form.forced()[0]
            elif not form.allows(token):
                token = sampler.choose(scores, generated, form.mask())
            form.accept(token)
        tokens.append(token)
        for reader in readers:
            reader.feed(token)
    return tokens[len(request.prompt) :]


def hidden_states(runner, request):
    """Those of a request's prompt."""
    return np.float32(np.array(Reader(runner, request, request.prompt).cells)[:, :2] % 4096)


class Rows:
    """A callback for a request of rows."""

    def __init__(self):
        self.news, self.done = [], threading.Event()

    def __call__(self, news):
        self.news.append(news)
        self.done.set()

    def wait(self):
        assert self.done.wait(PATIENCE), "the request never ended"
        [only] = self.news
        return only
