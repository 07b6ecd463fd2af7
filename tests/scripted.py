"""SmolLM2's tokenizer and template and the real engine, over a runner that says what it is told."""

import threading
import time
from functools import cache
from itertools import pairwise

import numpy as np

from tokenmill import Model
from tokenmill.backends.batch import Scores, check
from tokenmill.checkpoints import open_checkpoint
from tokenmill.engine import Ticket

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HI = [{"role": "user", "content": "Hi"}]
PATIENCE = 60  # seconds, before a test that hangs is failed


@cache
def smol():
    return open_checkpoint(SMOL)


def encode(text):
    return smol().tokenizer.encode(text, add_special=False, parse_special=True)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class ScriptedRunner:
    """Follows each token of its script with the next, and any other token with the first."""

    max_rows = 32
    window = window_pages = states = 0

    def __init__(self, script, vocab_size, context, pages):
        assert len(set(script)) == len(script), "a script cannot repeat a token"
        self.first, self.next = script[0], dict(pairwise(script))
        self.vocab_size, self.context, self.pages = vocab_size, context, pages
        self.seen = []  # every token that was computed
        self.steps = 0
        self.pause_at = self.fail_at = None  # numbers of steps, from 0
        self.paused, self.resume = threading.Event(), threading.Event()
        self.closed = False

    def run(self, batch):
        check(batch, self)
        step, self.steps = self.steps, self.steps + 1
        if step == self.pause_at:
            self.paused.set()
            assert self.resume.wait(PATIENCE)
        if step == self.fail_at:
            raise MemoryError("scripted")
        self.seen += [token for entry in batch.entries for token in entry.tokens]
        wanted = [entry.tokens[len(entry.tokens) - entry.want.rows :] for entry in batch.entries]
        return [[self._scores(token) for token in tokens] for tokens in wanted]

    def close(self):
        self.closed = True

    def _scores(self, token):
        best = self.next.get(token, self.first)
        row = lambda: np.where(np.arange(self.vocab_size) == best, 0, -np.inf)  # noqa: E731
        return Scores([best], [0.0], 1.0, lambda: row().astype(np.float32))


class ScriptedModel(Model):
    """Answers with `text` and an end token, or repeats it for ever if `ends` is false."""

    def __init__(self, text, *, ends=True, context=512, pages=256, checkpoint=None, name=None):
        checkpoint = checkpoint or smol()
        script = checkpoint.tokenizer.encode(text, add_special=False, parse_special=False)
        script += [min(checkpoint.end_tokens)] if ends else []
        self.runner = ScriptedRunner(script, checkpoint.config["vocab_size"], context, pages)
        super().__init__(checkpoint, self.runner, speculate=False)
        self.name = name or self.name
        self.requests, self.cancelled = [], []
        self.engine.submit = _spy(self.engine.submit, self.requests, self.cancelled)

    def wait_until_idle(self):
        def idle():
            stats = self.engine.stats()
            return stats.running == stats.waiting == stats.pages_in_use == 0

        eventually(idle)

    def close(self):
        self.runner.resume.set()
        super().close()


def _spy(submit, requests, cancelled):
    def spying_submit(request, sink):
        ticket = submit(request, sink)
        requests.append(request)
        return Ticket(lambda: (ticket.cancel(), cancelled.append(request)))

    return spying_submit
