"""No schedule changes an answer with adapters, media, sources, moved keys or guidance either."""

import random
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.cells import Rows, expected, hidden_states, picture
from tests.engine.fakes import FakeRunner, Form, ask, parrot, words
from tests.engine.test_any_schedule import (
    Later,
    assert_nothing_is_lost,
    no_waiting,  # noqa: F401
    random_caches,
    short_intervals,  # noqa: F401
)
from tokenmill.engine import EncoderSource, RowsRequest, Sampling, Session
from tokenmill.runtime.encoder import Input

EVENTS = {
    "full": ["moves", "later turns", "guided"],
    "full window": ["guided"],
    "full window state": ["guided"],
    "cross": [],
}


@pytest.mark.parametrize("kind", EVENTS)
def test_no_schedule_changes_an_answer_whatever_it_asks_for(cells, clock, kind):
    seen = Counter()
    for seed in range(24 if kind == "full" else 8):
        seen += Trial(cells, clock, random.Random(f"{kind} {seed}"), kind).run()
    for event in ["preempted", "cached", "accepted", "cancelled", "restored", *EVENTS[kind]]:
        assert seen[event] > 1, event


class Trial:
    def __init__(self, cells, clock, rng, kind):
        self.rng, self.kind, self.seen = rng, kind, Counter()
        self.context = context = rng.choice([40, 64, 100])
        sizes = random_caches(rng, kind)
        del sizes["full"]
        pages = -(-context // 32) + rng.choice([0, 0, 1, 2, 3, 20])
        if kind == "cross":
            sizes["cross_context"], pages = 64, pages + 2
        elif rng.random() < 0.2:
            sizes["draft"] = FakeRunner(clock, parrot, cost=lambda *_: 1e-4, context=128)
        self.engine = engine = cells(
            context=context,
            pages=pages,
            max_rows=rng.choice([1, 2, 5, 32, 33, 200]),
            parallel=rng.choice([None, None, 1, 2, 4]),
            end_tokens=[3, 4],
            **sizes,
        )
        engine._loop.workers.submit = lambda work: Later(work, rng)
        engine.runner.before_step = self.disturb
        self.text = words(rng.randrange(99), context, 12)
        self.asked, self.read, self.exported, self.calls = [], [], [], []

    def run(self):
        engine, seen = self.engine, self.seen
        with engine._loop.wake:
            for _ in range(self.rng.randint(1, 4)):
                self.arrive()
        while self.asked or self.read:  # They grow until the engine is idle.
            self.judge(*self.asked.pop(0)) if self.asked else self.judge_rows(*self.read.pop(0))
        for call in self.calls:
            call.result()
        assert engine.holds_nothing()
        engine.close()
        assert_nothing_is_lost(engine._cache)
        return seen + Counter(
            {"preempted": engine.stats().preemptions, "moves": engine.runner.moves}
        )

    def disturb(self, step):
        rng = self.rng
        if self.seen["requests"] < 8 and rng.random() < 0.15:
            self.arrive()
        if rng.random() < 0.01:
            self.cancel_latest()
        if rng.random() < 0.1:
            self.calls.append(Future())
            self.engine._loop._calls.append((self.transfer, self.calls[-1]))
        if rng.random() < 0.002:
            raise OSError("a mishap")

    def transfer(self):
        """Export, erase or restore a prefix that requests may be using."""
        transfer, rng = self.engine._transfer, self.rng
        if self.exported and rng.random() < 0.5:
            prefix, pieces = rng.choice(self.exported)
            before = self.engine.cached_length(prefix)
            transfer.write(prefix.table(), pieces[: rng.choice([1, 3, 99])])
            self.seen["restored"] += self.engine.cached_length(prefix) > before
        else:
            prefix = self.engine.prefix(self.latest)
            self.exported.append((prefix, transfer.read(prefix.table(), 0)))
            transfer.erase(prefix.table())

    def arrive(self):
        rng = self.rng
        prompt = self.text[: rng.randrange(self.context)] + words(rng.randrange(9), 5, 12)
        prompt = prompt[: rng.randrange(1, self.context - 12)]
        sampling = Sampling(rng.choice([0, 1, 3]), rng.choice([0, 5]), seed=rng.randrange(3))
        length = rng.choice([0, 1, 10, 70, 130])
        request = ask(prompt, length, sampling, ignore_eos=True, **self.options(prompt))
        self.seen["requests"] += 1
        self.submit(request)
        if self.kind != "cross" and rng.random() < 0.2:
            inputs = [Input(prompt[: rng.randint(1, len(prompt))]) for _ in range(3)]
            rows = RowsRequest(inputs, lambda _, rows: rows, rng.random() < 0.5, request.lora)
            self.engine.submit_rows(rows, callback := Rows())
            self.read.append((rows, callback))

    def submit(self, request):
        def next_turn(delta):
            if delta.usage and request.session and self.seen["later turns"] < 5:
                self.go_on(request, reply.choice(0).tokens)

        reply = self.engine.start(request, next_turn)
        self.latest, self.cancel_latest = request, reply.cancel
        self.asked.append((request, reply))

    def go_on(self, request, answer):
        """The next turn of a chat, which may have lost the end of the last answer."""
        news = (*answer[: self.rng.choice([0, 5, 60, 999, 999])], 5, 7, 6)
        negative = request.negative_prompt and request.negative_prompt + news
        if (
            request.grp_attn_n == 1
            or len(negative or request.prompt) + len(news) < self.context - 12
        ):
            self.seen["later turns"] += 1
            self.submit(replace(request, prompt=request.prompt + news, negative_prompt=negative))

    def options(self, prompt):
        rng, options = self.rng, {}

        def sometimes(share, **given):
            options.update(given if rng.random() < share else {})

        sometimes(0.4, lora=rng.choice([{0: 1.0}, {0: 0.5}, {1: 1.0, 2: 1.0}, {2: 1.0, 0: 0.0}]))
        sometimes(0.2, n=3)
        sometimes(0.2, logprobs=1)
        sometimes(0.1, cache_prompt=False)
        sometimes(0.2, grammar=Form("".join(rng.choices(["_", "___", "1", "456" * 13], k=6))))
        if self.kind == "cross":
            return options | {
                "source": EncoderSource.of(words(rng.randrange(2), rng.choice([5, 64])))
            }
        moves = self.kind == "full" and rng.random() < 0.6
        if len(prompt) > 24:
            grid = not moves and rng.random() < 0.5
            both = not (moves or grid) and self.kind in ("full", "full window")
            colours = {at: rng.randrange(2) for at in (2, 13)}
            spans = [picture(at, 9, c, grid=grid, bidirectional=both) for at, c in colours.items()]
            sometimes(0.4, spans=spans[rng.randrange(2) :])
        opening = rng.choice([(1,), (2,) * 9])
        sometimes(0.25, cfg_scale=2.0, negative_prompt=(*opening, *prompt[rng.choice([1, 5]) :]))
        if moves:
            keep, discard = rng.choice([0, 4, 11]), rng.choice([1, 7, 16])
            options |= {"context_shift": True, "n_keep": keep, "n_discard": discard}
            sometimes(0.3, grp_attn_n=2, grp_attn_w=rng.choice([6, 32]))
            sometimes(0.5, session=Session())
        elif self.kind == "full" and "spans" not in options:
            sometimes(0.3, cache_reuse=2)
        return options

    def judge(self, request, reply):
        whole = not reply.wait().error and all(d.finish_reason != "cancelled" for d in reply.deltas)
        for index in range(0 if request.cache_reuse else request.n):  # That one is approximate.
            tokens, answer = (
                reply.choice(index).tokens,
                expected(self.engine.runner, request, index),
            )
            assert tokens == (answer if whole else answer[: len(tokens)])
        if reply.error:
            assert "a mishap" in str(reply.error)
            return
        usage = reply.usage
        assert request.source or usage.cached_tokens < usage.prompt_tokens
        self.seen.update([reply.reason], cached=usage.cached_tokens, accepted=usage.accepted_tokens)
        self.seen["guided"] += request.cfg_scale > 1

    def judge_rows(self, request, callback):
        if isinstance(results := callback.wait(), Exception):
            assert "a mishap" in str(results)
            return
        for given, rows in zip(request.inputs, results, strict=True):
            right = hidden_states(self.engine.runner, ask(given.tokens, lora=request.lora))
            np.testing.assert_array_equal(rows, right[-1:] if request.last_only else right)
