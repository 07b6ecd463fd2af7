import logging
import os
import signal
from itertools import count

import pytest

from tokenmill.backends.cpu import isa as instruction_sets


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell's background job ignores SIGINT, and so would the commands that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps packed test models out of the user's cache. Set TOKENMILL_CACHE to reuse kernels."""
    run = tmp_path_factory.getbasetemp()
    shared = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    os.environ.setdefault("TOKENMILL_CACHE", str(shared / "cache"))


@pytest.fixture(autouse=True)
def usual_log_level():
    """`serve` sets it for the whole process."""
    yield
    logging.getLogger("tokenmill").setLevel(logging.NOTSET)


@pytest.fixture
def steady_steps(monkeypatch):
    """Drafts follow measured time. Here a step takes 10 ms, and a draft model's 0.1 ms, always."""
    monkeypatch.setattr("tokenmill.engine.loop.perf_counter", count(0, 0.01).__next__)
    monkeypatch.setattr("tokenmill.engine.draft_model.perf_counter", count(0, 0.0001).__next__)


@pytest.fixture(params=[isa.name for isa in instruction_sets.available() if isa.enable()])
def isa(request, monkeypatch):
    """Each instruction set that this machine has, in turn."""
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param
