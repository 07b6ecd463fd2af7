"""A runner that keeps tokens in its pages and trusts nothing else, and a rig around the engine."""

import threading
import zlib

import numpy as np

from tokenmill.backends.batch import PAGE_TOKENS, Scores, check
from tokenmill.engine import Engine, Request, Sampling
from tokenmill.engine.sampling import Sampler

VOCAB = 200
GREEDY = Sampling(temperature=0)
PATIENCE = 60  # seconds, before a test that hangs is failed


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


class FakeRunner:
    vocab_size = VOCAB
    window = window_pages = states = 0

    def __init__(self, clock, model=noise, *, pages=256, context=512, max_rows=512, cost=cpu_cost):
        self.clock, self.model, self.cost = clock, model, cost
        self.pages, self.context, self.max_rows = pages, context, max_rows
        self.memory = {}  # For each position, its token and a hash of the prefix, as keys have.
        self.steps = []  # For each batch, (start, rows, wanted rows) of its entries.
        self.before_step = lambda number: None
        self.closed = False

    @property
    def rows(self):
        return sum(rows for step in self.steps for _, rows, _ in step)

    def run(self, batch):
        check(batch, self)
        assert batch.entries and not self.closed
        self.steps.append([(e.start, len(e.tokens), e.want.rows) for e in batch.entries])
        self.before_step(len(self.steps) - 1)
        for source, target in batch.copies:
            self.memory[target] = self.memory[source].copy()
        for entry in batch.entries:
            self._write(entry)
        positions = [p for e in batch.entries for p in range(e.start, e.start + len(e.tokens))]
        self.clock.now += self.cost(len(positions), sum(positions))
        return [self._read(entry) for entry in batch.entries]

    def close(self):
        self.closed = True

    def _slot(self, entry, position):
        return self.memory[entry.pages[position // PAGE_TOKENS]][position % PAGE_TOKENS]

    def _write(self, entry):
        chain = self._slot(entry, entry.start - 1)[1] if entry.start else 0
        for position, token in enumerate(entry.tokens, entry.start):
            chain = hash((chain, token))
            page = self.memory.setdefault(
                entry.pages[position // PAGE_TOKENS], [None] * PAGE_TOKENS
            )
            page[position % PAGE_TOKENS] = token, chain

    def _read(self, entry):
        end = entry.start + len(entry.tokens)
        prefix, chain = [], 0
        for position in range(end):
            token, stored = self._slot(entry, position)
            chain = hash((chain, token))
            assert stored == chain, f"position {position} was computed behind another prefix"
            prefix.append(token)
        lengths = range(end - entry.want.rows + 1, end + 1)
        return [scores_of(self.model(prefix[:length]), entry.want) for length in lengths]


class Letters:
    """A tokenizer in which each id is the character of that number."""

    dummy_space = False

    def token_bytes(self, token):
        return chr(token).encode()


class Reply:
    """A sink that keeps what it is given."""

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
        if self.error or news.finish_reason:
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
    def reason(self):
        assert not self.wait().error
        assert not any(delta.finish_reason or delta.usage for delta in self.deltas[:-1])
        return self.deltas[-1].finish_reason

    @property
    def usage(self):
        assert self.reason
        return self.deltas[-1].usage


class Rig(Engine):
    def __init__(self, runner, *, end_tokens=(), **options):
        super().__init__(runner, Letters(), end_tokens, **options)
        self.runner = runner

    def start(self, request, on_delta=None):
        reply = Reply(on_delta)
        reply.ticket = self.submit(request, reply)
        return reply

    def start_together(self, requests):
        with self._wake:  # The engine sees none of them until it can see all.
            return [self.start(request) for request in requests]

    def together(self, requests):
        return [reply.wait() for reply in self.start_together(requests)]

    def one(self, request):
        return self.start(request).wait()


def ask(prompt, max_tokens=1, sampling=GREEDY, **options):
    return Request(prompt, sampling, max_tokens, **options)


def words(seed, length, vocab=VOCAB):
    return np.random.default_rng(seed).integers(vocab, size=length).tolist()


def expected(model, request, context=10**9):
    """The answer with no engine: no cache, no batch and no drafts."""
    sampler, tokens = Sampler(request.sampling, VOCAB), list(request.prompt)
    for generated in range(min(request.max_tokens, context - len(tokens))):
        tokens.append(sampler.choose(scores_of(model(tokens), sampler.want), generated))
    return tokens[len(request.prompt) :]
