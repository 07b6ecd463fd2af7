"""A mixture that is larger than memory runs from its packed copy, with the same bits."""

import gc
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tests.devices.networks import Network, floats, outputs, random_tensor, start
from tests.models import families
from tokenmill.devices.cpu import memory
from tokenmill.errors import ModelError
from tokenmill.graph import Linear, Routing
from tokenmill.runtime.batch import Entry, Want
from tokenmill.runtime.runner import SlicedRunner
from tokenmill.runtime.step import Step

EXPERTS, WIDTH, INNER = 32, 64, 1056
TIGHT = 3_000_000  # The experts take 9 MB.
TOKENS = np.random.default_rng(0).integers(EXPERTS, size=300).tolist()


@pytest.fixture
def network():
    """Two layers, in both of which token t chooses the experts t and t + 1."""
    rng = np.random.default_rng(0)
    table = rng.uniform(-1, 1, (EXPERTS, WIDTH))
    table[:, :EXPERTS] += 9 * np.eye(EXPERTS) + 6 * np.roll(np.eye(EXPERTS), 1, 1)
    shapes = [(EXPERTS, INNER, WIDTH), (EXPERTS, WIDTH, INNER)] * 2
    layers = [
        Linear(random_tensor(rng, "Q8_0", *shape), random_tensor(rng, "F32", *shape[:2]))
        for shape in shapes
    ]

    def body(ops, x):
        scores = ops.columns(x, 0, EXPERTS)
        for up, down in layers[:2], layers[2:]:

            def expert(x, up=up, down=down):
                return ops.linear(ops.activate(ops.linear(x, up), "tanh"), down)

            x = ops.experts(x, scores, Routing(2), expert)
        return x

    return Network(floats(table), body, [layer.weight for layer in layers])


@pytest.fixture
def want(network):
    return outputs(start(network), TOKENS)


@pytest.fixture
def paged(network, root):
    return lambda **options: start(network, **{"fingerprint": str, "memory": TIGHT} | options)


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of the reads that the system is asked for."""
    sizes, prefetch = [], memory.prefetch
    monkeypatch.setattr(memory, "prefetch", lambda part: (sizes.append(len(part)), prefetch(part)))
    return sizes


@pytest.mark.parametrize("room", [TIGHT, 1_000_000])
def test_the_bits_are_the_same_and_the_budget_holds(paged, want, room, caplog):
    runner = paged(memory=room, threads=2)
    assert "larger than memory" in caplog.text and runner.memory_bytes <= room
    for chunks in None, [1] * 40 + [7, 130]:
        assert np.array_equal(outputs(runner, TOKENS, chunks), want)
        assert 0 < runner.device.weights.pager.resident_bytes < runner.device.weight_bytes


def test_a_mixture_that_fits_is_not_paged_and_shares_the_copy(paged, root):
    assert paged().device.weights.pager
    gc.collect()
    assert not paged(memory=None, progress=pytest.fail).device.weights.pager
    assert len(list(root.glob("weights/*"))) == 1


def test_hot_experts_outlast_a_prompt_that_needs_all(paged, fetched):
    runner = paged()
    outputs(runner, [3] * 20, [1] * 20)
    assert len(fetched) == 2 * 4  # each of two experts' four matrices, once
    outputs(runner, list(range(EXPERTS)))
    assert len(fetched) >= EXPERTS * 4
    fetched.clear()
    outputs(runner, [3])
    assert not fetched


def test_experts_that_become_hot_replace_those_that_were(paged, fetched):
    runner = paged()
    outputs(runner, list(range(10)) * 50)
    outputs(runner, [20] * 200, [1] * 200)
    fetched.clear()
    outputs(runner, [20])
    assert not fetched


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_released_experts_leave_the_process(paged, root):
    runner = paged()
    outputs(runner, TOKENS)
    [path] = root.glob("weights/*")
    mapping = Path("/proc/self/smaps").read_text().partition(path.name)[2]
    # The system maps the neighbours of a page that is read, up to the size of a huge page.
    assert int(mapping.partition("Rss:")[2].split()[0]) * 1024 < 0.8 * path.stat().st_size


def damaged(paged, root, at):
    """Packs the weights and flips a bit of them. Returns the file, and its sound content."""
    paged().close()
    gc.collect()
    [path] = root.glob("weights/*")
    data = bytearray(sound := path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    return path, sound


@pytest.mark.parametrize("at", [100, 50_000, 5_000_000, -1], ids=["table", "up", "later", "sum"])
def test_damage_is_repaired_before_it_is_used(paged, want, root, at, caplog):
    path, sound = damaged(paged, root, at)
    runner = paged()
    assert ("damaged" in caplog.text) == (at == 100)  # Loading reads no expert.
    assert np.array_equal(outputs(runner, TOKENS), want)
    assert path.read_bytes() == sound and caplog.text.count("damaged") == 1


def test_damage_that_cannot_be_repaired_fails_only_the_steps_that_need_it(
    paged, want, root, monkeypatch
):
    damaged(paged, root, 50_000)  # in the first expert
    runner = paged()
    with monkeypatch.context() as read_only:
        read_only.setattr(Path, "open", lambda *_: open(root / "missing", "rb"))  # noqa: SIM115
        for _ in range(2):
            with pytest.raises(ModelError, match="damaged and cannot be repaired"):
                outputs(runner, [0])
    assert np.array_equal(outputs(runner, [5])[0], want[TOKENS.index(5)])


def test_packing_holds_a_small_part_of_the_model_and_reports_progress(paged):
    paged(fingerprint=lambda: "compiles the kernels")
    gc.collect()
    reports = []
    tracemalloc.start()
    runner = paged(progress=lambda *done: reports.append((*done, tracemalloc.get_traced_memory())))
    tracemalloc.stop()
    done, total, (_, peak) = reports[-1]
    assert done == total == len(runner.device.weights.block) and peak < total / 8
    assert len(reports) > 100


def test_a_disk_with_no_room_is_refused_before_packing(paged, free):
    free(4_000_000)
    with pytest.raises(ModelError, match=r"take \d+\.\d MB, .* room for 4\.0 MB.*TOKENMILL_CACHE"):
        paged(progress=pytest.fail)


def test_the_other_weights_must_still_fit(paged):
    with pytest.raises(ModelError, match="the model needs"):
        paged(memory=100_000)


def test_replicas_share_the_hot_experts(paged, want):
    first, second = (paged(replica=(index, 2)) for index in range(2))
    assert first.device.weights.pager is second.device.weights.pager
    assert np.array_equal(outputs(second, TOKENS), want)


@pytest.mark.parametrize("family", ["granite4", "deepseek_v3"])
def test_a_description_counts_the_experts_and_nothing_else(tmp_path, family):
    model = families.model(family)
    experts = (p for name, p in model.named_parameters() if p.ndim == 3 and "conv" not in name)
    info = tokenmill.describe(families.save(model, tmp_path), weights="f32")
    assert info.pageable_bytes == sum(each.nbytes for each in experts)


@pytest.mark.parametrize(
    ("family", "experts"),
    [
        ("qwen3_moe", {"num_experts": 32}),
        pytest.param("glm4_moe_lite", {"n_routed_experts": 96}, marks=pytest.mark.large),
    ],
)
def test_load_runs_a_mixture_in_a_third_of_its_size(tmp_path, family, experts):
    folder = families.write_folder(tmp_path, family, moe_intermediate_size=256, **experts)
    info, answers = tokenmill.describe(folder), []
    assert 0.9 * info.weight_bytes < info.pageable_bytes < info.weight_bytes
    for room in None, info.weight_bytes // 3:
        with tokenmill.load(folder, memory=room, ctx_size=128) as model:
            answers.append(model.generate(TOKENS[:40], max_tokens=8, seed=1, logprobs=3).logprobs)
    assert answers[0] == answers[1] and model.memory_bytes <= room


def test_paged_experts_run_in_slices_too(paged, want, monkeypatch):
    """As they do for a picture whose tokens attend to each other."""
    monkeypatch.setattr("tokenmill.devices.cpu.executable.SLICE_PRODUCTS", 1 << 20)
    runner = paged()
    sliced = SlicedRunner(runner.graphs[0].graph, runner.devices, runner.graphs[0].limits)
    for _ in sliced.slices(Step([Entry(TOKENS, 0, range(10), Want(len(TOKENS)))])):
        assert np.array_equal(outputs(runner, TOKENS[:1]), want[:1])
    assert np.array_equal(sliced.read("logits", 0, len(TOKENS)), want)
