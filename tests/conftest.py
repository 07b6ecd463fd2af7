import gc
import logging
import os
import shutil
import signal
from functools import cache
from itertools import count

import pytest

from tests.devices import emulation
from tests.devices.stand_ins import machine, own_verdicts  # noqa: F401
from tokenmill import budget
from tokenmill.devices.cpu import isa as instruction_sets


def pytest_addoption(parser):
    parser.addoption(
        "--isa",
        choices=["avx512", "avxvnni", "avx2", "plain"],
        help="run on this instruction set, or on stand-ins that round alike if the CPU lacks it",
    )
    parser.addoption(
        "--need-system", action="store_true", help="fail, not skip, if a system package is missing"
    )


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk the million objects of torch and others."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report leaks at exit.


def pytest_runtest_setup(item):
    """`@pytest.mark.system("chromium")` names a program that is in a package of the same name."""
    for mark in item.iter_markers("system"):
        if missing := [program for program in mark.args if not shutil.which(program)]:
            end = pytest.fail if item.config.getoption("--need-system") else pytest.skip
            end(f"needs the system package {' and '.join(missing)}")


@pytest.fixture(scope="session", autouse=True)
def chosen_isa(pytestconfig):
    """Stand-ins reach only this process: a command that a test starts has the CPU's best set."""
    with pytest.MonkeyPatch.context() as patch:
        if name := pytestconfig.getoption("--isa"):
            if instruction_sets.SETS[name] in instruction_sets.available():
                patch.setenv("TOKENMILL_ISA", name)
            else:
                emulation.install(instruction_sets.SETS[name], patch)
        yield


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


@pytest.fixture(scope="session", autouse=True)
def own_servers(tmp_path_factory):
    """Commands must find neither the developer's running server nor another worker's."""
    os.environ["TOKENMILL_SERVERS_DIR"] = str(tmp_path_factory.getbasetemp() / "servers")


@pytest.fixture(autouse=True)
def own_last_chat(monkeypatch, tmp_path_factory):
    """TOKENMILL_CACHE may be the developer's, whose last chat no test may read or replace."""
    folder = cache(lambda: tmp_path_factory.mktemp("chats"))
    monkeypatch.setattr("tokenmill.cli.chat.last.path", lambda: folder() / "last")


@pytest.fixture(autouse=True)
def usual_log_level_and_budget():
    """`serve` sets them for the whole process."""
    limit = budget.shared.limit
    yield
    budget.shared.set_limit(limit)
    logging.getLogger("tokenmill").setLevel(logging.NOTSET)


@pytest.fixture
def killed(monkeypatch):
    """The return code of a process after `os.kill(pid, 9)`. Its partial files are abandoned."""
    if os.name == "posix":
        return -signal.SIGKILL
    monkeypatch.setattr("tokenmill.storage.writing._ABANDONED_SECONDS", 0)  # Windows goes by age.
    return 9


@pytest.fixture
def steady_steps(monkeypatch):
    """Drafts follow measured time. Here a step takes 10 ms, and a draft model's 0.1 ms, always."""
    monkeypatch.setattr("tokenmill.engine.loop.perf_counter", count(0, 0.01).__next__)
    monkeypatch.setattr(
        "tokenmill.engine.scheduling.draft_model.perf_counter", count(0, 0.0001).__next__
    )


@pytest.fixture(params=[isa.name for isa in instruction_sets.available() if isa.enable()])
def isa(request, monkeypatch):
    """Each instruction set that this machine has, in turn."""
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param
