"""The cache folder stays bounded by itself, and loses nothing that is in use or is not ours."""

import gc
import os
import subprocess
import sys
import time

import pytest

from tokenmill import storage
from tokenmill.errors import ModelError
from tokenmill.storage.eviction import DAY

needs_locks = pytest.mark.skipif(sys.platform == "win32", reason="needs flock")


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)
    return path


def entry(kind, version=1, key="key", days=0):
    path = storage.cache_path(kind, version, key)
    storage.read_or_build(path, lambda: b"content")
    return age(path, days)


def weights(root):
    return {path for path in root.glob("weights/*") if path.suffix != ".sources"}


@pytest.mark.parametrize("kind", ["weights", "kernels", "checkpoints", "hashes", "prompts"])
def test_what_is_long_unused_goes(root, kind):
    old, recent, used = (entry(kind, key=key, days=d) for key, d in enumerate([31, 29, 31]))
    storage.read_or_build(used, lambda: pytest.fail("it was there"))
    storage.evict()
    assert not old.exists() and recent.exists() and used.exists()


def test_downloads_and_the_users_own_files_stay(root):
    kept = [entry("listings", days=400)]
    for name in "hub/models--a--b/blobs/a", "weights/mine.bin", "weights/mine.bin.partial":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"mine")
        kept.append(age(root / name, 400))
    age(root / "hub/models--a--b", 400)
    storage.evict(incoming=2**60)
    assert all(path.exists() for path in kept)


@pytest.mark.parametrize("kind", ["weights", "kernels"])
def test_what_another_version_made_goes_after_a_day(root, kind):
    outdated, sharing = entry(kind, 1, days=2), entry(kind, 2, days=0.5)
    current = entry(kind, 3, "a"), entry(kind, 3, "b", days=2)
    unversioned = root / kind / ("0" * 32)
    unversioned.touch()
    age(unversioned, 2)
    storage.evict()
    assert set((root / kind).iterdir()) == {sharing, *current} and not outdated.exists()


@pytest.mark.parametrize("change", ["deleted", "replaced", "moved and loaded", "none"])
def test_the_packed_copy_follows_its_model(load, root, tmp_path, change):
    model = tmp_path / "model.gguf"
    model.write_bytes(b"weights")
    load(sources=(model,))
    if change == "deleted":
        model.unlink()
    elif change == "replaced":
        model.write_bytes(b"other weights")
    elif change == "moved and loaded":
        assert not load(sources=(model.rename(tmp_path / "moved.gguf"),))[1]
    [path] = weights(root)
    storage.evict()
    age(path, 2)
    storage.evict()
    assert any((root / "weights").iterdir()) == (change not in ("deleted", "replaced"))


def test_over_the_cap_the_least_recently_used_weights_go(load, root, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE_SIZE", str(6 / 1024))  # room for two
    assert [load(seed)[1] for seed in (0, 1, 0, 2)] == [True, True, False, True]
    assert len(weights(root)) == 2 and not load(0)[1] and load(1)[1]


def test_weights_in_use_stay_whatever_their_age_or_size(started, root, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE_SIZE", "0")
    runner = started()
    [path] = weights(root)
    age(path, 40)
    storage.evict()
    assert path.exists()
    runner.close()
    gc.collect()
    storage.evict()
    assert not path.exists()


def test_a_load_evicts_once_a_day(load, root):
    load()
    old = entry("kernels", days=31)
    load()
    assert old.exists()
    age(root / ".tokenmill-evicted", 1.1)
    load()
    assert not old.exists()


@pytest.mark.parametrize("size", ["10G", "-1", "nan"])
def test_a_bad_cap_is_refused_by_name(load, monkeypatch, size):
    monkeypatch.setenv("TOKENMILL_CACHE_SIZE", size)
    with pytest.raises(ModelError, match="TOKENMILL_CACHE_SIZE"):
        load()


WRITER = """
import sys
from pathlib import Path
from tokenmill import storage
def chunks():
    yield bytes(100_000)
    print(flush=True)
    sys.stdin.read()
storage.replace(Path(sys.argv[1]), chunks())
"""


@needs_locks
@pytest.mark.parametrize("job", ["packing", "saving"])
def test_a_partial_file_goes_as_soon_as_its_writer_is_dead(load, root, tmp_path, job):
    load()
    target = storage.cache_path("weights", 1) if job == "packing" else tmp_path / "a.chat"
    go_on = load if job == "packing" else lambda: storage.replace(tmp_path / "b.chat", [b"chat"])
    download = target.with_name("film.mkv.0123abcd.partial")
    download.write_bytes(b"another program's")
    command = [sys.executable, "-c", WRITER, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        [unfinished] = set(target.parent.glob("*.partial")) - {download}
        age(unfinished, 1)
        go_on()
        assert unfinished.exists()
        writer.kill()
        writer.wait()
    age(unfinished, 0)
    go_on()
    assert list(target.parent.glob("*.partial")) == [download] and not target.exists()
