import pytest

from tokenmill.backends.cpu import isa as instruction_sets


@pytest.fixture(params=[isa.name for isa in instruction_sets.available()])
def isa(request, monkeypatch):
    """Each instruction set that this machine has, in turn."""
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param
