"""How requests end, and that one request's trouble stays its own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.engine.fakes import PATIENCE, VOCAB, FakeRunner, ask, expected, noise, scripted, words
from tests.scripted import eventually
from tokenmill.engine import Client, Request, Sampling, Usage, Wake
from tokenmill.errors import ContextLengthError, EngineError, ModelError, RequestError


def says(text):
    """A model whose answer to the prompt [0] is `text`."""
    return scripted([0, *map(ord, text)])


@pytest.mark.parametrize("end", "#$")
def test_any_end_token_ends_the_answer(rig, end):
    reply = rig(says(f"ab{end}cd"), end_tokens=b"#$").one(ask([0], 5))
    assert (reply.text, reply.tokens, reply.reason) == ("ab", [97, 98], "stop")
    assert reply.usage == Usage(1, 3)


def test_an_ignored_end_token_is_kept_like_any_other(rig):
    reply = rig(says("ab#cd"), end_tokens=b"#").one(ask([0], 5, ignore_eos=True))
    assert (reply.text, reply.reason) == ("ab#cd", "length")


@pytest.mark.parametrize(("limit", "reason"), [(20, "stop"), (9, "length")])
def test_text_held_for_a_stop_string_is_released_at_the_end(rig, limit, reason):
    reply = rig(says("red green#"), end_tokens=b"#").one(ask([0], limit, stop=["green!"]))
    assert (reply.text, bytes(reply.tokens), reply.reason) == ("red green", b"red green", reason)


def test_a_stop_string_inside_an_accepted_draft_ends_the_answer_there(rig):
    line = "the quick brown fox jumps over a lazy dog. "
    engine = rig(scripted(list((line * 3).encode())))
    reply = engine.one(ask(list(line.encode()), 80, stop=["lazy"]))
    assert (reply.text, reply.reason) == ("the quick brown fox jumps over a ", "stop")
    assert reply.usage.completion_tokens == 37
    assert reply.usage.accepted_tokens > 20


def test_a_full_context_ends_the_answer(rig):
    engine = rig(context=50)
    for length in (10, 49):
        reply = engine.one(ask(words(0, length), None))
        assert (reply.reason, reply.usage.total_tokens) == ("length", 50)


def test_bad_prompts_are_refused_at_once(rig):
    engine = rig(context=50)
    with pytest.raises(ContextLengthError, match="50 tokens > 49"):
        engine.start(ask([1] * 50))
    for token in (-1, VOCAB):
        with pytest.raises(RequestError, match=f"token id {token} is outside"):
            engine.start(ask([1, token]))
    assert engine.one(ask(np.array([1, 2]))).reason == "length"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", v) for v in (-1, float("nan"), np.float32("inf"), 10**400, "1", None)],
        *[("top_k", v) for v in (-1, 1.5, True)],
        *[("top_p", v) for v in (-0.1, 1.1)],
        ("min_p", 2),
        ("seed", 0.5),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_sampling_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        Sampling(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("prompt", v) for v in ([], [1.0], [True], "ab")],
        *[("max_tokens", v) for v in (-1, 2.5)],
        *[("stop", v) for v in ([""], [1], 5, ["a"] * 1025, ["a" * 40_000] * 2)],
        ("ignore_eos", "no"),
    ],
)
def test_a_bad_request_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        Request(**{"prompt": [1], name: value})


@pytest.mark.parametrize(("step", "generated"), [(None, 0), (1, 0), (8, 5)])
def test_cancelling_stops_the_work_and_frees_the_pages(rig, step, generated):
    engine = rig(max_rows=20, speculate=False)
    engine.runner.before_step = lambda number: number == step and reply.cancel()
    with engine._loop.wake:
        reply = engine.start(ask(words(0, 100), 300))
        if step is None:
            reply.cancel()
    assert (reply.reason, len(reply.tokens)) == ("cancelled", generated)
    assert engine.stats().pages_in_use == 0
    assert len(engine.runner.steps) == (0 if step is None else step + 1)
    reply.cancel()
    assert engine.one(ask([1])).reason == "length"
    assert reply.reason == "cancelled"


@pytest.mark.parametrize("error", [OSError, BaseException])  # as is a panic of Rust's
def test_a_failed_step_ends_its_requests_and_leaves_nothing_wrong_in_the_cache(rig, error):
    engine, prompt = rig(max_rows=1), words(0, 50, 100)

    def fail(step):
        if step == 40:
            raise error("no memory")

    engine.runner.before_step = fail
    requests = [ask(prompt, 3), ask([*prompt, 150], 3)]
    failed, queued = engine.together(requests, Client())
    assert isinstance(failed.error, EngineError)
    assert "no memory" in str(failed.error)
    assert queued.usage.cached_tokens == 32
    assert queued.tokens == expected(noise, requests[1])
    assert engine.one(requests[0]).tokens == expected(noise, requests[0])
    assert engine.stats().pages_in_use == 0


def test_a_request_that_cannot_be_started_fails_alone(rig, monkeypatch):
    engine = rig()
    add = engine._scheduler.add
    monkeypatch.setattr(engine._scheduler, "add", lambda s: add(s) if s.tokens[0] else 1 / 0)
    sound, broken = engine.together([ask([1], 5), ask([0], 5)])
    assert sound.reason == "length" and isinstance(broken.error, EngineError)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_engine_that_cannot_recover_leaves_nobody_waiting(rig, monkeypatch):
    engine = rig(max_rows=1)
    engine.runner.before_step = lambda step: step == 3 and 1 / 0
    monkeypatch.setattr(engine._cache, "release", lambda *_, **__: {}["page"])
    replies = engine.together([ask([n], 100) for n in range(3)])
    assert all(isinstance(reply.error, EngineError) for reply in replies)
    with pytest.raises(EngineError, match="must be loaded again"):
        engine.start(ask([1]))
    eventually(lambda: not engine.alive)


def test_a_failure_of_the_draft_model_does_not_end_the_engine(rig, clock):
    draft = FakeRunner(clock, cost=lambda rows, depth: 1e-4)
    draft.before_step = lambda step: step == 3 and 1 / 0
    engine, request = rig(draft=draft), ask(words(0, 40), 30)
    assert isinstance(engine.one(request).error, EngineError)
    assert engine.one(request).tokens == expected(noise, request)


def test_a_reader_is_woken_when_the_next_step_has_started_or_none_follows(rig, monkeypatch):
    engine, woken = rig(speculate=False), []
    steps, run = engine.runner.steps, engine.runner.run

    def run_behind(batch):
        outputs = run(batch)
        if batch.meanwhile:
            batch.meanwhile()
        assert len(woken) == max(len(steps) - 1, 0)
        return outputs

    monkeypatch.setattr(engine.runner, "run", run_behind)
    engine.submit(ask([1], 4), lambda delta: Wake(lambda: woken.append(len(steps))))
    eventually(lambda: len(woken) == 4)
    assert woken == [1, 3, 4, 4]  # The first token does not wait.


def test_a_callback_that_raises_loses_only_its_own_request(rig):
    engine = rig()
    with engine._loop.wake:
        broken = engine.start(ask([1], 100), lambda delta: sys.exit())
        sound = engine.start(ask([2], 10))
    assert (sound.reason, len(sound.tokens), len(broken.deltas)) == ("length", 10, 1)
    assert engine.stats().pages_in_use == 0


def test_closing_ends_every_request_the_thread_and_the_runners(rig, clock):
    draft = FakeRunner(clock)
    engine = rig(max_rows=1, draft=draft)
    engine.runner.before_step = lambda step: step == 5 and engine.close()
    replies = engine.together([ask([n], 100) for n in range(3)])
    engine.close()
    assert [str(reply.error) for reply in replies] == ["the model was closed"] * 3
    assert engine.runner.closed and draft.closed and not engine.alive
    with pytest.raises(EngineError, match="closed"):
        engine.start(ask([1]))


def test_an_engine_left_open_is_closed_when_the_interpreter_exits():
    script = """
from tests.engine.fakes import *
runner = FakeRunner(Clock(), context=10**6, pages=10**5)
runner.close = lambda: print("closed")
Rig(runner).start(ask([1], None))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "closed\n", "")


def test_many_threads_submit_at_once(rig):
    engine = rig(pages=8, context=128)
    requests = [ask(words(n % 5, 10 + n), 20) for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(engine.one, requests))
    assert [reply.tokens for reply in replies] == [expected(noise, r) for r in requests]


def test_a_draft_model_that_cannot_be_used_is_refused(rig, clock):
    draft = FakeRunner(clock)
    with pytest.raises(ModelError, match="speculation"):
        rig(draft=draft, speculate=False)
    draft.vocab_size = 100
    with pytest.raises(ModelError, match="vocabulary"):
        rig(draft=draft)
