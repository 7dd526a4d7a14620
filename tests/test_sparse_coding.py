"""What sparse coding learns."""

import jax
import numpy as np
import optax
import pytest
from cases import KEY, assert_close, variants
from sklearn.decomposition import DictionaryLearning

import jaxcode as jc
from jaxcode import penalties as p


def planted(n, seed=0):
    return jc.datasets.planted_dictionary(n, 20, 50, 3, snr_db=20, key=jax.random.key(seed))


@pytest.mark.parametrize("n", [3000, *variants(1000)])
def test_recovers_planted_atoms(n):
    for seed in range(20, 23):
        X, atoms, _ = planted(n, seed)
        model = jc.fit(jc.SparseCoding(50), X, key=KEY).model
        assert np.mean(jc.metrics.match(model.components, atoms).cosine > 0.99) >= 0.95
        assert_close(np.linalg.norm(model.components, axis=1), np.ones(50), 1e-5)


def test_recovers_planted_atoms_from_incomplete_rows():
    X, atoms, _ = planted(6000)
    mask = np.random.default_rng(0).random(X.shape) < 0.75
    model = jc.fit(jc.SparseCoding(50), np.where(mask, X, np.nan), mask=mask, key=KEY).model
    assert np.mean(jc.metrics.match(model.components, atoms).cosine > 0.98) >= 0.9


def test_a_full_batch_fit_is_stationary_and_as_good_as_scikit_learns():
    X = np.asarray(jc.datasets.planted_dictionary(150, 8, 10, 2, snr_db=15, key=KEY)[0])
    fit = jc.fit(jc.SparseCoding(10, p.L1(0.2)), X, key=KEY, restarts=4)
    assert fit.status == "optimal"
    D, Z = np.asarray(fit.model.components), np.asarray(fit.model.encode(X))
    pull = Z.T @ (X - Z @ D)
    sideways = pull - D * np.sum(pull * D, axis=1, keepdims=True)
    assert np.linalg.norm(sideways) < 1e-2 * np.linalg.norm(pull)
    peer = DictionaryLearning(10, alpha=0.2, max_iter=30, random_state=0).fit(X).components_
    assert fit.model.loss(X) <= 1.001 * jc.Dictionary(peer, p.L1(0.2)).loss(X)


@pytest.mark.parametrize(
    ("penalty", "optimizer"),
    [
        (p.Log(0.05, 0.1), optax.adam(0.02)),
        *variants((p.Welsch(0.1, 0.2), optax.sgd(0.5)), (p.L1(0.2), optax.lbfgs())),
    ],
)
def test_olshausen_and_fields_rule_finds_the_atoms(penalty, optimizer):
    X, atoms, _ = jc.datasets.planted_dictionary(2000, 10, 8, 2, snr_db=25, key=KEY)
    with jax.numpy_dtype_promotion("standard"):  # optax's own code needs it
        fit = jc.fit(jc.SparseCoding(8, penalty, optimizer=optimizer), X, key=KEY)
    assert fit.status == "plateau"
    assert jc.metrics.match(fit.model.components, atoms).cosine.min() > 0.97


def test_gain_adaptation_gives_every_code_the_datas_variance():
    rng = np.random.default_rng(0)
    X = np.float32(rng.laplace(size=(4000, 8)) * [2, 2.5, 3, 4, 0.1, 0.1, 0.1, 0.1])
    method = jc.SparseCoding(4, p.Log(0.3, 1), optimizer=optax.sgd(0.1), adapt_gain=True)
    Z = jc.fit(method, X, key=KEY).model.encode(X)
    np.testing.assert_allclose(np.mean(Z**2, axis=0), np.mean(X**2), rtol=0.15)


def test_ordering_respects_the_penalty():
    atoms, energy = np.float32([[1, 0], [0, -1], [-2, 1], [3, 0]]), np.float32([1, 2, 0, 5])

    def ordered(penalty):
        return jc.Dictionary(atoms, penalty).ordered(energy).components.tolist()

    assert ordered(p.L1(1)) == [[3, 0], [0, 1], [1, 0], [2, -1]]
    assert ordered(p.NonNegative()) == [[3, 0], [0, -1], [1, 0], [-2, 1]]
    assert ordered(p.GroupL1(1, 2)) == [[2, -1], [3, 0], [1, 0], [0, 1]]


@pytest.mark.slow
def test_natural_scenes_give_localised_oriented_atoms(real_data):
    scenes = jc.images.whiten(real_data("natural"))
    X = jc.images.sample_patches(scenes, 30_000, 10, key=KEY)
    gabors = jc.metrics.gabor_fit(jc.fit(jc.SparseCoding(64), X, key=KEY).model.components)
    assert np.median(gabors.r2) > 0.8
    assert np.histogram(gabors.orientation % np.pi, 4, (0, np.pi))[0].min() >= 4
