"""Nonlinear factor analysis, with Gaussian or with independent sources."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode.core import arguments, checks, devices, gradient, offsets
from jaxcode.core.batches import Data, observed
from jaxcode.core.linalg import divide
from jaxcode.core.loop import fit_inside
from jaxcode.core.method import Learner, OnlineMethod, Seed
from jaxcode.core.minibatch import Minibatch
from jaxcode.core.trees import with_fields
from jaxcode.losses.ensemble import ACTIVATIONS, Unknowns
from jaxcode.nonlinear import natural, sweeps
from jaxcode.nonlinear.beliefs import USED, Beliefs, cost, count, informed_share, pack_root
from jaxcode.nonlinear.inference import settle
from jaxcode.nonlinear.model import BayesianNetwork
from jaxcode.nonlinear.starts import linear_start

_FULL_BATCH_ROWS = 5000
_BATCH_ROWS = 512
_MOMENTUM = optax.chain(optax.clip(1.0), optax.sgd(0.05, momentum=0.9))


class _Learned(NamedTuple):
    model: BayesianNetwork
    optimizer: Any
    informed: Float[Array, " k"]
    counting: Bool[Array, ""]
    """Whether each batch adds to `n_samples`, since nobody gave it."""
    age: Float[Array, ""]


class NonlinearFA(OnlineMethod):
    """Learn `x = g(sA + a) B + b + noise` with Gaussian sources, by minimising `ensemble_cost`.

    Args:
        n_sources: the number of sources. Unused ones switch themselves off.
        hidden: the number of hidden units. So do they.
        activation: `g`: `"asinh"`, or the paper's `"tanh"`, which flattens heavy tails.
        factorial: whether each row's sources have a factorial posterior, as in the paper, in place
            of a full covariance.
        optimizer: any optax optimiser. The default is natural-gradient L-BFGS.
    """

    n_sources: int = eqx.field(static=True)
    hidden: int = eqx.field(static=True)
    activation: str = eqx.field(static=True)
    factorial: bool = eqx.field(static=True)
    optimizer: optax.GradientTransformation | None = eqx.field(static=True)

    def __init__(
        self,
        n_sources: int,
        hidden: int = 50,
        *,
        activation: str = "asinh",
        factorial: bool = False,
        optimizer: optax.GradientTransformation | None = None,
    ):
        self.n_sources = arguments.count(n_sources, "n_sources")
        self.hidden = arguments.count(hidden, "hidden")
        self.activation = arguments.choice(activation, "activation", tuple(ACTIVATIONS))
        self.factorial = bool(factorial)
        self.optimizer = arguments.optimizer(optimizer)

    @property
    def _shape(self) -> tuple[int, int, int]:
        """The numbers of sources, hidden units, and Gaussians in a source."""
        return self.n_sources, self.hidden, 1

    @property
    def _size(self) -> int:
        return self.n_sources if self.n_live is None else int(self.n_live)

    def _with_idle(self, room: int) -> "NonlinearFA":
        """The same method with idle sources up to `room`, which feed no hidden unit."""
        return with_fields(self, n_sources=room, n_live=np.int32(self.n_sources))

    @property
    def _live(self) -> Bool[Array, "k 1"]:
        n_live = self.n_sources if self.n_live is None else self.n_live
        return jnp.arange(self.n_sources, dtype=jnp.int32)[:, None] < n_live

    def _origin(self, data: Data) -> Array:
        return offsets.typical_row(data)

    def _reads_files(self, shape: tuple[int, ...]) -> bool:
        return shape[0] > _FULL_BATCH_ROWS

    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        if init is None:
            return None
        components = checks.components(init, (self.n_sources, data.X.shape[1]))
        if not isinstance(init, BayesianNetwork):
            return components
        u = init.unknowns
        found = (*u.A.mean.shape, u.source_scale.mean.shape[1]), u.activation
        if found != (self._shape, self.activation):
            raise ValueError(
                f"init has the sizes and activation {found}; this fit needs "
                f"{self._shape, self.activation}. Pass init.components to start from those alone."
            )
        return init.unshifted(origin)

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        if batch_size is None and len(data.X) > _FULL_BATCH_ROWS:
            batch_size = _BATCH_ROWS
        if batch_size is not None and batch_size < len(data.X):
            return Minibatch(self, batch_size, tol=2e-4)
        return self._sweeps()

    def _sweeps(self) -> Learner:
        if self.optimizer is None:
            return sweeps.NaturalSweeps(self)
        return sweeps.OptaxSweeps(self, self.optimizer)

    def _first(self, data: Data, init: Any, seed: Seed) -> tuple[BayesianNetwork, Beliefs, int]:
        """The model and beliefs to start from, and their stage of the schedule."""
        if isinstance(init, BayesianNetwork):
            model = dataclasses.replace(init, n_samples=count(data), factorial=self.factorial)
            mean, root = settle(model.unknowns, sweeps.own_rows(model, data), self.factorial)
            stage = sweeps.MIXTURES if self._shape[2] > 1 else sweeps.GAUSSIAN
            return model, Beliefs(model.unknowns, mean, pack_root(root, self.factorial)), stage
        mean, (low, high) = data.column_means(), data.column_range()
        squares = data._replace(X=observed(data.X - mean, data.mask) ** 2).column_means()
        scale = jnp.where(high > low, jnp.sqrt(squares), 0)[0]
        # A feature that is constant here may yet vary in later batches.
        scale = jnp.where(scale > 0, scale, 1e-3 * scale.max())
        nothing: Any = None
        used = jnp.ones(self.n_sources, bool)
        model = BayesianNetwork(
            mean[0], 0 * scale, nothing, scale, count(data), used, self.factorial
        )
        components = None if init is None else model.standardised(Data(init)).X
        rows = sweeps.own_rows(model, data)
        # The data's own units often tell which way it unfolds, but they may not drown a feature.
        emphasis = divide(scale, scale.max()).clip(0.3)
        chance = jax.random.uniform(jax.random.fold_in(seed.key, 1), scale.shape, scale.dtype, 0.2)
        emphasis *= jnp.where(seed.is_first, 1, chance)
        beliefs = linear_start(
            rows,
            self._shape,
            self._live,
            self.activation,
            emphasis,
            components,
            self.factorial,
            seed.key,
        )
        return dataclasses.replace(model, unknowns=beliefs.unknowns), beliefs, sweeps.SOURCES_HELD

    def _start(self, data: Data, init: Any, seed: Seed) -> _Learned:
        # Batches are good at refining a network, and poor at finding one: a sample does that.
        size = min(max(2**20 // self.n_sources**2, 256), 2048)
        sample = data.at_most(size, seed.key)
        model = devices.alone(fit_inside, self._sweeps(), sample, init, seed)
        n_samples = count(data) if seed.n_samples is None else seed.n_samples
        return _Learned(
            dataclasses.replace(model, n_samples=n_samples),
            gradient.start_optimizer(self.optimizer or _MOMENTUM, model.unknowns),
            model.active_sources.astype(n_samples.dtype),
            jnp.array(seed.n_samples is None),
            0 * n_samples,
        )

    def _update(
        self, learned: _Learned, batch: Data, rate: Array | None, key: PRNGKeyArray
    ) -> tuple[_Learned, Array]:
        model = learned.model
        rows, n_samples = sweeps.own_rows(model, batch), model.n_samples
        if rate is None:
            n_samples += jnp.where(learned.counting, count(batch), 0)
            rate = 1 / (1 + learned.age / 300)
        # Steps shrink with the batch, so that any batch size learns alike from a given row.
        trust = jnp.minimum(batch.n_counted / _BATCH_ROWS, 1)
        sources = settle(model.unknowns, rows, self.factorial, hurried=True)

        def batch_cost(unknowns: Unknowns) -> Array:
            return cost(unknowns, sources, rows, n_samples)

        loss, slope = jax.value_and_grad(batch_cost)(model.unknowns)
        if self.optimizer is None:
            layers = natural.layer_metrics(model.unknowns, sources, rows, n_samples)
            slope = natural.for_unknowns(layers, model.unknowns, slope, n_samples)
            rate *= trust
        unknowns, state, _ = gradient.descend(
            self.optimizer or _MOMENTUM,
            learned.optimizer,
            model.unknowns,
            batch_cost,
            rate,
            (loss, slope),
        )
        unknowns = eqx.tree_at(
            lambda u: u.A.mean, unknowns, jnp.where(self._live, unknowns.A.mean, 0)
        )
        news = informed_share(sources, batch.shares) - learned.informed
        informed = learned.informed + trust / 10 * news
        model = dataclasses.replace(
            model, unknowns=unknowns, n_samples=n_samples, active_sources=informed > USED
        )
        moved = _Learned(model, state, informed, learned.counting, learned.age + trust)
        return moved, loss + model.units_cost(batch)

    def _evaluate(self, learned: _Learned, batch: Data) -> Array:
        # A cost may be near zero; this is positive, and its relative changes are nats an entry.
        model = learned.model
        centred = batch._replace(X=batch.X - model.mean[None])
        nats = model._objective(centred) - model.units_cost(batch)
        return jnp.exp(jnp.minimum(nats / batch.X.shape[1], 50))

    def _model(self, learned: _Learned) -> BayesianNetwork:
        return learned.model.ordered()


class NonlinearIFA(NonlinearFA):
    """`NonlinearFA`, then an ICA rotation, then sources that are each a mixture of three Gaussians.

    It takes the same arguments.
    """

    if TYPE_CHECKING:  # a type checker would otherwise derive one from the fields
        __init__ = NonlinearFA.__init__

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.n_sources, self.hidden, 3
