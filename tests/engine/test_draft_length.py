"""A head's drafts are as long as their measured gain says, and earlier answers give drafts too."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.fakes import (
    FakeRunner,
    Rig,
    ask,
    expected,
    noise,
    parrot,
    scores_of,
    words,
)
from tokenmill.engine import Client
from tokenmill.engine.scheduling import earlier_answers

PLAIN = 0.05


def dense(rows, depth):
    return PLAIN * max(1 + 0.04 * (rows - 1), rows / 6)


def mixture(rows, depth):
    """Each of a few rows reads its own experts, while the many of a prompt share them."""
    return PLAIN * min(rows, 16 + rows / 20)


class FakeHead:
    """Its hidden state is the text so far, and it guesses right as often as `chance` says."""

    has_cache, has_state, max_rows, common_tokens = True, False, 64, ()

    def __init__(self, runner, chance):
        self.runner, self.chance, self.rng = runner, chance, np.random.default_rng(0)

    def draft(self, entries, hidden, *, reduced):
        self.runner.clock.now += PLAIN / 16
        texts = [[*before, *entry.tokens] for entry, before in zip(entries, hidden, strict=True)]
        assert [len(text) - 1 for text in texts] == [entry.start for entry in entries]
        rows = (
            self.runner.model(t) * (1 if self.rng.random() < self.chance else -1) for t in texts
        )
        return [scores_of(row, e.want) for row, e in zip(rows, entries, strict=True)], texts


class RunnerWithHead(FakeRunner):
    def __init__(self, clock, chance, **options):
        super().__init__(clock, context=2048, **options)
        self.head = FakeHead(self, chance)

    def run(self, batch):
        outputs = super().run(batch)
        for entry in batch.entries:
            kept, text = entry.hidden_rows, entry.hidden_rows.before(entry.start) or []
            kept.start = entry.start
            kept.rows = [[*text, *entry.tokens[: n + 1]] for n in range(len(entry.tokens))]
        return outputs


def speed_up(clock, runner, streams=1, tokens=600):
    requests, seconds, answers = [ask(words(n, 200), tokens) for n in range(streams)], [], []
    plain = FakeRunner(clock, runner.model, cost=runner.cost, context=2048)
    for engine in Rig(runner), Rig(plain, speculate=False):
        started = clock.now
        answers.append([reply.tokens for reply in engine.together(requests)])
        seconds.append(clock.now - started)
        engine.close()
    assert answers[0] == answers[1]
    return seconds[1] / seconds[0]


def test_a_better_head_drafts_further_and_gains_more(clock):
    runners = [RunnerWithHead(clock, chance, cost=dense) for chance in (0.5, 0.9)]
    gains = [speed_up(clock, runner, tokens=400) for runner in runners]
    lengths = [np.median([step[0][1] for step in runner.steps]) for runner in runners]
    assert gains[0] > 1.25 and gains[1] > 2
    assert 2 <= lengths[0] < lengths[1]


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize(("cost", "chance"), [(dense, 0), (mixture, 0), (mixture, 0.8)])
def test_a_head_that_gains_nothing_loses_under_three_percent(clock, cost, chance, streams):
    assert speed_up(clock, RunnerWithHead(clock, chance, cost=cost), streams, 1000) > 0.97


def test_lookup_loses_under_three_percent_where_each_row_costs_a_step(clock):
    assert speed_up(clock, FakeRunner(clock, parrot, cost=mixture, context=2048), 1, 1000) > 0.97


def test_a_head_is_taken_up_again_when_it_starts_to_be_right(clock):
    engine = Rig(runner := RunnerWithHead(clock, 0, cost=dense))
    assert engine.one(ask([1], 200)).usage.drafted_tokens < 60
    runner.head.chance = 0.9
    assert engine.one(ask([2], 400)).usage.accepted_tokens > 200
    engine.close()


def recites(prefix):
    """Whatever a prompt of 20 tokens says, the answer is the same."""
    return noise(prefix[20:])


def test_an_answer_is_drafted_from_an_earlier_one_of_its_own_scope_only(rig):
    engine, accepted = rig(recites), []
    for number, (tenant, salt) in enumerate(
        [("a", ""), ("b", ""), ("a", "x"), ("", ""), ("a", "")]
    ):
        request = replace(ask(words(number, 20), 100), cache_salt=salt)
        reply = engine.one(request, Client(tenant))
        assert reply.tokens == expected(recites, request)
        accepted.append(reply.usage.accepted_tokens)
    assert max(accepted[:-1]) < 5 and accepted[-1] > 60


def test_a_request_that_skips_the_cache_skips_earlier_answers(rig):
    engine, request = rig(recites), ask(words(0, 20), 100)
    engine.one(request)
    assert engine.one(replace(request, cache_prompt=False)).usage.accepted_tokens < 5


def test_the_oldest_answers_are_forgotten(rig, monkeypatch):
    monkeypatch.setattr(earlier_answers, "_MAX_TOKENS", 300)
    engine = rig(recites)
    for tenant in "abc":
        engine.one(ask(words(0, 20), 100), Client(tenant))
    assert len(engine._scheduler._speculator._answers.by_scope) == 2
    found = [engine.one(ask(words(0, 20), 100), Client(t)).usage.accepted_tokens for t in "ca"]
    assert found[0] > 60 > 5 > found[1]
