"""The coding problem in the coordinates that solvers like, and the test of when it is solved."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode.core import divergence
from jaxcode.core.batches import observed
from jaxcode.core.linalg import divide, epsilon, matmul, row_dot, row_norm
from jaxcode.penalties import CertifiedPenalty, Penalty, SmoothPenalty

Codes = Float[Array, "n k"]
Column = Float[Array, "n 1"]


class Solution(NamedTuple):
    """Codes, with a report on each."""

    codes: Float[Array, "*n k"]
    converged: Bool[Array, "*n"]
    """Whether `error` met the tolerance, or the code is optimal to within rounding."""
    error: Float[Array, "*n"]
    """The duality gap over the objective, or else the relative proximal-gradient residual."""
    n_steps: Int[Array, "*n"]


def unsolved(codes: Codes) -> Solution:
    """A start that no step has been taken from."""
    n = len(codes)
    error = jnp.full(n, jnp.inf, codes.dtype)
    return Solution(codes, jnp.zeros(n, bool), error, jnp.zeros(n, jnp.int32))


class Rows(NamedTuple):
    """Samples to encode."""

    X: Float[Array, "n d"]
    mask: Bool[Array, "n d"] | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the compiled solver."""

    beta: float = divergence.SQUARED
    one_core: bool = False
    """Whether the other cores are busy with other rows."""


class Inspection(NamedTuple):
    """How good some codes are."""

    residual: Float[Array, "n d"]
    pull: Codes
    rounding: Column
    """How much of the residual may be rounding error."""
    error: Float[Array, " n"]
    converged: Bool[Array, " n"]


class Problem(eqx.Module):
    """`½‖x − zD‖² + penalty(z)`, with atoms near unit length and codes scaled to match.

    Solvers see only these coordinates, which makes them blind to the units of data and atoms.
    """

    atoms: Float[Array, "k d"]
    lengths: Float[Array, "1 k"] | Float[Array, "1 1"]
    origin: Float[Array, "1 d"] | None
    penalty: Penalty
    beta: float = eqx.field(static=True)

    def __init__(self, D: Float[Array, "k d"], penalty: Penalty, beta: float = divergence.SQUARED):
        self.beta = beta
        self.origin = D.mean(axis=0, keepdims=True) if penalty.sums_to_one else None
        D = D if self.origin is None else D - self.origin
        lengths = row_norm(D).T
        typical = jnp.sqrt(jnp.mean(lengths**2, keepdims=True))
        typical = jnp.where(typical > 0, typical, 1)
        self.lengths = jnp.where(lengths > 0, lengths, typical) if penalty.separable else typical
        self.atoms = D / self.lengths.T
        self.penalty = penalty

    def targets(self, rows: Rows) -> Float[Array, "n d"]:
        """What `z @ atoms` should equal; zero outside the mask."""
        return observed(rows.X if self.origin is None else rows.X - self.origin, rows.mask)

    def residual(self, rows: Rows, z: Codes) -> Float[Array, "n d"]:
        """Minus the gradient of the misfit in the estimate: `x − zD` for squared error."""
        estimate = matmul(z, self.atoms)
        if self.beta == divergence.SQUARED:
            return self.targets(rows) - observed(estimate, rows.mask)
        x, mask, lift = divergence.prepare(rows.X, rows.mask, self.beta)
        return observed(divergence.pull(x, estimate + lift, self.beta), mask)

    def correlate(self, residual: Float[Array, "n d"]) -> Codes:
        """The *pull* on each code: minus the gradient of the squared error."""
        return matmul(residual, self.atoms.T)

    def value(self, z: Codes) -> Column:
        return jax.vmap(self.penalty.value)(z / self.lengths)[:, None]

    def objective(self, z: Codes, residual: Float[Array, "n d"]) -> Column:
        """Under squared error."""
        return row_dot(residual, residual) / 2 + self.value(z)

    def prox(self, z: Codes, step: Array | float) -> Codes:
        inverse = 1 / self.lengths
        steps = step * inverse**2
        steps = steps if self.penalty.separable else steps[:, 0]
        # A step that all rows share stays one row long, which saves passes over memory.
        steps, axis = (steps[0], None) if len(steps) == 1 else (steps, 0)
        return jax.vmap(self.penalty.prox, (0, axis))(z * inverse, steps) * self.lengths

    def descent(self, z: Codes, pull: Codes) -> Codes:
        """Minus the gradient of everything that is smooth."""
        if isinstance(self.penalty, SmoothPenalty):
            return pull - jax.grad(lambda z: self.value(z).sum())(z)
        return pull

    def nothing(self, n: int) -> Codes:
        """`n` copies of the allowed code nearest to zero."""
        zero = jnp.zeros((1, len(self.atoms)), self.atoms.dtype)
        return jnp.repeat(self.prox(zero, 1.0), n, axis=0)

    def inspect(self, rows: Rows, z: Codes, tol: Array, step: Array | float = 1.0) -> Inspection:
        """Judge `z` in full precision. `step` is for the proximal-gradient residual."""
        residual = self.residual(rows, z)
        pull = self.correlate(residual)
        size = row_norm(self.targets(rows))
        mass = size + jnp.abs(z).sum(axis=-1, keepdims=True)
        rounding = epsilon(z) * mass
        if isinstance(self.penalty, CertifiedPenalty):
            misfit = row_dot(residual, residual) / 2
            objective = misfit + self.value(z)
            reach = jnp.broadcast_to(mass / self.lengths, z.shape)
            gap = jax.vmap(self.penalty.gap)(
                z / self.lengths, pull * self.lengths, misfit[:, 0], reach
            )
            # No objective is negative, so the objective itself bounds the gap.
            error = jnp.clip(divide(gap[:, None], objective), 0, 1)
            error = jnp.where(jnp.isposinf(objective), 1, error)  # outside the constraints
            at_rounding = objective <= rounding**2
        else:
            moved = (self.prox(z + step * self.descent(z, pull), step) - z) / step
            error = divide(row_norm(moved), size + row_norm(z))
            at_rounding = jnp.abs(moved).max(axis=-1, keepdims=True) <= rounding
        error = jnp.where(jnp.isfinite(mass), error, jnp.nan)
        converged = ((error <= tol) | at_rounding) & ~jnp.isnan(error)
        return Inspection(residual, pull, rounding, error[:, 0], converged[:, 0])
