"""Codes that only have to sum to one: the projection onto the atoms' flat, in closed form."""

import jax.numpy as jnp

from jaxcode.core.chunks import map_rows
from jaxcode.core.linalg import divide, epsilon, matmul
from jaxcode.encoders.problem import Problem, Rows, Solution


def project_on_flat(problem: Problem, rows: Rows) -> Solution:
    """For rows without a mask. Of several exact codes, it gives the one nearest to equal shares."""
    atoms, k = problem.atoms, len(problem.atoms)
    # A reflection that swaps the first axis with the ones; its other rows span the sums of zero.
    normal = jnp.full(k, k**-0.5, atoms.dtype).at[0].add(1)
    basis = (jnp.eye(k, dtype=atoms.dtype) - jnp.outer(normal, normal) / normal[0])[1:]
    left, sizes, right = jnp.linalg.svd(matmul(basis, atoms), full_matrices=False)
    sizes = jnp.where(sizes > 16 * epsilon(atoms) * sizes.max(initial=0), sizes, 0)
    # Kept apart, these leave the rounding of a thin direction where it hardly moves the estimate.
    along, back = divide(right.T, sizes[None]), matmul(left.T, basis)

    def solve(rows: Rows) -> Solution:
        z = problem.lengths / k + matmul(matmul(problem.targets(rows), along), back)
        error = problem.inspect(rows, z, jnp.zeros_like(z[0, 0])).error
        finite = jnp.isfinite(z.sum(axis=1))
        return Solution(z / problem.lengths, finite, error, jnp.ones(len(z), jnp.int32))

    return map_rows(solve, rows)
