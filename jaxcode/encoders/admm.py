"""ADMM in its Douglas-Rachford form, for convex penalties on unmasked rows.

With `z = prox(s, 1/ρ)` and the Gram matrix `G`, one step is

    s ← s + α (pull(z) − ρ (s − z)) (G + ρI)⁻¹.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode.core.linalg import (
    coarse,
    divide,
    epsilon,
    likeness,
    matmul,
    row_dot,
    row_norm,
    shifted_inverse,
)
from jaxcode.encoders.problem import Codes, Column, Inspection, Problem, Rows

_RELAXATION = 1.9
_PATIENCE = 1000


def _usual_rho(atoms: Float[Array, "k d"]) -> Float[Array, ""]:
    """Near the curvature along an atom once its nearest neighbour has adapted.

    Overcomplete atoms want a little more.
    """
    k, d = atoms.shape
    return 1.1 * jnp.clip(1 - likeness(atoms), 0.01) ** 0.7 * min(max(k / d, 1) ** 0.35, 2.5)


def _iterate(
    prox: Callable[[Codes], Codes],
    z: Codes,
    s: Codes,
    first: Codes,
    smooth: Callable[[Codes], Codes],
    n_steps: Array,
) -> tuple[Codes, Codes]:
    """`z` and `s` after `n_steps`, given the `first` and the map `v ↦ v G (G + ρI)⁻¹`.

    Later steps multiply only their distance from the first, so `smooth` may be coarse.
    """
    offset, anchor = first + s - z, 2 * z - s

    def step(_: Array, s: Codes) -> Codes:
        z = prox(s)
        return s + _RELAXATION * (offset + z - s - smooth(2 * z - s - anchor))

    # The one unrelaxed step damps the oscillation that the others leave.
    s = jax.lax.fori_loop(1, n_steps, step, s + first)
    return prox(s), s


def _chain(v: Array, factors: tuple[Array, ...]) -> Array:
    for factor in factors:
        v = matmul(v, factor)
    return v


class _FixedState(NamedTuple):
    z: Codes
    s: Codes
    pull: Codes


class FixedAdmm(eqx.Module):
    """One ρ for all rows, so a step is one product: the fastest way through ordinary problems."""

    problem: Problem
    rho: Float[Array, ""]
    factors: tuple[Array, ...]
    """Their product is `G (G + ρI)⁻¹`. An error here slows the solver but cannot mislead it."""
    coarse_factors: tuple[Array, ...]

    def __init__(self, problem: Problem):
        atoms, rho = problem.atoms, _usual_rho(problem.atoms)
        k, d = atoms.shape
        if k <= d:
            inverse = shifted_inverse(matmul(atoms, atoms.T), rho)
            factors = (jnp.eye(k, dtype=atoms.dtype) - rho * inverse,)
        else:
            factors = matmul(atoms, shifted_inverse(matmul(atoms.T, atoms), rho)), atoms.T
            factors = factors if k > 2 * d else (matmul(*factors),)
        self.problem, self.rho = problem, rho
        self.factors = factors
        self.coarse_factors = tuple(map(coarse, factors))

    def load(self, z: Codes, residual: Array) -> _FixedState:
        return _FixedState(z, z, self.problem.correlate(residual))

    def advance(
        self, rows: Rows, state: _FixedState, n_steps: Array, tol: Array
    ) -> tuple[_FixedState, Inspection]:
        z, s, pull = state
        force = pull / self.rho - (s - z)
        first = force - _chain(force, self.factors)
        smooth = partial(_chain, factors=self.coarse_factors)
        prox = partial(self.problem.prox, step=1 / self.rho)
        z, s = _iterate(prox, z, s, first, smooth, n_steps)
        inspection = self.problem.inspect(rows, z, tol)
        return _FixedState(z, s, inspection.pull), inspection


class _AdaptiveState(NamedTuple):
    z: Codes
    s: Codes
    rho: Column
    next_step: Codes
    age: Int[Array, "n 1"]


class AdaptiveAdmm(eqx.Module):
    """Each row tunes its own ρ, through the SVD of the atoms: for ill-conditioned problems.

    It also stops a row whose steps have shrunk to rounding error, where no gap can be certified.
    """

    problem: Problem
    left: Float[Array, "k r"]
    values: Float[Array, "1 r"]
    right: Float[Array, "r d"]

    def __init__(self, problem: Problem):
        self.problem = problem
        self.left, values, self.right = jnp.linalg.svd(problem.atoms, full_matrices=False)
        self.values = jnp.where(values > 8 * epsilon(values) * values[0], values, 0)[None]

    def load(self, z: Codes, residual: Array) -> _AdaptiveState:
        rho = jnp.ones_like(z[:, :1])
        return self._state(z, z, rho, residual, jnp.zeros(rho.shape, jnp.int32))

    def advance(
        self, rows: Rows, state: _AdaptiveState, n_steps: Array, tol: Array
    ) -> tuple[_AdaptiveState, Inspection]:
        z, s, rho, first, age = state
        prox, smooth = partial(self.problem.prox, step=1 / rho), partial(self._smooth, rho=rho)
        z, s = _iterate(prox, z, s, first, smooth, n_steps)
        inspection = self.problem.inspect(rows, z, tol)

        # ρ moves halfway to where the primal and dual parts of s have equal length.
        dual, highest = rho * (s - z), 2.0
        balanced = jnp.sqrt(rho * divide(row_norm(dual), row_norm(z), highest))
        rho, old = jnp.clip(balanced, jnp.maximum(rho / 10, epsilon(z) ** 1.5), highest), rho
        state = self._state(z, z + dual / rho, rho, inspection.residual, age + n_steps)

        step = state.next_step
        bent = matmul(step, self.left) * self.values
        stalled = row_dot(bent, bent) + rho * row_dot(step, step) <= 4 * inspection.rounding**2
        stalled &= rho > old / 2  # while ρ falls fast, it may be what holds the steps back
        # A fit that is exact but for a degenerate corner may circle it for ever.
        x, residual = self.problem.targets(rows), inspection.residual
        doubled = row_dot(residual, residual) + 2 * self.problem.value(z)
        stalled |= (age >= _PATIENCE) & (doubled <= epsilon(z) * row_dot(x, x))
        return state, inspection._replace(converged=inspection.converged | stalled[:, 0])

    def _smooth(self, v: Codes, rho: Column) -> Codes:
        return matmul(matmul(v, self.left) * self.values**2 / (self.values**2 + rho), self.left.T)

    def _state(
        self, z: Codes, s: Codes, rho: Column, residual: Array, age: Array
    ) -> _AdaptiveState:
        # Starting from the residual, and not the pull, avoids squaring the condition number.
        along = matmul(residual, self.right.T) + matmul(s - z, self.left) * self.values
        step = matmul(along * self.values / (self.values**2 + rho), self.left.T) - (s - z)
        return _AdaptiveState(z, s, rho, step, age)
