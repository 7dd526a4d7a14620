"""Loaders for the public data sets. Rows are samples. Credits and terms: docs/datasets.md."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float32, Int32

from jaxcode import images
from jaxcode.datasets.cache import fetch

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Digits(NamedTuple):
    """Flattened images and their digits, in the published split."""

    X_train: Float32[np.ndarray, "train 256"]
    y_train: Int32[np.ndarray, " train"]
    X_test: Float32[np.ndarray, "test 256"]
    y_test: Int32[np.ndarray, " test"]


class Recording(NamedTuple):
    """Signals, one a column, and their sampling rate in hertz."""

    X: Float32[np.ndarray, "time channels"]
    rate: float


class Labelled[Matrix](NamedTuple):
    """Samples, with labels that index `class_names`."""

    X: Matrix
    labels: Int32[np.ndarray, " n"]
    class_names: tuple[str, ...]


class Scene(NamedTuple):
    """A hyperspectral image of `shape`, row by row, and its reference unmixing."""

    X: Float32[np.ndarray, "pixels bands"]
    spectra: Float32[np.ndarray, "materials bands"]
    abundances: Float32[np.ndarray, "pixels materials"]
    materials: tuple[str, ...]
    shape: tuple[int, int]


def natural() -> Float32[np.ndarray, "13 256 512"]:
    """Unwhitened natural scenes in [0, 1], by Janne Sinkkonen. For noncommercial use only."""
    return _pictures("natural")


def faces() -> Float32[np.ndarray, "120 112 92"]:
    """Olivetti / AT&T faces in [0, 1]. Image `i` shows person `i // 3`."""
    return _pictures("faces")


def cars() -> Float32[np.ndarray, "200 40 100"]:
    """Side views of cars in [0, 1], by Agarwal, Awan and Roth at UIUC."""
    return _pictures("cars")


def usps() -> Digits:
    """US Postal Service digits, 16x16 in [0, 1]: 7,291 to train on and 2,007 to test."""
    import h5py

    (path,) = fetch("usps")
    with h5py.File(path, "r") as file:
        return Digits(
            np.array(file["train/data"], np.float32),
            np.array(file["train/target"], np.int32),
            np.array(file["test/data"], np.float32),
            np.array(file["test/target"], np.int32),
        )


def foetal_ecg() -> Recording:
    """Ten seconds from a pregnant woman: five abdominal leads, then three thoracic. (2500, 8)."""
    (path,) = fetch("foetal_ecg")
    return Recording(_floats(np.loadtxt(path)[:, 1:]), 250.0)  # the first column is time


def eeg() -> Recording:
    """EEGLAB's sample recording, in microvolts. (30504, 32)."""
    (path,) = fetch("eeg")
    return Recording(_floats(np.fromfile(path, "<f4").reshape(-1, 32)), 128.0)


def cocktail() -> Recording:
    """Three unmixed sounds in [−1, 1), by Ella Bingham. (50000, 3)."""
    from scipy.io import wavfile

    sounds = _floats(np.stack([wavfile.read(path)[1] for path in fetch("cocktail")], axis=1))
    return Recording(sounds / 128 - 1, 8000.0)  # 8-bit WAV is unsigned, with silence at 128


def leukaemia() -> Labelled[Float32[np.ndarray, "38 5000"]]:
    """Expression of 5,000 genes in 38 samples of three kinds of leukaemia (Golub et al. 1999)."""
    data, samples = fetch("leukaemia")
    names = samples.read_text(encoding="ascii").rstrip("\0").split()  # the file is padded with NUL
    labels = [2 if name.startswith("AML") else int(name.endswith("T-cell")) for name in names]
    classes = ("ALL B-cell", "ALL T-cell", "AML")
    return Labelled(_floats(np.loadtxt(data).T), np.array(labels, np.int32), classes)


def samson() -> Scene:
    """The Samson scene: 95x95 pixels in 156 bands, with F. Zhu's reference unmixing.

    Each reference spectrum is scaled to a peak near 1, so compare spectra by angle.
    """
    from scipy.io import loadmat

    (path,) = fetch("samson")
    file = loadmat(path, spmatrix=False)
    order = np.arange(95 * 95).reshape(95, 95).T.ravel()  # MATLAB lists pixels column by column
    X, abundances = (_floats(file[name].T[order]) for name in ("Y", "A"))
    return Scene(X, _floats(file["M"].T), abundances, ("soil", "tree", "water"), (95, 95))


def documents() -> "Labelled[csr_array]":
    """Counts of 41,681 words in 7,094 documents from four Cornell SMART collections.

    `X` is a SciPy sparse array: dense, it takes 1.2 GB.
    """
    from scipy.io import loadmat
    from scipy.sparse import csr_array

    (path,) = fetch("documents")
    file = loadmat(path, spmatrix=False)
    labels = file["classid"].ravel().astype(np.int32) - 1
    # The file only numbers the collections; their sizes identify them.
    return Labelled(csr_array(file["X"], dtype=np.float32), labels, ("CRAN", "MED", "CACM", "CISI"))


def _pictures(name: str) -> np.ndarray:
    return np.stack([images.load(path) for path in fetch(name)])


def _floats(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.float32)
