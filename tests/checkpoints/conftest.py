import shutil

import pytest

from tests import tiny
from tests.checkpoints.mock_hub import hub, links  # noqa: F401


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("models") / "tiny", attention_bias=True)


@pytest.fixture(scope="package")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "sharded"
    return tiny.write_folder(folder, attention_bias=True, max_shard_size="200KB")


@pytest.fixture
def folder(original, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(original, tmp_path / "tiny")
