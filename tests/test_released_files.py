"""Models that a release saved open whole, and give the codes that they gave then.

These files never change. A new format version adds a folder of its own.
"""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
from cases import assert_close, assert_identical

import jaxcode as jc
from jaxcode.core import saving

SAVED = Path(__file__).with_name("saved")
FILES = sorted(path for path in SAVED.glob("*/*.npz") if path.stem != "expected")


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_gives_its_codes(path, tmp_path):
    model, expected = jc.load(path), np.load(path.with_stem("expected"))
    codes = (model.errors if isinstance(model, jc.Classifier) else model.encode)(expected["X"])
    assert_close(codes, expected[path.stem], 5e-3)
    jc.save(tmp_path / "again.npz", model)
    assert_identical(jc.load(tmp_path / "again.npz"), model)


def test_the_files_hold_every_class_that_a_fit_can_return():
    text = json.dumps([json.loads(str(np.load(path)["description"])) for path in FILES])
    found = set(re.findall(r'"class": "(\w+)"', text))
    only_while_fitting = {"MeasuredParts", "WithIdle"}
    classes = saving._LIBRARY_CLASSES.items()
    concrete = {name for name, cls in classes if not inspect.isabstract(cls)}
    assert concrete - found - only_while_fitting <= {"Saveable", "Unmixing"}
    assert (SAVED / f"format-{saving.FORMAT_VERSION}").is_dir()
