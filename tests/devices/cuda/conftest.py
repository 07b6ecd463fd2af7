"""With a card, these tests run on it. Without one, Triton interprets the same kernels in NumPy."""

import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from tests.devices.cuda.machine import HAS_CARD

collect_ignore_glob = [] if find_spec("triton") else ["*"]

if find_spec("triton") and not HAS_CARD:
    assert "triton" not in sys.modules, "name this folder first: Triton is imported already"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")  # its own functions look as they are imported
        from triton.runtime.interpreter import TensorHandle
        from triton.runtime.interpreter import interpreter_builder as builder

    # It works out a second result of each integer op, for a check that only a debugger makes.
    builder.options = replace(builder.options, sanitize_overflow=False)

    def dot_in_order(a, b, total, *_):
        """Its own calls BLAS, whose sums depend on the tile and on a row's place in it."""
        left, right, sums = a.data.astype(np.float32), b.data.astype(np.float32), total.data.copy()
        for column, row in zip(left.T, right, strict=True):
            sums += column[:, None] * row
        return TensorHandle(sums, total.dtype.scalar)

    builder.create_dot = dot_in_order


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    if not HAS_CARD:
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def gpu():
    return "cuda"
