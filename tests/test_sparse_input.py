"""SciPy sparse matrices give what their dense copies give."""

import jax
import numpy as np
import pytest
from cases import KEY, assert_close, variants
from scipy import sparse

import jaxcode as jc
from jaxcode.core import sparse as packing
from jaxcode.core.linalg import matmul


def topics(n=150, d=200, k=4, seed=0):
    rng = np.random.default_rng(seed)
    words = rng.gamma(1, size=(k, d)) * (np.arange(d) % k == np.arange(k)[:, None])
    amounts = np.eye(k)[np.arange(n) % k] * (1 + np.arange(k)) + 0.02
    counts = rng.poisson(amounts @ words / 2)
    counts[5], counts[:, 7] = 0, 0
    return counts.astype(np.float32)


@pytest.mark.parametrize("seed", range(3))
def test_products_and_rows_match_the_dense_matrix(seed, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK_SEGMENTS", 16)
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=(23, 70)) * (rng.random((23, 70)) < rng.random((23, 1)) ** 3)
    dense[:, 2] = 1e3 + rng.normal(size=23)
    matrix, origin = sparse.csr_array(dense), dense[:1].astype(np.float32)
    X = jax.device_put(packing.centred(matrix, packing.pack(matrix, "f4", columns=True), origin))
    dense, right, left = dense - origin, np.float32(dense[:3].T > 0), np.float32(dense.T[:3] > 0)
    assert_close(matmul(X, jax.device_put(right)), dense @ right, 1e-5)
    assert_close(matmul(jax.device_put(left), X), left @ dense, 1e-5)
    assert_close(X.squared_lengths(), np.sum(dense**2, axis=1), 1e-5)
    assert_close(X.take(np.array([22, 0, 0, 9])), dense[[22, 0, 0, 9]], 1e-5)


METHODS = {
    "nmf": jc.NMF(4),
    "kl": jc.NMF(4, "kl"),
    "vq": jc.VQ(4),
    "pca": jc.PCA(3),
    "sparse": jc.SparseCoding(4),
    "convex": jc.Convex(4),
    "archetypes": jc.Archetypes(4),
    "beta": jc.NMF(4, 1.5),
}


@pytest.mark.parametrize("name", [*list(METHODS)[:4], *variants(*list(METHODS)[4:])])
def test_a_fit_and_its_codes_match_those_of_the_dense_matrix(name):
    dense = topics()
    X, weights = sparse.csr_array(dense), np.arange(len(dense)) % 3
    found, expected = (jc.fit(METHODS[name], x, weights=weights, key=KEY) for x in (X, dense))
    assert found.converged
    assert_close(found.model.loss(dense), expected.model.loss(dense), 2e-3)
    assert_close(found.history[-1], expected.history[-1], 2e-3)
    assert_close(found.model.encode(X), found.model.encode(dense), 1e-2)
    assert_close(found.model.loss(X), found.model.loss(dense))


def test_formats_types_and_duplicates_make_no_difference():
    dense = topics(d=40)
    expected, halves = jc.fit(jc.PCA(3), dense).model, sparse.csr_array(dense / 2)
    twice = sparse.csr_array(
        (np.repeat(halves.data, 2), np.repeat(halves.indices, 2), 2 * halves.indptr), dense.shape
    )
    parts = [sparse.csr_array(part) for part in np.split(dense, 3)]
    for X in (sparse.csc_matrix(dense), sparse.coo_array(dense.astype(int)), twice, parts):
        assert_close(jc.fit(jc.PCA(3), X).model.components, expected.components)
    assert twice.nnz == 2 * halves.nnz


def test_a_column_far_from_zero_keeps_its_digits():
    dense = topics().astype(float)
    dense[:, 0] += 1e8
    X = sparse.csr_array(dense)
    found, expected = (jc.fit(jc.PCA(3), x).model for x in (X, dense))
    assert_close(found.encode(X), expected.encode(dense))


@pytest.mark.slow
def test_gradients_match_those_of_the_dense_matrix():
    dense = topics()
    model = jc.fit(jc.NMF(4), dense, key=KEY).model
    slopes = [
        jax.jit(jax.grad(lambda model, X=X: (model.encode(X) ** 2).sum()))(model).components
        for X in (sparse.csr_array(dense), dense)
    ]
    assert_close(*slopes)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(METHODS)[:4])
def test_a_matrix_that_would_take_a_terabyte(name):
    n, rng = 500_000, np.random.default_rng(0)
    rows = np.repeat(np.arange(n), 2)
    columns = np.where(np.arange(2 * n) % 2, rng.integers(4, n, 2 * n), rows % 4)
    X = sparse.csr_array((np.where(columns < 4, 5 + columns, 0.1), (rows, columns)), (n, n))
    components = np.abs(jc.fit(METHODS[name], X, key=KEY, tol=1e-2).model.components)
    assert (components.argmax(axis=1) < 4).all()


def test_bad_sparse_input_is_refused():
    dense = topics()
    for value, method in ((np.nan, jc.VQ(4)), (-2.0, jc.NMF(4))):
        dense[6, 11] = value
        with pytest.raises(ValueError, match=rf"X\[6, 11\] is {value}"):
            jc.fit(method, sparse.coo_array(dense), key=KEY)
    X = sparse.csr_array(topics())
    with pytest.raises(ValueError, match="ICA cannot take"):
        jc.fit(jc.ICA(4), X, key=KEY)
    with pytest.raises(ValueError, match="takes no mask"):
        jc.fit(jc.NMF(4), X, mask=dense > 0, key=KEY)
    with pytest.raises(ValueError, match="X is empty"):
        jc.fit(jc.NMF(4), X[:0], key=KEY)
