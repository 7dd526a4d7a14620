"""Derivatives of optimal codes, from their optimality condition and not from the solver's steps."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode.core.batches import observed
from jaxcode.core.divergence import SQUARED
from jaxcode.core.linalg import divide, epsilon, matmul, row_dot
from jaxcode.core.trees import is_float, select
from jaxcode.encoders.dispatch import find_codes
from jaxcode.encoders.problem import Codes, Plan, Problem, Rows, Solution
from jaxcode.penalties import CertifiedPenalty, Penalty, SmoothPenalty, TopK

Inputs = tuple[Float[Array, "n d"], Float[Array, "k d"], Penalty]


def differentiable_codes(
    rows: Rows, D: Array, penalty: Penalty, plan: Plan, tol: Array, max_steps: Array
) -> Solution:
    """`find_codes`, with derivatives in the data, the atoms and the penalty's settings."""
    settings, rest = eqx.partition(penalty, eqx.is_array)

    @jax.custom_jvp
    def solve(inputs: Inputs, mask: Array | None, tol: Array, max_steps: Array) -> Solution:
        X, D, settings = inputs
        return find_codes(Rows(X, mask), D, eqx.combine(settings, rest), plan, tol, max_steps)

    @solve.defjvp
    def solve_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
        solution = solve(*primals)
        change = _code_tangent(solution.codes, primals[0], tangents[0], primals[1], rest, plan.beta)
        return solution, jax.tree.map(_no_change, solution)._replace(codes=change)

    return solve((rows.X, D, settings), rows.mask, tol, max_steps)


def _no_change(leaf: Array) -> Array | np.ndarray:
    return jnp.zeros_like(leaf) if is_float(leaf) else np.zeros(leaf.shape, jax.dtypes.float0)


def _code_tangent(
    codes: Codes, inputs: Inputs, tangents: Inputs, mask: Array | None, rest: Penalty, beta: float
) -> Codes:
    """Differentiate the fixed point `z = prox(forward(z))`.

    With `J` and `F` the Jacobians of `prox` and `forward`, and `b` the direct effect of the
    inputs, `dz = b + J F dz`. Putting `dz = b + J u` gives a symmetric system,
    `(J − J F J) u = J F b`.
    """
    penalty = eqx.combine(inputs[2], rest)
    frame = Problem(jax.lax.stop_gradient(inputs[1]), penalty, beta)
    z = codes * frame.lengths
    # A user's nonconvex penalty may hold still only under short steps.
    any_step = isinstance(penalty, CertifiedPenalty | SmoothPenalty | TopK)
    step = jnp.full_like(z[:, :1], 1 if any_step else 0.5 / z.shape[1])
    if beta != SQUARED:  # the curvature then has units
        estimate = jax.lax.stop_gradient(matmul(z, frame.atoms)).mean(axis=-1, keepdims=True)
        step = jnp.where(estimate > 0, estimate, 1) ** (2 - beta)

    def posed(inputs: Inputs) -> Problem:
        """The problem for other inputs, in unchanged coordinates."""
        D = inputs[1] if frame.origin is None else inputs[1] - frame.origin
        parts = D / frame.lengths.T, eqx.combine(inputs[2], rest)
        return eqx.tree_at(lambda p: (p.atoms, p.penalty), frame, parts)

    def forward(z: Codes, inputs: Inputs) -> Codes:
        problem = posed(inputs)
        pull = problem.correlate(problem.residual(Rows(inputs[0], mask), z))
        return z + step * problem.descent(z, pull)

    def prox(v: Codes, inputs: Inputs) -> Codes:
        # Pursuit is least squares on the atoms that it chose.
        return observed(v, z != 0) if isinstance(penalty, TopK) else posed(inputs).prox(v, step)

    v, F = jax.linearize(lambda z: forward(z, inputs), z)
    _, J = jax.linearize(lambda v: prox(v, inputs), v)
    _, direct = jax.jvp(lambda inputs: prox(forward(z, inputs), inputs), (inputs,), (tangents,))
    u = jax.lax.custom_linear_solve(
        lambda u: J(u - F(J(u))), J(F(direct)), _conjugate_residuals, symmetric=True
    )
    return (direct + J(u)) / frame.lengths


def _conjugate_residuals(multiply: Callable[[Codes], Codes], b: Codes) -> Codes:
    """Solve one symmetric system a row. A singular one ends at a finite least-squares answer."""
    size = jnp.abs(b).max(axis=-1, keepdims=True)
    b, eps = divide(b, size), epsilon(b)

    def going(state: tuple[Array, ...]) -> Array:
        _, r, _, _, energy = state
        left = row_dot(r, r)
        return ((left > eps**2 * row_dot(b, b)) & (jnp.abs(energy) > 10 * eps * left))[:, 0]

    def step(counted: tuple[Array, tuple[Array, ...]]) -> tuple[Array, tuple[Array, ...]]:
        count, state = counted
        u, r, p, Ap, energy = state
        length = divide(energy, row_dot(Ap, Ap))
        u, r = u + length * p, r - length * Ap
        Ar = multiply(r)
        carry = divide(row_dot(r, Ar), energy)
        moved = u, r, r + carry * p, Ar + carry * Ap, row_dot(r, Ar)
        return count + 1, select(going(state), moved, state)

    Ab = multiply(b)
    start = jnp.int32(0), (jnp.zeros_like(b), b, b, Ab, row_dot(b, Ab))
    _, state = jax.lax.while_loop(
        lambda counted: (counted[0] < 10 * b.shape[1] + 50) & going(counted[1]).any(), step, start
    )
    return state[0] * size
