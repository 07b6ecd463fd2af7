import os

import pytest


@pytest.fixture(params=["plain", "avx2"])
def isa(request, monkeypatch):
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param
