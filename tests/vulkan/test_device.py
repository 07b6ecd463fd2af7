"""What the device does around its kernels: recording, planning, tuning, and its memory."""

import gc
import os

import numpy as np
import pytest

from tests.devices.gpu_ops import rows_of
from tests.devices.networks import Network, floats, outputs, random_tensor, rope, start
from tests.vulkan.conftest import LAVAPIPE
from tokenmill import storage
from tokenmill.devices.vulkan import binding as vk
from tokenmill.devices.vulkan import card, ir, program, tuning
from tokenmill.devices.vulkan.gpu import Allocation, Arena, open_gpu
from tokenmill.devices.vulkan.kernels import matmul
from tokenmill.devices.vulkan.stream import GpuStream
from tokenmill.errors import DeviceError
from tokenmill.graph import Attention, Linear, Rotary
from tokenmill.runtime.batch import Batch, Entry, Want
from tokenmill.runtime.page_list import PageList


@pytest.fixture
def network(rng):
    layer, turns = Attention(0, 2, 2, 16, 0.25), rope(8)
    weight = random_tensor(rng, "Q4_0", 32, 32)

    def body(ops, x):
        ops.cache(x, x, layer, turns)
        return ops.linear(ops.attend(x, layer, turns), Linear(weight))

    return Network(floats(rng.normal(size=(32, 32))), body, [weight], [layer])


@pytest.fixture
def calls(monkeypatch):
    """The names of the Vulkan functions that were called. One in `fails` gives that result."""

    class Calls(list):
        fails = None, 0

    def call(name, *arguments):
        found.append(name)
        result = real(name, *arguments)
        return found.fails[1] % 2**32 if name == found.fails[0] else result

    found, real = Calls(), vk.call
    monkeypatch.setattr(vk, "call", call)
    return found


def test_a_step_of_a_known_size_is_one_submission_and_only_the_best_tokens_come_back(
    vulkan, network, calls
):
    runner = start(network, device=vulkan)
    runner.run(Batch([Entry([1, 2, 3], 0, [0], Want(1))]))
    calls.clear()
    runner.run(Batch([Entry([4, 5, 6, 7], 3, [0], Want(1, 5))]))
    assert calls == ["vkQueueSubmit", "vkWaitForFences", "vkResetFences"]


def test_a_long_step_is_submitted_in_parts(vulkan, network, calls, monkeypatch):
    monkeypatch.setattr(program, "_DISPATCHES_IN_A_PART", 3)
    monkeypatch.setattr(program, "_MOST_RECORDINGS", 1)
    runner, tokens = start(network, device=vulkan), [*range(32), 1]
    expected = outputs(runner, tokens, [32, 1])
    calls.clear()
    [scores] = runner.run(Batch([Entry(tokens, 0, [2, 3], Want(1))]))
    assert calls.count("vkQueueSubmit") == -(-calls.count("vkCmdDispatch") // 3) > 1
    assert calls.count("vkWaitForFences") == 1
    np.testing.assert_array_equal(scores[0].logits(), expected[-1])


def test_a_grid_longer_than_every_card_allows(vulkan):
    def number(out):
        thread, x, _, _ = ir.workgroup(8)
        with ir.when(thread.equals(0)):
            out[x] = x

    stream, count = GpuStream(open_gpu(card.find(vulkan))), 2**16 + 1
    out = stream.constant(Arena(stream.gpu), np.zeros(count, np.int32))
    numbering = program.GpuProgram(stream)
    numbering.add(lambda: (count,), number, out)
    numbering.run()
    np.testing.assert_array_equal(stream.download(out, 4 * count).view(np.int32), range(count))


def test_the_next_step_is_planned_while_the_card_works(vulkan, network, calls, monkeypatch):
    runner, table = start(network, device=vulkan), Rotary.table
    runner.run(Batch([Entry([1], 0, [0], Want(1))]))
    monkeypatch.setattr(Rotary, "table", lambda *given: calls.append(given[1]) or table(*given))
    calls.clear()
    runner.run(Batch([Entry([2], 1, [0], Want(1))]))
    assert calls[0] == "vkQueueSubmit" and calls[1] == [2] and calls[-2] == "vkWaitForFences"


def test_a_plan_serves_other_tokens_and_pages_but_no_other_place(vulkan, network):
    runner, tokens = start(network, device=vulkan), [*range(32), 3, 4, 5]
    expected, pages = outputs(runner, tokens, first_page=4), PageList([0])
    runner.run(Batch([Entry(tokens[:30], 0, pages, Want(0))]))
    for place in 30, 31, 32, 33, 33, 31, 34:
        copies = [(0, 2)] if place == 34 else []
        pages += [1] * (place == 32)
        if copies:
            runner.run(Batch(copies=[*copies, (9, 0)]))
            pages[0] = 2
        [[scores]] = runner.run(Batch([Entry([tokens[place]], place, pages, Want(1))]))
        np.testing.assert_array_equal(scores.logits(), expected[place])


@pytest.mark.parametrize(
    ("kind", "local", "free"), [("discrete", 8, 7), ("integrated", 20, 32), ("integrated", 96, 95)]
)
def test_an_integrated_gpu_has_the_hosts_memory_or_its_own(vulkan, monkeypatch, kind, local, free):
    monkeypatch.setattr(card.host, "usable_memory", lambda: 32)
    own = card.find(vulkan)._replace(kind=kind, total_bytes=local)
    monkeypatch.setattr(card, "_heaps", lambda *_: [(local, local - 1, 1), (16, 16, 0)])
    assert card.free_bytes(own) == free


def test_closing_frees_all_memory(vulkan, network, calls):
    gc.collect()
    calls.clear()
    runner = start(network, device=vulkan)
    rows_of(runner, [1, 2])
    runner.close()
    assert calls.count("vkAllocateMemory") == calls.count("vkFreeMemory") > 0


def test_nothing_is_freed_under_a_step_that_an_exception_left_running(vulkan, network, calls):
    runner = start(network, device=vulkan)
    with pytest.raises(ZeroDivisionError):
        runner.run(Batch([Entry([1], 0, [0], Want(1))], meanwhile=lambda: 1 / 0))
    calls.clear()
    runner.close()
    assert calls[0] == "vkWaitForFences" and "vkFreeMemory" in calls


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_leaves_the_card_to_its_parent(vulkan, network, calls):
    runner = start(network, device=vulkan)
    expected = rows_of(runner, [1, 2])
    if not (child := os.fork()):
        status = 1
        try:
            calls.clear()
            runner.close()
            assert not calls
            with pytest.raises(DeviceError, match="spawn"):
                start(network, device=vulkan)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(rows_of(runner, [1, 2]), expected)


def test_a_lost_card_fails_its_step_and_is_opened_anew(vulkan, network, calls):
    runner = start(network, device=vulkan)
    expected, lost = rows_of(runner, [1, 2]), runner.device.stream.gpu
    calls.fails = "vkWaitForFences", -4
    with pytest.raises(DeviceError, match="it was lost"):
        rows_of(runner, [1, 2])
    calls.fails = None, 0
    runner.close()
    runner = start(network, device=vulkan)
    assert runner.device.stream.gpu is not lost
    np.testing.assert_array_equal(rows_of(runner, [1, 2]), expected)


def test_an_allocation_that_fails_says_so(vulkan, calls):
    gpu = open_gpu(card.find(vulkan))
    with pytest.raises(DeviceError, match="bytes at once"):
        Allocation(gpu, gpu.card.largest_allocation + 1, "device")
    calls.fails = "vkAllocateMemory", -2
    with pytest.raises(DeviceError, match="out of memory"):
        Allocation(gpu, 256, "device")


class TestTuning:
    @pytest.fixture
    def tuned(self, vulkan, rng, monkeypatch, tmp_path):
        """Tunes a format, and gives the tiles that were run."""
        monkeypatch.setattr(storage, "cache_path", lambda *key: tmp_path / key[-1])
        monkeypatch.setattr(tuning, "_REPEATS", 1)
        monkeypatch.setattr(tuning, "_ROUNDS", 1)
        monkeypatch.setattr(tuning, "SIZES", {1: range(1, 2), 4: range(2, 9), 70: range(9, 99)})

        def tune(format):
            weight = random_tensor(rng, format, 130, 512)
            table = floats(np.ones((1, 512)))
            network = Network(table, lambda ops, x: ops.linear(x, Linear(weight)), [weight])
            device = start(network, device=vulkan).device
            device.tuner.tune(device.weights.of(device.stream.gpu, [weight], True))
            return device.tuner

        return tune

    @pytest.mark.parametrize("format", ["Q4_K", "F16"])
    def test_every_tile_gives_the_same_bits_and_the_choice_is_remembered(
        self, tuned, format, calls, caplog
    ):
        first = tuned(format)
        assert not caplog.records
        calls.clear()
        again = tuned(format)
        assert "vkCmdDispatch" not in calls
        assert all(again.tile(format, n) == first.tile(format, n) for n in tuning.SIZES)

    def test_a_tile_that_the_driver_gets_wrong_is_not_chosen(self, tuned, monkeypatch, caplog):
        right, wrong = matmul.Tile(1, 8, 64), matmul.Tile(32, 32, 128)
        monkeypatch.setattr(tuning, "SIZES", {1: range(1, 2), 4: range(2, 9)})
        monkeypatch.setattr(tuning, "candidates", lambda c, f, n: [wrong, right][n == 1 :])
        monkeypatch.setattr(matmul, "multiply_tiles", lambda *_: ir.workgroup(32) and None)
        assert tuned("Q4_0").tile("Q4_0", 4) == right
        assert "wrong" in caplog.text


@pytest.mark.skipif(not LAVAPIPE, reason="needs vulkan-validation-layers: `make test-vulkan`")
def test_the_validation_layer_reports_a_missing_barrier(validation_log, monkeypatch):
    stream, seen = GpuStream(open_gpu(card.find("vulkan"))), validation_log.stat().st_size
    a, b, c = (Arena(stream.gpu).take(256) for _ in range(3))
    monkeypatch.setattr("tokenmill.devices.vulkan.stream.barrier", lambda *_, **__: None)
    stream.copy([(a, b), (b, c)], 256)
    assert b"READ-AFTER-WRITE" in validation_log.read_bytes()[seen:]
