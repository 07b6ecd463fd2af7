import os
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from tests.models import families
from tests.scripted import ScriptedModel
from tokenmill import storage

NOBODY = 65534


@pytest.fixture
def model():
    with ScriptedModel("red green blue") as model:
        yield model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A tiny random model. Its `twin` has the same shapes and tokenizer, and other weights."""

    @cache
    def make(family, *, twin=False):
        changes = {"max_position_embeddings": 2048, "initializer_range": 0.11 if twin else 0.1}
        return families.write_folder(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture
def full_disk():
    """Inside it, the system refuses to write more than so many bytes to any file."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, one that any user can reach."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def prompts(open_folder, monkeypatch):
    """An empty folder for prompts. Kernels and weights stay where they are."""
    usual, folder = storage.cache_folder, open_folder / "prompts"
    monkeypatch.setattr(storage, "cache_folder", lambda k: folder if k == "prompts" else usual(k))
    return folder


@pytest.fixture
def read_only():
    """Inside it, a folder cannot be written. Root could write it, so root switches user."""
    if os.name != "posix":
        pytest.skip("needs POSIX permissions")

    @contextmanager
    def locked(folder):
        user = os.geteuid()
        folder.chmod(0o555)
        os.seteuid(user or NOBODY)
        try:
            yield
        finally:
            os.seteuid(user)
            folder.chmod(0o755)

    return locked
