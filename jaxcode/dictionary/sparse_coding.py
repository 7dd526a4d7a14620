"""Sparse coding (Olshausen and Field 1996)."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxcode.core.batches import Data
from jaxcode.core.linalg import divide, likeness, row_norm, unit_rows
from jaxcode.core.method import Learner, Seed
from jaxcode.core.minibatch import Minibatch
from jaxcode.core.trees import with_fields
from jaxcode.dictionary.alternating import Alternating
from jaxcode.dictionary.constraints import Atoms, Unconstrained, UnitLength
from jaxcode.dictionary.method import Average, DictionaryMethod, Learned
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.starts import atoms_from_rows
from jaxcode.dictionary.updates import Rule
from jaxcode.encoders.interface import check_penalty
from jaxcode.penalties import L1, CertifiedPenalty, Penalty

_FULL_BATCH_ROWS = 1024
_GAIN_EXPONENT = 0.02
_ALIKE = 0.4


class SparseCoding(DictionaryMethod):
    """Learn atoms `D` of unit length that minimise the mean of `½‖x − zD‖² + penalty(z)`.

    Args:
        n_components: the number of atoms, which may exceed the number of features.
        penalty: by default `L1`, weighted by the standard deviation of the data's entries.
        optimizer: any optax optimiser, to learn by Olshausen and Field's rule: the atoms follow
            the mean of `zᵀ(x − zD)`, divided by the data's mean square. The default is much
            faster: it takes Newton-like steps from the running mean of `zᵀz`.
        adapt_gain: with an optimiser, let atoms grow until their codes have the data's mean
            square, as in the paper. None shrinks below unit length to lift a weak code.
    """

    penalty: Penalty | None
    adapt_gain: bool = eqx.field(static=True)

    def __init__(
        self,
        n_components: int,
        penalty: Penalty | None = None,
        *,
        optimizer: optax.GradientTransformation | None = None,
        adapt_gain: bool = False,
    ):
        super().__init__(n_components, optimizer=optimizer)
        if penalty is not None:
            check_penalty(penalty, self.n_components)
        if adapt_gain and optimizer is None:
            raise ValueError("adapt_gain needs an optimizer, such as optimizer=optax.sgd(0.3).")
        self.penalty = penalty
        self.adapt_gain = bool(adapt_gain)

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        is_default_size = batch_size is None
        if is_default_size and len(data.X) > min(_FULL_BATCH_ROWS, data.n_resident):
            k = self.n_components
            batch_size = min(256 if k <= 64 else max(512, 2 * k), data.n_resident)
        learner = super()._learner(data, batch_size)
        if isinstance(learner, Minibatch) and self.optimizer is None:
            # The average does the work of shorter steps.
            return with_fields(learner, n_halvings=4, is_default_size=is_default_size)
        return learner

    def _full_batch_learner(self, data: Data) -> Learner:
        # Only a convex penalty's codes can be carried from step to step and still match `encode`.
        if self.penalty is None or isinstance(self.penalty, CertifiedPenalty):
            return Alternating(self, Rule(), max_trials=8)
        return Minibatch(self, None)

    def _start(self, data: Data, init: Any, seed: Seed) -> Learned:
        learned = super()._start(data, init, seed)
        if self.optimizer is not None:
            return learned
        # Where the rows are alike, rough codes spread over many atoms and keep those from parting.
        exact = likeness(atoms_from_rows(data, self.n_components, seed.shared_key)) > _ALIKE
        average = Average(learned.model.components, jnp.zeros_like(learned.gram[:, :1]))
        return learned._replace(average=average, exact=exact)

    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        atoms = atoms_from_rows(data, self.n_components, seed.key)
        constraint = Unconstrained() if self.adapt_gain else UnitLength()
        if init is not None:
            atoms = jnp.where(row_norm(init) > 0, constraint.project(init), atoms)
        penalty = _default_penalty(data) if self.penalty is None else self.penalty
        return Dictionary(atoms, penalty, constraint)

    def _constrain(self, learned: Learned, moved: Atoms, rate: Array) -> Atoms:
        if not self.adapt_gain:
            return unit_rows(moved)
        excess = divide(jnp.diag(learned.gram)[:, None], learned.variance)
        lengths = row_norm(learned.model.components) * excess ** (_GAIN_EXPONENT * rate)
        # Atoms never shrink below unit length. A shorter one costs more to use, so it loses its
        # work to its neighbours, shrinks further, and ends as noise.
        return unit_rows(moved) * jnp.clip(lengths, 1, 100)


def _default_penalty(data: Data) -> L1:
    # The spread, not the size, so that an offset in the data does not drown all else.
    variance = jnp.maximum(data.mean_square(data.column_means()), data.mean_square() / 1000)
    # In few dimensions one entry is much of a sample's length, and the weight must not be.
    share = min(1.0, 0.15 * data.X.shape[1] ** 0.5)
    return L1(share * jnp.sqrt(variance))
