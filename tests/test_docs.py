"""The manual's examples run, and their assertions hold."""

import re
import runpy
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
# These two read the user's own files or download data.
PAGES = [p for p in sorted(ROOT.glob("docs/*.md")) if p.stem not in ("images", "datasets")]


@pytest.fixture(autouse=True)
def _as_a_user_runs_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in [ROOT / "README.md", *PAGES] if examples(p)], ids=lambda p: p.stem
)
def test_examples_run(page):
    exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": "example"})


@pytest.mark.slow
def test_training_atoms_through_encode_helps_a_classifier():
    results = runpy.run_path(str(ROOT / "examples" / "task_driven.py"))
    assert results["trained"] > results["fixed"] + 0.15


def test_the_api_reference_is_that_of_the_docstrings():
    built = runpy.run_path(str(ROOT / "docs" / "api.py"))["build"]()
    assert built == (ROOT / "docs" / "api.md").read_text("utf-8"), "run: python docs/api.py"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.stem
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
