import pytest

from tests.backends import emulation
from tokenmill.backends.cpu import isa
from tokenmill.backends.cpu.ir import Code

LACKING = [name for name, real in isa.SETS.items() if real not in isa.available()]
EMULATED = {name: emulation.emulated(isa.SETS[name]) for name in LACKING}


@pytest.fixture(
    params=list(isa.SETS), ids=lambda name: f"emulated {name}" if name in LACKING else name
)
def any_isa(request, monkeypatch, tmp_path):
    """Every instruction set: those that this machine lacks run with stand-in instructions."""
    if request.param in LACKING:
        monkeypatch.setattr(isa, "choose", lambda: EMULATED[request.param])
        monkeypatch.setattr(Code, "call", emulation.call)
        monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))  # stand-ins hold this run's addresses
    else:
        monkeypatch.setenv("TOKENMILL_ISA", request.param)
