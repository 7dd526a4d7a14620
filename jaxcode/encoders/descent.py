"""Proximal gradient steps of spectral length (Barzilai and Borwein 1988; Wright et al. 2009).

This solver needs no factorisation and takes any penalty and any mask.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode.core import devices
from jaxcode.core.batches import observed
from jaxcode.core.linalg import coarse, divide, epsilon, matmul, row_dot
from jaxcode.core.trees import select
from jaxcode.encoders.problem import Codes, Column, Inspection, Problem, Rows
from jaxcode.penalties import CertifiedPenalty, NonNegative, Simplex, SmoothPenalty, SumToOne

# The objective may rise, by at most this fading share of what it has fallen.
_MEMORY = 0.85
_FIRST_STEP = 0.3
_LEARNING_STEPS = 100


class DescentState(NamedTuple):
    z: Codes
    pull: Codes
    step: Column
    cost: Column
    """The penalty's value at `z`."""
    allowance: Column
    """How far the objective may rise in the next step."""
    fall: Column
    """How far the objective has fallen since the start."""


class Descent(eqx.Module):
    """Each row chooses its own step from the curvature that it last met."""

    problem: Problem
    gram: Float[Array, "k k"] | None
    factors: tuple[Float[Array, "k d"], Float[Array, "d k"]]

    def __init__(self, problem: Problem, masked: bool, *, rough: bool = False):
        """With `rough`, steps use coarse products, which suits all but the hardest problems."""
        atoms = problem.atoms
        k, d = atoms.shape
        prepare = coarse if rough else jnp.asarray
        self.problem = problem
        self.gram = None if masked or k > 2 * d else prepare(matmul(atoms, atoms.T))
        self.factors = prepare(atoms), prepare(atoms.T)

    def load(self, z: Codes, residual: Array) -> DescentState:
        pull = self.problem.correlate(residual)
        cost = self.problem.value(z)
        zero = jnp.zeros_like(cost)
        return DescentState(z, pull, zero + _FIRST_STEP, cost, zero, zero)

    def advance(
        self, rows: Rows, state: DescentState, n_steps: Array, tol: Array
    ) -> tuple[DescentState, Inspection]:
        state = self._iterate(rows, state, 0, n_steps)
        if isinstance(self.problem.penalty, CertifiedPenalty):
            step = 1.0
        else:  # a nonconvex penalty's fixed points hold only for steps that the solver accepts
            step = jnp.clip(state.step, 0.5 / len(self.problem.atoms), 1)
        inspection = self.problem.inspect(rows, state.z, tol, step)
        return state._replace(pull=inspection.pull), inspection

    def improve(
        self, rows: Rows, z: Codes | None, shares: Array, accuracy: Array | float
    ) -> DescentState:
        """Better codes for a learner, which needs no certificate.

        Stops when four steps lower the mean objective by under `accuracy`, relative. An
        `accuracy` of zero says that the codes are exact already.
        """
        problem = self.problem
        if z is None:
            z, residual = problem.nothing(len(rows.X)), problem.targets(rows)
        else:
            residual = problem.residual(rows, z)
        state = self.load(z, residual)

        def mean(column: Column) -> Array:
            return devices.total(jnp.sum(shares * column[:, 0]))  # so that all stop together

        def proceed(carry: tuple) -> tuple:
            state, taken, _ = carry
            # Each run ends on a short step: a long one overshoots, and would bias the atoms.
            until = taken + 4 + (taken == 0).astype(taken.dtype)
            moved = self._iterate(rows, state, taken, until)
            worthwhile = mean(moved.fall - state.fall) > accuracy * (start - mean(moved.fall))
            return moved, until, worthwhile & (until < _LEARNING_STEPS)

        start = mean(problem.objective(z, residual))
        first = state, jnp.int32(0), accuracy > 0
        return jax.lax.while_loop(lambda c: c[2], proceed, first)[0]

    def _iterate(
        self, rows: Rows, state: DescentState, start: Array | int, stop: Array
    ) -> DescentState:
        if self.problem.penalty.sums_to_one:
            # What all entries of the pull share moves nothing, and would only add rounding error.
            shared = row_dot(state.z, state.pull) / self.problem.lengths
            state = state._replace(pull=state.pull - shared)
        return jax.lax.fori_loop(start, stop, lambda i, s: self._step(rows, s, i % 2 == 0), state)

    def _curve(self, rows: Rows, move: Codes) -> Codes:
        """The Hessian of each row's squared error, times that row of `move`."""
        if self.gram is not None:
            return matmul(move, self.gram)
        return matmul(observed(matmul(move, self.factors[0]), rows.mask), self.factors[1])

    def _step(self, rows: Rows, state: DescentState, long: Array) -> DescentState:
        problem = self.problem
        descent = problem.descent(state.z, state.pull)
        target = state.z + state.step * descent
        if isinstance(problem.penalty, Simplex):
            target = _without_hopeless(target, state.z, problem.lengths)
        z = problem.prox(target, state.step)
        move = z - state.z
        bend = self._curve(rows, move)
        pull = state.pull - bend
        is_free = isinstance(problem.penalty, NonNegative | Simplex | SumToOne)  # once projected
        cost = state.cost if is_free else problem.value(z)
        curvature = row_dot(move, bend)
        gain = row_dot(move, state.pull)
        rise = curvature / 2 - gain + cost - state.cost
        accepted = rise <= state.allowance + 8 * epsilon(z) * (jnp.abs(cost) + jnp.abs(gain))

        if isinstance(problem.penalty, SmoothPenalty):
            bend = descent - problem.descent(z, pull)
        if problem.penalty.sums_to_one:  # a change that all entries share moves nothing
            free = (z != 0).astype(z.dtype)
            bend -= divide(row_dot(free, bend), free.sum(axis=-1, keepdims=True))
        onward, retreat = next_steps(move, bend, z, state.step, long)
        allowance = next_allowance(state.allowance, rise)
        moved = DescentState(z, pull, onward, cost, allowance, state.fall - rise)
        return select(accepted[:, 0], moved, state._replace(step=retreat))


def _without_hopeless(target: Codes, z: Codes, total: Array) -> Codes:
    """The same projection onto the simplex, in half the passes.

    Any set of entries, such as the support of `z`, gives a lower bound on the threshold.
    """
    support = (z > 0).astype(z.dtype)
    bound = (row_dot(support, target) - total) / support.sum(axis=-1, keepdims=True)
    return jnp.where(target < bound, bound - total, target)


def next_steps(
    move: Codes, bend: Codes, z: Codes, step: Column, long: Array
) -> tuple[Column, Column]:
    """The step to take if `move`, which changed the gradient by `bend`, is accepted, and if not."""
    curvature, free_bend = row_dot(move, bend), jnp.where(z != 0, bend, 0)
    # Taking the long and the short secant step in turn is up to three times faster than either.
    long_step = divide(row_dot(move, move), curvature)
    onward = jnp.where(long, long_step, divide(curvature, row_dot(free_bend, free_bend)))
    onward = jnp.minimum(jnp.where(onward > 0, onward, 2 * step), 1 / epsilon(z))
    return onward, jnp.clip(jnp.where(long_step > 0, long_step, onward), step / 100, step / 2)


def next_allowance(allowance: Column, rise: Column) -> Column:
    """How far the objective may rise after an accepted step."""
    return jnp.maximum(_MEMORY * jnp.nan_to_num(allowance - rise, posinf=0), 0)
