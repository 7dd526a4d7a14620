"""Nonnegative codes under a beta divergence, whose curvature varies by orders of magnitude.

Unlike multiplicative updates, both solvers find exact zeros.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode.core import divergence
from jaxcode.core.batches import observed
from jaxcode.core.linalg import divide, epsilon, matmul, row_dot, row_grams, row_sum
from jaxcode.core.trees import select
from jaxcode.encoders.descent import next_allowance, next_steps
from jaxcode.encoders.pivoting import Quadratic, least_on_orthant
from jaxcode.encoders.problem import Codes, Column, Inspection, Problem, Rows

Entries = Float[Array, "n d"]


def first_codes(problem: Problem, rows: Rows) -> Codes:
    """Equal entries, whose estimate has the sum of the row: safely away from zero."""
    flat = problem.atoms.sum(axis=0)[:, None]
    seen = flat.sum() if rows.mask is None else matmul(rows.mask.astype(flat.dtype), flat)
    size = divide(matmul(observed(*rows), jnp.ones_like(flat)), seen)
    return size * jnp.any(problem.atoms > 0, axis=1)[None].astype(flat.dtype)


class _Objective:
    """The objective of some rows, as a function of their codes."""

    def __init__(self, problem: Problem, rows: Rows):
        self.problem, self.beta = problem, problem.beta
        self.x, self.mask, self.lift = divergence.prepare(rows.X, rows.mask, problem.beta)
        self.is_valid = observed(*rows).min(axis=-1, keepdims=True) >= 0

    def estimate(self, z: Codes) -> Entries:
        return matmul(z, self.problem.atoms) + self.lift

    def value(self, z: Codes, y: Entries) -> Column:
        return self._sum(divergence.value(self.x, y, self.beta)) + self.problem.value(z)

    def pull(self, y: Entries) -> Codes:
        return self.problem.correlate(observed(divergence.pull(self.x, y, self.beta), self.mask))

    def rounding(self, y: Entries, exact_fit: bool = False) -> Column:
        """How far the objective moves when the estimate is rounded."""
        unit = 4 * epsilon(y)
        misfit = 0 if exact_fit else jnp.abs(self.x - y)
        return unit * self._sum(divergence.slope(y, self.beta) * (misfit + unit * (self.x + y)))

    def curvatures(self, y: Entries, least: float) -> Entries:
        """The second derivative in each entry, kept to at least this share of an exact fit's."""
        x, beta = self.x, self.beta
        # Where data and estimate both vanish, an infinite curvature would trap the entry.
        level = jnp.where(x == 0, jnp.maximum(y, 1e-3 * (x + y).mean(-1, keepdims=True)), y)
        share = jnp.maximum(beta - 1 + (2 - beta) * x / level, least)
        weight = divergence.slope(level, beta) / level * share
        return observed(jnp.minimum(weight, jnp.finfo(x.dtype).max / 2**20), self.mask)

    def _sum(self, entries: Entries) -> Column:
        return row_sum(observed(entries, self.mask))


class _NewtonState(NamedTuple):
    z: Codes
    length: Column
    """The share of a full step to try; zero before the first."""


class Newton(eqx.Module):
    """A step solves the quadratic model by pivoting, so a few will do however alike the atoms."""

    problem: Problem

    def load(self, z: Codes, residual: Array) -> _NewtonState:
        return _NewtonState(z, jnp.zeros_like(z[:, :1]))

    def advance(
        self, rows: Rows, state: _NewtonState, n_steps: Array, tol: Array
    ) -> tuple[_NewtonState, Inspection]:
        problem, (z, length) = self.problem, state
        objective, terms = _Objective(problem, rows), Quadratic.of(problem)
        x, y, eps = objective.x, objective.estimate(z), epsilon(z)
        # The start is far from the optimum, so the first model is taken near the data instead.
        is_first = length == 0
        at = jnp.where(is_first, 0.9 * x + 0.1 * y, y)
        weights = objective.curvatures(at, 0.03)
        pull = observed(divergence.pull(x, at, problem.beta), objective.mask)
        slopes = problem.correlate(pull) - terms.price.T - terms.ridge.T * z
        gram = row_grams(problem.atoms, weights)
        # A little damping lets an atom in that the others nearly span.
        damping = 16 * eps * jnp.diagonal(gram) + terms.ridge.T
        gram += jnp.eye(len(gram), dtype=z.dtype)[..., None] * damping.T[None]
        slopes += problem.correlate(weights * (at - y))
        best = least_on_orthant(gram, z.T, slopes.T).T

        # No step takes the estimate of a positive entry down by more than a factor of ten.
        change = matmul(best - z, problem.atoms)
        fall = observed(jnp.where(x > 0, -change / y, 0), objective.mask).max(-1, keepdims=True)
        tried = jnp.minimum(jnp.where(is_first, 1, length), 0.9 / jnp.maximum(fall, 0.9))
        trial = jnp.where(tried == 1, best, z + tried * (best - z))
        before, rounding = objective.value(z, y), objective.rounding(y)
        after = objective.value(trial, jnp.maximum(y + tried * change, objective.lift))
        accepted = after <= before + 2 * rounding

        # Newton's decrement is twice what this step could gain, and far more than it leaves.
        # Steps in single entries show when rounding has misled the pivots.
        singles = slopes * jnp.maximum(divide(slopes, jnp.diagonal(gram)), -z)
        gain = jnp.maximum(jnp.abs(row_dot(slopes, best - z)), singles.max(axis=-1, keepdims=True))
        error = divide(gain, jnp.maximum(before, rounding))
        error = jnp.where(is_first | ~accepted | (tried < 1), jnp.inf, error)
        error = jnp.where(objective.is_valid & jnp.isfinite(before), error, jnp.nan)
        length = jnp.where(accepted | is_first, 1, tried / 4)
        state = _NewtonState(jnp.where(accepted, trial, z), length)
        converged = ((error <= tol) | (before <= rounding)) & ~jnp.isnan(error)
        return state, Inspection(x, slopes, rounding, error[:, 0], converged[:, 0])


class _State(NamedTuple):
    z: Codes
    step: Column
    allowance: Column


class _Point(NamedTuple):
    state: _State
    pull: Codes
    value: Column


class ScaledDescent(eqx.Module):
    """Spectral steps in the metric of the Hessian's diagonal (Bonettini et al. 2009)."""

    problem: Problem

    def load(self, z: Codes, residual: Array) -> _State:
        return _State(z, jnp.full_like(z[:, :1], 0.2), jnp.zeros_like(z[:, :1]))

    def advance(
        self, rows: Rows, state: _State, n_steps: Array, tol: Array
    ) -> tuple[_State, Inspection]:
        problem, objective = self.problem, _Objective(self.problem, rows)

        def evaluate(state: _State) -> _Point:
            y = objective.estimate(state.z)
            return _Point(state, objective.pull(y), objective.value(state.z, y))

        def inverse_curvature(y: Entries) -> Codes:
            return divide(1, matmul(objective.curvatures(y, 1), problem.atoms.T**2))

        y = objective.estimate(state.z)
        reach, rounding = inverse_curvature(y), objective.rounding(y)

        def step(i: Array, old: _Point) -> _Point:
            z, length, allowance = old.state
            trial = problem.prox(z + length * reach * old.pull, length * reach)
            new = evaluate(old.state._replace(z=trial))
            rise, bend = new.value - old.value, old.pull - new.pull
            move, root = trial - z, jnp.sqrt(reach)
            onward, retreat = next_steps(divide(move, root), bend * root, trial, length, i % 2 == 0)
            new = new._replace(state=_State(trial, onward, next_allowance(allowance, rise)))
            accepted = rise <= allowance + 2 * rounding
            return select(accepted[:, 0], new, old._replace(state=_State(z, retreat, allowance)))

        state, pull, value = jax.lax.fori_loop(0, n_steps, step, evaluate(state))
        y = objective.estimate(state.z)
        reach, rounding = inverse_curvature(y), objective.rounding(y, exact_fit=True)
        move = problem.prox(state.z + reach * pull, reach) - state.z
        # Twice what steps in single entries could still gain.
        gain = row_dot(move, divide(move, reach))
        error = jnp.sqrt(divide(gain, jnp.maximum(value, rounding)))
        error = jnp.where(objective.is_valid, error, jnp.nan)
        converged = ((error <= tol) | (gain <= rounding)) & jnp.isfinite(error + value)
        return state, Inspection(objective.x, pull, rounding, error[:, 0], converged[:, 0])
