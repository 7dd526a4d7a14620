"""The ICA methods, against planted sources, scikit-learn, and their optimality conditions."""

import jax
import numpy as np
import optax
import pytest
from cases import KEY, assert_close, variants
from sklearn.decomposition import FastICA

import jaxcode as jc


def planted(seed=0, n=4000, k=6, flat=True):
    rng = np.random.default_rng(seed)
    uniform = flat & (np.arange(k) % 2 == 0)
    sources = np.where(uniform, rng.uniform(-1, 1, (n, k)), rng.laplace(size=(n, k)))
    mixing = rng.normal(size=(k, k))
    return (sources @ mixing + 5).astype(np.float32), sources, mixing


X, SOURCES, MIXING = planted()


@pytest.fixture(scope="module")
def model():
    return jc.fit(jc.ICA(), X, key=KEY).model


@pytest.mark.parametrize(
    ("solver", "contrast"),
    [("picard", "logcosh"), ("fastica", "exp"), ("picard", "cube")]
    + variants(("fastica", "logcosh"), ("fastica", "cube"), ("picard", "exp")),
)
def test_reaches_the_fixed_point_of_scikit_learn(solver, contrast):
    ours = jc.fit(jc.ICA(solver=solver, contrast=contrast), X, key=KEY).model
    theirs = FastICA(fun=contrast, tol=1e-12, random_state=0).fit(X.astype(float))
    assert jc.metrics.amari(ours, theirs.mixing_.T) < 1e-3
    assert jc.metrics.source_snr(ours.encode(X), SOURCES) > 20
    assert sorted(ours.objective.signs.tolist()) == [-1, -1, -1, 1, 1, 1]


def test_the_free_solution_zeroes_the_likelihoods_gradient():
    model = jc.fit(jc.ICA(orthogonal=False), X, key=KEY).model
    y = np.asarray(model.encode(X), float) * np.asarray(model.objective.scales)
    score = y + np.asarray(model.objective.signs) * np.tanh(y)
    assert_close(score.T @ y / len(y), np.eye(6), 1e-4)
    assert_close(model.reconstruct(X), X, 1e-5)
    assert jc.metrics.amari(model, MIXING) < 0.05


def test_components_are_ordered_by_the_variance_they_explain(model):
    parts = [np.var(X - model.remove(X, [i]), axis=0).sum() for i in range(6)]
    assert_close(model.explained_variance, parts)
    assert parts == sorted(parts, reverse=True)
    assert_close(model.explained_variance_ratio.sum(), 1.0)


def test_removing_components(model):
    np.testing.assert_array_equal(model.remove(X, []), X)
    reduced = jc.fit(jc.ICA(3), X, key=KEY).model
    np.testing.assert_array_equal(reduced.remove(X, []), X)
    found = jc.metrics.match(model, MIXING).index[0]
    assert_close(model.remove(X, found), X - np.outer(SOURCES[:, 0], MIXING[0]), 0.03)
    expected = model.remove(X, [1, 5])
    for same in ({5, 1}, [1, -1, 1], np.arange(6) % 4 == 1):
        assert_close(model.remove(X, same), expected, 0)
    assert_close(jax.jit(model.remove)(X, np.array([1, 5])), expected, 1e-5)
    assert_close(model.remove(X[0], [1, 5]), expected[0], 1e-5)
    for bad in ([6], [0.5], [True, False]):
        with pytest.raises(ValueError, match="from 0 to 5"):
            model.remove(X, bad)


def test_channels_in_other_units_give_the_same_sources(model):
    rows = X * np.float32([1, 1e-6] * 3)
    codes = jc.fit(jc.ICA(), rows, key=KEY).model.encode(rows)
    assert jc.metrics.source_snr(codes, model.encode(X)) > 60


def test_a_start_at_the_answer_stays_there(model):
    fit = jc.fit(jc.ICA(), X, key=KEY, init=model)
    assert fit.n_steps <= 3
    assert_close(fit.model.components, model.components)


def test_a_trace_needs_the_size_and_reports_too_low_a_rank():
    with pytest.raises(ValueError, match="give n_components"):
        jax.jit(lambda X: jc.fit(jc.ICA(), X, key=KEY))(X)
    fit = jax.jit(lambda X: jc.fit(jc.ICA(6), X, key=KEY))
    assert fit(X).converged
    assert not fit(X - X.mean(axis=1, keepdims=True)).converged


@pytest.mark.parametrize("options", [{}, *variants({"orthogonal": False}, {"solver": "fastica"})])
def test_gaussian_sources_still_converge(options):
    for seed in range(8):
        noise = np.random.default_rng(seed).normal(size=(200, 10))
        assert jc.fit(jc.ICA(**options), noise, key=KEY).converged


def test_a_long_recording_is_stationary_on_all_its_rows():
    rows = planted(1, 300_000, 4)[0]
    y = np.asarray(jc.fit(jc.ICA(), rows, key=KEY).model.encode(rows), float)
    coupling = np.tanh(y).T @ y / len(y)
    coupling *= np.sign(np.mean(y**4, axis=0) - 3)[:, None]
    assert np.abs(coupling - coupling.T).max() < 4e-5


def test_average_referenced_eeg_in_volts(real_data):
    volts = real_data("eeg").X * np.float32(1e-6)
    volts -= volts.mean(axis=1, keepdims=True)
    model = jc.fit(jc.ICA(), volts, key=KEY).model
    assert model.components.shape == (31, 32)
    assert_close(model.reconstruct(volts), volts, 1e-5)
    with pytest.raises(ValueError, match="rank 31"):
        jc.fit(jc.ICA(32), volts, key=KEY)


def test_three_sounds(real_data):
    sounds = real_data("cocktail").X
    for seed in range(3):
        mixed = sounds @ np.random.default_rng(seed).normal(size=(3, 3))
        found = jc.fit(jc.ICA(), mixed, key=jax.random.key(seed)).model.encode(mixed)
        assert jc.metrics.source_snr(found, sounds, average=False).min() > 40


def test_the_losses_are_the_papers_formulas():
    rng = np.random.default_rng(0)
    rows, W = rng.normal(size=(9, 3)), rng.normal(size=(4, 3))
    y = rows @ W.T
    sparsity = np.sqrt(y**2 + 0.1).sum(axis=1).mean()
    assert_close(jc.losses.orthonormal_ica(rows, W, smoothing=0.1), sparsity)
    error = np.sum((y @ W - rows) ** 2) / 18
    assert_close(jc.losses.rica(rows, W, 0.3, smoothing=0.1), 0.3 * sparsity + error)
    pooled = np.hypot(y[:, ::2], y[:, 1::2]).sum(axis=1).mean()
    assert_close(jc.losses.orthonormal_ica(rows, W, smoothing=0, group_size=2), pooled)


PEAKED, _, PEAKED_MIXING = planted(2, flat=False)


@pytest.mark.parametrize("method", [jc.OrthonormalICA, *variants(jc.RICA)])
@pytest.mark.parametrize(
    ("optimizer", "batch_size"),
    [(None, None), (optax.lbfgs(), None), *variants((optax.sgd(0.5), None), (None, 256))],
    ids=["default", "lbfgs", "sgd", "batches"],
)
def test_sparse_filters_unmix_data_of_deficient_rank(method, optimizer, batch_size):
    rows = np.column_stack([PEAKED, PEAKED.sum(axis=1)])
    mixing = np.column_stack([PEAKED_MIXING, PEAKED_MIXING.sum(axis=1)])
    model = jc.fit(method(6, optimizer=optimizer), rows, key=KEY, batch_size=batch_size).model
    assert jc.metrics.amari(model, mixing) < 0.04
    assert_close(np.var(model.encode(rows), axis=0), np.ones(6))
    assert_close(model.reconstruct(rows), rows, 1e-4)


def test_groups_find_independent_subspaces():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(4000, 6)) * np.repeat(rng.exponential(size=(4000, 3)), 2, axis=1)
    rows = sources @ MIXING
    model = jc.fit(jc.OrthonormalICA(6, group_size=2), rows, key=KEY).model
    shared = np.corrcoef(model.encode(rows).T, sources.T)[:6, 6:] ** 2
    assert (shared.reshape(3, 2, 3, 2).sum(axis=(1, 3)).max(axis=1) > 1.98).all()


def test_overcomplete_rica_has_distinct_filters_and_reconstructs():
    model = jc.fit(jc.RICA(9), PEAKED, key=KEY).model
    assert np.abs(np.corrcoef(model.encode(PEAKED).T) - np.eye(9)).max() < 0.99
    assert_close(model.reconstruct(PEAKED), PEAKED, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.ICA(solver="jade"), "solver must be"),
        (lambda: jc.ICA(solver="fastica", orthogonal=False), "needs solver='picard'"),
        (lambda: jc.RICA(6, group_size=4), "group_size must divide"),
        (lambda: jc.OrthonormalICA(6, n_dimensions=3), "n_dimensions must be"),
        (lambda: jc.fit(jc.OrthonormalICA(7), X, key=KEY), "rank 6"),
        (lambda: jc.fit(jc.ICA(), X, key=KEY, batch_size=10), "leave out batch_size"),
        (lambda: jc.whitening(X, kind="cholesky"), "kind must be"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(ValueError, match=message):
        call()
