"""The context and the caches follow the memory that the weights leave."""

import random
from types import SimpleNamespace

import pytest

from tokenmill.devices import RunnerOptions
from tokenmill.errors import ModelError
from tokenmill.graph import Attention
from tokenmill.runtime import host
from tokenmill.runtime.sizing import CacheSize, Footprint, MemoryLimit, size_cache, tightest

MB = 2**20


@pytest.fixture
def size(monkeypatch):
    """Sizes a model of 1024 MB with `spare` MB beside it. Pages and states are in MB too."""

    def size(trained, page=1, window=0, window_page=0, state=0, spare=1000, limit=None, **options):
        monkeypatch.setattr(host, "usable_memory", lambda: (1024 + 256 + spare) * MB)
        caches = [Attention(n, 1, 1, 64, 1.0, w) for n, w in enumerate([0, window, window // 2])]
        network = SimpleNamespace(trained_context=trained, caches=caches)
        footprint = Footprint(1024 * MB, page * MB, window_page * MB, state * MB)
        own = RunnerOptions(**options)
        return tightest(own, network, [size_cache(own, network, footprint, limit)])

    return size


def test_context_and_cache_follow_memory(size, caplog):
    assert size(512) == CacheSize(512, 128)
    assert size(4096) == CacheSize(4096, 250)
    assert size(131072, context=30000) == CacheSize(30000, 938)
    assert size(512, cache_tokens=10000) == CacheSize(512, 313)
    assert size(131072, cache_tokens=640) == CacheSize(640, 20)
    caplog.clear()
    assert size(262144) == CacheSize(16000, 500)
    assert "limits the context to 16000 of the trained 262144" in caplog.text


def test_an_integrated_gpu_leaves_most_of_the_ram_to_other_programs(size):
    def on_gpu(trained, spare, integrated=True, **options):
        limit = MemoryLimit((1024 + spare) * MB, 0, integrated)
        return size(trained, limit=limit, device="vulkan", **options)

    assert on_gpu(8192, 8000, integrated=False) == CacheSize(8192, 4000)
    assert on_gpu(8192, 8000) == CacheSize(8192, 1000)
    assert on_gpu(8192, 8000, parallel=4) == CacheSize(8192, 2000)
    assert on_gpu(131072, 8000) == CacheSize(32000, 1000)
    assert on_gpu(131072, 2000) == CacheSize(16384, 512)
    assert on_gpu(131072, 500) == CacheSize(12000, 375)
    assert on_gpu(131072, 8000, context=131072) == CacheSize(131072, 4096)


def test_a_card_gives_more_than_half_only_to_reach_a_useful_context(size):
    contexts = [size(131072, spare=n, device="vulkan").context for n in (400, 800, 2000)]
    assert contexts == [9600, 16384, 32000]


def test_a_model_that_does_not_fit_says_how_much_it_needs(size):
    with pytest.raises(ModelError, match=r"needs 3\.4 GB.* is 2\.4 GB.*64000 tokens 2\.1 GB"):
        size(131072, context=64000)
    with pytest.raises(ModelError, match=r"needs 1\.4 GB.* is 0\.8 GB: the weights need 1\.1 GB"):
        size(131072, spare=-500)
    with pytest.raises(ModelError, match=r"512 tokens 0\.2 GB"):
        size(131072, state=150, spare=160)


def test_window_layers_do_not_grow_with_the_context(size):
    gemma = {"window": 512, "window_page": 5}  # five such layers to each full one
    assert size(262144, **gemma) == CacheSize(10720, 335, 512, 50)
    assert size(32768, spare=64000, **gemma) == CacheSize(32768, 8192, 512, 64 * 17)


def test_with_only_window_layers_any_context_fits(size):
    got = size(262144, page=0, window=4096, window_page=4, spare=4000)
    assert got == CacheSize(262144, 8 * 8192, 4096, 250)


def test_a_window_wider_than_memory_limits_the_context_as_full_layers_do(size):
    assert size(131072, page=0, window=262144, window_page=1) == (16000, 4000, 262144, 500, 0)


@pytest.mark.parametrize(
    ("spare", "states"), [(40, 1), (400, 5), (1280, 16), (2000, 16), (8000, 50), (64000, 128)]
)
def test_state_slots_follow_memory(size, spare, states):
    assert size(262144, state=20, spare=spare).states == states


def test_whatever_is_accepted_fits_memory_and_holds_one_sequence(size):
    rng, accepted = random.Random(0), 0
    for _ in range(500):
        window, spare = rng.choice([0, 1, 128, 4096]), rng.choice([30, 300, 3000, 30000])
        page, state = rng.choice([0, 1, 4] if window else [1, 4]), rng.choice([0, 20, 150])
        each = rng.choice([1, 13]) if window else 0
        options = {name: rng.choice([None, None, 40, 9000]) for name in ("context", "cache_tokens")}
        options["device"] = rng.choice(["cpu", "vulkan"])
        try:
            got = size(rng.choice([100, 262144]), page, window, each, state, spare, **options)
        except ModelError:
            continue
        accepted += 1
        assert got.pages * page + got.window_pages * each + got.states * state <= spare
        assert got.pages * 32 >= got.context == (options["context"] or got.context)
        assert not window or got.window_pages * 32 >= min(got.context, window + 31)
        assert bool(got.states) == bool(state)
    assert accepted > 250
