"""Adapters in the cache's keys, activated adapters, and adapters with drafts."""

import pytest

from tests.engine.cells import expected
from tests.engine.fakes import KINDS, FakeRunner, ask, parrot, words
from tokenmill.engine import Sampling
from tokenmill.errors import RequestError

WARM = Sampling(3, seed=1)
TEXT = [token + 10 for token in words(0, 100, 100)]  # It invokes nothing.


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_is_never_reused_across_adapters_or_scales(cells, kind):
    engine = cells(speculate=False, **KINDS[kind])
    choices = [{0: 1.0}, {1: 1.0}, {}, {0: 0.5}, {0: 1.0, 1: 1.0}]
    requests = [ask(TEXT, 8, WARM, lora=lora) for lora in choices]
    cold = [engine.one(request) for request in requests]
    assert [reply.usage.cached_tokens for reply in cold] == [0] * 5
    assert [reply.tokens for reply in cold] == [expected(engine.runner, r) for r in requests]
    assert len({tuple(reply.tokens) for reply in cold}) == 5
    for reply, first in zip(engine.together(requests), cold, strict=True):
        assert (reply.tokens, reply.usage.cached_tokens) == (first.tokens, 99)
    assert engine.runner.batches[-1] == [1] * 5


def test_a_name_an_index_and_a_scale_of_zero_find_the_same_cache(cells):
    engine = cells()
    engine.one(ask(TEXT, lora={1: 1}))
    assert engine.one(ask(TEXT, lora={"poet": 1.0, "pirate": 0})).usage.cached_tokens == 99


def test_an_activated_adapter_reuses_the_base_cache_up_to_its_last_invocation(cells):
    engine, prompt = cells(), [*TEXT[:20], 8, 9, *TEXT[20:75], 8, 9, *TEXT[75:], 8]
    base = engine.one(ask(prompt, 8, WARM))
    request = ask(prompt, 8, WARM, lora={3: 1.0})
    reply = engine.one(request)
    assert reply.usage.cached_tokens == 77
    assert reply.tokens == expected(engine.runner, request) != base.tokens


def test_the_base_model_reuses_what_an_activated_adapter_read_before_its_invocation(cells):
    engine, prompt = cells(), [*TEXT[:50], 7, *TEXT[50:]]
    engine.one(ask(prompt, lora={"judge": 1.0}))
    assert engine.one(ask(prompt)).usage.cached_tokens == 50


def test_an_activated_adapter_is_off_without_its_invocation(cells):
    engine = cells()
    base, reply = (engine.one(ask(TEXT, 8, WARM, lora=lora)) for lora in ({}, {2: 1.0}))
    assert (reply.tokens, reply.usage.cached_tokens) == (base.tokens, 99)


def test_a_draft_model_with_no_adapters_drafts_for_one_with_them(cells, clock):
    draft = FakeRunner(clock, parrot, cost=lambda *_: 1e-5)
    engine, request = cells(draft=draft), ask(words(0, 50, 20), 100, lora={0: 1.0})
    reply = engine.one(request)
    assert reply.tokens == expected(engine.runner, request)
    assert draft.steps and reply.usage.accepted_tokens


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({2: 1, 3: 1}, "only one activated adapter .* not judge and critic"),
        ({4: 1}, r"no adapter 4; the model has 0 \(pirate\)"),
        ({-1: 0}, "no adapter -1"),
        ({True: 1}, "no adapter True"),
        ({"Poet": 1}, "no adapter 'Poet'"),
        ({1: 1, "poet": 1}, "twice"),
        ({0: float("nan")}, "lora must be"),
        ([0], "lora must be"),
    ],
)
def test_bad_adapters_are_refused(cells, lora, message):
    with pytest.raises(RequestError, match=message):
        cells().check(ask(TEXT, lora=lora))
