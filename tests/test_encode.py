"""Codes against independent answers: peers, closed forms and optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from scipy.optimize import lsq_linear, minimize, nnls
from sklearn.linear_model import lars_path, orthogonal_mp

import jaxcode as jc
from jaxcode.penalties import (
    L1,
    ElasticNet,
    GroupL1,
    Log,
    NonNegative,
    OneHot,
    Penalty,
    Simplex,
    SmoothPenalty,
    SumToOne,
    TopK,
    Welsch,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 16)).astype(np.float32)
MASK = RNG.random(X.shape) < 0.7
PLAIN = RNG.normal(size=(12, 16)).astype(np.float32) / 4
DICTIONARIES = {
    "plain": PLAIN,
    "unequal lengths": PLAIN * np.logspace(-1, 1, 12, dtype=np.float32)[:, None],
    "duplicate and zero atoms": np.concatenate([PLAIN[:6], PLAIN[:4], 0 * PLAIN[:2]]),
    "coherent": PLAIN + 2,
    "ill-conditioned": (PLAIN[:, :12] * np.logspace(0, -2.5, 12, dtype=np.float32)) @ PLAIN,
}


def lasso(x, D, weight, positive=False):
    D = np.unique(D, axis=0)
    z = lars_path(D.T, x, alpha_min=weight / len(x), method="lasso", positive=positive)[2][:, -1]
    return np.sum((x - z @ D) ** 2) / 2 + weight * np.abs(z).sum()


def elastic_net(x, D):
    ridge = np.sqrt(0.5) * np.eye(len(D))
    return lasso(np.append(x, np.zeros(len(D))), np.hstack([D, ridge]), 0.2)


def least_squares(x, D):
    return np.sum((x - D.T @ np.linalg.lstsq(D.T, x, rcond=1e-7)[0]) ** 2) / 2


def convex_hull(x, D):
    # The nearest point of a hull, as nonnegative least squares on its cone.
    u = nnls(np.vstack([(D - x).T, np.ones(len(D))]), np.append(0 * x, 1))[0]
    return np.sum((x - u / u.sum() @ D) ** 2) / 2


def group_lasso(x, D):
    # The variational form ‖z‖ = min (a² + ‖z‖² / a²) / 2 makes the problem smooth.
    def cost(a):
        scaled = np.repeat(a, 3)[:, None] * D
        dual = np.linalg.solve(scaled.T @ scaled / 0.4 + np.eye(len(x)), x)
        pulls = ((D @ dual) ** 2).reshape(-1, 3).sum(axis=1)
        return x @ dual / 2 + 0.2 * a @ a, a * (0.4 - pulls / 0.4)

    return minimize(cost, np.ones(4), jac=True, tol=1e-10).fun


CONVEX = {
    "l1": (L1(0.3), lambda x, D: lasso(x, D, 0.3)),
    "l1 small": (L1(0.01), lambda x, D: lasso(x, D, 0.01)),
    "l1 zero": (L1(0), least_squares),
    "l1 nonnegative": (L1(0.1, nonnegative=True), lambda x, D: lasso(x, D, 0.1, True)),
    "elastic": (ElasticNet(0.2, 0.5), elastic_net),
    "group": (GroupL1(0.4, 3), group_lasso),
    "nonnegative": (NonNegative(), lambda x, D: nnls(D.T, x)[1] ** 2 / 2),
    "simplex": (Simplex(), convex_hull),
    "affine": (SumToOne(), lambda x, D: least_squares(x - D[0], D[1:] - D[0])),
}


def objectives(X, Z, D, penalty, mask=True):
    residual = np.where(mask, X - np.asarray(Z, float) @ D, 0)
    return np.sum(residual**2, axis=1) / 2 + np.asarray(
        jax.jit(jax.vmap(type(penalty).value, (None, 0)))(penalty, Z)
    )


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", CONVEX)
def test_convex_codes_are_within_tolerance_of_the_optimum(name, masked):
    penalty, optimum = CONVEX[name]
    mask = MASK[:20] if masked else np.ones(X.shape, bool)
    rows = np.where(mask, X[: len(mask)], np.nan)
    for D in DICTIONARIES.values():
        solution = jc.solve(rows, D, penalty, mask=mask if masked else None)
        assert solution.converged.all()
        found = objectives(rows, solution.codes, D, penalty, mask)
        for i in range(0, len(rows), len(rows) // 10):
            x, seen = rows[i, mask[i]].astype(float), D[:, mask[i]].astype(float)
            rounding = (1e-6 * (np.linalg.norm(x) + np.abs(solution.codes[i]).sum())) ** 2
            assert found[i] <= optimum(x, seen) * (1 + 1e-4) + 100 * rounding


@pytest.mark.parametrize(("k", "d", "n"), [(96, 96, 700), (200, 64, 700), (128, 80, 50)])
def test_large_lasso_problems_meet_the_optimality_conditions(k, d, n):
    rng = np.random.default_rng(k)
    X, D = np.float32(rng.normal(size=(n, d))), np.float32(rng.normal(size=(k, d)) / d**0.5)
    Z = np.asarray(jc.encode(X, D, L1(1)), float)
    pull = (X - Z @ D) @ D.T
    assert np.abs(pull).max() < 1.002
    np.testing.assert_allclose(pull[Z != 0], np.sign(Z[Z != 0]), atol=5e-3)
    assert not Z[np.abs(pull) < 0.99].any()
    assert_close(jc.encode(X[7], D, L1(1)), Z[7], 2e-3)


@pytest.mark.parametrize("penalty", [NonNegative(), Simplex(), TopK(3)], ids=type)
def test_many_rows_in_many_dimensions_agree_with_a_few(penalty):
    rng = np.random.default_rng(0)
    X, D = np.float32(rng.random((1031, 40))), np.float32(rng.random((8, 40)))
    Z = jc.encode(X, D, penalty)
    assert_close(Z[::50], jc.encode(X[::50], D, penalty), 5e-3)
    assert_close(Z[-21:], jc.encode(X[-21:], D, penalty), 5e-3)


def test_the_reported_gap_bounds_the_true_one_at_any_stage():
    best = np.array([lasso(x, PLAIN.astype(float), 0.3) for x in X.astype(float)])
    for steps in (1, 3, 9):
        solution = jc.solve(X, PLAIN, L1(0.3), max_steps=steps, tol=1e-6)
        found = objectives(X, solution.codes, PLAIN, L1(0.3))
        assert np.all((found - best) / found <= np.asarray(solution.error) + 1e-6)
        assert solution.n_steps.max() == steps
    with pytest.warns(jc.ConvergenceWarning, match="of 300 codes did not converge"):
        jc.encode(X, PLAIN, L1(0.3), max_steps=1)


def test_orthonormal_atoms_give_the_soft_threshold():
    D = np.linalg.qr(PLAIN.T)[0].T
    projected = X @ D.T
    expected = np.sign(projected) * np.maximum(np.abs(projected) - 0.5, 0)
    assert_close(jc.encode(X, D, L1(0.5)), expected, 1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_codes_do_not_depend_on_units(scale):
    expected = jc.encode(X, PLAIN, L1(0.3))
    assert_close(jc.encode(X * scale, PLAIN, L1(0.3 * scale)) / scale, expected)
    assert_close(jc.encode(X, PLAIN * scale, L1(0.3 * scale)) * scale, expected)


@pytest.mark.parametrize("penalty", [Simplex(), SumToOne(), OneHot()])
def test_codes_that_sum_to_one_survive_a_far_origin(penalty):
    rows, D = np.round(X * 64) / 64, np.round(PLAIN * 64) / 64
    assert_close(jc.encode(rows + 1e4, D + 1e4, penalty), jc.encode(rows, D, penalty), 5e-3)


def test_rows_that_the_first_solver_never_reached_are_solved():
    # All rows are equally easy, so the last few enter the pool just as it closes.
    rows = np.tile(PLAIN[:1], (270, 1))
    assert_close(jc.encode(rows, PLAIN, Simplex()), np.tile(np.eye(12)[:1], (270, 1)))


def test_an_exact_fit_converges():
    Z = np.float32(np.abs(X[:, :12]) * MASK[:, :12])
    assert_close(jc.encode(Z @ PLAIN, PLAIN, NonNegative()), Z, 1e-4)
    assert not jc.encode(0 * X, PLAIN, L1(0.3)).any()
    assert not jc.encode(X, 0 * PLAIN, L1(0.3)).any()
    assert not jc.encode(X[:20], PLAIN, L1(0.3), mask=MASK[:20] & False).any()


@pytest.mark.parametrize(
    ("penalty", "slope"),
    [
        (Log(0.3, 0.5), lambda z: 0.3 * 2 * z / (0.25 + z**2)),
        (Welsch(0.3, 0.5), lambda z: 0.3 * 2 * z / 0.25 * np.exp(-(z**2) / 0.25)),
    ],
)
def test_smooth_penalties_reach_a_stationary_point(penalty, slope):
    for mask in (None, MASK):
        Z = np.asarray(jc.encode(X, PLAIN, penalty, mask=mask))
        pull = np.where(True if mask is None else mask, X - Z @ PLAIN, 0) @ PLAIN.T
        np.testing.assert_allclose(pull, slope(Z), atol=5e-3)


@pytest.mark.parametrize("name", ["plain", "unequal lengths"])
def test_pursuit_matches_scikit_learn(name):
    D = DICTIONARIES[name]

    def reference(x, D):
        lengths = np.linalg.norm(D, axis=1)
        return orthogonal_mp(D.T / lengths, x, n_nonzero_coefs=4) / lengths

    assert_close(jc.encode(X, D, TopK(4)), [reference(x, D) for x in X], 1e-4)
    expected = [reference(x[m], D[:, m]) for x, m in zip(X, MASK, strict=True)]
    assert_close(jc.encode(np.where(MASK, X, np.nan), D, TopK(4), mask=MASK), expected, 1e-4)


def test_pursuit_stops_at_an_exact_fit():
    D = DICTIONARIES["duplicate and zero atoms"]
    Z = jc.encode(np.stack([3 * D[1], 0 * D[0], X[0]]), D, TopK(10))
    assert np.count_nonzero(Z, axis=1).tolist() == [1, 0, 6]
    assert_close(np.asarray(Z[0]) @ D, 3 * D[1], 1e-5)


def test_one_hot_picks_the_nearest_atom():
    D = DICTIONARIES["unequal lengths"]
    for mask in (None, MASK):
        squares = (X[:, None] - D) ** 2 * (1 if mask is None else mask[:, None])
        expected = np.eye(12)[squares.sum(axis=2).argmin(axis=1)]
        np.testing.assert_array_equal(jc.encode(X, D, OneHot(), mask=mask), expected)


class Bounded(Penalty):
    limit: float

    def value(self, z):
        return jnp.where(jnp.abs(z).max() <= 1.001 * self.limit, 0.0, jnp.inf)

    def prox(self, z, step):
        return jnp.clip(z, -self.limit, self.limit)


class Ridge(SmoothPenalty):
    weight: float

    def value(self, z):
        return self.weight * jnp.sum(z**2) / 2


def test_a_users_own_penalties():
    expected = [lsq_linear(PLAIN.T, x, (-0.5, 0.5), method="bvls").x for x in X[:20]]
    assert_close(jc.encode(X[:20], PLAIN, Bounded(0.5), tol=1e-6), expected)
    expected = np.linalg.solve(PLAIN @ PLAIN.T + 0.7 * np.eye(12), PLAIN @ X[:20].T).T
    assert_close(jc.encode(X[:20], PLAIN, Ridge(0.7)), expected)


def test_vmap_over_weights_and_dictionaries():
    weights, atoms = np.float32([0.1, 0.5]), np.stack([PLAIN, PLAIN[::-1]])
    codes = jax.vmap(lambda w, D: jc.encode(X, D, L1(w)))(weights, atoms)
    for i in range(2):
        assert_close(codes[i], jc.encode(X, atoms[i], L1(weights[i])))


@pytest.mark.parametrize("make", [L1, lambda w: Log(w, 1), lambda _: TopK(2), lambda _: OneHot()])
def test_under_a_trace_bad_values_do_not_converge(make):
    solve = jax.jit(lambda X, D, weight: jc.solve(X, D, make(weight)).converged)
    rows = X[:5].copy()
    rows[1, 3], rows[3, 0] = np.nan, np.inf
    assert solve(rows, PLAIN, 0.1).tolist() == [True, False, True, False, True]
    assert not solve(X[:5], PLAIN * np.nan, 0.1).any()
    if jax.tree.leaves(make(1.0)):
        assert not solve(X[:5], PLAIN, -0.1).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L1(-1), "weight must be finite and at least zero"),
        (lambda: L1(np.nan), "weight must be finite"),
        (lambda: L1([1, 2]), "weight must be one real number"),
        (lambda: Log(1, 0), "scale must be finite and above zero"),
        (lambda: TopK(0), "n must be a whole number"),
        (lambda: jc.encode(X, PLAIN, TopK(13)), "at most the number of atoms"),
        (lambda: jc.encode(X, PLAIN, GroupL1(1, 5)), "must divide"),
        (lambda: jc.encode(X, PLAIN, 0.1), "penalty must be a Penalty"),
        (lambda: jc.encode(X, PLAIN.T, L1(1)), "must have 12 features"),
        (lambda: jc.encode(X, PLAIN * np.nan, L1(1)), r"D\[0, 0\] is nan"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
