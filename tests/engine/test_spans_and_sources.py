"""Media in a prompt, and an encoder's input: each is encoded once, when the cache lacks it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.cells import expected, picture
from tests.engine.fakes import KINDS, ask, words
from tokenmill.engine import EncoderSource, MediaSpan, Sampling
from tokenmill.errors import ContextLengthError, EngineError, RequestError

WARM = Sampling(3, seed=1)
RED, BLUE = 1, 2
PROMPT = [*words(0, 10), *[0] * 70, *words(1, 20)]


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setattr("tokenmill.engine.features.media._CACHE_BYTES", 0)


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_is_never_reused_across_pictures(cells, kind, grid):
    engine = cells(max_rows=25, **KINDS[kind])  # Chunks end inside the picture.
    requests = [ask(PROMPT, 8, WARM, spans=[picture(10, 70, c, grid=grid)]) for c in (RED, BLUE)]
    red, blue, bare = map(engine.one, [*requests, ask(PROMPT, 8, WARM)])
    assert [red.tokens, blue.tokens] == [expected(engine.runner, r) for r in requests]
    assert red.tokens != blue.tokens
    assert max(blue.usage.cached_tokens, bare.usage.cached_tokens) <= 10


@pytest.mark.parametrize("kind", KINDS)
def test_a_picture_asked_about_again_is_neither_encoded_nor_read_again(cells, kind, forgetful):
    engine, calls = cells(max_rows=25, **KINDS[kind]), []
    for question in range(2):
        prompt = PROMPT[:80] + words(question, 20)
        reply = engine.one(ask(prompt, spans=[picture(10, 70, RED, calls)]))
    assert (calls, reply.usage.cached_tokens) == ([RED], 80)


def test_a_picture_after_another_text_is_not_encoded_again(cells):
    engine, calls = cells(), []
    for opening in 1, 2:
        engine.one(ask([opening, *PROMPT[1:]], spans=[picture(10, 70, RED, calls)]))
    assert calls == [RED]


def test_requests_that_come_together_encode_a_picture_once(cells, forgetful):
    calls = []
    cells().together([ask(PROMPT, 3, n=2, spans=[picture(10, 70, RED, calls)]) for _ in "abc"])
    assert calls == [RED]


def test_streams_get_a_token_between_the_tiles_of_a_picture(cells):
    engine, steps = cells(speculate=False), []

    def tile(number):
        span = picture(10 + 10 * number, 9, number)
        return replace(span, rows=lambda: steps.append(len(engine.runner.batches)) or span.rows())

    engine.together([ask([1], 50), ask(PROMPT, spans=map(tile, range(6)))])
    assert len(set(steps)) == 6


def test_a_cancellation_stops_the_encoding_of_further_tiles(cells):
    engine, calls = cells(), []
    first = picture(10, 9, RED, calls)
    first_rows = lambda: reply.cancel() or first.rows()  # noqa: E731
    spans = [replace(first, rows=first_rows), picture(20, 9, BLUE, calls)]
    with engine._loop.wake:
        reply = engine.start(ask(PROMPT, spans=spans))
    assert (reply.reason, calls) == ("cancelled", [RED])


@pytest.mark.parametrize(
    ("rows", "message"), [(lambda: np.zeros((70, 3)), "shape"), (lambda: 1 / 0, "ZeroDivision")]
)
def test_a_span_that_fails_ends_only_its_request(cells, rows, message):
    engine = cells()
    bad, good = engine.together(
        [ask(PROMPT, spans=[MediaSpan(10, 70, b"x", rows)]), ask(PROMPT, 5)]
    )
    assert message in str(bad.error)
    assert len(good.tokens) == 5 and engine.holds_nothing()


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"spans": [picture(90, 11, RED)]},
        lambda: {"spans": [picture(0, 11, RED), picture(10, 5, RED)]},
        lambda: {"spans": [picture(0, 5, RED)], "prompt_logprobs": 0},
        lambda: {"spans": [picture(0, 5, RED, grid=True)], "context_shift": True},
        lambda: {"spans": [MediaSpan(0, 2, b"", list, [[0, 0, 0], [0, 0, 2]])]},
        lambda: {"spans": [picture(90, 10, RED, bidirectional=True)]},
        lambda: {"spans": [picture(0, 5, RED, bidirectional=True)], "context_shift": True},
        lambda: {"source": EncoderSource.of([1])},
    ],
)
def test_media_that_does_not_fit_is_refused(cells, options):
    with pytest.raises(RequestError):
        cells().check(ask(PROMPT, **options()))


def test_the_encoder_runs_once_for_all_samples_and_later_requests(cells):
    engine = cells(cross_context=100)
    request = ask([0, 5], 20, WARM, n=4, source=EncoderSource.of(words(0, 70)))
    first, again = engine.one(request), engine.one(replace(request, prompt=[0, 6]))
    for index in range(4):
        assert first.choice(index).tokens == expected(engine.runner, request, index)
    assert engine.encoder.runs == [[70]]
    assert (first.usage.prompt_tokens, first.usage.cached_tokens) == (70, 0)
    assert again.usage.cached_tokens == 70 and engine.holds_nothing()


def test_sources_that_start_alike_share_nothing_but_a_run_of_the_encoder(cells):
    engine = cells(cross_context=100)
    requests = [
        ask([0] * 40, 9, WARM, source=EncoderSource.of([*words(0, 64), n])) for n in range(3)
    ]
    replies = engine.together(requests)
    assert [reply.tokens for reply in replies] == [expected(engine.runner, r) for r in requests]
    assert engine.encoder.runs == [[65] * 3]


def test_a_span_that_waits_between_two_sources_gets_its_own_rows(cells):
    engine, sources = cells(cross_context=100), [EncoderSource.of([n] * 9) for n in range(3)]
    engine.one(ask([0], source=sources[1]))
    requests = [ask([0] * 12, 5, WARM, source=source) for source in sources]
    requests[1] = replace(requests[1], spans=[picture(1, 9, RED)])
    replies = engine.together(requests)
    assert [reply.tokens for reply in replies] == [expected(engine.runner, r) for r in requests]


def test_a_bad_source_fails_alone(cells):
    engine = cells(cross_context=100)
    bad, good = engine.together([ask([0], 5, source=EncoderSource.of([n])) for n in (999, 1)])
    assert isinstance(bad.error, RequestError) and len(good.tokens) == 5
    with pytest.raises(ContextLengthError, match="101 tokens > 100 maximum"):
        engine.check(ask([0], source=EncoderSource.of([1] * 101)))
    with pytest.raises(RequestError, match="needs an input for its encoder"):
        engine.check(ask([0]))
    with pytest.raises(RequestError, match="prompt_logprobs"):
        engine.check(ask([0], source=EncoderSource.of([1]), prompt_logprobs=0))


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), WARM])
def test_a_hook_on_the_logits_sees_the_answer_so_far_and_binds_drafts_too(cells, sampling):
    def count_up(answer, row):
        row[np.arange(len(row)) != len(answer) % 5] = -np.inf

    reply = cells().one(ask([9, 9], 40, sampling, adjust=count_up, logprobs=0))
    assert reply.tokens == [0, 1, 2, 3, 4] * 8 and reply.usage.accepted_tokens
    assert reply.logprobs[0].logprob < -1  # They are the model's own.


def test_a_closed_engine_says_so_and_not_that_it_lacks_room(cells):
    engine = cells(cross_context=100)
    engine.close()
    engine.runner.pages = 0  # as a real one has
    with pytest.raises(EngineError, match="closed"):
        engine.start(ask([0], source=EncoderSource.of([1])))
