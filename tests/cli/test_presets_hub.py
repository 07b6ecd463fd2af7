"""A preset's section decides how its own model reaches the hub, which is a mock on loopback."""

import asyncio

import pytest

from tests.checkpoints.conftest import sharded  # noqa: F401
from tests.checkpoints.mock_hub import hub  # noqa: F401
from tokenmill.cli import serve
from tokenmill.cli.flags import Parser
from tokenmill.cli.served_models import make_catalog
from tokenmill.errors import ModelError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The status of each model in the presets, once the server is ready to listen."""

    def run(text, *flags):
        (path := tmp_path / "presets.ini").write_text(f"[*]\nload-on-startup = true\n{text}")
        serve.add_arguments(parser := Parser())
        args = parser.parse_args(["--device", "reference", "--models-preset", str(path), *flags])
        serve.prepare(args)
        (catalog := make_catalog(args)).start()
        statuses = [entry.status for entry in catalog]
        asyncio.run(catalog.close())
        return statuses

    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    return run


@pytest.mark.parametrize("words", [["[org/m]\noffline = true"], ["[org/m]", "--offline"]])
def test_offline_asks_the_hub_nothing(load, hub, words):  # noqa: F811
    with pytest.raises(ModelError, match="offline"):
        load(*words)
    assert not hub.tokens


def test_a_section_has_its_own_token_and_may_be_online_alone(load, hub, monkeypatch):  # noqa: F811
    monkeypatch.setenv("LLAMA_ARG_OFFLINE", "1")
    text = "[org/m]\noffline = false\nhf-token = secret\n[org/other]"
    assert load(text) == ["loaded", "unloaded"]
    assert hub.tokens == {"Bearer secret"}
