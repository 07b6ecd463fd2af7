"""A server that is left running: its models follow the disk, and it answers while they load."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import huggingface_hub
import ollama
import pytest

import tokenmill.library
from tests import tiny
from tests.scripted import HI, PATIENCE, ScriptedModel, eventually, smol
from tests.server.conftest import Served
from tokenmill import storage
from tokenmill.checkpoints import hub
from tokenmill.cli import serve
from tokenmill.cli.flags import Parser
from tokenmill.cli.served_models import make_catalog
from tokenmill.errors import ModelError

COMMIT = "c0" * 20


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"))
    return tiny.write_gguf(folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0")


@pytest.fixture
def loads(monkeypatch):
    """Any name loads, as a model that answers "red", once `gate` is open."""
    seen = SimpleNamespace(sources=[], models=[], gate=threading.Event(), error=None)
    seen.gate.set()
    smol()  # It is opened once, and must be before `start` empties the caches.

    def load(source, **options):
        seen.sources.append(source)
        assert seen.gate.wait(PATIENCE)
        if seen.error:
            raise seen.error
        seen.models.append(ScriptedModel("red", name=options["name"]))
        return seen.models[-1]

    monkeypatch.setattr(tokenmill.library, "load", load)
    yield seen
    seen.gate.set()


@pytest.fixture
def start(loads, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with ExitStack() as stack:

        def run(*words):
            serve.add_arguments(parser := Parser())
            catalog = make_catalog(parser.parse_args(["--device", "cpu", *map(str, words)]))
            return stack.enter_context(closing(Served(catalog, ())))

        yield run


@pytest.fixture
def download(gguf, tmp_path):
    """Puts a model into the hub's cache, and returns the folder of its repository."""

    def put(repo):
        folder = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        (snapshot := folder / "snapshots" / COMMIT).mkdir(parents=True)
        (folder / "blobs").mkdir()
        if os.name == "posix":
            (snapshot / "m-Q8_0.gguf").symlink_to(shutil.copy(gguf, folder / "blobs" / "b0"))
        else:  # With no links, only the hub's listing tells a download from a user's own file.
            shutil.copy(gguf, snapshot / "m-Q8_0.gguf")
            storage.read_or_build(hub._listing_path(repo, COMMIT), lambda: b'["m-Q8_0.gguf"]')
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text(COMMIT)
        return folder

    return put


def names(served):
    return [model.id for model in served.client.models.list()]


def refusal(served, name):
    with pytest.raises(ollama.ResponseError) as error:
        served.ollama.chat(name, HI)
    assert error.value.status_code == 404
    return error.value.error


def test_with_no_model_every_download_is_offered_as_it_comes_and_goes(start, loads, download):
    served = start()
    assert names(served) == [] and served.raw("/health")[0] == served.raw("/metrics")[0] == 200
    assert "tokenmill pull" in refusal(served, "small")
    assert served.raw("/v1/chat/completions", {"messages": HI})[0] == 404

    first = download("org/small-1B")
    assert served.ollama.chat("small", HI).message.content == "red"
    assert "org/small-1B:Q8_0" in refusal(served, "gpt-4o")  # The only model does not stand in.
    assert served.ollama.ps().models[0].expires_at.year < 2200

    download("org/small-3B")
    assert names(served) == ["org/small-1B:Q8_0", "org/small-3B:Q8_0"]
    assert "could be any of" in refusal(served, "small")
    for name in "small:1b", "hf.co/org/small-1B", f"org/small-1B@{COMMIT}":
        served.ollama.chat(name, HI)
    assert loads.sources == ["org/small-1B:Q8_0"]

    shutil.rmtree(first)
    assert [model.model for model in served.ollama.list().models] == ["org/small-3B:Q8_0"]
    eventually(lambda: not loads.models[0].alive)
    assert "no model is named" in refusal(served, "org/small-1B:Q8_0")


def test_a_short_name_that_is_in_use_costs_no_scan(start, loads, download, monkeypatch):
    download("org/small-1B-Base")
    served = start()
    served.ollama.chat("small", HI)
    download("org/small-1B")
    with monkeypatch.context() as patch:
        patch.setattr(served.app.state.catalog, "rescan", lambda: 1 / 0)
        served.ollama.chat("small", HI)
    served.ollama.chat("small-1B", HI)  # Before the scan, this too would mean the loaded model.
    assert loads.sources == ["org/small-1B-Base:Q8_0", "org/small-1B:Q8_0"]


def test_no_request_names_a_file_or_starts_a_download(start, loads, download, gguf):
    download("org/small")
    served = start()
    assert names(served) == ["org/small:Q8_0"]
    for name in str(gguf), "org/other", "https://example.com/org/small", "../hub", "x" * 10_000:
        refusal(served, name)
    assert loads.sources == []


def test_a_folders_models_are_added_replaced_and_removed(start, loads, gguf, tmp_path):
    (folder := tmp_path / "models").mkdir()
    served = start("--models-dir", folder)
    shutil.copy(gguf, folder / "a.gguf")
    assert served.chat(HI, "any").model == "a"
    shutil.copy(gguf, folder / "b.gguf")
    assert served.chat(HI, "b").model == "b" and served.chat(HI, "a") and len(loads.models) == 2

    os.utime(folder / "b.gguf", (1, 1))
    assert names(served) == ["a", "b"] and served.chat(HI, "b") and len(loads.models) == 3
    eventually(lambda: not loads.models[1].alive)

    runner = loads.models[0].runner
    runner.pause_at = runner.steps
    with closing(served.send("/v1/completions", {"model": "a", "prompt": "Hi"})) as under_way:
        assert runner.paused.wait(PATIENCE)
        (folder / "a.gguf").unlink()
        assert names(served) == ["b"] and "this server has b" in refusal(served, "a")
        runner.resume.set()
        assert json.load(under_way.getresponse())["choices"][0]["text"] == "red"


def test_a_folder_that_cannot_be_read_leaves_the_models_as_they_were(start, gguf, tmp_path, caplog):
    (folder := tmp_path / "models").mkdir()
    shutil.copy(gguf, folder / "a.gguf")
    served = start("--models-dir", folder)
    folder.rename(tmp_path / "unmounted")
    with caplog.at_level(logging.WARNING):
        assert names(served) == names(served) == ["a"]
    assert caplog.text.count("stay as they were") == 1


def test_requests_wait_for_the_first_load_and_probes_do_not(start, loads):
    loads.gate.clear()
    served = start("m")
    with closing(served.send("/v1/chat/completions", {"messages": HI})) as early:
        eventually(lambda: served.app.state.admission.active)
        status, body = served.raw("/health")
        assert (status, json.loads(body)["error"]["message"]) == (503, "Loading model")
        assert served.raw("/")[0] == served.raw("/api/version")[0] == 200
        loads.gate.set()
        assert json.load(early.getresponse())["choices"][0]["message"]["content"] == "red"
    assert served.raw("/health")[0] == 200


@pytest.mark.parametrize("cause", ["failure", "signal"])
def test_a_start_that_ends_badly_answers_those_who_wait(start, loads, cause):
    loads.gate.clear()
    loads.error = ModelError("damaged")
    served = start("m")
    with closing(served.send("/v1/chat/completions", {"messages": HI})) as early:
        eventually(lambda: served.app.state.admission.active)
        if cause == "signal":
            served.signal(signal.SIGINT)
        else:
            loads.gate.set()
        assert early.getresponse().status == 503
    eventually(lambda: not served.running)


@pytest.mark.large
@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_does_not_wait_for_a_load_and_the_log_is_json(number, code):
    script = (
        "import sys, threading, tokenmill.cli, tokenmill.library\n"
        "def load(*_, **__): print(flush=True), threading.Event().wait()\n"
        "tokenmill.library.load = load\n"
        "sys.exit(tokenmill.cli.main('serve m --port 0 --log-format json'.split()))"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as server:
        try:
            server.stdout.readline()
            server.send_signal(number)
            assert server.wait(PATIENCE) == code
            (line,) = map(json.loads, server.stderr)
            assert line["message"].startswith("Listening on")
        finally:
            server.kill()
