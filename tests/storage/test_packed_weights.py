"""Packed weights on disk are used only if they are sound, and are packed again if not."""

import os
import random
import shutil

import numpy as np
import pytest

from tokenmill import storage
from tokenmill.devices import RunnerOptions
from tokenmill.devices.cpu.checksum import Checksums

MIB = 2**20


def test_weights_are_packed_once_for_each_model_and_format(load):
    want, _ = load(fingerprint=None)
    assert [load(), load()] == [(want, True), (want, False)]
    assert load(seed=1)[1] and load(weights="f16")[1]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x80]) + data[at + 1 :]


DAMAGE = {
    "a zeroed page": lambda data: data[:MIB] + bytes(4096) + data[MIB + 4096 :],
    "the first byte": lambda data: flipped(data, 0),
    "the last weights": lambda data: flipped(data, len(data) - 100),
    "the checksum": lambda data: flipped(data, len(data) - 1),
    "two pages swapped": lambda data: data[4096:8192] + data[:4096] + data[8192:],
    "two megabytes swapped": lambda data: data[MIB : 2 * MIB] + data[:MIB] + data[2 * MIB :],
    "all zeros": lambda data: bytes(len(data)),
    "cut": lambda data: data[:-64],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_means_a_rebuild(load, root, damage, caplog):
    want, _ = load()
    [path] = (root / "weights").iterdir()
    sound = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(sound))
    assert [load(), load()] == [(want, True), (want, False)]
    assert path.read_bytes() == sound and caplog.text.count("damaged") == 1


def test_one_entry_never_passes_for_another(load, root):
    want, _ = load()
    [ours] = (root / "weights").iterdir()
    load(seed=1)
    [theirs] = set((root / "weights").iterdir()) - {ours}
    shutil.copy(theirs, ours)
    assert load() == (want, True)

    first, second = (storage.cache_path("hashes", 1, key) for key in "ab")
    storage.read_or_build(first, lambda: b"first")
    shutil.copy(first, second)
    assert storage.read_or_build(second, lambda: b"second") == b"second"


def test_weights_reach_the_disk_before_they_get_their_name(load, root, monkeypatch):
    synced, fsync = [], os.fsync

    def noting(descriptor):
        named = [path for path in root.glob("weights/*") if path.suffix != ".partial"]
        synced.append((os.fstat(descriptor).st_size, named))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    load()
    [path] = (root / "weights").iterdir()
    assert (path.stat().st_size, []) in synced


def test_a_cache_that_cannot_be_written_costs_only_time(load, tmp_path, monkeypatch):
    want, _ = load()
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "file"))
    assert load() == (want, True)


def test_a_disk_with_no_room_is_named_with_the_sizes_and_not_written(load, root, free, caplog):
    want, _ = load(fingerprint=None)
    free(MIB)
    assert load() == (want, True) and not list(root.glob("weights/*"))
    assert "take 2.5 MB" in caplog.text and "room for 1.0 MB" in caplog.text


def test_other_packed_weights_make_room_only_if_that_is_enough(load, root, free):
    load(seed=1)
    [other] = (root / "weights").iterdir()
    free(MIB)
    load(weights="f32")
    assert list((root / "weights").iterdir()) == [other]
    assert [load()[1], load()[1]] == [True, False] and not other.exists()


def checksums(data, *spans, threads=1):
    return Checksums(RunnerOptions(threads=threads)).of(data, np.array(spans)).tolist()


def test_a_checksum_depends_on_the_bytes_alone(isa, monkeypatch):
    data = np.random.default_rng(0).integers(0, 256, 5 * MIB + 77, np.uint8)
    spans = [(0, 1), (1, 0), (1, 255), (7, MIB), (MIB, 4 * MIB + 77)]
    monkeypatch.setattr("tokenmill.devices.cpu.checksum._SPANS_PER_TURN", 2)
    found = checksums(data, *spans, threads=2)
    monkeypatch.setenv("TOKENMILL_ISA", "plain")
    assert found == [checksums(data[at:][:size].copy(), (0, size))[0] for at, size in spans]


@pytest.mark.parametrize("size", [MIB + 100, 700])
def test_a_checksum_sees_any_flipped_bit_and_any_pair_in_one_lane(size):
    data, rng = np.zeros(size, np.uint8), random.Random(0)
    seen = {*checksums(data, (0, size))}
    for at in rng.sample(range(size - 64), 100):
        bit = 1 << rng.randrange(8)
        for place in at, at + 64:
            data[place] ^= bit
            seen.update(checksums(data, (0, size)))
        data[:] = 0
    assert len(seen) == 201
