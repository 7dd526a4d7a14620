"""Fits any online method to a data set: random batches, and steps that shrink on each plateau."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcode.core import platforms
from jaxcode.core.batches import Data, draw_rows
from jaxcode.core.lazy import is_lazy
from jaxcode.core.loop import fit_inside
from jaxcode.core.method import Learner, OnlineMethod, Review, Seed
from jaxcode.core.status import Status

_EVALUATION_ROWS = 2048
_ROWS_A_ROUND = 16384
# The step halves after this many rounds without progress.
_PATIENCE = 2
_HALVINGS_TO_REFINE = 3
# Smaller batches would leave an accelerator idle. These reach the same loss in fewer steps.
_ACCELERATOR_BATCH_ROWS = 4096
_ACCELERATOR_STEP_RATIO = 4


def evaluation_rows(data: Data, seed: Seed) -> Int[Array, " rows"] | None:
    """The fixed rows on which all restarts are judged, or None if the data is small enough."""
    n, size = len(data.X), min(_EVALUATION_ROWS, data.n_resident)
    if n <= size and not is_lazy(data.X):
        return None
    return draw_rows(data.weights, n, size, seed.shared_key)


class _State(NamedTuple):
    learned: Any
    evaluation: Int[Array, " rows"] | None
    """The fixed rows that reviews use, or None for all the data."""
    best: Float[Array, ""]
    idle: Int[Array, ""]
    halvings: Int[Array, ""]


class Minibatch(Learner):
    """Stochastic learning. A `batch_size` of None gives every step all the data."""

    method: OnlineMethod
    batch_size: int | None
    tol: float = eqx.field(default=3e-4, static=True)
    opening: Learner | None = None
    """A learner that first fits a sample of the rows. The batches then only refine its model."""
    n_halvings: int = eqx.field(default=6, static=True)
    """How often the step halves before the last plateau."""
    is_default_size: bool = eqx.field(default=False, static=True)
    """Whether the method chose `batch_size`, which an accelerator may then raise."""

    success: ClassVar[Status] = Status.plateau

    @property
    def defaults(self) -> tuple[float, int]:
        return self.tol, 50_000

    @property
    def period(self) -> int:
        if self.batch_size is None:
            return 32
        step_count = min(_ROWS_A_ROUND // self.batch_size, 512)
        return max(step_count // (_ACCELERATOR_STEP_RATIO if self._is_enlarged else 1), 8)

    @property
    def _is_enlarged(self) -> bool:
        return self.is_default_size and platforms.is_accelerated()

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        evaluation = None if self.batch_size is None else evaluation_rows(data, seed)
        best = jnp.array(jnp.finfo(data.X.dtype).max, data.X.dtype)
        halvings = jnp.int32(0 if self.opening is None else _HALVINGS_TO_REFINE)
        if self.opening is not None:
            sample = data.draw(data.n_resident, seed.key)
            init = fit_inside(self.opening, sample, init, seed)
        return _State(
            self.method._start(data, init, seed), evaluation, best, jnp.int32(0), halvings
        )

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        batch_size = self.batch_size
        if batch_size is not None and self._is_enlarged:
            batch_size = max(batch_size, min(_ACCELERATOR_BATCH_ROWS, data.n_resident))
        batch = data.batch(batch_size, key)
        rate = 0.5 ** state.halvings.astype(data.X.dtype)
        learned, loss = self.method._update(state.learned, batch, rate, key)
        return state._replace(learned=learned), loss

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        loss = self.method._evaluate(state.learned, data.at(state.evaluation))
        progressed = state.best - loss > tol * jnp.abs(loss)
        idle = jnp.where(progressed, 0, state.idle + 1)
        stuck = idle >= _PATIENCE
        state = state._replace(
            best=jnp.where(progressed | stuck, loss, state.best),
            idle=jnp.where(stuck, 0, idle),
            halvings=state.halvings + stuck.astype(jnp.int32),
        )
        return Review(state, loss, state.halvings > self.n_halvings)

    def model(self, state: _State) -> Any:
        return self.method._model(state.learned)
