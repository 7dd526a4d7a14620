"""`select` and `stability`, on planted problems."""

import jax
import numpy as np
import pytest
from cases import KEY, assert_close, variants
from scipy import sparse

import jaxcode as jc


def parts(seed, k, n=200, d=30):
    rng = np.random.default_rng(seed)
    atoms = rng.gamma(0.7, size=(k, d))
    X = rng.gamma(0.7, size=(n, k)) @ atoms
    return np.maximum(X + 0.15 * X.std() * rng.normal(size=X.shape), 0).astype("f4"), atoms


def sources(seed, k, n=2000, d=8):
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(k, d))
    return (rng.laplace(size=(n, k)) @ mixing + 0.3 * rng.normal(size=(n, d))).astype("f4"), mixing


def hull(seed, k, n=200, d=20, spread=0.4):
    rng = np.random.default_rng(seed)
    corners = rng.normal(size=(k, d))
    X = rng.dirichlet([spread] * k, n) @ corners
    return (X + 0.1 * rng.normal(size=X.shape)).astype("f4"), corners


PLANTED = {
    "nmf": (jc.NMF, parts),
    "pca": (jc.PCA, lambda seed, k: sources(seed, k, 200, 20)),
    "kl": (lambda k: jc.NMF(k, "kl"), parts),
    "convex": (jc.Convex, hull),
    "vq": (jc.VQ, lambda seed, k: hull(seed, k, spread=1e-3)),
}


@pytest.mark.parametrize("name", ["nmf", "pca", *variants("kl", "convex", "vq")])
def test_select_finds_the_planted_size_with_one_loop_for_all_sizes(name, compilations):
    make, planted = PLANTED[name]
    for seed in range(3):
        X = planted(seed, 4)[0]
        result = jc.select(make, X, sizes=range(7, 1, -1), key=KEY)
        assert result.best == len(result.fit.model.components) == 4
        assert result.fit.converged
        lowest = result.scores.argmin()
        within = result.scores <= result.scores[lowest] + result.standard_errors[lowest]
        assert result.sizes[within].min() == result.best
    assert compilations.count("jit(advance)") <= 2  # the other is the chosen fit's


def test_a_huge_error_of_an_oversized_model_leaves_the_choice_unchanged(monkeypatch):
    errors = iter(np.repeat([0.5, 0.2, 0.07, 1e6], 2))
    monkeypatch.setattr("jaxcode.selection.scores._held_out_loss", lambda *_: next(errors))
    monkeypatch.setattr("jaxcode.core.streams.n_cores", lambda _: 1)  # keeps the fits in order
    assert jc.select(jc.NMF, parts(0, 4)[0], sizes=[2, 3, 4, 7], folds=2, key=KEY).best == 4


@pytest.mark.parametrize("name", variants("nmf", "pca", slow=1))
def test_idle_components_change_no_score(name):
    make, planted = PLANTED[name]
    X = planted(0, 4)[0]
    together = jc.select(make, X, sizes=[3, 7], key=KEY)
    assert_close(together.scores[:1], jc.select(make, X, sizes=[3], key=KEY).scores, 1e-2)


def test_held_out_errors_are_those_of_the_noise_and_ignore_hidden_entries():
    X = sources(0, 3, 200, 20)[0].astype(float) + 1e8
    mask = np.random.default_rng(0).random(X.shape) < 0.9
    result = jc.select(jc.PCA, np.where(mask, X, np.nan), sizes=range(2, 8), mask=mask, key=KEY)
    assert result.best == 3
    assert 1 < result.scores[1] / (0.3**2 / 2) < 1.5
    ax = jc.plot.selection(result)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.scores)


@pytest.mark.slow
def test_select_scores_bayesian_methods_by_their_cost(compilations):
    rng = np.random.default_rng(0)
    X = np.tanh(rng.normal(size=(400, 2)) @ rng.normal(size=(2, 10))) @ rng.normal(size=(10, 8))
    X = (X / X.std() + 0.1 * rng.normal(size=X.shape)).astype("f4")
    result = jc.select(lambda k: jc.NonlinearFA(k, 16), X, sizes=range(1, 5), key=KEY)
    assert (result.best, result.criterion) == (2, "ensemble cost")
    assert result.scores[1] == pytest.approx(float(result.fit.model.loss(X)), abs=0.1)
    assert compilations.count("jit(advance)") == 2


STABLE = {
    "nmf": (jc.NMF(6), parts),
    "ica": (jc.ICA(6), sources),
    "vq": (jc.VQ(6), PLANTED["vq"][1]),
}


@pytest.mark.parametrize("name", ["nmf", *variants("ica", "vq")])
def test_planted_components_are_stable_and_surplus_ones_are_not(name):
    method, planted = STABLE[name]
    for seed in range(3):
        X, truth = planted(seed, 4)
        result = jc.stability(method, X, restarts=20, key=KEY)
        match = jc.metrics.match(result.model, truth)
        assert match.cosine.min() > 0.9
        assert result.scores[match.index].min() > 0.8
        assert np.delete(result.scores, match.index).max() < 0.6
        best = result.scores.argmax()
        centre = np.median(result.matches[:, best], axis=0)
        assert_close(centre, result.model.components[best], 0.3)
    again = jc.stability(method, X, restarts=20, key=KEY)
    np.testing.assert_array_equal(again.scores, result.scores)


@pytest.mark.slow
def test_stability_without_resampling_and_on_sparse_rows():
    X = sources(0, 4)[0]
    assert jc.stability(jc.PCA(6), X, restarts=3, resample=False, key=KEY).scores.min() > 0.999
    X = parts(0, 4)[0]
    assert jc.stability(jc.NMF(4), sparse.csr_array(X), restarts=4, key=KEY).scores.min() > 0.9


def test_refusals():
    X = parts(0, 3)[0]

    def select(make=jc.NMF, X=X, **options):
        return jc.select(make, X, **{"sizes": [2, 3], "key": KEY} | options)

    for call, message in [
        (lambda: select(jc.NMF(3)), "turn a size into a method"),
        (lambda: select(jc.ICA), "select with PCA"),
        (lambda: select(sizes=[]), "sizes is empty"),
        (lambda: select(sizes=4), "sizes must list"),
        (lambda: select(sizes=[0, 1]), "sizes must be a whole number"),
        (lambda: select(jc.PCA, sizes=[2, 31]), "too low a rank"),
        (lambda: select(X=-X), "nonnegative"),
        (lambda: select(X=sparse.csr_array(X)), "toarray"),
        (lambda: select(init=X[:2]), "takes no init"),
        (lambda: jax.jit(lambda X: select(X=X))(X), "eager only"),
        (lambda: jc.stability(jc.NMF, X, key=KEY), "one set of components"),
        (lambda: jc.stability(jc.NMF(2), X, restarts=1, key=KEY), "restarts must be"),
        (lambda: jax.jit(lambda key: jc.stability(jc.NMF(2), X, key=key))(KEY), "eager only"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
