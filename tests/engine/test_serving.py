"""What a server shows and sets: slots, timings, progress, totals, and the ends of lines."""

from concurrent.futures import Future

import pytest

from tests.engine.cells import expected as cells_expected
from tests.engine.fakes import KINDS, Letters, Reply, ask, expected, noise, scripted, words
from tests.scripted import eventually
from tokenmill.engine import Engine, Progress, Sampling
from tokenmill.errors import ModelError

WARM = Sampling(1, seed=5)
CODE = "if a:\n    one\n\t\t\t\ttwo\n  three\n    four"


def test_parallel_caps_the_sequences_of_a_step(cells):
    engine = cells(parallel=3, speculate=False)
    replies = engine.together([ask(words(n, 9), 9) for n in range(7)])
    assert max(map(len, engine.runner.batches)) == 3
    assert [reply.deltas[-1].timings.queue > 0 for reply in replies] == [False] * 3 + [True] * 4


@pytest.mark.parametrize("parallel", [0, -1, 1.5, True])
def test_a_bad_parallel_is_refused(parallel):
    with pytest.raises(ModelError, match="parallel"):
        Engine(None, Letters(), (), parallel=parallel)


@pytest.mark.parametrize("sizes", [{"parallel": 8}, {"max_rows": 8}, {"states": 10}])
def test_a_request_with_many_choices_leaves_slots_for_others(cells, sizes):
    engine, late = cells(speculate=False, **sizes), []
    engine.runner.before_step = lambda n: n == 5 and late.append(engine.start(ask([2], 3)))
    assert engine.one(ask([1], 20, WARM, n=12)).usage.completion_tokens == 240
    assert late[0].deltas[-1].timings.queue == pytest.approx(0, abs=0.03)  # the step it came in


@pytest.mark.parametrize("sizes", [{"pages": 24}, {"window": 64, "window_pages": 24}])
def test_a_request_whose_choices_fill_the_cache_makes_room_for_another(rig, sizes):
    engine, late, steps = rig(speculate=False, **sizes), [], []
    crowd, single = ask([1], 150, WARM, n=16), ask(words(1, 70), 40, WARM)
    note = lambda _: steps.append(len(engine.runner.steps))  # noqa: E731
    engine.runner.before_step = lambda n: n == 100 and late.append(engine.start(single, note))
    reply = engine.one(crowd)
    assert late[0].tokens == expected(noise, single) and steps[-1] < 160
    assert all(reply.choice(i).tokens == expected(noise, crowd, choice=i) for i in range(16))


@pytest.mark.parametrize("options", [{}, {"n": 2}, {"cfg_scale": 2, "negative_prompt": [3, 4]}])
@pytest.mark.parametrize("unread", [5, 34, 35, 100])
def test_a_request_waits_for_its_reader_without_a_slot(cells, unread, options):
    engine, caught_up = cells(context=64, parallel=1, speculate=False), Future()
    request = ask(words(0, 30), 150, WARM, context_shift=True, n_keep=10, n_discard=20, **options)
    reply = Reply()

    def callback(delta):
        reply(delta)
        return caught_up if len(reply.deltas) >= unread and not caught_up.done() else None

    engine.submit(request, callback)
    eventually(lambda: len(reply.deltas) >= unread)
    assert len(engine.one(ask([1], 40)).tokens) == 40 and len(reply.deltas) < unread + request.n
    caught_up.set_result(None)
    assert reply.wait().choice(0).tokens == cells_expected(engine.runner, request)
    assert engine.holds_nothing()


@pytest.mark.parametrize("kind", KINDS)
def test_without_cache_prompt_the_prompt_is_computed_once_and_whole(rig, kind):
    engine, prompt = rig(speculate=False, **KINDS[kind]), words(0, 300)
    engine.one(ask(prompt))
    reply = engine.one(request := ask(prompt, 5, WARM, n=2, cache_prompt=False))
    assert reply.choice(1).tokens == expected(noise, request, choice=1)
    assert reply.usage.cached_tokens == 0 and 600 < engine.runner.rows < 620


def test_a_prompt_is_not_cut_finer_if_each_step_waits_for_the_disk(rig, monkeypatch):
    monkeypatch.setattr("tests.engine.fakes.FakeRunner.min_chunk", 200)
    engine = rig(max_rows=200, context=1024, cost=lambda rows, _: min(0.2 * rows, 5))
    engine.one(ask(words(0, 600)))
    assert [rows for [(_, rows, _)] in engine.runner.steps if rows > 1] == [200] * 3


def test_progress_timings_and_totals(rig):
    engine = rig(max_rows=50, cost=lambda rows, _: 0.001 * rows, speculate=False)
    engine.one(ask(words(0, 40)))
    reply = engine.one(ask(words(0, 140), 11, return_progress=True))
    ends = [start + rows for [(start, rows, _)] in engine.runner.steps if 40 < start + rows <= 140]
    assert [delta.progress for delta in reply.deltas] == [
        *(Progress(140, 40, end, pytest.approx((end - 40) / 1000)) for end in ends),
        *[None] * 11,
    ]
    assert len(ends) > 1
    timings, stats = reply.deltas[-1].timings, engine.stats()
    assert (timings.queue, timings.prompt, timings.generation) == pytest.approx((0, 0.1, 0.01))
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (140, 40, 12)
    assert (stats.prompt_seconds, stats.generation_seconds) == pytest.approx((0.14, 0.01))
    assert stats.longest_sequence == 151 and stats.entries == stats.steps
    observed = stats.first_token, stats.token_gap, stats.cached_share
    assert [sum(histogram.counts) for histogram in observed] == [2, 10, 2]
    assert [histogram.sum for histogram in observed] == pytest.approx([0.14, 0.01, 40 / 140])


def write(rig, text, **options):
    engine = rig(scripted(list(f">{text}\0".encode())), end_tokens=[0], speculate=False)
    return engine.one(ask(list(b">"), 99, **options))


@pytest.mark.parametrize(
    ("text", "options", "kept", "reason"),
    [
        (CODE, {"n_indent": 2}, CODE, "stop"),
        (CODE, {"n_indent": 4}, "if a:\n    one\n\t\t\t\ttwo\n  ", "length"),
        (CODE, {"n_indent": 4, "stop": ["two"]}, "if a:\n    one\n\t\t\t\t", "stop"),
        (CODE, {"n_indent": 4, "stop": ["three!"]}, "if a:\n    one\n\t\t\t\ttwo\n  ", "length"),
        ("a\n b\n\n c", {"n_indent": 1}, "a\n b\n", "length"),
        (CODE, {"t_max_predict_ms": 100}, "if a:\n    one\n", "length"),  # 9.4 ms a token
        (CODE, {"t_max_predict_ms": 1}, "if a:\n", "length"),
        (CODE, {"t_max_predict_ms": -1}, CODE, "stop"),
    ],
)
def test_an_answer_ends_at_a_line(rig, text, options, kept, reason):
    reply = write(rig, text, **options)
    assert (reply.text, reply.reason, bytes(reply.tokens).decode()) == (kept, reason, kept)
    assert reply.deltas[-1].stopped_by == (
        "two" if reason == "stop" and "stop" in options else None
    )
    assert reply.deltas[-1].end_token == (0 if kept == text else None)
