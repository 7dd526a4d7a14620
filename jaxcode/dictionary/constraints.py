"""The sets that atoms live in."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode import projections
from jaxcode.core.linalg import divide, row_norm, unit_rows
from jaxcode.core.saving import Saveable

Atoms = Float[Array, "k d"]


class Constraint(Saveable):
    """A set of allowed atoms."""

    @abc.abstractmethod
    def project(self, atoms: Atoms) -> Atoms:
        """The nearest allowed atoms."""

    @property
    def n_fixed(self) -> int:
        """How many of the first atoms never change."""
        return 0

    def idle(self, k: int) -> Bool[Array, " k"]:
        """Which of `k` atoms only fill up the array."""
        return jnp.zeros(k, bool)

    def shifted(self, origin: Float[Array, "1 d"]) -> "Constraint":
        """The set, moved by `origin`."""
        return self


class UnitLength(Constraint):
    """Atoms of length one, so that growing them cannot evade the penalty."""

    def project(self, atoms: Atoms) -> Atoms:
        return unit_rows(atoms)


class Unconstrained(Constraint):
    """Any atoms."""

    def project(self, atoms: Atoms) -> Atoms:
        return atoms


class Box(Constraint):
    """Each feature between its own bounds."""

    lower: Float[Array, "1 d"]
    upper: Float[Array, "1 d"]

    def project(self, atoms: Atoms) -> Atoms:
        return projections.box(atoms, self.lower, self.upper)

    def shifted(self, origin: Float[Array, "1 d"]) -> "Box":
        return Box(self.lower + origin, self.upper + origin)


class Parts(Constraint):
    """Nonnegative atoms of length one, after any that the user holds fixed."""

    fixed: Float[Array, "m d"] | None = None

    def project(self, atoms: Atoms) -> Atoms:
        positive = projections.nonnegative(atoms)
        # The nearest such atom to one with no positive entry is a single spike.
        once = jax.lax.optimization_barrier(atoms)  # worked out twice, none might equal the largest
        spike = (once == once.max(axis=1, keepdims=True)).astype(atoms.dtype)
        atoms = unit_rows(jnp.where(row_norm(positive) > 0, positive, spike))
        return atoms if self.fixed is None else atoms.at[: self.n_fixed].set(self.fixed)

    @property
    def n_fixed(self) -> int:
        return 0 if self.fixed is None else len(self.fixed)


class MeasuredParts(Constraint):
    """`Parts` that remember the data's largest entry, to become `Peak` atoms after learning."""

    top: Float[Array, ""]

    def project(self, atoms: Atoms) -> Atoms:
        return Parts().project(atoms)


class Peak(Constraint):
    """Nonnegative atoms whose largest entry is `top`. Under a cone, scaling an atom is free."""

    top: Float[Array, ""]

    def project(self, atoms: Atoms) -> Atoms:
        atoms = projections.nonnegative(atoms)
        return jnp.minimum(divide(atoms, atoms.max(axis=1, keepdims=True)), 1) * self.top


class WithIdle(Constraint):
    """Another set, whose atoms from `n_live` on explain nothing: zeros, or copies of the first."""

    live: Constraint
    n_live: Int[Array, ""]
    copies: bool = eqx.field(static=True)

    def project(self, atoms: Atoms) -> Atoms:
        atoms = self.live.project(atoms)
        return jnp.where(self.idle(len(atoms))[:, None], atoms[:1] if self.copies else 0, atoms)

    @property
    def n_fixed(self) -> int:
        return self.live.n_fixed

    def idle(self, k: int) -> Bool[Array, " k"]:
        return jnp.arange(k, dtype=self.n_live.dtype) >= self.n_live
