"""Imports run one way."""

import ast
from pathlib import Path

import pytest

import jaxcode as jc

ROOT = Path(jc.__file__).parent
ORDER = [
    *("core", "projections", "penalties", "losses", "encoders"),
    *("dictionary", "ica", "lococode", "nonlinear", "classifier", "selection"),
    *("metrics", "images", "datasets", "plot", "sklearn", "__init__", "experiments", "cli"),
    "__main__",
]
FIRST_USER = {"matplotlib": "datasets", "pooch": "datasets", "sklearn": "sklearn"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(path.stem for path in ROOT.glob("*") if path.stem in ORDER))
def test_a_part_uses_only_what_stands_above_it(part):
    paths = list((ROOT / part).glob("**/*.py")) or [ROOT / f"{part}.py"]
    for path in paths:
        for name in imports(path):
            package, used, *_ = *name.split("."), "__init__"
            used = used if package == "jaxcode" else FIRST_USER.get(package, "core")
            assert ORDER.index(used) <= ORDER.index(part), f"{path.name} imports {name}"


def test_every_part_has_a_place():
    parts = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.glob("**/*.py")}
    assert parts == set(ORDER)
