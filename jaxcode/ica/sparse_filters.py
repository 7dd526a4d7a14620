"""Filters with sparse responses: orthonormal ICA, and reconstruction ICA (Le et al. 2011)."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxcode.core import arguments, gradient
from jaxcode.core.batches import Data
from jaxcode.core.chunks import sweep
from jaxcode.core.linalg import row_norm
from jaxcode.core.method import Learner, OnlineMethod, Review, Seed
from jaxcode.core.minibatch import Minibatch
from jaxcode.core.quasi_newton import Search, Slope
from jaxcode.core.status import Status
from jaxcode.core.trees import select, with_fields
from jaxcode.ica.grouping import grouped_order
from jaxcode.ica.objectives import Filters, Objective, ReconstructiveL1, SmoothL1
from jaxcode.ica.whitened import Learned, WhitenedMethod, first_filters

_ADAM = optax.adam(0.01)
_OPENING_ROWS, _OPENING_STEPS = 16384, 60


class _Learned(NamedTuple):
    W: Filters
    live: Bool[Array, "1 r"]
    """The whitened directions that hold data. A filter in any other would cost nothing."""
    optimizer: Any


class SparseFilters(WhitenedMethod, OnlineMethod):
    """Descends an objective at `project(W)`, so that any optimiser sees a free problem."""

    n_dimensions: int | None = eqx.field(static=True)
    group_size: int = eqx.field(static=True)
    smoothing: Float[Array, ""]
    optimizer: optax.GradientTransformation | None = eqx.field(static=True)

    def __init__(
        self,
        n_components: int,
        *,
        group_size: int = 1,
        smoothing: ArrayLike = 1e-2,
        n_dimensions: int | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ):
        self.n_components = arguments.count(n_components, "n_components")
        self.group_size = arguments.groups(self.n_components, group_size)
        self.smoothing = arguments.setting(smoothing, "smoothing", positive=True)
        self.n_dimensions = arguments.optional_count(n_dimensions, "n_dimensions")
        self.optimizer = arguments.optimizer(optimizer)

    @property
    @abc.abstractmethod
    def _objective(self) -> Objective: ...

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        if batch_size is not None and batch_size < len(data.X):
            return Minibatch(self, batch_size)
        return _QuasiNewton(self) if self.optimizer is None else Minibatch(self, None)

    def _project(self, W: Filters, live: Array) -> Filters:
        return jnp.where(live, self._objective.project(jnp.where(live, W, 0)), 0)

    def _slope(self, W: Filters, live: Array, data: Data) -> Slope:
        """The loss at `project(W)`, and its gradient in `W`."""

        def part(shares: Array, x: Array) -> tuple[None, tuple[Array, Array]]:
            def cost(W: Filters) -> Array:
                return shares.sum() * self._objective.value(Data(x, None, shares), W)

            return None, jax.value_and_grad(cost)(allowed)

        allowed, pull_back = jax.vjp(lambda W: self._project(W, live), W)
        loss, slope = sweep(part, data.shares, data.X)[1]
        return Slope(loss, pull_back(slope)[0])

    def _start(self, data: Data, init: Any, seed: Seed) -> _Learned:
        live = jnp.subtract(*data.column_range()) < 0
        W = self._project(first_filters(data, self.n_components, init, seed.key), live)
        if self.group_size > 1 and init is None:
            W = self._grouped_start(data, seed)
        return _Learned(W, live, gradient.start_optimizer(self.optimizer or _ADAM, W))

    def _grouped_start(self, data: Data, seed: Seed) -> Filters:
        """Single filters, then sorted into groups: descent cannot swap two that are misplaced."""
        learner = _QuasiNewton(with_fields(self, group_size=1))
        rows = data.at_most(_OPENING_ROWS, seed.key)
        state = jax.lax.fori_loop(
            0,
            _OPENING_STEPS,
            lambda _, state: learner.step(state, rows, seed.key)[0],
            learner.start(rows, None, seed),
        )
        return state.learned.W[grouped_order(rows, state.learned.W, self.group_size)]

    def _update(
        self, learned: _Learned, batch: Data, rate: Array | None, key: PRNGKeyArray
    ) -> tuple[_Learned, Array]:
        W, live, state = learned
        W, state, loss = gradient.descend(
            self.optimizer or _ADAM,
            state,
            W,
            lambda W: self._objective.value(batch, self._project(W, live)),
            rate,
            self._slope(W, live, batch),
        )
        return _Learned(self._project(W, live), live, state), loss

    def _evaluate(self, learned: _Learned, batch: Data) -> Array:
        return self._slope(learned.W, learned.live, batch).loss

    def _model(self, learned: _Learned) -> Learned:
        return Learned(learned.W, self._objective)


class OrthonormalICA(SparseFilters):
    """On whitened data, minimise the mean of `Σ √((Wx)² + smoothing)` with `WWᵀ = I`.

    Args:
        n_components: the number of filters, at most the rank of the data.
        group_size: how many squared responses share a root. Above one, it finds independent
            subspaces.
        smoothing: rounds off the absolute value; the responses have unit variance.
        n_dimensions: how many principal directions to search; by default, all.
        optimizer: any optax optimiser. The default is L-BFGS, or Adam for batches.
    """

    if TYPE_CHECKING:  # a type checker would otherwise derive one from the fields
        __init__ = SparseFilters.__init__

    @property
    def _objective(self) -> Objective:
        return SmoothL1(self.smoothing, self.group_size)

    def __check_init__(self) -> None:
        if self.n_dimensions is not None and self.n_dimensions < self.n_components:
            raise ValueError("n_dimensions must be at least n_components; RICA allows fewer.")

    def _dimensions(self) -> tuple[int | None, int]:
        return self.n_dimensions, self.n_dimensions or self.n_components


class RICA(SparseFilters):
    """On whitened data, minimise the mean of `weight · Σ √((Wx)² + smoothing) + ½‖WᵀWx − x‖²`.

    The filters have unit length, and may outnumber the features. `weight` trades sparse responses
    for distinct filters. The other arguments are those of `OrthonormalICA`.
    """

    weight: Float[Array, ""]

    def __init__(
        self,
        n_components: int,
        weight: ArrayLike = 0.5,
        *,
        group_size: int = 1,
        smoothing: ArrayLike = 1e-2,
        n_dimensions: int | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ):
        super().__init__(
            n_components,
            group_size=group_size,
            smoothing=smoothing,
            n_dimensions=n_dimensions,
            optimizer=optimizer,
        )
        self.weight = arguments.setting(weight, "weight")

    @property
    def _objective(self) -> Objective:
        return ReconstructiveL1(self.weight, self.smoothing, self.group_size)

    def _dimensions(self) -> tuple[int | None, int]:
        return self.n_dimensions, self.n_dimensions or 1


class _State(NamedTuple):
    learned: _Learned
    slope: Slope
    search: Search


class _QuasiNewton(Learner):
    """Optimal when no filter's gradient is longer than `tol` times the weight of its sparsity."""

    method: SparseFilters

    success: ClassVar[Status] = Status.optimal

    @property
    def defaults(self) -> tuple[float, int]:
        return 3e-4, 10_000

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        learned = self.method._start(data, init, seed)._replace(optimizer=None)
        nothing = jnp.zeros_like(learned.W)
        return _State(learned, Slope(nothing[0, 0], nothing), Search.start(nothing, 10))

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        (W, live, _), here, search = state
        W = self.method._project(W + search.step, live)
        there = self.method._slope(W, live, data)
        learned = search.remember(there.gradient - here.gradient)
        learned = learned.aim(there.gradient, lambda g: learned.last_scale() * g)
        state = select(
            search.accepts(here, there, there.loss),
            _State(_Learned(W, live, None), there, learned),
            state._replace(search=search.shorten(here, there)),
        )
        return state, state.slope.loss

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        loss, slope = state.slope
        return Review(state, loss, row_norm(slope).max() <= tol * self._size(loss))

    def _size(self, loss: Array) -> Array:
        """The weight of one filter's sparsity, which the gradient scales with."""
        return jnp.maximum(getattr(self.method, "weight", jnp.ones_like(loss)), 0.01)

    def model(self, state: _State) -> Learned:
        return self.method._model(state.learned)
