"""Pictures that take longer than a step: in a tower, or as one bidirectional span."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.engine.cells import SLICE_SECONDS, expected, picture
from tests.engine.fakes import KINDS, ask, words
from tests.engine.test_any_schedule import assert_nothing_is_lost
from tokenmill.engine import Sampling
from tokenmill.engine.scheduling.step_time import DECODE_STEP_SECONDS
from tokenmill.errors import RequestError

WARM = Sampling(3, seed=1)
PROMPT = [*words(0, 10), *[0] * 70, *words(1, 20)]
each_kind = pytest.mark.parametrize("kind", ["full", "window"])


def in_slices(span, clock, after_slice=lambda number: None):
    def rows():
        for number in range(30):
            clock.now += SLICE_SECONDS
            after_slice(number)
            yield True
        return span.rows()

    return replace(span, rows=rows)


@each_kind
def test_a_stream_gets_its_tokens_while_a_picture_is_encoded_and_read(cells, clock, kind):
    engine, times = cells(max_rows=25, speculate=False, **KINDS[kind]), []
    engine.runner.before_step = lambda number: times.append(clock.now)
    span = picture(10, 70, 1, bidirectional=True)
    requests = ask([1], 100, WARM), ask(PROMPT, 5, WARM, spans=[span])
    replies = engine.together([requests[0], replace(requests[1], spans=[in_slices(span, clock)])])
    assert [reply.tokens for reply in replies] == [expected(engine.runner, r) for r in requests]
    assert times[-1] > (30 + 70) * SLICE_SECONDS and len(engine.runner.batches[-1]) == 1
    assert max(b - a for a, b in pairwise(times)) < DECODE_STEP_SECONDS + SLICE_SECONDS


def test_a_cancellation_stops_a_tower_half_way(cells, clock):
    engine, done = cells(), []

    def after_slice(number):
        done.append(number)
        reply.cancel()

    with engine._loop.wake:
        reply = engine.start(ask(PROMPT, spans=[in_slices(picture(10, 70, 1), clock, after_slice)]))
    assert reply.reason == "cancelled" and len(done) < 15
    request = ask(PROMPT, 5, WARM, spans=[picture(10, 70, 1)])
    assert engine.one(request).tokens == expected(engine.runner, request)


@each_kind
def test_a_span_goes_on_from_the_part_of_it_that_is_cached(cells, kind):
    request = ask(PROMPT, 8, WARM, spans=[picture(10, 70, 1, bidirectional=True)])
    engine, other = (cells(max_rows=25, **KINDS[kind]) for _ in "ab")
    assert engine.one(request).tokens == expected(engine.runner, request)
    prefix = engine.prefix(request)
    half = replace(prefix, tokens=prefix.tokens[:45])
    other.restore(half, engine.export(half))
    reply = other.one(request)
    assert reply.tokens == expected(engine.runner, request)
    assert 32 <= reply.usage.cached_tokens <= 45


def test_a_causal_span_shares_no_cache_with_a_bidirectional_one(cells):
    engine = cells()
    for both in False, True:
        request = ask(PROMPT, 8, WARM, spans=[picture(10, 70, 1, bidirectional=both)])
        assert engine.one(request).tokens == expected(engine.runner, request)
    with pytest.raises(RequestError, match="may have 100 tokens, and not 101"):
        engine.check(ask([0] * 102, spans=[picture(0, 101, 1, bidirectional=True)]))


@each_kind
def test_pictures_that_compete_for_pages_are_preempted_and_stay_right(cells, kind):
    preemptions = 0
    for seed in range(6):
        rng = random.Random(seed)
        window = {"window": 40, "window_pages": rng.randint(6, 9)} if kind == "window" else {}
        engine = cells(max_rows=rng.choice([5, 64]), pages=rng.randint(8, 14), **window)
        requests = [ask(words(n, 30), 150, WARM) for n in range(rng.randint(0, 2))]
        for _ in range(4):
            start, length = rng.choice([(0, 70), (10, 70), (10, 22), (33, 66)])
            span = picture(start, length, rng.randrange(2), bidirectional=True)
            requests.append(ask(PROMPT, rng.choice([3, 60]), WARM, spans=[span], lora={0: 1.0}))
        rng.shuffle(requests)
        for request, reply in zip(requests, engine.together(requests), strict=True):
            assert reply.tokens == expected(engine.runner, request)
        assert engine.holds_nothing()
        engine.close()
        assert_nothing_is_lost(engine._cache)
        preemptions += engine.stats().preemptions
    assert preemptions > 2
