"""The `jaxcode` command: the demo, its refusals, and the reproductions."""

import importlib
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageDraw

import jaxcode as jc
from jaxcode.cli import main
from jaxcode.experiments import PAPERS, report


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    return folder


@pytest.fixture
def fits(monkeypatch):
    """Records the data and the result of every `jc.fit`."""
    calls, fit = [], jc.fit

    def spy(method, X, **options):
        calls.append((X, fit(method, X, **options)))
        return calls[-1][1]

    monkeypatch.setattr(jc, "fit", spy)
    return calls


@pytest.fixture
def no_fit(monkeypatch):
    monkeypatch.setattr(jc, "fit", lambda *_, **__: pytest.fail("the long work began"))


@pytest.fixture
def interrupted_fits(monkeypatch):
    """Every `jc.fit` ends as it does on Ctrl-C."""
    calls = []

    def interrupted(method, X, **options):
        calls.append(X)
        return jc.Fit(None, jc.Status.interrupted, False, 0, np.zeros(0))

    monkeypatch.setattr(jc, "fit", interrupted)
    return calls


@pytest.fixture
def made_up_data(monkeypatch):
    images = np.random.default_rng(0).random((5, 48, 48), np.float32)
    for name in ("natural", "faces", "cars"):
        monkeypatch.setattr(jc.datasets, name, lambda: images)


def dead_leaves(side):
    """Discs that hide one another: edges at every angle, as in a photograph."""
    rng, image = np.random.default_rng(0), Image.new("L", (side, side))
    for x, y, size, grey in rng.random((1500, 4)):
        x, y, radius = side * x, side * y, side * (0.01 + 0.06 * size**3)
        box = x - radius, y - radius, x + radius, y + radius
        ImageDraw.Draw(image).ellipse(box, fill=int(255 * grey))
    return image


def refusal(capsys, *argv):
    """The one line that a failing command prints."""
    assert main([str(word) for word in argv]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxcode: ")
    return line


def test_demo_learns_edge_detectors_from_a_folder(photos, tmp_path, fits, capsys):
    dead_leaves(1024).save(photos / "leaves.PNG")
    dead_leaves(8).save(photos / "icon.png")
    Image.new("RGB", (200, 200), "navy").save(photos / "flat.png")
    (photos / "notes.txt").write_text("not an image")

    assert main(["demo", str(photos)]) == 0

    printed = capsys.readouterr()
    assert printed.err == ""
    assert "Skipped 2 image(s)" in printed.out
    with Image.open(tmp_path / printed.out.split("Wrote ")[1].strip()) as picture:
        assert picture.filename == str(tmp_path / "jaxcode-output" / "atoms.png")
        assert min(picture.size) > 600
        assert np.mean(abs(np.asarray(picture.convert("L"), int) - 128) < 40) > 0.4
    ((_, fit),) = fits
    assert fit.converged
    gabor = jc.metrics.gabor_fit(fit.model)
    assert np.median(gabor.r2) > 0.7
    assert np.histogram(gabor.orientation, 4, (0, np.pi))[0].min() > 20


def test_demo_needs_no_download(tmp_path, monkeypatch, interrupted_fits):
    monkeypatch.setenv("JAXCODE_DATA", str(tmp_path / "cache"))
    main(["demo"])
    (X,) = interrupted_fits
    assert X.shape == (50_000, 256)
    assert X.var() == pytest.approx(0.1, rel=0.2)
    assert not (tmp_path / "cache").exists()


def test_demo_shrinks_huge_photographs(photos, monkeypatch, interrupted_fits):
    shapes, whiten = [], jc.images.whiten
    monkeypatch.setattr(jc.images, "whiten", lambda x: shapes.append(x.shape) or whiten(x))
    dead_leaves(256).resize((4000, 3000)).save(photos / "huge.jpg")
    main(["demo", str(photos)])
    assert shapes == [(576, 768)]


def test_demo_warns_in_one_line(photos, interrupted_fits, capsys):
    dead_leaves(64).save(photos / "smallest.png")
    (photos / "phone.heic").write_bytes(b"")
    main(["demo", str(photos)])
    warning, _ = capsys.readouterr().err.splitlines()
    assert warning.startswith("jaxcode: warning: Skipped 1 photograph")
    assert len(interrupted_fits) == 1


@pytest.mark.usefixtures("no_fit")
@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda folder: folder.rmdir(), "does not exist"),
        (lambda folder: None, "holds no images"),
        (lambda folder: (folder / "a.jpg").write_text("damaged"), "Cannot read image"),
        (lambda folder: dead_leaves(8).save(folder / "a.png"), "too small"),
        (lambda folder: dead_leaves(30).save(folder / "a.png"), "too small"),
        (lambda folder: Image.new("L", (99, 99), 7).save(folder / "a.png"), "flat"),
        (lambda folder: Image.new("L", (2000, 999), 7).save(folder / "a.png"), "flat"),
    ],
    ids=["missing", "empty", "damaged", "tiny", "few patches", "flat", "flat and shrunk"],
)
def test_demo_refuses_a_bad_folder(photos, prepare, cause, capsys):
    prepare(photos)
    line = refusal(capsys, "demo", photos)
    assert cause in line
    assert str(photos) in line


@pytest.mark.usefixtures("no_fit", "made_up_data")
@pytest.mark.parametrize("command", [["demo"], ["reproduce", "sparse-coding"]])
@pytest.mark.parametrize("out", ["file", "file/below"])
def test_an_unwritable_out_is_refused_first(command, out, tmp_path, capsys):
    (tmp_path / "file").write_text("")
    assert "Choose another with --out" in refusal(capsys, *command, "--out", out)


@pytest.mark.usefixtures("no_fit", "made_up_data")
def test_a_failed_download_is_reported_first(monkeypatch, capsys):
    def offline():
        raise jc.datasets.DownloadError("Save it as\n    cars/pos-0.pgm")

    monkeypatch.setattr(jc.datasets, "cars", offline)
    for paper in ("sparse-coding", "all"):
        assert refusal(capsys, "reproduce", paper) == "jaxcode: Save it as cars/pos-0.pgm"


@pytest.mark.usefixtures("made_up_data")
@pytest.mark.parametrize("command", [["demo"], ["reproduce", "sparse-coding", "--quick"]])
def test_ctrl_c_ends_the_command(command, interrupted_fits, tmp_path, capsys):
    assert main([*command, "--out", "new/folder"]) == 130
    assert len(interrupted_fits) == 1
    assert capsys.readouterr().err == "jaxcode: interrupted\n"
    assert list((tmp_path / "new/folder").iterdir()) == []


def test_reproduce_all_runs_each_paper_and_keeps_its_tables(tmp_path, monkeypatch):
    for name, module in PAPERS.items():
        paper = importlib.import_module(module)
        monkeypatch.setattr(paper, "DATA_SETS", ())
        table = partial(report.print_table, ["Paper", "Quick"])
        monkeypatch.setattr(paper, "run", lambda out, quick, n=name, t=table: t([[n, str(quick)]]))
    assert main(["reproduce", "all", "--quick", "--out", "out"]) == 0
    for name in PAPERS:
        _, _, row = (tmp_path / "out" / f"{name}.md").read_text().splitlines()
        assert row.split() == ["|", name, "|", "True", "|"]


@pytest.mark.parametrize("argv", [[], ["reproduce"], ["reproduce", "alchemy"]])
def test_bad_arguments_show_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert capsys.readouterr().err.startswith("usage: jaxcode")


def test_the_module_passes_on_the_exit_status():
    command = [sys.executable, "-m", "jaxcode", "demo", "nowhere"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "jaxcode: folder 'nowhere' does not exist" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_sparse_coding_reproduction(real_data, tmp_path, capsys):
    for name in ("natural", "faces", "cars"):
        real_data(name)

    assert main(["reproduce", "sparse-coding", "--quick", "--out", "out"]) == 0

    printed = capsys.readouterr()
    assert printed.err == ""
    topics = "learners", "images", "steepness", "functions", "whitening", "whole-faces", "rebuilt"
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"sparse-coding.md", *(f"sparse-coding-{topic}.png" for topic in topics)}
    assert (tmp_path / "out" / "sparse-coding.md").read_text()[:200] in printed.out

    def row(name):
        """The numbers in the last table row of that name."""
        cells = re.findall(rf"^\| {name} +\|(.*)", printed.out, re.MULTILINE)[-1]
        return [float(number) for number in re.findall(r"[\d.]+", cells)]

    learned, random = row("Ours, the paper's rule"), row("Ours, random atoms")
    assert learned[0] < 10 < random[0]
    assert learned[1] > random[1]
    assert learned[2] < random[2]
    assert row("Scenes")[-1] > 50  # the percentage of Gabor-like atoms
    by_steepness = [row(f"Steepness {s}")[0] for s in (0.2, 1.5, 2.2, 5, 10, 100)]
    assert np.all(np.diff(by_steepness) > 0)
    assert np.all(np.diff(row("Residual")) < 0)


@pytest.mark.slow
def test_convex_conic_reproduction(real_data, tmp_path, capsys):
    real_data("usps")

    assert main(["reproduce", "convex-conic", "--quick", "--out", "out"]) == 0

    errors = dict(re.findall(r"^\| (\w+), 25 +\|.*\| +(\d+) \(", capsys.readouterr().out, re.M))
    assert int(errors["Convex"]) < 125 < int(errors["VQ"])
    assert (tmp_path / "out" / "convex-conic-atoms.png").exists()


@pytest.mark.slow
def test_ica_reproduction(real_data, tmp_path, capsys):
    for name in ("natural", "foetal_ecg", "cocktail"):
        real_data(name)

    assert main(["reproduce", "ica", "--quick", "--out", "out"]) == 0

    rhythms = [int(rate) for rate in re.findall(r"(\d+) a minute", capsys.readouterr().out)]
    assert all(any(abs(rate - known) <= 3 for rate in rhythms) for known in (80, 134))
    assert len(list((tmp_path / "out").iterdir())) == 11


@pytest.mark.slow
def test_lococode_reproduction(tmp_path, capsys):
    assert main(["reproduce", "lococode", "--quick", "--out", "out"]) == 0

    rows = re.findall(r"^\| Lococode, 25 +\| +(\d+) \| +(\d+) \|", capsys.readouterr().out, re.M)
    assert rows == [("10", "10")] * 2
    assert len(list((tmp_path / "out").iterdir())) == 4


@pytest.mark.slow
def test_nonlinear_ica_reproduction(tmp_path, capsys):
    assert main(["reproduce", "nonlinear-ica", "--quick", "--out", "out"]) == 0

    snr = dict(re.findall(r"^\| (.+?) +\| +[\d.]+ \| +([\d.]+) \|", capsys.readouterr().out, re.M))
    assert float(snr["NIFA"]) > float(snr["NFA, long, then ICA"]) > float(snr["Linear FastICA"]) + 3
    assert len(list((tmp_path / "out").iterdir())) == 4
