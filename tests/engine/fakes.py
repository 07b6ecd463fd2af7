"""A runner that knows only what its pages and slots hold, and a rig around the engine."""

import copy
import re
import threading
import zlib
from collections import Counter, defaultdict

import numpy as np

from tokenmill.engine import Engine, Request, Sampling
from tokenmill.engine.sampling import Sampler
from tokenmill.engine.scheduling.step_time import load_of
from tokenmill.runtime.batch import PAGE_TOKENS, Scores, first_seen
from tokenmill.runtime.bounds import check

VOCAB = 200
GREEDY = Sampling(temperature=0)
PATIENCE = 60  # seconds, before a test that hangs is failed
KINDS = {
    "full": {},
    "window": {"window": 40, "window_pages": 64},
    "state": {"states": 32},
    "window and state": {"window": 40, "window_pages": 64, "states": 32},
}


def scores_of(logits, want):
    logits = np.asarray(logits, np.float32)
    ids = np.argsort(-logits, kind="stable")[: want.top_k]
    with np.errstate(all="ignore"):
        mass = np.exp((logits - logits[ids[0]]) / want.temperature).sum() if want.temperature else 0
    return Scores(ids.tolist(), logits[ids].tolist(), float(mass), logits.copy)


def noise(prefix):
    """Logits that depend on every token, so that no guess is any good."""
    return np.random.default_rng(zlib.crc32(bytes(prefix))).normal(size=VOCAB)


def parrot(prefix):
    """Noise, but it mostly repeats what followed the last token's first occurrence."""
    logits = noise(prefix)
    first = prefix.index(prefix[-1])
    if first + 1 < len(prefix) and logits[0] < 1.5:
        logits[prefix[first + 1]] += 10
    return logits


def scripted(text):
    """A model that continues any prefix of `text`."""
    return lambda prefix: 50 * (np.arange(VOCAB) == text[min(len(prefix), len(text) - 1)])


def cpu_cost(rows, depth):
    """Seconds for a step, about as for a model of 360M weights on two cores."""
    return max(0.009, 0.0022 * rows) + 0.0004 * rows + 0.0026 * depth / 3000


class Clock:
    """Time that passes only in fake runners."""

    now = 0.0

    def __call__(self):
        return self.now


class Storage:
    """Pages and slots that hold, for each position, a hash of the whole prefix up to it.

    That is all that real keys and states depend on. Whatever a real model would read is checked
    against the prefix of the row that reads it, so a stale or clobbered page or slot shows.
    """

    def __init__(self, runner, full=True):
        self.runner, self.full = runner, full
        self.pages, self.window_pages = (defaultdict(lambda: [None] * PAGE_TOKENS) for _ in "ab")
        self.slots = {}
        self.links = {}  # for each hash, the hash before it and the token

    def run(self, batch):
        """Each entry's tokens, from the start of its sequence."""
        for pages, copies in (self.pages, batch.copies), (self.window_pages, batch.window_copies):
            for source, target in copies:
                pages[target] = pages[source].copy()
        if self.runner.states:
            named = Counter(slot for entry in batch.entries for slot in self._slots_of(entry))
            saved = [slot for entry in batch.entries for _, slot in entry.saves]
            assert len(set(saved)) == len(saved) and all(named[slot] == 1 for slot in saved)
        # All write before any reads, as in one layer of a real step.
        ends = [self._write(entry) for entry in batch.entries]
        return [self._read(entry, end) for entry, end in zip(batch.entries, ends, strict=True)]

    def spoil(self, batch):
        """Leave rubbish wherever the batch would write, as a step that fails half-way may."""
        for pages, copies in (self.pages, batch.copies), (self.window_pages, batch.window_copies):
            for _, target in copies:
                pages[target] = [None] * PAGE_TOKENS
        for entry in batch.entries:
            self._store(entry, [None] * len(entry.tokens))

    def _slots_of(self, entry):
        return {slot for _, slot in entry.saves} | ({entry.state} if entry.start else set())

    def _kinds(self, entry):
        """The pages of each kind, the entry's ids for them, and the first that it reads."""
        if self.full:
            yield self.pages, entry.pages, 0
        if window := self.runner.window:
            yield self.window_pages, entry.window_pages, first_seen(entry.start, window)

    def _write(self, entry):
        link, links = 0, []
        if entry.start and self.runner.states:
            link = self.slots[entry.state]
        elif entry.start:
            pages, ids, _ = next(self._kinds(entry))
            link = pages[ids[(entry.start - 1) // PAGE_TOKENS]][(entry.start - 1) % PAGE_TOKENS]
        for token in entry.tokens:
            links.append(hash((link, token)))
            self.links[links[-1]], link = (link, token), links[-1]
        self._store(entry, links)
        return link

    def _store(self, entry, links):
        for pages, ids, _ in self._kinds(entry):
            for position, link in enumerate(links, entry.start):
                pages[ids[position // PAGE_TOKENS]][position % PAGE_TOKENS] = link
        self.slots.update((slot, links[count - 1]) for count, slot in entry.saves)

    def _read(self, entry, link):
        links, tokens = [], []
        while link != 0:
            links.append(link)
            link, token = self.links[link]
            tokens.append(token)
        links.reverse()
        assert len(links) == entry.start + len(entry.tokens), "it went on from another position"
        for pages, ids, first in self._kinds(entry):
            for number in range(first, -(-len(links) // PAGE_TOKENS)):
                right = links[number * PAGE_TOKENS : (number + 1) * PAGE_TOKENS]
                assert pages[ids[number]][: len(right)] == right, f"page {number} is another's"
        return tokens[::-1]


class FakeRunner:
    """With `full` false, no layer uses the full pages."""

    vocab_size, summary, cross_context, head = VOCAB, "fake", 0, None
    min_chunk = 0

    def __init__(
        self,
        clock,
        model=noise,
        *,
        pages=256,
        context=512,
        max_rows=512,
        cost=cpu_cost,
        window=0,
        window_pages=0,
        states=0,
        full=True,
    ):
        self.clock, self.model, self.cost = clock, model, cost
        self.pages, self.context, self.max_rows = pages, context, max_rows
        self.window, self.window_pages, self.states = window, window_pages, states
        self.storage = Storage(self, full)
        self.steps = []  # For each batch, (start, rows, wanted rows) of its entries.
        self.saves = 0
        self.before_step = lambda number: None
        self.closed = False

    @property
    def rows(self):
        return sum(rows for step in self.steps for _, rows, _ in step)

    def run(self, batch):
        check(batch, self)
        assert batch.entries and not self.closed
        self.steps.append([(e.start, len(e.tokens), e.want.rows) for e in batch.entries])
        self.saves += sum(len(entry.saves) for entry in batch.entries)
        try:
            self.before_step(len(self.steps) - 1)
        except Exception:
            self.storage.spoil(batch)
            raise
        self.clock.now += self.cost(*load_of(batch.entries))
        return [
            [scores_of(self.model(prefix), entry.want) for prefix in wanted(entry, tokens)]
            for entry, tokens in zip(batch.entries, self.storage.run(batch), strict=True)
        ]

    def close(self):
        self.closed = True


def wanted(entry, tokens):
    """The prefix of each row that an entry wants."""
    return [tokens[:end] for end in range(len(tokens) - entry.want.rows + 1, len(tokens) + 1)]


class Letters:
    """A tokenizer in which each id is the character of that number."""

    dummy_space, vocab_size = False, VOCAB - 10  # The rest pads the model.

    def token_bytes(self, token):
        return chr(token).encode()

    spelling = token_bytes

    def encode(self, text, **_):
        return list(map(ord, text))


class Form:
    """A grammar that is its own matcher: "_" is any small letter, and all else is forced."""

    LETTERS = range(ord("a"), ord("z") + 1)
    slow = False

    def __init__(self, pattern):
        self.pattern, self.cache_position, self.masks = pattern, 0, []

    @property
    def done(self):
        return self.cache_position == len(self.pattern)

    def allows(self, token):
        wanted = self.pattern[self.cache_position : self.cache_position + 1]
        return token in self.LETTERS if wanted == "_" else chr(token) == wanted

    def mask(self):
        self.masks.append(self.cache_position)
        allowed = [token < VOCAB and self.allows(token) for token in range(256)]
        return np.packbits(allowed, bitorder="little").view(np.uint32)

    def accept(self, token):
        assert self.allows(token)
        self.cache_position += 1

    def forced(self):
        return list(self.pattern[self.cache_position :].partition("_")[0].encode())

    def copy(self):
        return copy.copy(self)

    def matcher(self, form, preserved):
        """As a compiler of grammars."""
        return form.copy()

    def fits(self, text):
        return bool(re.fullmatch(re.escape(self.pattern).replace("_", "[a-z]"), text))


class Reply:
    """A callback that keeps what it is given."""

    def __init__(self, on_delta=None):
        self.deltas, self.error, self.on_delta = [], None, on_delta
        self.done = threading.Event()

    def __call__(self, news):
        if isinstance(news, Exception):
            self.error = news
        else:
            self.deltas.append(news)
            if self.on_delta:
                self.on_delta(news)
        if self.error or news.usage:
            self.done.set()

    def wait(self):
        assert self.done.wait(PATIENCE), "the request never ended"
        return self

    @property
    def tokens(self):
        return [token for delta in self.deltas for token in delta.token_ids]

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def logprobs(self):
        return [entry for delta in self.deltas for entry in delta.logprobs]

    def choice(self, index):
        choice = Reply()
        choice.deltas = [delta for delta in self.deltas if delta.index == index]
        return choice

    @property
    def reason(self):
        assert not self.wait().error
        assert not any(delta.usage for delta in self.deltas[:-1])
        for index in {delta.index for delta in self.deltas}:
            *earlier, last = self.choice(index).deltas
            assert last.finish_reason and not any(delta.finish_reason for delta in earlier)
        return self.deltas[-1].finish_reason

    @property
    def usage(self):
        assert self.reason
        return self.deltas[-1].usage


class Rig(Engine):
    def __init__(self, runner, *, end_tokens=(), **options):
        super().__init__(runner, Letters(), end_tokens, **options)
        self.runner, self._choices.grammars = runner, Form("")

    def start(self, request, on_delta=None, client=None):
        reply = Reply(on_delta)
        reply.cancel = self.submit(request, reply, client)
        return reply

    def start_together(self, requests, client=None):
        with self._loop.wake:  # The engine sees none of them until it can see all.
            return [self.start(request, client=client) for request in requests]

    def together(self, requests, client=None):
        return [reply.wait() for reply in self.start_together(requests, client)]

    def one(self, request, client=None):
        return self.start(request, client=client).wait()

    def holds_nothing(self):
        stats = self.stats()
        held = stats.pages_in_use, stats.window_pages_in_use, stats.states_in_use
        return not any((stats.running, stats.waiting, *held))


def ask(prompt, max_tokens=1, sampling=GREEDY, **options):
    return Request(prompt, sampling, max_tokens=max_tokens, **options)


def words(seed, length, vocab=VOCAB):
    return np.random.default_rng(seed).integers(vocab, size=length).tolist()


def expected(model, request, context=10**9, choice=0):
    """The answer with no engine: no cache, no batch and no drafts."""
    tokens, form = list(request.prompt), request.grammar and request.grammar.copy()
    sampler = Sampler(request.sampling, VOCAB, Letters(), tokens, choice, masked=bool(form))
    for generated in range(min(request.max_tokens, context - len(tokens))):
        if form and form.done:
            break
        if form and form.forced():
            token = form.forced()[0]
        else:
            scores = scores_of(model(tokens), sampler.want)
            token = sampler.choose(scores, generated)
            if form and not form.allows(token):
                token = sampler.choose(scores, generated, form.mask())
            if sampler.mirostat:
                sampler.mirostat.keep()
        tokens.append(token)
        if form:
            form.accept(token)
    return tokens[len(request.prompt) :]
