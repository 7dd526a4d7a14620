"""Runs a solver on a fixed number of rows at a time, replacing each as soon as it converges.

Memory stays flat, the working rows stay in cache, and time follows the mean number of steps a
row needs, not the largest.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxcode.core.trees import put, select, take
from jaxcode.encoders.problem import Codes, Inspection, Problem, Rows, Solution


class Solver(Protocol):
    """Improves a batch of codes. Its state holds them as `z`."""

    @property
    def problem(self) -> Problem: ...

    def load(self, z: Codes, residual: Array) -> Any:
        """The state that starts from `z`."""

    def advance(self, rows: Rows, state: Any, n_steps: Array, tol: Array) -> tuple[Any, Inspection]:
        """Take `n_steps`, and judge the result."""
        ...


class _Pool(NamedTuple):
    solution: Solution
    row: Int[Array, " slots"]
    """The row in each slot; `n` marks an empty one."""
    n_steps: Int[Array, " slots"]
    n_taken: Int[Array, ""]
    state: Any


def unfinished(solution: Solution, limit: Array | int) -> Array:
    """The rows that more steps could still help."""
    return ~solution.converged & (solution.n_steps < limit) & ~jnp.isnan(solution.error)


def run_pool(
    solver: Solver,
    rows: Rows,
    solution: Solution,
    *,
    tol: Array,
    limit: Array,
    slots: int,
    block: int,
    fresh: bool = False,
    leave: int = 0,
) -> Solution:
    """Improve the unfinished rows of `solution`, until they have taken `limit` steps in all.

    Rows are checked every `block` steps. `fresh` promises that they are still at their start.
    The last `leave` rows are left for a smaller pool.
    """
    problem, n = solver.problem, len(rows.X)
    # XLA compiles a loop over one or two rows without its fast matrix products.
    slots = min(slots, max(n, 4))
    # When all rows are known to wait, the compiler would take seconds to work the queue out itself.
    waiting = jax.lax.optimization_barrier(unfinished(solution, limit))
    (queue,) = jnp.nonzero(waiting, size=n, fill_value=n)

    def admit(solution: Solution, places: Array) -> tuple[Array, Array, Any]:
        """The rows at these places in the queue, their steps so far, and their state."""
        index = queue.at[places].get(mode="fill", fill_value=n).astype(places.dtype)
        if fresh:
            z = problem.nothing(slots)
            # The start is zero, or the mean of centred atoms: either way it explains nothing.
            residual = problem.targets(take(rows, index))
        else:
            z = take(solution.codes, index) * problem.lengths
            residual = problem.residual(take(rows, index), z)
        return index, take(solution.n_steps, index), solver.load(z, residual)

    def work(pool: _Pool) -> _Pool:
        steps = jnp.minimum(block, jnp.where(pool.row < n, limit - pool.n_steps, block).min())
        state, seen = solver.advance(take(rows, pool.row), pool.state, steps, tol)
        report = Solution(
            state.z / problem.lengths, seen.converged, seen.error, pool.n_steps + steps
        )
        solution = put(pool.solution, pool.row, report)
        free = ~unfinished(report, limit) | (pool.row == n)
        if n <= slots:
            index = jnp.where(free, n, pool.row)
            return _Pool(solution, index, report.n_steps, pool.n_taken, state)
        places = pool.n_taken + jnp.cumsum(free, dtype=jnp.int32) - 1
        index, n_steps, state = select(
            free, admit(solution, places), (pool.row, report.n_steps, state)
        )
        return _Pool(solution, index, n_steps, places[-1] + 1, state)

    index, n_steps, state = admit(solution, jnp.arange(slots, dtype=jnp.int32))
    pool = _Pool(solution, index, n_steps, jnp.int32(slots), state)
    return jax.lax.while_loop(lambda pool: jnp.sum(pool.row < n) > leave, work, pool).solution
