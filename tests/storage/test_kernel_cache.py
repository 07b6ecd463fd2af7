"""Compiled kernels are kept under a version, which also names the layout of cached prompts."""

import ast
import importlib
from pathlib import Path

from tokenmill.devices.cpu import jit

ONLY_DATA = {"tokenmill.graph.ops", "tokenmill.graph.tensor", "tokenmill.runtime.batch"}
"""Kernels take only types, constants that the version lists, and their arguments from these."""


def test_the_version_covers_all_code_that_kernels_are_generated_from(monkeypatch):
    hashed = []
    monkeypatch.setattr(jit, "_file_hash", hashed.append)
    jit.version.__wrapped__()
    imported = {
        node.module
        for path in hashed
        if path.name != "jit.py"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tokenmill.")
    }
    used = map(importlib.import_module, imported - ONLY_DATA - {"tokenmill.errors"})
    files = {Path(module.__file__) for module in used if not hasattr(module, "__path__")}
    assert files - set(hashed) == set()
