"""The exact solvers for a few atoms, where these are much alike."""

import jax
import numpy as np
import pytest
from cases import assert_close, variants
from scipy.optimize import nnls
from scipy.special import kl_div

import jaxcode as jc
from jaxcode.penalties import L1, ElasticNet, NonNegative, Simplex, SumToOne


def bumps(k, n, d=80):
    """Overlapping spectra of unequal heights, and noisy mixtures that they fit closely."""
    rng = np.random.default_rng(k)
    atoms = np.exp(-((k / 2 * (np.linspace(0, 1, d)[None] - rng.random((k, 1)))) ** 2)) + 0.3
    atoms *= rng.uniform(0.5, 2, (k, 1))
    X = rng.dirichlet([0.5] * k, n) @ atoms + 0.003 * rng.normal(size=(n, d))
    return X.astype("f4"), atoms.astype("f4")


def least_squares(x, atoms, on_simplex):
    if on_simplex:  # a heavy extra feature holds the sum at one
        x, atoms = (
            np.append(x, np.float32(1e4)),
            np.pad(atoms, ((0, 0), (0, 1)), constant_values=1e4),
        )
    return nnls(atoms.T.astype(float), x.astype(float), maxiter=10_000)[0]


@pytest.mark.parametrize("penalty", [NonNegative(), Simplex()], ids=["cone", "simplex"])
@pytest.mark.parametrize(("k", "masked"), [(12, False), *variants((12, True), (40, False))])
def test_nearly_dependent_atoms_reach_the_optimum(penalty, k, masked):
    X, atoms = bumps(k, 300)
    seen = np.random.default_rng(0).random(X.shape) < (0.7 if masked else 2)
    solution = jc.solve(X, atoms, penalty, mask=seen if masked else None)
    assert solution.converged.mean() > 0.99  # rounding hides that the others are optimal too
    Z = np.asarray(solution.codes, float)
    assert Z.min() == 0
    best = [
        least_squares(x[m], atoms[:, m], penalty.sums_to_one) for x, m in zip(X, seen, strict=True)
    ]
    found, least = (np.sum((seen * (X - z @ atoms)) ** 2, axis=1) for z in (Z, np.array(best)))
    assert np.max(found / least) < 1 + 2e-4


def test_pivoting_takes_about_a_step_an_atom():
    rng = np.random.default_rng(0)
    atoms = np.float32(1 + 0.1 * rng.random((12, 80)))
    X = np.float32(rng.random((300, 12)) ** 3 @ atoms + 0.01 * rng.normal(size=(300, 80)))
    solution = jc.solve(X, atoms, NonNegative())
    assert solution.converged.all()
    assert solution.n_steps.max() <= 24


@pytest.mark.parametrize(("l1", "l2"), [(0.01, 0.0), (0.01, 0.1)])
def test_signed_codes_meet_the_optimality_conditions(l1, l2):
    X, atoms = bumps(12, 100)
    X = X - X[::-1]
    Z = np.asarray(jc.encode(X, atoms, ElasticNet(l1, l2) if l2 else L1(l1)), float)
    pull = (X - Z @ atoms) @ atoms.T - l2 * Z
    assert Z.min() < 0 < np.mean(Z == 0)
    assert_close(pull[Z != 0], l1 * np.sign(Z[Z != 0]), 2e-2)
    assert np.abs(pull).max() < 1.02 * l1


def test_masked_affine_codes_are_those_of_the_observed_features():
    rng = np.random.default_rng(0)
    X, atoms = rng.normal(size=(18, 20)), rng.normal(size=(6, 20))
    seen = np.arange(20)[None] < np.arange(2, 20)[:, None]
    middle = atoms.mean(axis=0)
    expected = [
        1 / 6 + (x - middle)[m] @ np.linalg.pinv((atoms - middle)[:, m], rtol=1e-9)
        for x, m in zip(X, seen, strict=True)
    ]
    assert_close(jc.encode(X, atoms, SumToOne(), mask=seen), expected)


@pytest.mark.parametrize("d", [3, 20])
def test_affine_codes_are_the_least_squares_ones_nearest_to_equal_shares(d):
    rng = np.random.default_rng(0)
    X, atoms = rng.normal(size=(30, d)), rng.normal(size=(6, d))
    atoms[5] = atoms[0]
    middle = atoms.mean(axis=0)
    expected = 1 / 6 + (X - middle) @ np.linalg.pinv(atoms - middle, rtol=1e-9)
    assert_close(jax.jit(lambda X: jc.encode(X, atoms, SumToOne()))(X), expected, 1e-4)


@pytest.mark.parametrize(("n", "l1"), [(3, 0.0), *variants((300, 0.0), (300, 0.01))])
def test_kl_codes_of_close_fits_reach_the_optimum(n, l1):
    X, atoms = bumps(16, n)
    solution = jc.solve(X, atoms, L1(l1, nonnegative=True), loss="kl")
    assert solution.converged.all()
    assert np.median(solution.n_steps) <= 6
    for x, z in zip(np.float64(X), np.float64(solution.codes), strict=True):
        best = z
        for _ in range(20):  # Fisher scoring in float64, with the penalty folded into the target
            root = (best @ atoms) ** -0.5
            A = (atoms * root).T
            shift = np.linalg.lstsq(A.T, np.full(len(z), l1))[0]
            best = nnls(A, x * root - shift, maxiter=10_000)[0]
        found, least = (kl_div(x, code @ atoms).sum() + l1 * code.sum() for code in (z, best))
        assert found < least * (1 + 1e-3)
