"""VQ, affine and convex coding, and archetypes."""

import jax
import numpy as np
import optax
import pytest
from cases import KEY, assert_close, variants
from scipy.optimize import linprog
from sklearn.cluster import KMeans

import jaxcode as jc

RNG = np.random.default_rng(0)
CORNERS = RNG.random((4, 6))
X = np.float32(RNG.dirichlet(np.full(4, 0.3), 300) @ CORNERS + 0.01 * RNG.normal(size=(300, 6)))
MASK = RNG.random(X.shape) < 0.8


@pytest.mark.parametrize("masked", [False, True])
def test_centres_are_the_weighted_means_of_their_clusters(masked):
    weights, mask = RNG.integers(0, 4, len(X)), MASK if masked else None
    model = jc.fit(jc.VQ(5), X, key=KEY, weights=weights, mask=mask).model
    members = np.asarray(model.encode(X, mask=mask)).T * weights
    seen = MASK if masked else np.ones(X.shape)
    assert_close(model.components, members @ (X * seen) / (members @ seen), 1e-5)


@pytest.mark.parametrize("k", [6, 70])
def test_k_means_is_as_good_as_scikit_learns(k):
    loss = jc.fit(jc.VQ(k), X, key=KEY, restarts=10).model.loss(X)
    assert loss <= 1.02 * KMeans(k, n_init=10, random_state=0).fit(X).inertia_ / 2 / len(X)


def test_k_means_fills_every_empty_cluster():
    start = np.vstack([X[:1], np.full((4, 6), 50)])
    assert jc.fit(jc.VQ(5), X, key=KEY, init=start).model.encode(X).sum(axis=0).min() > 0


def test_k_means_finds_a_tiny_far_cluster():
    rows = np.float32(RNG.normal(size=(50_000, 2)))
    rows[:3] += 1000
    centres = jc.fit(jc.VQ(2), rows, key=KEY).model.components
    assert_close(centres, [rows[3:].mean(axis=0), rows[:3].mean(axis=0)], 1e-5)


def test_k_means_far_from_the_origin_survives_a_stray_row_of_zeros():
    clusters = np.arange(300) % 3
    for seed in range(100):
        rows = np.float32(1e5 + np.eye(3)[clusters] + 0.05 * RNG.normal(size=(300, 3)))
        rows[0] = 0
        model = jc.fit(jc.VQ(4), rows, key=jax.random.key(seed)).model
        labels = np.argmax(model.encode(rows), axis=1)
        assert len(set(labels.tolist())) == 4
        assert len(set(zip(labels[1:].tolist(), clusters[1:], strict=True))) == 3


def test_k_means_stops_cleanly_with_fewer_points_than_centres():
    rows = X[np.arange(300) % 3] + np.float32(1e4)
    fit = jc.fit(jc.VQ(5), rows, key=KEY)
    assert fit.status == "optimal"
    assert fit.n_steps < 20
    assert_close(fit.model.reconstruct(rows), rows, 1e-6)


def test_affine_coding_finds_the_principal_flat():
    model = jc.fit(jc.Affine(3), X, key=KEY).model
    variances = np.linalg.eigvalsh(np.cov(X.T, bias=True))
    assert_close(model.loss(X), variances[:-2].sum() / 2, 1e-3)
    assert_close(model.components[0], X.mean(axis=0))
    assert_close(model.encode(X).sum(axis=1), np.ones(len(X)), 1e-5)


@pytest.mark.parametrize("method", [jc.Convex(4), jc.Archetypes(4)], ids=["convex", "archetypes"])
def test_hull_codes_find_the_corners_and_meet_their_constraints(method):
    for rows in (X, X + np.float32(100.1)):
        model = jc.fit(method, rows, key=KEY).model
        Z, atoms = np.asarray(model.encode(rows)), np.asarray(model.components)
        assert Z.min() == 0
        assert_close(Z.sum(axis=1), np.ones(len(X)), 1e-6)
        assert np.all((rows.min(axis=0) <= atoms) & (atoms <= rows.max(axis=0)))
        corners = CORNERS + (rows - X).mean()
        assert np.abs(atoms[:, None] - corners).max(axis=2).min(axis=0).max() < 0.15


def test_archetypes_lie_in_the_hull_of_the_rows_that_count():
    weights = np.arange(len(X)) % 2
    fit = jc.fit(jc.Archetypes(4), X, key=KEY, weights=weights, init=3 * CORNERS, tol=1e-6)
    rows, atoms = X[weights > 0].astype(float), np.asarray(fit.model.components, float)
    for atom in atoms:
        bounds = np.vstack([rows.T, -rows.T]), np.concatenate([atom, -atom]) + 1e-5
        assert linprog(0 * rows[:, 0], *bounds, np.ones((1, len(rows))), [1]).success

    # Frank and Wolfe's gap: no row pulls an archetype further than where it stands.
    Z = np.asarray(jc.encode(rows, atoms, jc.penalties.Simplex(), tol=1e-6))
    pull = Z.T @ (rows - Z @ atoms) / len(rows)
    gap = np.sum((pull @ rows.T).max(axis=1) - np.sum(pull * atoms, axis=1))
    assert gap < 0.05 * fit.model.loss(rows)


@pytest.mark.parametrize("method", [jc.Convex, *variants(jc.VQ, jc.Affine, jc.Conic)])
def test_projected_gradient_on_optax_matches_the_default(method):
    rows = 1e3 * np.abs(X)
    with jax.numpy_dtype_promotion("standard"):  # optax's own code needs it
        model = jc.fit(method(3, optimizer=optax.adam(0.03)), rows, key=KEY).model
    assert model.loss(rows) < 1.1 * jc.fit(method(3), rows, key=KEY).model.loss(rows)
    assert_close(model.project().components, model.components, 1e-6)


def test_online_bounds_widen_with_the_data():
    method = jc.Convex(2)
    state = method.init(np.float32([[0], [1]]), key=KEY)
    for _ in range(50):
        state, _ = method.step(state, np.linspace(-3, 5, 32)[:, None])
    assert_close(np.sort(method.model(state).components[:, 0]), [-3, 5], 0.1)


def test_samsons_archetypes_are_its_materials(real_data):
    scene = real_data("samson")
    pixels = scene.X / np.linalg.norm(scene.X, axis=1, keepdims=True)
    model = jc.fit(jc.Archetypes(3), pixels, key=KEY).model
    assert np.degrees(np.arccos(jc.metrics.match(model, scene.spectra).cosine)).mean() < 2
