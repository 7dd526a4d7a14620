"""The notebooks run, and are stored small, with their figures."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.with_name("notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@each_notebook
def test_a_notebook_is_small_and_shows_its_figures(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 500_000
    assert sum("image/png" in output.get("data", ()) for output in outputs(notebook)) >= 2


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_without_a_warning(path, real_data, tmp_path):
    notebook = nbformat.read(path, 4)
    source = "\n".join(cell.source for cell in notebook.cells)
    for name in re.findall(r"jc\.datasets\.(eeg|leukaemia|usps)\(", source):
        real_data(name)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    assert not [output for output in outputs(notebook) if "Warning" in output.get("text", "")]
