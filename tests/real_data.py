"""The `real_data` fixture: public data sets for tests, without ever downloading."""

import os

import pytest

from jaxcode import datasets


@pytest.fixture(scope="session")
def real_data():
    """A function: `real_data("natural")` returns `datasets.natural()`, or skips the test."""

    def load(name):
        if not os.environ.get("JAXCODE_DATA"):
            pytest.skip(f"needs the {name} data set: set JAXCODE_DATA to a folder that has it")
        if not datasets.is_cached(name):
            pytest.skip(f"needs the {name} data set: jaxcode.datasets.{name}() downloads it")
        return getattr(datasets, name)()

    return load
