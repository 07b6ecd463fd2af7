"""What requests and their results hold counts against the budget, and is given back."""

import gc
import tracemalloc
import weakref

import pytest

import tokenmill
from tests import tiny
from tests.scripted import eventually
from tokenmill import budget
from tokenmill.engine import Delta, Request
from tokenmill.library.generation.streams import DeltaQueue

LIMIT = 4 << 20
LONG = {"ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"))
    with tokenmill.load(folder, threads=1, pooling="mean", disk_cache=False) as model:
        yield model


@pytest.fixture
def model(loaded, monkeypatch):
    gc.collect()
    before = budget.shared.used
    monkeypatch.setattr(budget.shared, "limit", before + LIMIT)
    yield loaded
    eventually(
        lambda: not loaded.stats().running and (gc.collect(), budget.shared.used)[1] == before
    )
    assert len(loaded.generate([5], max_tokens=2, **LONG).token_ids) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate([5], logprobs=128, **LONG),
        lambda model: model.generate([5], best_of=8, logprobs=128, **LONG),
        lambda model: model.generate([5] * 100, n=8, prompt_logprobs=20, max_tokens=1),
        lambda model: [model.stream([5] * 500, context_shift=True, **LONG) for _ in range(100)],
        lambda model: model.embed([[5] * 500] * 100),
        lambda model: model.embed([[5] * 500] * 2, pooling="none"),
    ],
)
def test_a_client_that_would_hold_too_much_is_refused(model, call):
    with pytest.raises(tokenmill.RequestError, match="MB of memory that one may hold"):
        call(model.for_client(tokenmill.Client()))


def test_a_large_request_is_told_to_retry_while_others_hold_the_budget_and_a_small_one_runs(model):
    with budget.reserve(LIMIT, "others"):
        with pytest.raises(tokenmill.OverloadedError):
            model.generate([5], n=64, max_tokens=1)
        assert len(model.generate([5] * 100, max_tokens=100, **LONG).token_ids) == 100
    assert len(model.generate([5], n=64, max_tokens=1).choices) == 64


def test_an_account_that_is_collected_with_its_reservations_is_given_back_once():
    own = budget.Budget(LIMIT)
    cycle = [budget.Account(own).reserve(1000, "a prompt")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert own.used == 0


def test_an_answer_that_has_begun_goes_on_when_others_fill_the_budget(model):
    memory = tokenmill.Client().memory
    with memory.reserve(2 * budget.SMALL_BYTES, "its prompt"):
        queue = DeltaQueue(Request([5]), memory.reserve(0, "it"))
        with budget.reserve(budget.shared.limit - budget.shared.used, "others"):
            for _ in range(2000):
                queue.put(Delta(0, [5], "a"))
                assert len(queue.take()) == 1
            with pytest.raises(tokenmill.OverloadedError):  # The overdraft has its own limit.
                queue.put(Delta(0, [5] * (LIMIT // 200), "a"))


def test_what_was_released_leaves_the_process_before_it_is_granted_again(monkeypatch):
    def request():
        pass

    returned, own, kept = [], budget.Budget(LIMIT), weakref.ref(request)
    request.cycle = request
    del request
    monkeypatch.setattr(budget, "return_freed_memory", lambda: returned.append(kept()))
    for size, times in (LIMIT // 100, 0), (LIMIT // 2, 0), (LIMIT // 100, 1), (LIMIT // 100, 1):
        with own.reserve(size, "it"):
            assert returned == [None] * times


def test_deltas_that_have_been_read_no_longer_count(model):
    queue = DeltaQueue(Request([5], logprobs=128), tokenmill.Client().memory.reserve(0, "it"))
    for _ in range(100):
        queue.put(Delta(0, [5], "a"))
        assert len(queue.take()) == 1
    assert queue.memory.size < LIMIT // 20


def test_the_deltas_of_a_whole_answer_are_joined_as_they_come():
    queue = DeltaQueue(Request([5], context_shift=True), budget.reserve(0, "it"))
    queue.must_wait(lambda: None, whole=True)
    for token in range(5000):
        queue.put(Delta(0, [token], "a"))
    deltas = queue.take()
    assert len(deltas) == 20 and [t for delta in deltas for t in delta.token_ids] == [*range(5000)]


def test_a_whole_answer_with_no_end_is_cut_off_even_with_no_budget(loaded, monkeypatch):
    monkeypatch.setattr("tokenmill.library.generation.streams.MAX_ENDLESS_BYTES", 40_000)
    with pytest.raises(tokenmill.RequestError, match="give max_tokens, or stream it"):
        loaded.generate([5], context_shift=True, **LONG)
    eventually(lambda: not loaded.stats().running)


def test_shifted_caches_that_the_budget_cannot_hold_are_computed_again(loaded, monkeypatch):
    options = {"grp_attn_n": 2, "grp_attn_w": 32, "n": 3, "max_tokens": 150, **LONG}
    expected, scheduler = loaded.generate([5] * 200, **options), loaded.engine._scheduler
    monkeypatch.setattr(scheduler.cache, "bytes_of", lambda table: 1 << 40)
    monkeypatch.setattr(budget.shared, "limit", 1 << 30)
    step, swapped = loaded.engine._loop._step, []

    def step_and_preempt_all_once():
        step()
        if len(streams := [*scheduler.decoding]) == 3 and not swapped:
            for sequence in streams:
                scheduler.evict(sequence)
            swapped.extend(bool(sequence.swapped) for sequence in streams)

    monkeypatch.setattr(loaded.engine._loop, "_step", step_and_preempt_all_once)
    assert loaded.generate([5] * 200, **options).choices == expected.choices
    assert sorted(swapped) == [False, False, True]


@pytest.mark.parametrize(
    "options",
    [{}, {"n": 16}, {"n": 16, "cfg_scale": 2}, {"logit_bias": dict.fromkeys(range(300), 1.0)}],
)
def test_a_queued_request_holds_no_more_than_is_counted(loaded, options):
    loaded.generate([5], max_tokens=1, **options)
    with loaded.engine._loop.wake:
        gc.collect()
        before = budget.shared.used
        tracemalloc.start()
        streams = [loaded.stream("the sky is blue " * n, **options) for n in (1, 60) * 4]
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        counted = budget.shared.used - before
        del streams
    assert counted / 3 < held < counted
