"""Fairness and batching, on a fake clock."""

from itertools import pairwise

import pytest

from tests.engine.fakes import ask, cpu_cost, words

MACHINES = {
    "two cores": cpu_cost,
    "a larger model": lambda rows, depth: 5 * cpu_cost(rows, depth),
    "cheap rows": lambda rows, depth: max(0.006, 0.0008 * rows) + depth * 3e-7,
    "dear attention": lambda rows, depth: cpu_cost(rows, 6 * depth),
    "no free rows": lambda rows, depth: 0.004 * rows + depth * 1e-6,
}


@pytest.mark.parametrize("machine", MACHINES)
def test_a_stream_keeps_flowing_during_the_first_long_prompt(rig, clock, machine):
    engine, times, long = rig(context=8192, cost=MACHINES[machine]), [], []
    engine.runner.before_step = lambda step: (
        step == 1 and long.append(engine.start(ask(words(0, 4096)), lambda _: engine.close()))
    )
    engine.start(ask([1, 2], 4000), lambda _: times.append(clock.now)).wait()
    assert long[0].reason == "length"
    assert max(b - a for a, b in pairwise(times)) < 0.4
    assert clock.now < 1.3 * MACHINES[machine](4096, 4096**2 / 2)


def test_a_slow_first_step_is_soon_forgotten(rig, clock):
    engine = rig(cost=lambda rows, depth: cpu_cost(rows, depth) * (1 if clock.now else 50))
    engine.one(ask([1, 2, 3], 2))
    engine.one(ask(words(0, 30)))
    assert engine.runner.steps[2:] == [[(0, 30, 1)]]


def test_a_prompt_alone_is_read_in_large_even_chunks(rig):
    engine = rig(context=4096)
    engine.one(ask(words(0, 450)))
    del engine.runner.steps[:]
    engine.one(ask(words(1, 3000)))
    seconds = [cpu_cost(n, n * (start + n / 2)) for [(start, n, _)] in engine.runner.steps]
    assert 0.6 < min(seconds) < max(seconds) < 1.1


@pytest.mark.parametrize("cached", [0, 3500])
def test_a_short_request_overtakes_a_long_one(rig, clock, cached):
    engine, history, times = rig(context=4096), [7, *words(1, cached)], []
    engine.one(ask(history))
    arrival = len(engine.runner.steps) + 4

    def arrive(step):
        if step == arrival:
            times.append(clock.now)
            engine.start(ask(history + words(2, 20)), lambda _: times.append(clock.now))

    engine.runner.before_step = arrive
    engine.one(ask(words(0, 3000)))
    assert times[1] - times[0] < 1.4 < clock.now - times[1]


@pytest.mark.parametrize("pages", [256, 13])
def test_a_flood_of_short_requests_does_not_starve_a_long_one(rig, pages):
    engine = rig(max_rows=16, pages=pages)
    engine.runner.before_step = lambda step: step < 400 and engine.start(ask(words(step, 16), 3))
    finished = []
    engine.start(ask(words(999, 400)), lambda _: finished.append(len(engine.runner.steps))).wait()
    assert finished[0] < 200


def test_eighty_users_share_their_steps(rig):
    engine = rig(speculate=False)
    engine.together([ask([n, *words(n, 11)], 64) for n in range(80)])
    assert len(engine.runner.steps) < 64 + 24
    assert max(map(len, engine.runner.steps)) == 80
