import hashlib
import re
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import jax
import numpy as np
import pytest
from PIL import Image

from jaxcode import datasets
from jaxcode.datasets import cache


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Two tiny "cars" on a loopback server, as the whole registry, and an empty cache."""
    served = tmp_path / "served"
    served.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    lines = []
    for number in (10, 2):
        path = served / f"{number}.pgm"
        Image.new("L", (3, 2), number).save(path)
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        lines.append(f"cars/{path.name} {hashlib.sha256(path.read_bytes()).hexdigest()} {url}\n")
    (tmp_path / "registry.txt").write_text("".join(lines))
    monkeypatch.setattr(cache, "_REGISTRY", tmp_path / "registry.txt")
    monkeypatch.setenv("JAXCODE_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield served
    server.shutdown()
    server.server_close()


def test_downloads_once_then_only_reads(mirror, monkeypatch):
    assert not datasets.is_cached("cars")
    cars = datasets.cars()
    np.testing.assert_allclose(cars[:, 0, 0] * 255, [2, 10], 1e-6)
    assert datasets.is_cached("cars")
    monkeypatch.delattr(cache, "_download")
    np.testing.assert_array_equal(datasets.cars(), cars)


def test_damaged_cache_is_repaired(mirror):
    cars = datasets.cars()
    (datasets.cache_folder() / "cars/2.pgm").write_text("damaged")
    assert not datasets.is_cached("cars")
    np.testing.assert_array_equal(datasets.cars(), cars)


def test_wrong_download_is_not_kept(mirror):
    (mirror / "2.pgm").write_text("a login page")
    with pytest.raises(datasets.DownloadError, match="SHA256"):
        datasets.cars()
    assert not list((datasets.cache_folder() / "cars").iterdir())


def test_offline_error_says_what_to_fetch_and_where_to_put_it(mirror):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        cache._REGISTRY.write_text(re.sub(r"127\.0\.0\.1:\d+", host, cache._REGISTRY.read_text()))
        with pytest.raises(datasets.DownloadError) as error:
            datasets.cars()
    for part in (f"http://{host}/2.pgm", datasets.cache_folder() / "cars/2.pgm", "1 more"):
        assert str(part) in str(error.value)


def test_unwritable_cache(mirror):
    datasets.cache_folder().touch()
    with pytest.raises(datasets.DownloadError, match="JAXCODE_DATA"):
        datasets.cars()


def test_real_data_skips_without_downloading(mirror, real_data):
    with pytest.raises(pytest.skip.Exception, match="needs the cars"):
        real_data("cars")
    assert not datasets.cache_folder().exists()


def test_default_folder_and_unknown_name(monkeypatch):
    monkeypatch.setenv("JAXCODE_DATA", "")
    assert "jaxcode" in datasets.cache_folder().parts
    with pytest.raises(ValueError, match="name must be one of cars, "):
        datasets.is_cached("car")


def test_imports_are_light():
    code = (
        "import sys, jaxcode.datasets, jaxcode.metrics, jaxcode.plot;"
        "assert not {'pooch', 'h5py', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("natural", (13, 256, 512)), ("faces", (120, 112, 92)), ("cars", (200, 40, 100))],
)
def test_pictures(real_data, name, shape):
    pictures = real_data(name)
    assert (pictures.shape, pictures.dtype) == (shape, np.float32)
    assert 0 <= pictures.min() < 0.1 < 0.9 < pictures.max() <= 1


@pytest.mark.parametrize(
    ("name", "shape", "rate"),
    [("foetal_ecg", (2500, 8), 250), ("eeg", (30504, 32), 128), ("cocktail", (50000, 3), 8000)],
)
def test_recordings(real_data, name, shape, rate):
    X, found_rate = real_data(name)
    assert (X.shape, X.dtype, found_rate) == (shape, np.float32, rate)
    # A time column or an unsigned offset would lie far from zero.
    assert np.all(np.abs(X.mean(axis=0)) < 1.5 * X.std(axis=0))


def test_usps(real_data):
    digits = real_data("usps")
    assert [a.shape for a in digits] == [(7291, 256), (7291,), (2007, 256), (2007,)]
    assert set(digits.y_test) == set(range(10))


@pytest.mark.parametrize(
    ("name", "shape", "sizes"),
    [
        ("leukaemia", (38, 5000), {"ALL B-cell": 19, "ALL T-cell": 8, "AML": 11}),
        ("documents", (7094, 41681), {"CRAN": 1398, "MED": 1033, "CACM": 3203, "CISI": 1460}),
    ],
)
def test_labelled(real_data, name, shape, sizes):
    X, labels, class_names = real_data(name)
    assert (X.shape, X.dtype) == (shape, np.float32)
    assert dict(zip(class_names, np.bincount(labels), strict=True)) == sizes


def test_samson_pixels_resemble_their_reference_mixture(real_data):
    scene = real_data("samson")
    assert [a.shape for a in scene[:3]] == [(9025, 156), (3, 156), (9025, 3)]
    mixed = scene.abundances @ scene.spectra
    lengths = np.linalg.norm(mixed, axis=1) * np.linalg.norm(scene.X, axis=1)
    assert np.mean(np.sum(mixed * scene.X, axis=1) / lengths) > 0.99


def test_photograph():
    photograph = datasets.photograph()
    assert (photograph.shape, photograph.dtype) == ((600, 512), np.float32)


def test_planted_dictionary():
    key = jax.random.key(0)
    X, atoms, codes = map(
        np.asarray, datasets.planted_dictionary(2000, 8, 12, 3, snr_db=20, key=key)
    )
    np.testing.assert_allclose(np.linalg.norm(atoms, axis=1), 1, 1e-6)
    assert set(np.count_nonzero(codes, axis=1)) == {3}
    np.testing.assert_allclose(np.count_nonzero(codes, axis=0), 500, atol=80)
    clean = codes @ atoms
    assert np.mean(clean**2) / np.mean((X - clean) ** 2) == pytest.approx(100, rel=0.05)
    noiseless = datasets.planted_dictionary(2000, 8, 12, 3, key=key)
    np.testing.assert_allclose(noiseless.X, clean, atol=1e-5)
    with pytest.raises(ValueError, match="n_active"):
        datasets.planted_dictionary(5, 8, 2, 3, key=key)
