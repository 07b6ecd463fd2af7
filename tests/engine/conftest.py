import pytest

from tests.engine.cells import ADAPTERS, CellEncoder, CellRunner
from tests.engine.fakes import Clock, FakeRunner, Rig, noise


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("tokenmill.engine.loop.perf_counter", clock)
    for module in ("drafter", "draft_head", "draft_model"):
        monkeypatch.setattr(f"tokenmill.engine.scheduling.{module}.perf_counter", clock)
    monkeypatch.setattr("tokenmill.engine.generation.constraints.perf_counter", clock)
    return clock


@pytest.fixture
def rig(clock):
    """Makes engines over fake runners, on the fake clock."""
    engines = []

    def make(model=noise, *, end_tokens=(), speculate=True, draft=None, **runner):
        runner = FakeRunner(clock, model, **runner)
        engines.append(Rig(runner, end_tokens=end_tokens, speculate=speculate, draft=draft))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def cells(clock):
    """Makes engines over runners that have the whole contract."""
    engines = []

    def make(*, parallel=None, speculate=True, end_tokens=(), draft=None, **sizes):
        encoder = CellEncoder(clock) if sizes.get("cross_context") else None
        engines.append(
            Rig(
                CellRunner(clock, **sizes),
                end_tokens=end_tokens,
                speculate=speculate,
                draft=draft,
                adapters=ADAPTERS,
                encoder=encoder,
                parallel=parallel,
            )
        )
        engines[-1].encoder = encoder
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()
