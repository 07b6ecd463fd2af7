"""Rules for the package's shape. Which folder may import which is checked by import-linter."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

import tokenmill

ROOT = Path(tokenmill.__file__).parent
CORE = ("graph", "runtime", "devices", "models", "engine", "chat", "options", "library")


def test_no_files_import_each_other_in_a_circle():
    """grimp also counts the imports that are in functions or under TYPE_CHECKING."""
    graph = grimp.build_graph("tokenmill", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the circle.


def test_no_two_classes_of_the_core_share_a_name():
    """Kernels and their IRs are left out, since those of different devices mirror each other."""
    places = defaultdict(list)
    for folder in CORE:
        for path in (ROOT / folder).rglob("*.py"):
            place = path.relative_to(ROOT)
            if "kernels" in place.parts or place.name == "ir.py":
                continue
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append(place.as_posix())
    assert len(places) > 100
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
