"""/api/pull and /api/delete, with Ollama's client and a mock hub. Also hub names in `serve`."""

# ruff: noqa: F811  (fixtures are imported)
from contextlib import ExitStack, closing

import ollama
import pytest

import tokenmill.library
from tests.checkpoints.conftest import original, sharded  # noqa: F401
from tests.checkpoints.mock_hub import files_of, hub  # noqa: F401
from tests.scripted import HI, PATIENCE, ScriptedModel, eventually
from tests.server.conftest import Served
from tokenmill import cli, storage
from tokenmill.checkpoints import open_checkpoint
from tokenmill.cli import serve
from tokenmill.cli.flags import Parser
from tokenmill.cli.served_models import make_catalog
from tokenmill.errors import TokenmillError
from tokenmill.library.downloads import list_downloads
from tokenmill.library.pulling import PlannedPull

ALLOWED = ("--allow-pull", "--allow-delete")


@pytest.fixture
def loaded(monkeypatch):
    """A model that is loaded answers with the name of its repository."""
    models = []

    def load(source, **options):
        checkpoint = open_checkpoint(source)
        models.append(ScriptedModel(checkpoint.name, checkpoint=checkpoint))
        return models[-1]

    monkeypatch.setattr(tokenmill.library, "load", load)
    return models


@pytest.fixture
def start(hub, original, loaded):
    """Starts `tokenmill serve` with these flags, and returns a client that sends `key`."""
    hub.publish("org/Tiny-1B", files_of(original))
    hub.reachable.add(("127.0.0.1", 0))  # The server looks up the address that it listens on.
    with ExitStack() as stack:

        def run(*words, key="none"):
            serve.add_arguments(parser := Parser())
            args = parser.parse_args([*words])
            served = Served(make_catalog(args), serve.keys_of(args), **serve.settings_of(args))
            hub.reachable.add(("127.0.0.1", stack.enter_context(closing(served)).port))
            url, headers = f"http://127.0.0.1:{served.port}", {"Authorization": f"Bearer {key}"}
            return stack.enter_context(ollama.Client(url, timeout=PATIENCE, headers=headers))

        yield run


def refusal(call, *arguments):
    with pytest.raises(ollama.ResponseError) as refused:
        call(*arguments)
    return f"{refused.value.status_code} {refused.value.error}"


def test_a_model_is_pulled_used_and_deleted(start, hub, original, loaded):
    client = start(*ALLOWED)
    first, fit, *bars, last = client.pull("hf.co/org/Tiny-1B:latest", stream=True)
    assert (first.status, last.status) == ("pulling manifest", "success") and "fits" in fit.status
    assert bars[-1].completed == bars[-1].total == sum(map(len, files_of(original).values()))
    assert client.pull("org/m").status == client.pull("tiny").status == "success"
    assert [each.model for each in client.list().models] == ["org/m:latest", "org/Tiny-1B:latest"]
    assert client.chat("hf.co/org/Tiny-1B", HI).message.content == "Tiny-1B"
    assert client.delete("org/Tiny-1B:latest").status == "success" and not loaded[0].alive
    assert [each.name for each in list_downloads()] == ["org/m"]
    for call in client.delete, client.show, client.chat:
        assert refusal(call, "org/Tiny-1B").startswith("404")


def test_each_route_needs_its_flag_and_an_operator(start, hub):
    keys = "--api-key", "user", "--operator-key", "boss"
    user, boss = start(*ALLOWED, *keys, key="user"), start("--allow-pull", *keys, key="boss")
    assert refusal(user.pull, "org/m").startswith("403") and not hub.tokens
    assert "see --allow-pull" in refusal(start("--allow-delete").pull, "org/m")
    boss.pull("org/m")
    assert refusal(user.delete, "org/m").startswith("403")
    assert "501 a client cannot delete" in refusal(boss.delete, "org/m")
    assert len(list_downloads()) == 1


def test_the_flags_need_a_server_of_all_downloads(start, tmp_path):
    with pytest.raises(TokenmillError, match="name no MODEL"):
        start("--allow-delete", "--models-dir", str(tmp_path))


def test_a_name_is_never_a_path(start, original, monkeypatch):
    client = start(*ALLOWED)
    monkeypatch.chdir(original.parent)
    for name in str(original), original.name, "../x", "org/m@../../x", "file:///etc", " ":
        assert refusal(client.pull, name).startswith("400")
        assert refusal(client.delete, name)[:3] in ("400", "404")
    assert files_of(original) and not storage.entries("hub")


def test_the_servers_memory_token_and_offline_apply(start, hub):
    assert "400 org/m needs about" in refusal(start(*ALLOWED, "--memory", "1e-4").pull, "org/m")
    hub.tokens.clear()
    assert "offline" in refusal(start(*ALLOWED, "--offline").pull, "org/m") and not hub.tokens
    start(*ALLOWED, "--hf-token", "secret").pull("org/m")
    assert hub.tokens == {"Bearer secret"}


def test_a_download_that_fails_ends_its_stream_with_the_reason(start, hub):
    client, hub.failing = start(*ALLOWED), {"model.safetensors"}
    assert "download failed" in refusal(list, client.pull("org/Tiny-1B", stream=True))
    assert "download failed" in refusal(client.pull, "org/Tiny-1B")
    assert not client.list().models


def test_a_client_that_leaves_stops_the_download(start, hub, monkeypatch):
    client, failures, download = start(*ALLOWED), [], PlannedPull.download

    def watched(self, on_progress):
        def stopped():
            try:
                on_progress(0, 1)
            except Exception:
                return True

        eventually(stopped)
        with pytest.raises(TokenmillError) as failure:
            download(self, on_progress)
        failures.append(failure.value)
        raise failure.value

    monkeypatch.setattr(PlannedPull, "download", watched)
    with closing(client.pull("org/Tiny-1B", stream=True)) as stream:
        next(stream)
    eventually(lambda: failures)
    assert hub.downloads == ["config.json"]


def test_a_short_name_given_to_serve_keeps_its_meaning(start, hub, original):
    cli.main(["pull", "org/Tiny-1B"])
    client = start("tiny", "https://huggingface.co/org/m")
    assert client.chat("hf.co/org/m", HI).message.content == "m"
    hub.publish("other/Tiny", files_of(original))
    cli.main(["pull", "other/Tiny"])
    for name in "tiny", "tiny:1b":
        client.chat(name, keep_alive=0)
        assert client.chat(name, HI).message.content == "Tiny-1B"
