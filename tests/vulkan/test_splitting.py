"""Vulkan beside the CPU and beside itself, its failures, and the commands that choose it."""

import ctypes
import json
import mmap
import os
import sys

import numpy as np
import psutil
import pytest

import tokenmill
from tests import tiny
from tests.devices import test_split
from tests.devices.networks import outputs
from tests.devices.test_split import answer, homes
from tests.models import families
from tests.models.running import TOKENS, assert_close
from tokenmill.cli import main
from tokenmill.devices import gpus, verdicts
from tokenmill.devices.vulkan import binding, card
from tokenmill.errors import DeviceError, ModelError

OUT_OF_MEMORY, LOST = -2, -4


def load(path, device="vulkan", **options):
    """Always in one format, so that the driver compiles few kernels."""
    return test_split.load(path, device, weights="f32", **options)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return families.write_folder(tmp_path_factory.mktemp("moe"), "mixtral", num_hidden_layers=4)


@pytest.fixture
def two_cards(vulkan, monkeypatch):
    """The same card twice. Each is opened as a `VkDevice` of its own, with its own memory."""
    both = [card.find(vulkan)._replace(index=index, uuid=str(index)) for index in (0, 1)]
    monkeypatch.setattr(card, "cards", lambda: both)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"cpu_moe": True}, "c 0000 cccc 0"),
        ({"n_cpu_moe": 2, "gpu_layers": 4, "tensor_split": [1, 1]}, "c c001 cc01 1"),
        ({"memory": 2_000_000}, "c 0000 c000 0"),
    ],
)
def test_a_split_mixture_agrees_with_transformers(two_cards, mixture, options, wanted):
    expected = families.transformers_logits(mixture, TOKENS[:40])
    with load(mixture, **options) as model:
        assert homes(model) == wanted
        assert_close(logits := outputs(model.runner, TOKENS[:40]), expected)
        np.testing.assert_array_equal(outputs(model.runner, TOKENS[:40], [1, 30, 1]), logits)


def test_layers_on_two_like_cards_give_the_bits_of_one(two_cards, mixture):
    with load(mixture) as whole, load(mixture, tensor_split=[3, 2]) as spread:
        assert homes(spread) == "0 0001 0001 1"
        assert len({device.stream.gpu.handle for device in spread.runner.devices.values()}) == 2
        assert answer(spread) == answer(whole)


def test_a_split_model_gives_the_same_answer_with_a_draft(vulkan, mixture):
    with load(mixture, vulkan, cpu_moe=True) as model:
        expected = answer(model)
    with load(mixture, vulkan, cpu_moe=True, draft=mixture) as model:
        assert answer(model) == expected


def fail_once(monkeypatch, function, result):
    """Has the driver report a failure of this function's next call."""
    call, pending = binding.call, [function]

    def failing(name, *arguments):
        if name not in pending:
            return call(name, *arguments)
        pending.clear()
        if result == LOST:  # The work must really end, or the validation layer objects.
            call(name, *arguments)
        return result

    monkeypatch.setattr(binding, "call", failing)


def test_a_lost_card_fails_its_requests_and_is_opened_again(vulkan, mixture, monkeypatch):
    with load(mixture, vulkan) as model:
        expected, lost = answer(model), model.runner.device.stream.gpu
        fail_once(monkeypatch, "vkWaitForFences", LOST)
        with pytest.raises(DeviceError, match=r"it was lost .* must be loaded again"):
            answer(model)
        assert not model.alive
    with load(mixture, vulkan) as model:
        assert model.runner.device.stream.gpu is not lost and answer(model) == expected


def test_a_failed_allocation_refuses_only_that_load(vulkan, mixture, monkeypatch):
    with load(mixture, vulkan) as running:
        expected = answer(running)
        fail_once(monkeypatch, "vkCreateBuffer", OUT_OF_MEMORY)
        with pytest.raises(ModelError, match=r"could not be loaded: .* it is out of memory"):
            load(mixture, vulkan)
        with load(mixture, vulkan) as model:
            assert answer(model) == answer(running) == expected


def cached_share(path):
    """The share of a file's pages that the system has in memory."""
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    arguments = mapped.ctypes.data, len(mapped), pages.ctypes.data
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
    return (pages & 1).mean()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told to drop a file's pages")
def test_an_integrated_gpu_has_the_only_copy_of_the_weights(vulkan, tmp_path, monkeypatch):
    integrated = card.find(vulkan)._replace(kind="integrated")
    monkeypatch.setattr(card, "cards", lambda: [integrated._replace(index=0)])
    monkeypatch.setattr("tokenmill.devices.vulkan.tuning.Tuner.tune", lambda *_: None)
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 8}
    file = tiny.write_folder(tmp_path, **sizes) / "model.safetensors"
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(file):
        pytest.skip("the temporary folder is itself in memory")

    load(tmp_path).close()  # The driver's compiler takes its memory now.
    before = psutil.Process().memory_info().rss
    with load(tmp_path):
        grown = psutil.Process().memory_info().rss - before
        assert grown < 1.5 * file.stat().st_size and cached_share(file) < 0.05


def test_the_command_checks_it_and_auto_takes_no_software(vulkan, own_verdicts, mixture, capsys):
    gpu = gpus.find(vulkan)
    assert main(["devices", gpu.name, "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out)["gpus"]
    assert (found["status"], found["title"]) == ("passed", gpu.title), found["failure"]
    assert found["error"] > 0 and verdicts.on(gpu).speedup == found["speedup"] > 0

    verdicts.save([verdicts.on(gpu)._replace(speedup=9.0)])
    with tokenmill.load(mixture) as model:
        assert model.on_gpu == (gpu.kind != "software")


@pytest.mark.parametrize("flags", [[], ["--gpu-layers", "2"]])
def test_bench_measures_it(vulkan, mixture, capsys, flags):
    sizes = ["--prompt-tokens", "8", "--decode-tokens", "4", "--depth", "4", "--rounds", "1"]
    loading = ["--weights", "f32", "--device", vulkan, *flags]
    assert main(["bench", str(mixture), *loading, *sizes]) == 0
    summary, prefill, decode, _ = capsys.readouterr().out.splitlines()
    assert "on Vulkan" in summary and float(prefill.split()[1]) > 0 < float(decode.split()[1])
