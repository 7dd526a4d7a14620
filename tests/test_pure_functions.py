"""Projections, losses and proximal steps against closed forms and their defining properties."""

import jax
import numpy as np
import optax
import pytest
import scipy.linalg
from cases import assert_close
from jax.test_util import check_grads

import jaxcode as jc
from jaxcode import penalties as p
from jaxcode import projections

RNG = np.random.default_rng(0)
A, B = np.float32(RNG.normal(size=(2, 5, 8)))


def test_simple_projections():
    np.testing.assert_array_equal(projections.nonnegative(A), np.maximum(A, 0))
    np.testing.assert_array_equal(projections.box(A, -0.5, np.abs(B[0])), A.clip(-0.5, abs(B[0])))
    assert_close(
        projections.unit_ball([[3, 4], [0.3, 0.4], [0, 0]]), [[0.6, 0.8], [0.3, 0.4], [0, 0]]
    )
    assert_close(jax.jacobian(projections.unit_ball)(np.zeros(3)), np.eye(3))


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e8])
def test_simplex_matches_the_sorting_algorithm(scale):
    projected = projections.simplex(A * scale)
    with jax.numpy_dtype_promotion("standard"):
        shifted = A * scale - (A * scale).max(axis=1, keepdims=True)
        assert_close(projected, jax.vmap(optax.projections.projection_simplex)(shifted), 1e-6)
    np.testing.assert_allclose(projected.sum(axis=1), 1, rtol=1e-6)
    assert projected.min() >= 0


def test_orthonormal_is_the_polar_factor():
    assert_close(projections.orthonormal(A), scipy.linalg.polar(A)[0], 1e-5)
    with pytest.raises(ValueError, match="no more rows than columns"):
        projections.orthonormal(A.T)


def test_projections_have_right_gradients(x64):
    for function, at in [
        (projections.simplex, A / 3),
        (projections.orthonormal, A),
        (projections.orthonormal, np.eye(3, 4)),
    ]:
        check_grads(jax.jit(function), (at.astype(float),), order=1)


@pytest.mark.parametrize(
    "penalty",
    [
        *(p.L1(0.4), p.L1(0.4, nonnegative=True), p.ElasticNet(0.4, 2), p.GroupL1(0.9, 2)),
        *(p.TopK(3), p.NonNegative(), p.Simplex(), p.SumToOne(), p.OneHot()),
    ],
)
def test_no_allowed_point_beats_the_proximal_step(penalty):
    prox = jax.jit(jax.vmap(lambda z: penalty.prox(z, 0.7)))
    noise = RNG.normal(size=(500, 8)) * np.logspace(-2, 0.5, 500)[:, None]
    points = prox(np.float32(A[0] + np.vstack([np.zeros(8), noise])))
    costs = np.sum((points - A[:1]) ** 2, axis=1) / 2 + 0.7 * jax.vmap(penalty.value)(points)
    assert np.isfinite(costs).all()
    assert costs[0] <= costs.min() + 1e-6


def test_losses_are_weighted_means_over_observed_entries():
    mask, weights, Z, D = B > -0.5, np.arange(5), A[:, :3], B[:3]
    hidden = np.where(mask, A, np.nan)
    errors = np.sum(mask * (A - Z @ D) ** 2, axis=1) / 2
    found = jc.losses.reconstruction(hidden, Z @ D, mask=mask, weights=weights)
    assert_close(found, np.average(errors, weights=weights), 1e-6)

    def loss(D):
        return jc.losses.sparse_coding(hidden, Z, D, p.L1(2), mask=mask)

    assert_close(loss(D), np.mean(errors + 2 * np.abs(Z).sum(axis=1)), 1e-6)
    assert_close(jax.grad(loss)(D), -Z.T @ (mask * (A - Z @ D)) / 5, 1e-5)
    assert jc.losses.sparse_coding(A, Z, D, p.NonNegative()) == np.inf
