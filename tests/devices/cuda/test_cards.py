"""What a user is told when there is no card or too small a one, and what replicas share."""

import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import tokenmill
from tests.devices.networks import start
from tests.devices.test_entries import entry, logits, network
from tokenmill import devices
from tokenmill.devices import gpus
from tokenmill.devices.cuda import card
from tokenmill.errors import DeviceError, ModelError
from tokenmill.runtime import host


def install(monkeypatch, build, capabilities, hip=None):
    """Have torch report these cards."""
    facts = {"name": "T4", "is_integrated": 0, "uuid": "u", "total_memory": 2**34}
    cards = [
        SimpleNamespace(major=major, minor=minor, gcnArchName=f"gfx{major}{minor}0", **facts)
        for major, minor in capabilities
    ]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", "unused")
    monkeypatch.setattr("torch.version.cuda", build)
    monkeypatch.setattr("torch.version.hip", hip)
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(cards))
    monkeypatch.setattr("torch.cuda.get_device_properties", cards.__getitem__)


def test_a_missing_extra_is_named_before_any_download(monkeypatch):
    monkeypatch.setattr(card, "find_spec", lambda package: package == "torch")
    with pytest.raises(ModelError, match=r"needs triton, .*pip install '\.\[cuda\]'"):
        tokenmill.load("missing.gguf", device="cuda")


@pytest.mark.parametrize(
    ("build", "cards", "device", "message"),
    [
        (None, [], "cuda", "no CUDA card was found, since torch .* is built without CUDA"),
        ("13.0", [], "cuda", "no CUDA card was found"),
        ("13.0", [(9, 0)], "cuda:0,1", "'cuda:1': the last card is cuda:0"),
        ("13.0", [(7, 5)], "cuda:0", r"\(T4\) is too old"),
        ("13.0", [(9, 0)], "cuda:x", "device must be"),
    ],
)
def test_a_missing_card_is_named_before_any_download(monkeypatch, build, cards, device, message):
    install(monkeypatch, build, cards)
    with pytest.raises(ModelError, match=message):
        tokenmill.load("missing.gguf", device=device)


def test_a_model_that_does_not_fit_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(card, "free_bytes", lambda device: 10**9)
    with pytest.raises(ModelError, match=r"needs 1\.9 GB of memory, but there is 1\.0 GB"):
        start(network(), device="cuda", cache_tokens=2**23)


def test_the_memory_for_models_is_that_of_the_cards(monkeypatch):
    monkeypatch.setattr(card, "find", lambda name: name)
    monkeypatch.setattr(card, "free_bytes", {"cuda:0": 80, "cuda:2": 24}.get)
    assert devices.memory_of("cuda:0") == 80
    assert devices.memory_of("cuda:0,2") == 48  # Each card gets a copy of each model.
    assert devices.memory_of("auto") == host.usable_memory()


def test_an_integrated_card_may_have_the_systems_file_cache(monkeypatch):
    install(monkeypatch, "13.0", [(12, 1)])
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (3, 120))
    monkeypatch.setattr(host, "available_memory", lambda: 110)
    for integrated, free in (False, 3), (True, 110):
        monkeypatch.setattr(card, "is_integrated", Mock(return_value=integrated))
        assert gpus.free_bytes("cuda") == free


def test_rocms_torch_offers_amd_cards_that_have_matrix_units(monkeypatch):
    install(monkeypatch, None, [(11, 0), (10, 3)], hip="7.0")
    first = gpus.find("cuda")
    assert (first.name, first.kind, first.driver[:8]) == ("cuda:0", "discrete", "ROCm 7.0")
    with pytest.raises(ModelError, match=r"gfx1030\) has no matrix units"):
        gpus.find("cuda:1")


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (torch.OutOfMemoryError, "CUDA out of memory.", "no memory left: CUDA out of memory"),
        (RuntimeError, "CUDA error: launch failure\nMore", "CUDA error: launch failure$"),
        (RuntimeError, "Triton Error [HIP]: Code: 719", "the GPU has failed: Triton Error"),
    ],
)
def test_the_drivers_failures_are_device_errors(monkeypatch, kind, text, message):
    runner = start(network(), device="cuda")
    monkeypatch.setattr("tokenmill.devices.cuda.program._launch", Mock(side_effect=kind(text)))
    with pytest.raises(DeviceError, match=message):
        logits(runner, entry([1] * 3))
    monkeypatch.setattr("tokenmill.devices.cuda.program._launch", Mock(side_effect=RuntimeError))
    with pytest.raises(RuntimeError):  # A bug of ours is not the card's fault.
        logits(runner, entry([1] * 3))


def test_replicas_share_their_weights_until_the_last_one_closes():
    shared = network()
    first, second = (start(shared, device="cuda", replica=(i, 2)) for i in range(2))
    [codes, *_], [others, *_] = (
        r.device.weights.place([shared.table])["packed"] for r in (first, second)
    )
    assert codes is others
    assert first.memory_bytes - second.memory_bytes == first.device.weight_bytes
    alive = weakref.ref(codes)
    del codes, others
    first.close()
    assert logits(second, entry([1])).shape == (1, 120) and alive() is not None
    second.close()
    second.close()
    assert alive() is None
    with pytest.raises(ValueError):
        logits(second, entry([1]))
