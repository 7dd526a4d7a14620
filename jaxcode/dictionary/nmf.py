"""Nonnegative matrix factorisation, and conic coding, which is its squared-error case."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcode.core import arguments, checks, divergence
from jaxcode.core.batches import Data
from jaxcode.core.linalg import row_norm
from jaxcode.core.method import Learner, Seed
from jaxcode.core.trees import when, with_fields
from jaxcode.dictionary.alternating import Alternating
from jaxcode.dictionary.constraints import Atoms, MeasuredParts, Parts, Peak
from jaxcode.dictionary.hals import Hals
from jaxcode.dictionary.method import DictionaryMethod
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.multiplicative import Multiplicative, RunningRatio, lifted
from jaxcode.dictionary.starts import atoms_from_rows, nndsvd
from jaxcode.dictionary.updates import Rule
from jaxcode.penalties import L1, ElasticNet, NonNegative, Penalty

# The last few parts in a thousand of the loss can take ten times the steps.
_TOL = 5e-5


class NMF(DictionaryMethod):
    """Minimise the mean of `loss(x, zD) + penalty(z)`, with `z ≥ 0` and unit atoms `D ≥ 0`.

    Args:
        n_components: the number of atoms, fixed ones included.
        loss: `"squared"`, `"kl"`, `"itakura-saito"` or any β of the beta divergence.
        penalty: `L1` or `ElasticNet`, on the codes. Atoms have unit length, so cannot evade it.
        start: `"nndsvd"`, from the singular vectors, or `"random"`. Further restarts are random.
        fixed: components to hold as they are, `(m, n_features)`. They come first in the model.
        optimizer: any optax optimiser, to learn squared-error atoms by projected gradient.
    """

    penalty: Penalty
    fixed: Float[Array, "m d"] | None
    beta: float = eqx.field(static=True)
    start: str = eqx.field(static=True)

    def __init__(
        self,
        n_components: int,
        loss: float | str = "squared",
        *,
        penalty: Penalty | None = None,
        start: str = "nndsvd",
        fixed: ArrayLike | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ):
        super().__init__(n_components, optimizer=optimizer)
        self.beta = divergence.parse(loss)
        self.penalty = _on_nonnegative_codes(penalty)
        self.start = arguments.choice(start, "start", ("nndsvd", "random"))
        self.fixed = None if fixed is None else _fixed_atoms(fixed, self.n_components)
        if optimizer is not None and self.beta != divergence.SQUARED:
            raise ValueError("optimizer needs loss='squared'; other losses multiply the atoms.")

    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        reason = f"{type(self).__name__} needs nonnegative data"
        checks.nonnegative(data.X, "X", data.mask, reason)
        if self.fixed is not None and self.fixed.shape[1] != data.X.shape[1]:
            raise ValueError(f"fixed has shape {self.fixed.shape}; give it the features of X.")
        init = super()._check(data, init, origin)
        if init is not None:
            checks.nonnegative(init, "init", None, "the components are nonnegative")
        return init

    def _is_valid(self, data: Data) -> Bool[Array, ""]:
        return super()._is_valid(data) & data.everywhere(lambda x: x >= 0) & self.penalty.is_valid()

    def _by_chance(self) -> "NMF":
        return with_fields(self, start="random")

    def _online_rule(self) -> Rule:
        return super()._online_rule() if self.beta == divergence.SQUARED else RunningRatio()

    def _full_batch_learner(self, data: Data) -> Learner:
        if self.beta != divergence.SQUARED:
            return Multiplicative(self, _TOL)
        plain = data.mask is None and isinstance(self.penalty, NonNegative)
        return (
            Alternating(self, Hals(), tol=_TOL)
            if plain
            else Alternating(self, Rule(), tol=_TOL / 5)
        )

    def _class_learner(self, data: Data, batch_size: int | None) -> Learner:
        learner = self._learner(data, batch_size)
        if not isinstance(learner, Alternating):
            return learner
        # At convergence the atoms are small parts, which rebuild other classes too. A few gentle
        # steps from samples keep the cone narrow.
        return Alternating(self, Rule(), tol=0.2, steps_a_round=4)

    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        k, constraint, is_given = self.n_components, Parts(self.fixed), init is not None
        atoms = jnp.abs(atoms_from_rows(data, k, seed.key))
        if init is None and self.start == "nndsvd":
            # With the shared key, a batch of restarts computes this start only once.
            init = when(seed.is_first, lambda: nndsvd(data, k, seed.shared_key), atoms)
        if init is not None:
            atoms = jnp.where(row_norm(init) > 0, init, atoms)
        model = Dictionary(constraint.project(atoms), self.penalty, constraint, self.beta)
        if is_given or self.beta == divergence.SQUARED:
            return model
        return dataclasses.replace(model, components=lifted(model, model.components))


class Conic(NMF):
    """Minimise the mean of `½‖x − zD‖²` with `z ≥ 0`, and atoms from zero to the data's maximum.

    This is `NMF`, with each atom scaled to peak at the largest entry of the data.

    Args:
        n_components: the number of atoms.
        optimizer: any optax optimiser, to learn the atoms by the paper's projected gradient.
    """

    def __init__(self, n_components: int, *, optimizer: optax.GradientTransformation | None = None):
        super().__init__(n_components, optimizer=optimizer)

    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        return self._widen(super()._first_model(data, init, seed), data)

    def _widen(self, model: Dictionary, batch: Data) -> Dictionary:
        top = jnp.maximum(batch.column_range()[1].max(), getattr(model.constraint, "top", 0))
        return dataclasses.replace(model, constraint=MeasuredParts(top))

    def _present(self, model: Dictionary, energy: Array) -> Dictionary:
        parts = model.constraint
        assert isinstance(parts, MeasuredParts)
        return dataclasses.replace(model.ordered(energy), constraint=Peak(parts.top)).project()


def _on_nonnegative_codes(penalty: Penalty | None) -> Penalty:
    if penalty is None or isinstance(penalty, NonNegative):
        return NonNegative()
    if isinstance(penalty, L1 | ElasticNet):
        return dataclasses.replace(penalty, nonnegative=True)
    raise ValueError(f"penalty must be L1, ElasticNet or None for NMF, not {penalty!r}.")


def _fixed_atoms(fixed: ArrayLike, n_components: int) -> Atoms:
    atoms = checks.floats(fixed, "fixed")
    atoms = checks.matrix(atoms[None] if atoms.ndim == 1 else atoms, "fixed", "m, n_features")
    checks.nonnegative(atoms, "fixed", None, "the components are nonnegative")
    if len(atoms) > n_components:
        raise ValueError(f"fixed has {len(atoms)} rows; n_components must count them too.")
    return jnp.array(atoms)
