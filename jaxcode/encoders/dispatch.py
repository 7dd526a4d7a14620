"""Chooses between the direct solvers and the iterative ones."""

import equinox as eqx
from jaxtyping import Array, Float

from jaxcode.core.chunks import join_under_vmap
from jaxcode.core.divergence import SQUARED
from jaxcode.core.trees import all_finite
from jaxcode.encoders.flat import project_on_flat
from jaxcode.encoders.greedy import matching_pursuit, nearest_atom
from jaxcode.encoders.problem import Plan, Problem, Rows, Solution
from jaxcode.encoders.reduced import in_span
from jaxcode.encoders.relay import Relay
from jaxcode.penalties import OneHot, Penalty, SumToOne, TopK


def find_codes(
    rows: Rows, D: Float[Array, "k d"], penalty: Penalty, plan: Plan, tol: Array, max_steps: Array
) -> Solution:
    """Solve the coding problem for every row. This is not differentiable."""
    settings, rest = eqx.partition(penalty, eqx.is_array)

    def plain(rows: Rows, shared: tuple) -> Solution:
        D, settings, tol, max_steps = shared
        return _find_codes(rows, D, eqx.combine(settings, rest), plan, tol, max_steps)

    return join_under_vmap(plain)(rows, (D, settings, tol, max_steps))


def is_direct(penalty: Penalty, mask: Array | None) -> bool:
    """Whether the codes come from a fixed number of steps."""
    return isinstance(penalty, TopK | OneHot) or (isinstance(penalty, SumToOne) and mask is None)


def _find_codes(
    rows: Rows, D: Array, penalty: Penalty, plan: Plan, tol: Array, max_steps: Array
) -> Solution:
    def iterate(rows: Rows, D: Array) -> Solution:
        return Relay(Problem(D, penalty, plan.beta), D, rows, tol, max_steps, plan.one_core).solve()

    is_valid = penalty.is_valid() & all_finite(D)
    if plan.beta != SQUARED:
        solution, is_valid = iterate(rows, D), is_valid & (D.min() >= 0)
    elif isinstance(penalty, TopK):
        solution = matching_pursuit(D, rows, penalty.n)
    elif isinstance(penalty, OneHot):
        solution = nearest_atom(D, rows)
    elif isinstance(penalty, SumToOne) and rows.mask is None:
        solution = project_on_flat(Problem(D, penalty), rows)
    else:
        is_wide = rows.mask is None and D.shape[1] >= 2 * len(D) + 2 and len(rows.X) >= 4 * len(D)
        solution = iterate(*in_span(rows, D, penalty)) if is_wide else iterate(rows, D)
    return solution._replace(converged=solution.converged & is_valid)
