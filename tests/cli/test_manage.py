"""pull, search, list, show, rm, ps and stop, with the real hub client against a mock hub."""

# ruff: noqa: F811  (fixtures are imported)
import asyncio
import gc
import os
import re
import shutil
import threading

import huggingface_hub
import pytest

import tokenmill
from tests import tiny
from tests.checkpoints.conftest import original, sharded  # noqa: F401
from tests.checkpoints.mock_hub import files_of, go_offline, hub, links  # noqa: F401
from tests.cli.test_run_in_server import server
from tests.scripted import PATIENCE, ScriptedModel
from tokenmill import cli, storage
from tokenmill.checkpoints import open_checkpoint
from tokenmill.cli.control.service import listening
from tokenmill.errors import ModelError
from tokenmill.library.downloads import find_download, list_downloads
from tokenmill.server import Catalog, ModelSpec

LLAMA = {"config": {"model_type": "llama"}}
Q4, Q8, PROJECTOR = "G-1B-Q4_K_M.gguf", "G-1B-Q8_0.gguf", "mmproj-F16.gguf"


@pytest.fixture(scope="module")
def ggufs(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    tiny.write_gguf(original, folder / Q4, "Q4_0")
    tiny.write_gguf(original, folder / Q8, "Q8_0")
    return files_of(folder) | {PROJECTOR: b"a projector", "README.md": b"1"}


@pytest.fixture(scope="module")
def kernels():
    """The other tests' compiled code, for use in a cache that is otherwise empty."""
    (folder := storage.cache_folder("kernels")).mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def mock(hub, original, ggufs):
    hub.publish("org/Tiny-1B", files_of(original), downloads=5, **LLAMA)
    hub.publish("org/G-1B-GGUF", ggufs, downloads=7000, gguf={"architecture": "llama"})
    return hub


@pytest.fixture
def run(capsys):
    """A command's stdout and stderr. With `fails`, it must end in an error that matches."""

    def run(*words, fails=None):
        capsys.readouterr()
        code = cli.main(words)
        out, err = capsys.readouterr()
        assert code == bool(fails) and re.search(fails or "", err), err
        return out + err

    return run


def names():
    return [each.name for each in list_downloads()]


def snapshot(repo="Tiny-1B"):
    (folder,) = storage.cache_root().glob(f"hub/models--org--{repo}/snapshots/*")
    return folder


def stored():
    return [
        path
        for kind in ("hub", "weights")
        for path in storage.entries(kind)
        if path.name != ".locks"
    ]


def test_a_model_is_pulled_run_listed_shown_and_removed(run, mock, kernels, monkeypatch):
    if os.name == "posix":
        storage.cache_root().mkdir()
        storage.cache_folder("kernels").symlink_to(kernels)
    assert "none yet" in run("list")
    told = run("pull", "https://huggingface.co/org/Tiny-1B")
    assert re.search(r"[\d.]+ MB to download .* it fits", told) and "org/Tiny-1B is ready" in told
    mock.downloads.clear()
    assert "up to date" in run("pull", "tiny") and not mock.downloads
    go_offline(monkeypatch)
    with tokenmill.load("tiny:1b", threads=1) as model:
        assert model.name == "Tiny-1B"
    files, packed = (sum(storage.sizes(storage.entries(kind))) / 1e6 for kind in ("hub", "weights"))
    row = (
        f"org/Tiny-1B +{files + packed:.1f} MB +{files:.1f} MB +{packed:.1f} MB +\\d+ seconds? ago"
    )
    assert packed > 0.1 and re.search(row, run("ls"))
    assert re.search(
        r"architecture +llama\n(?s:.*)completion(?s:.*) MB packed", run("show", "tiny")
    )
    assert run("show", "tiny", "--template") == f"{tiny.CHATML}\n"
    assert f"{files + packed:.1f} MB freed" in run("rm", "tiny-1b")
    assert not stored()
    run("show", "tiny", fails="not on disk")


def test_a_closed_model_holds_no_disk_space_without_a_garbage_collection(run, kernels, request):
    run("pull", "org/Tiny-1B")
    if os.name == "posix":
        storage.cache_folder("kernels").symlink_to(kernels)
    request.addfinalizer(gc.enable)
    gc.disable()
    with tokenmill.load("tiny", threads=1) as model:
        model.generate("a", max_tokens=2)
    assert "Another process" not in run("rm", "tiny")


def test_a_name_in_another_case_or_with_a_host_needs_no_second_download(run, monkeypatch):
    run("pull", "hf.co/org/G-1B-GGUF:q8_0")
    go_offline(monkeypatch)
    url = f"https://huggingface.co/org/G-1B-GGUF/blob/main/{Q8}"
    for name in "ORG/g-1b-gguf:Q8_0", "hf.co/org/G-1B-GGUF:Q8_0", url, "g:1b", "g-1b:q8_0":
        assert open_checkpoint(name).path == snapshot("G-1B-GGUF") / Q8


def test_a_revision_is_a_model_of_its_own(run, mock, original, monkeypatch):
    old = mock.publish("org/Tiny-1B", files_of(original) | {"chat_template.jinja": b"old"}, "v1")
    assert open_checkpoint("org/Tiny-1B@v1").chat_template == "old"
    run("pull", "org/Tiny-1B@v2", fails="no branch, tag or commit named v2")
    run("rm", "org/Tiny-1B", fails="did you mean org/Tiny-1B@v1")
    run("pull", "org/Tiny-1B")
    go_offline(monkeypatch)
    assert open_checkpoint("tiny").chat_template == tiny.CHATML
    run("rm", "tiny")  # The two share their weights.
    assert names() == ["org/Tiny-1B@v1"]
    for name in "org/Tiny-1B@v1", f"org/Tiny-1B@{old}", f"org/Tiny-1B@{old[:7]}", "tiny":
        assert open_checkpoint(name).chat_template == "old"


def test_two_names_of_one_commit_are_only_removed_together(run, mock, original):
    commit = mock.publish("org/Tiny-1B", files_of(original), "v1")
    run("pull", "org/Tiny-1B", "org/Tiny-1B@v1")
    for name in "org/Tiny-1B", "org/Tiny-1B@v1", f"org/Tiny-1B@{commit}":
        run("rm", name, fails="has the same files as")
    run("rm", "org/Tiny-1B", "org/Tiny-1B@v1")
    assert not stored()


def test_an_update_replaces_the_model_only_once_it_is_whole(run, mock, original, links):
    first = mock.publish("org/Tiny-1B", files := files_of(original))
    run("pull", "org/Tiny-1B")
    mock.publish("org/Tiny-1B", files | {"README.md": b"2"})
    assert "up to date" in run("pull", "org/Tiny-1B") and snapshot().name == first
    mock.publish("org/Tiny-1B", files | {"chat_template.jinja": b"new"})
    mock.failing, mock.downloads = {"chat_template.jinja"}, []
    run("pull", "org/Tiny-1B", fails="download failed")
    assert names() == ["org/Tiny-1B"] and open_checkpoint("tiny").chat_template == tiny.CHATML
    mock.failing = set()
    assert f"tokenmill rm org/Tiny-1B@{first}" in run("pull", "org/Tiny-1B")
    assert mock.downloads == ["chat_template.jinja"]
    run("rm", f"org/Tiny-1B@{first}")
    assert names() == ["org/Tiny-1B"] and open_checkpoint("tiny").chat_template == "new"


def test_a_second_quantization_at_a_newer_commit_leaves_the_first_its_name(run, mock, ggufs, links):
    run("pull", "org/G-1B-GGUF")
    mock.publish("org/G-1B-GGUF", ggufs | {"README.md": b"2"})
    assert "earlier" not in run("pull", "org/G-1B-GGUF:Q8_0")
    assert names() == ["org/G-1B-GGUF:Q4_K_M", "org/G-1B-GGUF:Q8_0"]
    assert mock.downloads == [PROJECTOR, Q4, Q8]


def test_a_pull_by_the_start_of_a_commit_is_not_called_an_earlier_version(run, mock, original):
    commit = mock.publish("org/Tiny-1B", files_of(original))
    mock.publish("org/Tiny-1B", files_of(original), commit[:7])
    assert "earlier" not in run("pull", f"org/Tiny-1B@{commit[:7]}")
    assert names() == [f"org/Tiny-1B@{commit}"]


@pytest.mark.parametrize("links", [True], indirect=True)
def test_a_pull_counts_no_file_that_another_revision_has_brought(run, mock, original, links):
    mock.publish("org/Tiny-1B", files_of(original) | {"README.md": b"1"}, "v1")
    run("pull", "org/Tiny-1B@v1")
    mock.sizes, mock.downloads = {"model.safetensors": 10**15}, []
    assert "to download" not in run("pull", "org/Tiny-1B")
    assert names() == ["org/Tiny-1B", "org/Tiny-1B@v1"] and not mock.downloads


@pytest.mark.parametrize("links", [True], indirect=True)
@pytest.mark.parametrize("listing", [True, False])
def test_a_quantization_that_came_without_its_projector_is_whole(run, mock, listing, links):
    if listing:
        huggingface_hub.snapshot_download("org/G-1B-GGUF", allow_patterns=[Q8])
    else:
        huggingface_hub.hf_hub_download("org/G-1B-GGUF", Q8)
    mock.downloads.clear()
    assert names() == ["org/G-1B-GGUF:Q8_0"] and "Q8_0 (gguf)" in run("show", "g")
    assert not mock.downloads


def test_a_projector_comes_from_the_commit_of_its_cached_model(mock, ggufs, links):
    open_checkpoint("org/G-1B-GGUF")
    mock.publish("org/G-1B-GGUF", ggufs | {Q4: ggufs[Q8], PROJECTOR: b"a newer one"})
    assert open_checkpoint("org/G-1B-GGUF").projector.read_bytes() == b"a projector"
    assert names() == ["org/G-1B-GGUF:Q4_K_M"] and mock.downloads == [Q4, PROJECTOR]


def test_weights_that_arrive_damaged_are_refused(run, mock, links):
    mock.damaging = {"model.safetensors"}
    run("pull", "org/Tiny-1B", fails="damaged")


def test_rm_of_a_quantization_leaves_the_other_with_its_projector(run):
    run("pull", "org/G-1B-GGUF", "org/G-1B-GGUF:Q8_0")
    run("rm", "org/G-1B-GGUF", fails="could be any of .*Q4_K_M, .*Q8_0")
    assert find_download("org/G-1B-GGUF").name == "org/G-1B-GGUF:Q4_K_M"
    run("rm", "g:q8_0")
    assert sorted(os.listdir(snapshot("G-1B-GGUF"))) == [Q4, PROJECTOR]
    assert open_checkpoint("g").projector.read_bytes() == b"a projector"
    run("rm", "org/G-1B-GGUF")
    assert not stored()


@pytest.mark.parametrize("name", ["1b", "tin", "org/Tiny", "other/Tiny-1B", "tiny:Q8_0", "", "*"])
def test_rm_removes_nothing_unless_each_name_is_clear(run, name):
    run("pull", "org/Tiny-1B", "org/G-1B-GGUF")
    run("rm", "org/G-1B-GGUF", name, fails="no downloaded model is named")
    assert len(names()) == 2


def test_rm_leaves_a_fork_with_the_same_commit(run, mock, original):
    for owner in "abc":
        mock.publish(f"{owner}/Fork", files_of(original))
        run("pull", f"{owner}/Fork")
    run("rm", "a/Fork", "c/Fork")
    assert names() == ["b/Fork"] and len(stored()) == 1 and open_checkpoint("fork").fingerprint


def test_rm_takes_no_path_even_if_a_download_has_that_name(run, tmp_path, monkeypatch):
    run("pull", "org/Tiny-1B")
    shutil.copytree(snapshot(), tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    for path in "tiny", "tiny/model.safetensors", str(snapshot()):
        run("rm", path, fails="is a path")
    assert names() and open_checkpoint("tiny").path == tmp_path / "tiny"


def test_rm_leaves_what_the_user_put_in_the_cache(run, ggufs, tmp_path, links):
    run("pull", "org/Tiny-1B")
    folder, outside = snapshot(), tmp_path / "outside.txt"
    own = [folder / "converted-Q8_0.gguf", folder / "notes.txt", folder.parents[1] / "a", outside]
    for path in own:
        path.write_bytes(ggufs[Q8])
    if links:
        (folder / "link.txt").symlink_to(outside)
    assert names() == ["org/Tiny-1B"]
    run("rm", "tiny")
    assert all(path.read_bytes() == ggufs[Q8] for path in own)
    assert not names() and not (folder / "model.safetensors").exists()


def test_another_programs_cache_is_listed_as_far_as_it_runs(run, mock, original, tmp_path):
    other = files_of(original) | {"config.json": b'{"model_type": "resnet"}'}
    for repo, files in {"org/Tiny-1B": files_of(original), "org/resnet": other}.items():
        mock.publish(repo, files)
        for name in files:
            huggingface_hub.HfApi().hf_hub_download(repo, name, cache_dir=tmp_path / "shared")
    assert names() == ["org/Tiny-1B"] and "up to date" in run("pull", "tiny")
    run("rm", "org/resnet", fails="no downloaded model")
    run("rm", "tiny")
    assert [path.name for path in tmp_path.glob("*/**/models--*/refs/main")] == ["main"]


@pytest.mark.parametrize("repo", ["org/m", "org/G-1B-GGUF"])
def test_an_interrupted_pull_is_listed_apart_and_can_be_removed(run, mock, repo):
    mock.failing = {Q4, max(name for name in mock.files if name.endswith(".safetensors"))}
    run("pull", repo, fails="download failed")
    assert not names() and re.search(f"{repo}.* incomplete", run("list"))
    (blobs,) = storage.cache_root().glob("hub/*/blobs")
    (killed := blobs / f"{'0' * 64}.{'0' * 8}.incomplete").touch()
    os.utime(killed, (0, 0))
    run("rm", repo)
    assert not stored()


def test_what_does_not_fit_is_refused_before_its_download(run, mock, monkeypatch):
    mock.sizes = {Q4: 2**29, Q8: 2**31}
    too_large = r"needs about 2\.1 GB of memory, and there is 1\.1 GB. org/G-1B-GGUF:Q4_K_M would"
    run("pull", "org/G-1B-GGUF:Q8_0", "--memory", "1", fails=too_large)
    with monkeypatch.context() as full:
        usage = shutil.disk_usage(".")._replace(free=2**30)
        full.setattr(shutil, "disk_usage", lambda path: usage)
        run("pull", "org/G-1B-GGUF:Q8_0", "--force", fails=r"2\.1 GB of disk, but .* 1\.1 GB free")
    assert not mock.downloads
    assert "too large" in run("pull", "org/G-1B-GGUF:Q8_0", "--memory", "1", "--force")


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_a_lost_file_is_reported_and_a_pull_brings_it_back(run):
    run("pull", "org/Tiny-1B")
    (snapshot() / "model.safetensors").resolve().unlink()
    assert re.search("Not listed: .*Tiny-1B", run("list"))
    run("pull", "org/Tiny-1B")
    assert names() == ["org/Tiny-1B"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llama3.2:3b", "tokenmill search llama3.2"),
        ("org/absent", "nor a model on the hub"),
        ("org/gated", "is gated"),
        ("org/G-1B-GGUF:Q5_0", f"It has: {Q4}, {Q8}"),
        ("org/rwkv", "'rwkv' is not supported"),
        ("https://example.com/org/m", "not the address of a model"),
    ],
)
def test_pull_says_what_is_wrong_with_a_name(run, mock, original, name, cause):
    mock.publish("org/rwkv", files_of(original) | {"config.json": b'{"model_type": "rwkv"}'})
    run("pull", name, fails=cause)
    assert set(mock.downloads) <= {"config.json"}


def test_search_shows_what_runs_here_and_in_which_quantization(run, mock, original, ggufs):
    counted = {"safetensors": {"parameters": {}, "total": 2 * 10**9}}
    mock.publish("org/Big-1B", files_of(original), downloads=9, gated="auto", **LLAMA | counted)
    mock.publish("org/rwkv-1b", files_of(original), config={"model_type": "rwkv"})
    mock.publish("org/onnx-1b", {"model.onnx": b""}, **LLAMA)
    mock.publish("org/G-1B-GGUF", ggufs | {"G-1B-Q2_K.gguf": b""}, **mock.facts["org/G-1B-GGUF"])
    run("pull", "org/Tiny-1B")
    mock.sizes = {"G-1B-Q2_K.gguf": 6e8, Q4: 1e9, Q8: 2e9, "model.safetensors": 4e9}
    mock.downloads.clear()

    def rows(*words):
        return [re.split("  +", row) for row in run("search", *words).splitlines()[1:-1]]

    assert rows("1b", "--memory", "1") == [
        ["org/G-1B-GGUF:Q2_K", "-", "600 MB", "600 MB", "fits", "7.0K"],
        ["org/Big-1B", "2.0B", "4.0 GB", "2.1 GB", "too large", "9", "gated"],
        ["org/Tiny-1B", "-", "4.0 GB", "4.0 GB", "too large", "5", "on disk"],
    ]
    assert [row[0] for row in rows("1b", "--memory", "9", "--limit", "1")] == [
        "org/G-1B-GGUF:Q4_K_M"
    ]
    assert [row[4] for row in rows("hf.co/org/G-1B-GGUF", "--memory", "1")] == [
        "fits",
        "tight",
        "too large",
    ]
    assert rows("org/rwkv-1b")[0][4] == "unsupported" and not mock.downloads
    run("search", "rwkv", fails="no supported model")


def test_offline_the_hub_is_said_to_be_out_of_reach(run, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    run("search", "tiny", fails="could not be searched")
    run("pull", "org/Tiny-1B", fails="could not be asked")


def test_an_ambiguous_short_name_loads_nothing(run):
    run("pull", "org/Tiny-1B", "org/G-1B-GGUF")
    with pytest.raises(ModelError, match=r"1b could be any of org/G-1B-GGUF:Q4_K_M, org/Tiny-1B"):
        tokenmill.load("1b")


def test_ps_stop_and_rm_reach_the_running_server(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SERVERS_DIR", str(tmp_path / "servers"))
    assert "No server" in run("ps")
    run("stop", "tiny", fails="no server")
    run("pull", "org/Tiny-1B")
    one, two = (ScriptedModel("a", checkpoint=open_checkpoint(name)) for name in ("tiny", "org/m"))
    with one, two:
        models = {"org/Tiny-1B": one, "org/Other-1B": two}
        catalog = Catalog(
            [ModelSpec(name, lambda m=m: m, lambda m=m: m.info) for name, m in models.items()],
            keep_alive=150,
        )
        for name, model in models.items():
            catalog.pool.preload(catalog.named(name), model)
        with listening(catalog, "http://here"):
            row = rf"org/Other-1B .* {two.ctx_size} +0 +2 minutes from now +http://here"
            assert re.search(row, run("ps"))
            busy = catalog.pool.acquire(catalog.named("org/Other-1B"))
            busy.last_used -= 1000  # Its idle time starts only when the request ends.
            assert re.search("org/Other-1B .* 1 +2 minutes from now", run("ps"))
            catalog.pool.release(busy)
            run("stop", "1b", fails="could be any of")
            assert "Stopped org/Other-1B" in run("stop", "other") and not two.alive
            run("stop", "other", fails="is not loaded")
            assert one.alive and "Other" not in run("ps")
            run("rm", "tiny")
            assert not one.alive


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    """That of a running `tokenmill serve`, whose models are scripted."""

    def load(source, **options):
        checkpoint = open_checkpoint(source)
        checkpoint.projector  # noqa: B018  (a real load looks for it too)
        return ScriptedModel("a", checkpoint=checkpoint)

    monkeypatch.setenv("TOKENMILL_SERVERS_DIR", str(tmp_path / "servers"))
    monkeypatch.setattr("tokenmill.library.load", load)
    with server("--device", "cpu") as catalog:
        yield catalog


def requested(catalog, name):
    """The model that a request for this name gets."""
    instance = catalog.pool.acquire(asyncio.run(catalog.entry_for(["completion"], name)))
    instance.ready.result(PATIENCE)
    catalog.pool.release(instance)
    return instance.model


def test_a_server_leaves_its_loaded_model_once_a_pull_has_updated_it(run, mock, original, catalog):
    run("pull", "org/Tiny-1B")
    assert requested(catalog, "org/Tiny-1B").chat_template == tiny.CHATML
    mock.publish("org/Tiny-1B", files_of(original) | {"chat_template.jinja": b"new"})
    run("pull", "org/Tiny-1B")
    assert requested(catalog, "org/Tiny-1B").chat_template == "new"


def test_a_server_sees_a_projector_that_comes_after_its_model(run, catalog):
    open_checkpoint("org/G-1B-GGUF")
    assert requested(catalog, "org/G-1B-GGUF").checkpoint.projector is None
    run("pull", "org/G-1B-GGUF")
    assert requested(catalog, "org/G-1B-GGUF").checkpoint.projector.name == PROJECTOR


def test_a_served_model_keeps_its_name_when_main_moves_away_from_it(run, mock, ggufs, catalog):
    run("pull", "org/G-1B-GGUF")
    mock.publish("org/G-1B-GGUF", ggufs | {"README.md": b"2"})
    open_checkpoint("org/G-1B-GGUF:Q8_0")  # as `tokenmill run` downloads it
    assert "org/G-1B-GGUF:Q4_K_M" not in names()
    for name in "org/G-1B-GGUF:Q4_K_M", "hf.co/org/G-1B-GGUF", "g:q4_k_m":
        assert requested(catalog, name).checkpoint.path.name == Q4


def test_rm_waits_for_a_load_and_frees_what_it_packs(run, catalog, monkeypatch):
    run("pull", "org/Tiny-1B")
    entry, unload = catalog.named("tiny"), catalog.pool.unload
    model, waited_for = entry.load(), threading.Event()

    def load():
        assert waited_for.wait(PATIENCE)
        packed = storage.cache_path("weights", 1, "tiny")
        storage.record_sources(packed, model.checkpoint.weight_files)
        packed.write_bytes(b"packed")
        return model

    monkeypatch.setattr(entry, "load", load)
    monkeypatch.setattr(catalog.pool, "unload", lambda each: (waited_for.set(), unload(each)))
    catalog.pool.release(catalog.pool.acquire(entry))
    assert "Waiting until" in run("rm", "tiny")
    assert not model.alive and not stored() and not [*catalog]
