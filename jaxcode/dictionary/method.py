"""What all dictionary methods share: their checks, their choice of learner, and online learning."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from jaxcode import losses
from jaxcode.core import arguments, checks, divergence, gradient, offsets
from jaxcode.core.batches import Data
from jaxcode.core.lazy import is_lazy
from jaxcode.core.linalg import divide
from jaxcode.core.method import Learner, OnlineMethod, Seed
from jaxcode.core.minibatch import Minibatch
from jaxcode.core.stored import Stored
from jaxcode.core.trees import with_fields
from jaxcode.dictionary.constraints import Atoms, WithIdle
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.starts import replace_weakest
from jaxcode.dictionary.updates import Memory, Rule, Statistics

# An atom worth under this share of the mean is restarted, while steps are long enough to train it.
_WEAK = 0.1
_RESTART_PACE = 0.3
# The share of an atom's life that its average covers.
_AVERAGED = 1 / 6


class Average(NamedTuple):
    """The atoms' recent mean, which lacks the noise that long steps leave in them."""

    atoms: Atoms
    ages: Float[Array, "k 1"]

    def including(self, atoms: Atoms, time: Array, replaced: Array) -> "Average":
        ages = jnp.where(replaced[:, None], 0, self.ages) + time
        share = jnp.minimum(divide(time, _AVERAGED * ages), 1)
        return Average(self.atoms + share * (atoms - self.atoms), ages)


class Learned(NamedTuple):
    model: Dictionary
    gram: Float[Array, "k k"]
    """The running mean of `zᵀz`."""
    variance: Float[Array, ""]
    """The mean square of the data; about its mean, if the codes sum to one."""
    age: Float[Array, ""]
    """Time, in steps on batches large enough to trust."""
    rested: Float[Array, ""]
    """The time since an atom was last restarted."""
    memory: Any
    """The optimiser's state, or else the rule's."""
    average: Average | None = None
    exact: Bool[Array, ""] | None = None
    """Whether a step needs exact codes."""

    @property
    def steady(self) -> Dictionary:
        """The model to judge and to hand over."""
        if self.average is None:
            return self.model
        return dataclasses.replace(self.model, components=self.average.atoms).project()


class DictionaryMethod(OnlineMethod):
    """A penalty, a set of atoms and a start. Subclasses give those, and a full-batch learner."""

    n_components: int = eqx.field(static=True)
    optimizer: optax.GradientTransformation | None = eqx.field(
        default=None, static=True, kw_only=True
    )

    _takes_sparse: ClassVar[bool] = True

    def __init__(self, n_components: int, *, optimizer: optax.GradientTransformation | None = None):
        self.n_components = arguments.count(n_components, "n_components")
        self.optimizer = arguments.optimizer(optimizer)

    @abc.abstractmethod
    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        """The model before any learning."""

    @abc.abstractmethod
    def _full_batch_learner(self, data: Data) -> Learner:
        """The fastest learner that sees all the data at each step."""

    @property
    def _size(self) -> int:
        return self.n_components if self.n_live is None else int(self.n_live)

    def _with_idle(self, room: int) -> "DictionaryMethod":
        """The same method with idle atoms up to `room`, unless they would change it."""
        penalty = getattr(self, "penalty", None)
        if self.optimizer is not None or (penalty is not None and penalty.swappable is None):
            return self
        return with_fields(self, n_components=room, n_live=np.int32(self.n_components))

    def _begin(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        model = self._first_model(data, init, seed)
        if self.n_live is None:
            return model
        constraint = WithIdle(model.constraint, self.n_live, model.penalty.sums_to_one)
        return dataclasses.replace(model, constraint=constraint).project()

    def _finish(self, model: Dictionary, energy: Array) -> Dictionary:
        return self._present(model, energy) if self.n_live is None else model.project()

    def _online_rule(self) -> Rule:
        """How batches move the atoms, without an optimiser."""
        return Rule(sweeps=3)

    def _present(self, model: Dictionary, energy: Array) -> Dictionary:
        """The model as users get it, given each code's mean square."""
        return model.ordered(energy)

    def _widen(self, model: Dictionary, batch: Data) -> Dictionary:
        """The model with any bounds that come from the data widened to take in this batch."""
        return model

    def _constrain(self, learned: Learned, moved: Atoms, rate: Array) -> Atoms:
        """Allowed atoms, after an optimiser's step."""
        return learned.model.constraint.project(moved)

    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        if init is None:
            return None
        raw = getattr(init, "components", init)
        atoms = checks.components(init, (self.n_components, data.X.shape[1]))
        if origin is None:
            return atoms
        remainder = getattr(init, "remainder", None)
        return offsets.centre(raw, atoms, origin) + (0 if remainder is None else remainder)

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        if batch_size is not None and batch_size < len(data.X):
            return Minibatch(self, batch_size)
        if isinstance(data.X, Stored) or (is_lazy(data.X) and self.optimizer is not None):
            size = min(max(1024, 16 * self.n_components), data.n_resident)
            opening = self._full_batch_learner(data) if self.optimizer is None else None
            return Minibatch(self, size, opening=opening)
        return self._full_batch_learner(data) if self.optimizer is None else Minibatch(self, None)

    def _start(self, data: Data, init: Any, seed: Seed) -> Learned:
        is_fitted, sample = isinstance(init, Dictionary), data
        if isinstance(data.X, Stored):
            sample = data.draw(data.n_resident, seed.shared_key)
        model = self._begin(sample, init.components if is_fitted else init, seed)
        model = model if sample is data else self._widen(model, data)
        gram = jnp.zeros((self.n_components,) * 2, data.X.dtype)
        variance = sample.mean_square(sample.column_means() if model.penalty.sums_to_one else 0.0)
        if self.optimizer is None:
            memory = self._online_rule().first_extra(model, sample, is_fitted)
        else:
            memory = gradient.start_optimizer(self.optimizer, model.components)
        return Learned(model, gram, variance, gram[0, 0], gram[0, 0], memory)

    def _update(
        self, learned: Learned, batch: Data, rate: Array | None, key: Array
    ) -> tuple[Learned, Array]:
        model, rule = learned.model, with_fields(self._online_rule(), exact=learned.exact)
        if rate is None:  # outside `fit`, the start saw only the first batch
            model = self._widen(model, batch)
        # Steps shrink with the batch, so that any batch size learns alike from a given row.
        trust = jnp.minimum(batch.n_counted / (8 * self.n_components), 1)
        age = learned.age + trust
        pace = 1 / (1 + learned.age / 100) if rate is None else rate
        codes, statistics = rule.code(model, batch, None, 0.1 * pace)
        blend = jnp.maximum(trust * pace, trust / age)
        gram = learned.gram + blend * (statistics.gram - learned.gram)
        learned = learned._replace(model=model, gram=gram, age=age)
        if self.optimizer is None:
            running = statistics._replace(gram=gram, pull=trust * pace * statistics.pull)
            atoms, memory = rule.move(model, Memory(codes, learned.memory), batch, running)
        else:
            atoms, memory = self._follow_gradient(learned, batch, codes, statistics, rate)

        energy = jnp.diag(gram)
        share = jnp.where((pace > _RESTART_PACE) & (learned.rested >= 2), _WEAK, 0)
        model = dataclasses.replace(model, components=atoms)
        misfit = statistics.loss if model.beta == divergence.SQUARED else energy.sum() / 100
        atoms, replaced = replace_weakest(model, energy, misfit, batch, share, codes)
        model = dataclasses.replace(model, components=atoms)
        if self.optimizer is None:
            memory = rule.forget(model, Memory(codes, memory), replaced).extra
        kept = ~replaced[:, None] & ~replaced[None, :]
        learned = learned._replace(
            model=model,
            memory=memory,
            average=learned.average and learned.average.including(atoms, trust, replaced),
            gram=jnp.where(kept, gram, jnp.diag(jnp.full_like(energy, energy.mean()))),
            rested=jnp.where(replaced.any(), 0, learned.rested + trust),
        )
        return learned, statistics.loss

    def _follow_gradient(
        self, learned: Learned, batch: Data, codes: Array, found: Statistics, rate: Array | None
    ) -> tuple[Atoms, optax.OptState]:
        """A projected gradient step. The optimiser sees a loss and atoms without units."""
        assert self.optimizer is not None
        atoms, penalty = learned.model.components, learned.model.penalty
        per_variance = divide(1, learned.variance)
        size = jnp.sqrt(learned.variance) if penalty.sums_to_one else jnp.ones_like(per_variance)

        def cost(params: Atoms) -> Array:
            X, mask, weights = batch.X, batch.mask, batch.weights
            loss = losses.sparse_coding(
                X, codes, size * params, penalty, mask=mask, weights=weights
            )
            return per_variance * loss

        params, known = (
            divide(atoms, size),
            (per_variance * found.loss, -per_variance * size * found.pull),
        )
        rate = jnp.ones_like(size) if rate is None else rate
        moved, state, _ = gradient.descend(
            self.optimizer, learned.memory, params, cost, rate, known
        )
        return self._constrain(learned, atoms + size * (moved - params), rate), state

    def _evaluate(self, learned: Learned, batch: Data) -> Array:
        rule = with_fields(self._online_rule(), exact=learned.exact)
        return rule.code(learned.steady, batch, None, 1e-3)[1].loss

    def _model(self, learned: Learned) -> Dictionary:
        return self._finish(learned.steady, jnp.diag(learned.gram))
