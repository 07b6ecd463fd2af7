import os

import pytest

from tokenmill.backends.cpu import isa as instruction_sets


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps packed test models out of the user's cache. Set TOKENMILL_CACHE to reuse kernels."""
    os.environ.setdefault("TOKENMILL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=[isa.name for isa in instruction_sets.available()])
def isa(request, monkeypatch):
    """Each instruction set that this machine has, in turn."""
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param
