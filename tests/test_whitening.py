"""Whitening and PCA, against NumPy in float64."""

import jax
import numpy as np
import pytest
from cases import KEY, assert_close

import jaxcode as jc

RNG = np.random.default_rng(0)
X = (RNG.laplace(size=(2000, 12)) @ RNG.normal(size=(12, 12)) + 3).astype(np.float32)
REFERENCED = X - X.mean(axis=1, keepdims=True)
UNITS = np.float32([1, 1e-6, 1e3] * 4)


def assert_white(codes, share=2e-3):
    codes = np.asarray(codes, float)
    assert np.abs(codes.mean(axis=0)).max() < share
    assert_close(np.cov(codes.T, bias=True), np.eye(codes.shape[1]), share)


def spectrum(rows):
    rows = np.asarray(rows, float)
    _, sizes, directions = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    return sizes**2 / len(rows), directions


def test_pca_whitening_follows_the_principal_directions():
    white, (variances, directions) = jc.whitening(X), spectrum(X)
    assert_white(white.encode(X))
    assert_close(white.reconstruct(X), X, 1e-5)
    np.testing.assert_allclose(white.explained_variance, variances, rtol=1e-3)
    assert (jc.metrics.match(white.filters, directions).cosine > 0.9999).all()
    assert_close(jc.whitening(X, 3).filters, white.filters[:3], 1e-5)


@pytest.mark.parametrize("rows", [X, REFERENCED], ids=["full", "referenced"])
def test_zca_is_the_inverse_square_root(rows):
    variances, directions = spectrum(rows)
    kept = variances > 1e-10 * variances[0]
    expected = directions[kept].T / np.sqrt(variances[kept]) @ directions[kept]
    white = jc.whitening(rows, kind="zca")
    assert_close(white.filters, expected)
    assert_close(white.reconstruct(rows), rows, 1e-5)


RANKS = {
    "volts": (REFERENCED * np.float32(1e-6), 11),
    "widened": (REFERENCED.astype(float), 11),
    "half precision": (REFERENCED.astype(np.float16) @ np.eye(12, dtype=np.float16), None),
    "far from zero": (REFERENCED + np.float32(1e3), 11),
    "mixed units": (X * UNITS, 12),
    "mixed units, referenced": (REFERENCED * UNITS, 11),
    "copied and constant": (np.column_stack([X[:, :10], X[:, 0], 0.1 + 0 * X[:, 0]]), 10),
    "nearly copied": (np.column_stack([X[:, :11], X[:, 0] + 3e-3 * X[:, 11]]), 12),
    "few rows": (X[:6], 5),
}


@pytest.mark.parametrize("name", RANKS)
def test_finds_the_rank(name):
    rows, rank = RANKS[name]
    white = jc.whitening(rows)
    assert white.rank == len(white.filters) == (rank or 11)
    assert_white(white.encode(rows), 1e-2)
    size = np.abs(rows.astype(float)).max(axis=0)
    assert_close(np.asarray(white.reconstruct(rows)) / size, rows / size, 2e-3)


def test_float64_keeps_what_float32_cannot(x64):
    rows = np.column_stack([X[:, :11], X[:, 0] + 1e-8 * X[:, 11].astype(float)])
    assert_white(jc.whitening(rows, 12).encode(rows), 1e-5)
    assert jc.whitening(REFERENCED.astype(float)).rank == 11


def test_a_null_direction_is_ignored():
    white = jc.whitening(REFERENCED)
    assert_close(white.encode(REFERENCED + 1), white.encode(REFERENCED), 1e-4)
    traced = jax.jit(jc.whitening)(REFERENCED)
    assert_close(traced.filters[:11], white.filters)
    assert not traced.filters[11].any()
    with pytest.raises(ValueError, match="rank 11"):
        jc.whitening(REFERENCED, 12)


@pytest.mark.parametrize("late", [0.0, 1e-7, 1e3])
def test_a_long_recording_whose_channel_changes_midway(late):
    rows = np.random.default_rng(1).standard_normal((2**21 + 5, 8), np.float32)
    changing = rows[200_000:210_000, 0] * np.float32(late or 1)
    rows[:, 0] *= late == 1e3
    rows[200_000:210_000, 0] = changing
    assert_white(jc.whitening(rows, 8).encode(rows))


def decaying(n, d):
    rng = np.random.default_rng(2)
    axes = np.linalg.qr(rng.normal(size=(d, d)))[0]
    return (rng.normal(size=(n, d)) / np.arange(1, d + 1) @ axes + 1).astype(np.float32)


@pytest.mark.parametrize("shape", [(300, 20), (15, 200), (700, 600)], ids=str)
def test_pca_matches_the_svd(shape):
    rows = decaying(*shape)
    fit, (variances, directions) = jc.fit(jc.PCA(5), rows), spectrum(rows)
    np.testing.assert_allclose(fit.model.explained_variance, variances[:5], rtol=1e-4)
    assert_close(fit.model.explained_variance_ratio, variances[:5] / variances.sum())
    assert_close(np.abs(fit.model.components @ np.float32(directions[:5].T)), np.eye(5), 2e-3)
    assert_close(fit.model.loss(rows), variances[5:].sum() / 2)


def test_pca_resolves_small_components():
    rows = X * np.float32([1, 1e-4] * 6)
    model = jc.fit(jc.PCA(), rows).model
    np.testing.assert_allclose(model.explained_variance, spectrum(rows)[0], rtol=1e-2)


def low_rank(noise, seen):
    rng = np.random.default_rng(3)
    clean = rng.normal(size=(400, 3)) * [3, 2, 1] @ rng.normal(size=(3, 20)) + rng.normal(size=20)
    mask = rng.random(clean.shape) < seen
    return clean, np.where(mask, clean + noise * rng.normal(size=clean.shape), np.nan), mask


@pytest.mark.parametrize(("noise", "error"), [(0, 0.02), (0.3, 0.3)])
def test_pca_completes_a_matrix(noise, error):
    clean, rows, mask = low_rank(noise, 0.5)
    model = jc.fit(jc.PCA(3), rows, mask=mask).model
    missed = (model.reconstruct(rows, mask=mask) - clean)[~mask]
    assert np.sqrt(np.mean(missed**2)) < error
    assert abs(np.sqrt(model.noise_variance) - noise) < 0.02


def test_rounding_does_not_keep_a_masked_fit_going():
    _, rows, mask = low_rank(0, 0.2)
    assert jc.fit(jc.PCA(3), rows, mask=mask).converged
    assert jc.fit(jc.PCA(3), rows * np.resize([1, 1e-6, 1, 1e3], 20), mask=mask).converged


def test_a_masked_code_is_the_gaussian_expectation():
    _, rows, mask = low_rank(1, 0.3)
    mask[0] = False
    model = jc.fit(jc.PCA(3), rows, mask=mask).model
    C, noise = np.asarray(model.components, float), float(model.noise_variance)
    covariance = C.T * (np.asarray(model.explained_variance) - noise) @ C + noise * np.eye(20)
    codes = model.encode(rows, mask=mask)
    for row, seen, code in zip(rows[:20] - np.asarray(model.mean), mask, codes, strict=False):
        whole = covariance[:, seen] @ np.linalg.solve(covariance[seen][:, seen], row[seen])
        np.testing.assert_allclose(code, C @ whole, atol=2e-3)


def test_a_full_mask_changes_nothing():
    rows = decaying(400, 20)
    plain = jc.fit(jc.PCA(3), rows).model
    masked = jc.fit(jc.PCA(3), rows, mask=np.ones(rows.shape, bool), tol=1e-9).model
    assert_close(masked.components, plain.components, 5e-3)
    assert_close(masked.explained_variance, plain.explained_variance)


def test_pca_classifies():
    labels = np.arange(len(X)) % 2
    rows = np.where(labels[:, None], X, 0.1 * X[:, ::-1] + 9)
    fit = jc.fit(jc.ReconstructionClassifier(jc.PCA(2)), rows, labels=labels, key=KEY)
    assert_close(fit.model.of_class(1).components, jc.fit(jc.PCA(2), X[1::2]).model.components)
    assert np.mean(fit.model.predict(rows) == labels) > 0.95
