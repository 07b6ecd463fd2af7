"""What is computed once is found again, to the token, until its pages are needed."""

import pytest

from tests.engine.fakes import ask, expected, noise, words


@pytest.mark.parametrize("common", [0, 1, 31, 32, 33, 64, 70, 75])
def test_reuse_is_exact_to_the_token(rig, common):
    engine, first = rig(), words(0, 75, 100)
    engine.one(ask(first))
    request = ask([*first[:common], 150, 151], 3)
    reply = engine.one(request)
    assert reply.usage.cached_tokens == common
    assert engine.runner.steps[-3] == [(common, 2, 1)]
    assert reply.tokens == expected(noise, request)


@pytest.mark.parametrize("length", [1, 32, 33, 64])
def test_a_repeated_prompt_computes_its_last_token_only(rig, length):
    engine, request = rig(), ask(words(0, length), 4)
    first, second = engine.one(request), engine.one(request)
    assert second.usage.cached_tokens == length - 1
    assert first.tokens == second.tokens


def test_the_next_turn_reuses_the_answer(rig):
    engine, prompt = rig(), words(0, 20)
    turn = prompt + engine.one(ask(prompt, 50)).tokens + [1, 2]
    assert engine.one(ask(turn)).usage.cached_tokens == 20 + 49


def test_equal_pages_behind_different_prefixes_are_not_confused(rig):
    engine, page = rig(), words(0, 32)
    engine.together([ask([1] * 32 + page + [9]), ask([2] * 33)])
    assert engine.one(ask([2] * 32 + page + [9])).usage.cached_tokens == 32


def test_no_tokens_asked_for_only_fills_the_cache(rig):
    engine, prompt = rig(), words(0, 100)
    reply = engine.one(ask(prompt, 0))
    assert (reply.tokens, reply.reason, reply.usage.total_tokens) == ([], "length", 100)
    assert not any(wanted for step in engine.runner.steps for _, _, wanted in step)
    assert engine.one(ask([*prompt, 5])).usage.cached_tokens == 100


@pytest.mark.parametrize("length", [24, 1000, 1024])
def test_requests_that_arrive_together_compute_their_preamble_once(rig, length):
    engine, preamble = rig(context=2048, speculate=False), words(0, length)
    requests = [ask([*preamble, n, *words(n, 31)], 32) for n in range(8)]
    replies = engine.together(requests)
    assert engine.runner.rows == length + 8 * (32 + 31)
    assert sum(len(step) == 8 for step in engine.runner.steps) >= 26
    assert [reply.tokens for reply in replies] == [expected(noise, r) for r in requests]


def test_a_preamble_is_shared_even_if_one_step_has_room_for_every_copy(rig):
    engine = rig(cost=lambda rows, depth: 1e-5 * rows)
    engine.one(ask([199] * 400))
    replies = engine.together([ask([*words(0, 20, 100), n]) for n in range(8)])
    assert [reply.usage.cached_tokens for reply in replies] == [0] + [20] * 7
    assert [len(step) for step in engine.runner.steps[-2:]] == [1, 7]


def test_a_shared_preamble_survives_the_cancelling_of_its_reader(rig):
    engine, preamble = rig(max_rows=50), words(0, 300)
    engine.runner.before_step = lambda step: step == 2 and replies[0].cancel()
    requests = [ask([*preamble, n]) for n in range(2)]
    with engine._loop.wake:
        replies = engine.start_together(requests)
    assert [reply.reason for reply in replies] == ["cancelled", "length"]
    assert replies[1].tokens == expected(noise, requests[1])
    assert engine.runner.rows == 301


def test_eviction_takes_the_leaves_of_the_least_recently_used(rig):
    engine = rig(pages=8)
    old, recent = [0, *words(0, 95)], [1, *words(1, 95)]
    for prompt in (recent, old, recent, [2] * 96):
        engine.one(ask(prompt))
    assert engine.one(ask(recent)).usage.cached_tokens == 95
    assert engine.one(ask(old)).usage.cached_tokens == 32  # The copy for `recent` took a page too.


def test_freed_pages_are_used_before_fresh_ones(rig):
    engine, request = rig(speculate=False), ask(words(0, 40), 40)
    for _ in range(10):
        engine.one(request)
    assert len(engine.runner.storage.pages) <= 4


def test_a_partial_page_is_reused_in_a_cache_of_one_page(rig):
    engine, prompt = rig(pages=1), words(0, 20)
    engine.one(ask(prompt))
    request = ask([*prompt[:10], 199], 100)
    reply = engine.one(request)
    assert reply.usage.cached_tokens == 10
    assert reply.tokens == expected(noise, request, context=32)


def test_requests_that_fit_only_alone_all_finish(rig):
    engine = rig(pages=6, context=192)
    requests = [ask([n, *words(n, 20)], 500) for n in range(4)]
    replies = engine.together(requests)
    assert [reply.tokens for reply in replies] == [expected(noise, r, 192) for r in requests]
    assert engine.stats().preemptions
    assert [reply.usage.cached_tokens for reply in replies] == [0] * 4
