"""Files and iterables of batches. The limits are lowered, so that small files count as large."""

import itertools
import signal

import jax
import numpy as np
import pandas as pd
import pytest
from cases import (
    CASES,
    DISTINCT,
    KEY,
    K,
    assert_close,
    assert_identical,
    mixtures,
    samples,
    variants,
)

import jaxcode as jc
from jaxcode.core import batches, chunks, inputs, stored

N = 20_000
QUICK = ["vq", "pca", "ica"]


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(stored, "LARGE_BYTES", 2**16)
    monkeypatch.setattr(batches, "_RESIDENT_ENTRIES", 2**14)
    monkeypatch.setattr(chunks, "_LAZY_ENTRIES", 2**14)
    monkeypatch.setattr(inputs, "_BLOCK_ENTRIES", 2**16)


@pytest.fixture
def mapped(tmp_path):
    def save(array, name="x.npy"):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / name, mmap_mode="r")

    return save


@pytest.mark.parametrize(
    "name", QUICK + variants(*(name for name in DISTINCT if name not in QUICK))
)
def test_a_sorted_file_gives_the_objective_of_a_fit_in_memory(name, mapped, monkeypatch):
    case = CASES[name]
    X = case.samples(n=N)
    X = X[np.argsort(X[:, 0])]
    expected, sizes, read = case.fit(X).model, [], stored.Stored._read
    monkeypatch.setattr(stored.Stored, "_read", lambda *call: sizes.append(call[2]) or read(*call))
    fit = case.fit(mapped(X))
    assert fit.converged
    assert 0 < max(sizes) <= 4096
    found, least = (model.loss(X[::5]) for model in (fit.model, expected))
    assert found < least + 0.01 * abs(least)


def test_few_sources_of_a_wide_file_are_read_in_small_blocks(mapped, monkeypatch):
    X = np.tile(mixtures(n=N), 10)
    sizes, read = [], stored.Stored._read
    monkeypatch.setattr(stored.Stored, "_read", lambda *call: sizes.append(call[2]) or read(*call))
    assert jc.fit(jc.ICA(2, solver="fastica"), mapped(X), key=KEY).converged
    assert max(sizes) <= 256


def test_a_file_keeps_its_digits_and_takes_a_mask_and_weights(mapped):
    X, rng = mixtures(n=N).astype(float), np.random.default_rng(0)
    mask, weights = rng.random(X.shape) < 0.9, rng.integers(0, 3, N)
    file = mapped(np.where(mask, X + 1e8, np.nan))
    found = jc.fit(jc.PCA(K), file, mask=mapped(mask, "mask.npy"), weights=weights).model
    expected = jc.fit(jc.PCA(K), X, mask=mask, weights=weights).model
    assert_close(found.components, expected.components)
    assert_close(found.encode(file, mask=mask), expected.encode(X, mask=mask))
    losses = (m.loss(x, mask=mask, weights=weights) for m, x in ((found, file), (expected, X)))
    assert_close(*losses)


def test_a_dictionary_encodes_a_file_of_integers(mapped):
    X = (samples(n=N) * 80).astype(np.uint8)
    for method in (jc.VQ(K), jc.NMF(K)):
        model = jc.fit(method, X[:200], key=KEY).model
        assert_close(model.encode(mapped(X)), model.encode(X), 1e-2)
        assert_close(model.loss(mapped(X)), model.loss(X))


def test_a_wide_file_and_float64(mapped, x64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 3000))
    found = jc.fit(jc.PCA(3), mapped(X)).model
    assert found.components.dtype == np.float64
    assert_close(found.components, jc.fit(jc.PCA(3), X).model.components, 1e-6)


@pytest.mark.parametrize("n", [500, N])
def test_batches_give_the_fit_of_their_rows(n):
    X = mixtures(n=n)
    parts, expected = np.split(X, [1, 1, 77, 400]), jc.fit(jc.PCA(K), X).model
    buffer = np.empty_like(X[:100])
    reused = (np.copyto(buffer, part) or buffer for part in np.split(X, n // 100))
    for rows in (parts, iter(parts), map(pd.DataFrame, parts), map(jax.device_put, parts), reused):
        assert_close(jc.fit(jc.PCA(K), rows).model.components, expected.components, 1e-4)


def test_max_steps_ends_an_endless_stream_and_says_so():
    endless = (mixtures(n=50) for _ in itertools.count())
    with pytest.warns(jc.ConvergenceWarning, match="not read"):
        assert jc.fit(jc.PCA(K), endless, max_steps=10).status == "max_steps"


def test_bad_files_and_batches_are_refused(mapped):
    X = samples(n=N)
    frame, negative, missing = pd.DataFrame(X[:9]), X.copy(), X.copy()
    negative[N - 2, 3], missing[N - 3, 1] = -1, np.nan
    for rows, message in [
        (mapped(negative), rf"X\[{N - 2}, 3\] is -1.0"),
        (np.split(missing, 10), rf"X\[{N - 3}, 1\] is nan"),
        (iter([]), "no rows"),
        ([X, X[:, 1:]], "Batch 1 of X has 6 features"),
        ([frame, frame.iloc[:, ::-1]], "other columns"),
        (iter([(X, X[:, 0])]), "samples alone"),
        (iter(X), r"Batch 0 of X has shape \(7,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.fit(jc.NMF(K), rows, key=KEY)
    with pytest.raises(ValueError, match="needs an eager fit"):
        jax.jit(lambda: jc.fit(jc.PCA(K), iter([X])))()


def test_ctrl_c_during_a_read_returns_the_model_so_far(mapped, monkeypatch):
    file, fits = mapped(samples(n=N)), []

    class Interrupting(dict):
        def __getitem__(self, number):
            if len(fits) == 1:
                fits.append(signal.raise_signal(signal.SIGINT))
            return super().__getitem__(number)

    monkeypatch.setattr(stored, "_OPEN", Interrupting())
    with pytest.warns(jc.ConvergenceWarning, match="interrupted"):
        fit = jc.fit(jc.VQ(K), file, key=KEY, callback=lambda fit: fits.append(fit))
    assert fit.n_steps == fits[0].n_steps
    assert stored._OPEN == {}
    assert_identical(jc.fit(jc.VQ(K), file, key=KEY).history[: fit.n_steps], fit.history)
