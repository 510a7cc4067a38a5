"""Imports point one way. The architecture page lists the same layers."""

import ast
from pathlib import Path

import fxplace

LAYERS = [
    {"errors"},
    {"config"},
    {"core"},
    {"planning"},
    {"capture", "passes", "codegen", "report"},
    {"plan", "calibration"},
    {"runtime"},
    {"distributed"},
    {"driver"},
    {"cost_model"},
    {"step"},
    {"compare", "trainers"},
    {"__init__"},
    {"__main__"},
]
"""A module may import its own package, and those of earlier lines."""
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
ROOT = Path(fxplace.__file__).parent


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_no_import_points_up_or_sideways():
    wrong = []
    for top in (each for each in ROOT.iterdir() if each.suffix == ".py" or (each / "__init__.py").exists()):
        for path in top.rglob("*.py") if top.is_dir() else [top]:
            for name in imports_of(path):
                package, _, inner = name.partition(".")
                target = inner.partition(".")[0]
                target = target if target in LEVEL else "__init__"
                if package == "fxplace" and target != top.stem and LEVEL[target] >= LEVEL[top.stem]:
                    wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []
