"""pull, packing and rm, killed before each change that they make on disk."""

# ruff: noqa: F811  (fixtures are imported)
import os
import shutil
import sys

import pytest

import tokenmill
from tests.checkpoints.conftest import original, sharded  # noqa: F401
from tests.checkpoints.mock_hub import files_of, hub  # noqa: F401
from tests.cli.test_manage import Q8, ggufs, kernels, names, run, stored  # noqa: F401
from tokenmill import storage
from tokenmill.checkpoints import leftovers, open_checkpoint
from tokenmill.library.downloads import list_stored, remove

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and file locks")

watchers = []


@pytest.fixture(scope="module", autouse=True)
def watching():
    def on_event(event, arguments):
        if watchers and event in (
            "os.rename",
            "os.symlink",
            "os.remove",
            "os.rmdir",
            "mmap.__new__",
        ):
            watch = watchers.pop()  # so that it is not told of its own changes
            watch()
            watchers.append(watch)

    sys.addaudithook(on_event)  # A hook cannot be removed.


@pytest.fixture
def after_each_kill(tmp_path):
    """Runs `work`, and then puts back in turn each state that the cache went through."""

    def states(work):
        root, copies = storage.cache_root(), {}

        def copy():
            state = frozenset(root.glob("hub/models--*/**/*")) | frozenset(root.glob("weights/*"))
            if state and state not in copies:
                copies[state] = shutil.copytree(root, tmp_path / str(len(copies)), symlinks=True)

        watchers.append(copy)
        try:
            work()
        finally:
            watchers.clear()
        assert len(copies) > 2
        for each in copies.values():
            shutil.rmtree(root)
            yield each.rename(root)

    return states


@pytest.fixture(params=["safetensors", "gguf"])
def weights(request, hub, original, ggufs):
    """Publishes org/One, and returns the content of its weights' file."""
    files = files_of(original) if request.param == "safetensors" else {Q8: ggufs[Q8]}
    hub.publish("org/One", files)
    return max(files.values(), key=len)


def large_files(weights):
    return [size for size in storage.sizes(stored()) if size > len(weights) / 4]


def test_a_killed_pull_can_be_finished(run, weights, after_each_kill):
    for _ in after_each_kill(lambda: run("pull", "org/One")):
        assert all(open_checkpoint(name).fingerprint for name in names())
        run("pull", "org/One")
        assert len(names()) == 1 and open_checkpoint("one").fingerprint


def test_rm_frees_what_a_killed_pull_left(run, weights, after_each_kill):
    for _ in after_each_kill(lambda: run("pull", "org/One")):
        if large_files(weights):
            (model,) = list_stored()
            assert model.bytes >= len(weights)
            run("rm", "one")
            assert not list_stored() and sum(storage.sizes(stored())) < 1000


def test_a_killed_rm_can_be_finished(run, weights, after_each_kill):
    run("pull", "org/One")
    for _ in after_each_kill(lambda: run("rm", "one")):
        assert all(open_checkpoint(name).fingerprint for name in names())
        if large_files(weights):
            run("rm", "one")
            assert not stored()


def test_a_killed_rm_leaves_the_other_revision_listed(run, hub, original, after_each_kill):
    hub.publish("org/One", files_of(original))
    hub.publish("org/One", files_of(original) | {"chat_template.jinja": b"old"}, "v1")
    run("pull", "org/One", "org/One@v1")
    for _ in after_each_kill(lambda: run("rm", "org/One@v1")):
        assert "org/One" in names()


def test_rm_frees_what_a_killed_first_load_left(run, hub, original, kernels, after_each_kill):
    hub.publish("org/One", files_of(original))
    run("pull", "org/One")
    storage.cache_folder("kernels").symlink_to(kernels)
    for _ in after_each_kill(lambda: tokenmill.load("one", threads=1).close()):
        run("rm", "one")
        assert all(path.suffix == ".sources" for path in stored())


def test_a_download_in_progress_keeps_its_file(run, hub):
    run("pull", "org/m")
    (blobs,) = storage.cache_root().glob("hub/*/blobs")
    (unfinished := blobs / f"{'0' * 64}.{'0' * 8}.incomplete").touch()
    os.utime(unfinished, (0, 0))
    with (blobs.parents[1] / ".locks" / blobs.parent.name / f"{'0' * 64}.lock").open("wb") as lock:
        storage.hold(lock)
        remove(list_stored())
        assert unfinished.exists()
    leftovers.remove_abandoned()
    assert not unfinished.exists()


def test_a_pull_repairs_a_branch_that_was_being_written(run, hub):
    run("pull", "org/m")
    (refs,) = storage.cache_root().glob("hub/*/refs")
    (unfinished := refs / f"main.{'0' * 8}.tmp").touch()
    os.utime(unfinished, (0, 0))
    assert "Not listed" in run("list")
    run("pull", "org/m")
    assert names() == ["org/m"]
