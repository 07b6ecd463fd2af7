"""No schedule changes an answer or loses a page, whatever kinds of cache the model has."""

import random
from collections import Counter
from concurrent.futures import Future

import pytest

from tests.engine.fakes import FakeRunner, Form, ask, cpu_cost, expected, noise, parrot, words
from tokenmill.engine import Sampling
from tokenmill.engine.cache import marks, states

KINDS = ["full", "full window", "window", "full state", "full window state"]
EVENTS = ["preempted", "cached", "accepted", "cancelled", "failed", "guessed by the draft model"]


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    for module in (marks, states):
        monkeypatch.setattr(module, "INTERVAL", 64)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("tokenmill.engine.loop.wait", lambda *_: None)
    monkeypatch.setattr("tokenmill.engine.loop._POLL", 0)


class Later(Future):
    """Work that is done some steps later, with no thread to make the schedule unrepeatable."""

    def __init__(self, work, rng):
        super().__init__()
        self.work, self.rng = work, rng

    def done(self):
        if not super().done() and self.rng.random() < 0.3:
            self.set_result(self.work())
        return super().done()


@pytest.mark.parametrize("kind", KINDS)
def test_no_schedule_changes_an_answer(rig, clock, kind):
    seen = Counter()
    for seed in range(30):
        seen += random_schedule(rig, clock, random.Random(f"{kind} {seed}"), kind)
    for event in EVENTS:
        assert seen[event] > 2, event


def random_caches(rng, kind):
    """Often the least that one sequence needs."""
    sizes = {"full": "full" in kind}
    if "window" in kind:
        window = sizes["window"] = rng.choice([2, 20, 32, 33, 34, 70])
        sizes["window_pages"] = -(-(window - 1) // 32) + rng.choice([1, 1, 2, 3, 5, 20])
    if "state" in kind:
        sizes["states"] = rng.choice([1, 2, 3, 4, 8, 16, 40])
    return sizes


def random_features(rng):
    pattern = "".join(rng.choices(["_", "___", "1", "23" * 4, "456" * 13], k=rng.randrange(9)))
    scored = rng.choice([None, 1])
    grammar = rng.choice([None, Form(pattern), Form(pattern)])
    return {
        "n": rng.choice([1, 3]),
        "grammar": grammar,
        "logprobs": scored,
        "prompt_logprobs": scored,
    }


def random_schedule(rig, clock, rng, kind):
    def hazy(prefix):
        return parrot(prefix) + noise(prefix[1:]) / 2

    def cheap(rows, depth):
        return cpu_cost(rows, depth) / 20

    context = rng.choice([40, 96, 150, 220])
    pages = -(-context // 32) + rng.choice([0, 0, 1, 2, 3, 20, 20])
    draft = rng.random() < 0.4 and FakeRunner(
        clock,
        hazy,
        cost=cheap,
        pages=rng.choice([2, 5, 30]),
        context=rng.choice([64, 220]),
        max_rows=rng.choice([1, 7, 64]),
        **random_caches(rng, rng.choice(KINDS)),
    )
    engine = rig(
        parrot,
        context=context,
        pages=pages,
        max_rows=rng.choice([1, 2, 5, 31, 32, 33, 200]),
        draft=draft or None,
        end_tokens=[3, 4],
        **random_caches(rng, kind),
    )
    engine._loop.workers.submit = lambda work: Later(work, rng)
    texts, requests, replies = [words(rng.randrange(99), context, 30)], [], []

    def arrive():
        prompt = rng.choice(texts)[: rng.randrange(context)]
        prompt = (prompt + words(rng.randrange(99), rng.choice([0, 1, 9, 40]), 30)) or [0]
        length = rng.choice([0, 1, 10, 70, 100])
        for seed in range(rng.choice([1, 1, 1, 3])):  # several answers to one prompt
            sampling = Sampling(rng.choice([0, 1, 3]), rng.choice([0, 5]), seed=seed)
            options = random_features(rng) if rng.random() < 0.4 else {}
            requests.append(
                ask(prompt[: context - 1], length, sampling, ignore_eos=True, **options)
            )
            texts.append([*requests[-1].prompt, *expected(parrot, requests[-1], context)])
            replies.append(engine.start(requests[-1]))

    def disturb(step):
        if len(requests) < 10 and rng.random() < 0.2:
            arrive()
        if rng.random() < 0.02:
            rng.choice(replies).cancel()
        mishap(step)

    def mishap(step):
        if rng.random() < 0.002:
            raise OSError("a mishap")

    engine.runner.before_step = disturb
    if draft:
        draft.before_step = mishap
    with engine._loop.wake:
        for _ in range(rng.randint(1, 5)):
            arrive()
    seen = Counter()
    for number, reply in enumerate(replies):  # The list grows until the engine is idle.
        request = requests[number]
        whole = not reply.wait().error and all(d.finish_reason != "cancelled" for d in reply.deltas)
        for index in range(request.n):
            choice, answer = reply.choice(index), texts[number + 1][len(request.prompt) :]
            answer = expected(parrot, request, context, index) if index else answer
            assert choice.tokens == (answer if whole else answer[: len(choice.tokens)])
            if request.logprobs and whole:
                tokens = [*request.prompt, *answer]
                scored = [*choice.deltas[0].prompt_logprobs, *choice.logprobs]
                assert [entry.id for entry in scored] == tokens
                likeliest = [parrot(tokens[:end]).argmax() for end in range(1, len(tokens))]
                assert [entry.top[0].id for entry in scored[1:]] == likeliest
        if reply.error:
            assert "a mishap" in str(reply.error)
            seen["failed"] += 1
            continue
        usage = reply.usage
        assert usage.cached_tokens < usage.prompt_tokens
        assert usage.accepted_tokens <= usage.drafted_tokens
        seen.update([reply.reason], cached=usage.cached_tokens, accepted=usage.accepted_tokens)
    assert engine.holds_nothing()
    assert seen["failed"] or engine.stats().computed_tokens == engine.runner.rows

    assert_nothing_is_lost(engine._scheduler.cache)
    if draft:
        assert_nothing_is_lost(engine._scheduler._speculator._drafter._cache)
    engine.close()
    seen["preempted"] = engine.stats().preemptions
    seen["guessed by the draft model"] = len(draft.steps) if draft else 0
    return seen


def assert_nothing_is_lost(cache):
    for pool in [*(part.pool for part in cache.layer_caches), cache.pool]:
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))
