"""Codes for a learner, which needs them quickly and without a certificate."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode.core import devices
from jaxcode.core.linalg import divide
from jaxcode.core.trees import select, when
from jaxcode.encoders.descent import Descent
from jaxcode.encoders.dispatch import find_codes, is_direct
from jaxcode.encoders.pivoting import FEW_ATOMS, can_pivot, pivot
from jaxcode.encoders.problem import Codes, Plan, Problem, Rows, unsolved
from jaxcode.encoders.shortlist import can_list, solve_sparse_rows
from jaxcode.penalties import Penalty

_TOL = 1e-3


def improve_codes(
    rows: Rows,
    D: Float[Array, "k d"],
    penalty: Penalty,
    codes: Codes | None,
    shares: Float[Array, " n"],
    accuracy: Array | float,
    exact: Bool[Array, ""] | None = None,
) -> tuple[Codes, Float[Array, " n"]]:
    """Codes good enough to learn from, and how far each lowered its row's objective.

    With `exact`, sparse codes are solved for, from nothing.
    """
    tol, steps = jnp.asarray(_TOL, D.dtype), jnp.int32(8 * len(D))
    if is_direct(penalty, rows.mask):
        codes = find_codes(rows, D, penalty, Plan(), tol, steps).codes
        return codes, 0 * codes[:, 0]
    problem, masked = Problem(D, penalty), rows.mask is not None
    z, fall, solved = None if codes is None else codes * problem.lengths, 0, None

    def objective(z: Codes) -> Float[Array, " n"]:
        return problem.objective(z, problem.residual(rows, z))[:, 0]

    if exact is not None and can_list(penalty, rows.mask):
        start = unsolved(problem.nothing(len(shares)))
        found = when(exact, lambda: solve_sparse_rows(problem, rows, start, tol, steps), start)
        z, solved = found.codes * problem.lengths, found.converged
    elif z is not None and masked and can_pivot(penalty) and len(D) <= FEW_ATOMS:
        # Descent crawls on a row's own atoms, and would make a fit look stationary too soon.
        found = pivot(problem, rows, tol, steps)
        fall = (objective(z) - objective(found.codes * problem.lengths)).clip(0)
        z, solved = select(fall > 0, found.codes * problem.lengths, z), found.converged
    if solved is not None:  # the gains of the rows that are left must not drown in the mean
        left, whole = devices.total((jnp.where(solved, 0, shares).sum(), shares.sum()))
        accuracy *= divide(left, whole)
    state = Descent(problem, masked, rough=True).improve(rows, z, shares, accuracy)
    fall += state.fall[:, 0]
    return state.z / problem.lengths, jnp.where(penalty.is_valid(), fall, jnp.nan)
