"""Sparse codes over many atoms that are alike, from the short list and the solvers after it."""

import jax
import numpy as np
import pytest
from cases import assert_close, has_accelerator, variants
from sklearn.linear_model import lars_path_gram

import jaxcode as jc
from jaxcode.penalties import L1, ElasticNet


def smooth_rows(n, d, seed):
    """Random walks, whose sizes span two orders of magnitude."""
    rng = np.random.default_rng(seed)
    return np.float32(rng.normal(size=(n, d)).cumsum(axis=1) * 10 ** rng.uniform(-1, 1, (n, 1)))


def objectives(X, Z, atoms, l1, l2=0.0):
    Z = np.asarray(Z, float)
    return np.sum((X - Z @ atoms) ** 2, 1) / 2 + np.sum(l1 * np.abs(Z) + l2 * Z**2 / 2, axis=1)


@pytest.mark.parametrize(
    ("n", "k", "l2", "nonnegative"),
    [
        (300, 90, 0.0, False),
        *variants((5, 90, 0.0, False), (70, 24, 0.0, True), (300, 50, 0.3, False)),
    ],
)
def test_codes_of_any_density_are_those_of_the_lasso_path(n, k, l2, nonnegative):
    X, atoms, l1 = smooth_rows(n, 60, 0), smooth_rows(k, 60, 1), 1.0
    atoms /= (
        np.linalg.norm(atoms, axis=1, keepdims=True) * np.linspace(0.5, 2, k, dtype="f4")[:, None]
    )
    solution = jc.solve(X, atoms, ElasticNet(l1, l2) if l2 else L1(l1, nonnegative))
    gram = np.float64(atoms) @ atoms.T + l2 * np.eye(k)
    options = {"n_samples": 1, "alpha_min": l1, "method": "lasso", "positive": nonnegative}
    exact = np.array([lars_path_gram(atoms @ np.float64(x), gram, **options)[2][:, -1] for x in X])
    assert solution.converged.all()
    found, least = (objectives(X, Z, atoms, l1, l2) for Z in (solution.codes, exact))
    assert np.max(found / least) < 1 + 1.5e-4
    assert not nonnegative or solution.codes.min() == 0


def test_a_sparse_code_takes_a_few_steps_for_each_nonzero():
    X, atoms = smooth_rows(200, 60, 0), smooth_rows(90, 60, 1)
    X, atoms = (a / np.linalg.norm(a, axis=1, keepdims=True) for a in (X, atoms))
    solution = jc.solve(X, atoms, L1(0.05))
    assert solution.converged.all()
    assert solution.n_steps.sum() < 3 * np.count_nonzero(solution.codes)


def test_copied_and_zero_atoms_change_no_objective():
    X, atoms = smooth_rows(100, 30, 0), smooth_rows(20, 30, 1)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    more = np.vstack([atoms, 0 * atoms[:3], -atoms])
    assert_close(*(objectives(X, jc.encode(X, D, L1(0.5)), D, 0.5) for D in (atoms, more)), 2e-4)


def test_the_solvers_share_one_copy_of_the_codes():
    n = 4_000_000 if has_accelerator() else 1_000_000  # many chunks
    X, atoms = jax.ShapeDtypeStruct((n, 30), np.float32), smooth_rows(200, 30, 1)
    program = jax.jit(lambda X: jc.encode(X, atoms, L1(0.5))).lower(X).compile()
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 4
