"""Trains a network, removes units for as long as the criterion gains, then meets the target error.

Descent alone leaves twins: two units that share one cause, neither of which can shrink first.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode.core.batches import Data
from jaxcode.core.linalg import divide
from jaxcode.core.method import Learner, OnlineMethod, Review, Seed
from jaxcode.core.minibatch import evaluation_rows
from jaxcode.core.status import Status
from jaxcode.core.trees import select
from jaxcode.lococode import surgery
from jaxcode.lococode.autoencoder import Training, inputs_of
from jaxcode.lococode.network import Network

SEARCH_SLACK = 1.4
"""While units are being chosen, the error may exceed its target by this factor."""
LEAST_PRESSURE = 0.02

_ROUND = 400
_OPENING_ROUNDS = 10
# The search ends once this many of the weakest units have each proved worth keeping.
_REFUSALS = 3
_EASING_RATE = 0.3
_EASING_ROUNDS = 3


class _Judged(NamedTuple):
    training: Training
    criterion: Float[Array, ""]
    error: Float[Array, ""]


class _State(NamedTuple):
    training: Training
    best: _Judged
    evaluation: Int[Array, " rows"] | None
    spared: Bool[Array, " k"]
    """Units whose removal was tried, and refused."""
    n_refusals: Int[Array, ""]
    n_eased: Int[Array, ""]
    """Rounds of easing since the units last changed."""
    n_steps: Int[Array, ""]


class Pruning(Learner):
    """A plateau is when no removal is left to try, and the error is on target or has stalled."""

    method: OnlineMethod
    batch_size: int | None
    starts: int
    spends_target: bool
    """Whether to remove any unit that the target error can spare, whatever the criterion says."""

    success: ClassVar[Status] = Status.plateau

    @property
    def defaults(self) -> tuple[float, int]:
        return 5e-3, 200_000

    @property
    def period(self) -> int:
        return _ROUND

    def with_restarts(self, restarts: int) -> tuple[Learner, int]:
        return self, restarts * self.starts

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        training = self.method._start(data, init, seed)._replace(easing=jnp.array(False))
        worst, none = jnp.array(jnp.finfo(data.X.dtype).max, data.X.dtype), jnp.int32(0)
        spared, rows = jnp.zeros_like(training.network.active), evaluation_rows(data, seed)
        return _State(training, _Judged(training, worst, worst), rows, spared, none, none, none)

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        batch = data.batch(self.batch_size, key)
        # Every round that is judged ends with short steps, so that noise does not decide.
        left = 1 - (state.n_steps % _ROUND).astype(data.X.dtype) / _ROUND
        settling = state.n_steps >= (_OPENING_ROUNDS - 1) * _ROUND
        rate = jnp.where(settling, jnp.minimum(1.5 * left, 1), 1)
        rate = jnp.where(state.training.easing, _EASING_RATE * rate, rate)
        training, loss = self.method._update(state.training, batch, rate, key)
        return state._replace(training=training, n_steps=state.n_steps + 1), loss

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        rows = data.at(state.evaluation)
        network = state.training.network
        inputs = inputs_of(network, rows)
        error = network.scale**2 * network.error(inputs)
        now = _Judged(state.training, self.method._evaluate(state.training, rows), error)
        opening = state.n_steps < _OPENING_ROUNDS * _ROUND
        state, done = jax.lax.switch(
            jnp.where(opening, 0, 1 + state.training.easing.astype(int)),
            [
                lambda: (_open(state, now, inputs), jnp.array(False)),
                lambda: (_search(state, now, inputs, self.spends_target), jnp.array(False)),
                lambda: _ease(state, now, inputs, tol),
            ],
        )
        # A restart that misses the target loses to any that meets it.
        excess = jnp.maximum(divide(error, network.target_error) - 1.02, 0)
        return Review(state, state.best.criterion + 100 * excess, done)

    def model(self, state: _State) -> Network:
        return self.method._model(state.best.training)


def _open(state: _State, now: _Judged, inputs: Data) -> _State:
    """Begin the last opening round as each trial begins, so that the first one is judged fairly."""
    network, last = now.training.network, state.n_steps == (_OPENING_ROUNDS - 1) * _ROUND
    network = select(last, surgery.softened(network, inputs), network)
    return state._replace(training=now.training._replace(network=network), best=now)


def _search(state: _State, now: _Judged, inputs: Data, spends_target: bool) -> _State:
    """Keep or undo the last removal, and try the next."""
    best, network = state.best, now.training.network
    removed = best.training.network.active & ~network.active
    allowed = jnp.maximum(SEARCH_SLACK * network.target_error, 1.01 * best.error)
    kept = ~removed.any() | ((now.error <= allowed) & (now.criterion < best.criterion))
    kept |= spends_target & (now.error <= network.target_error)
    spared = state.spared | (removed & ~kept)
    n_refusals = jnp.where(kept, 0, state.n_refusals + 1)

    best = select(kept, now, best)
    network = surgery.without_idle(best.training.network, inputs)
    best = best._replace(training=best.training._replace(network=network))
    candidates = network.active & ~spared
    going = (n_refusals < _REFUSALS) & candidates.any()
    network = select(going, surgery.without_weakest(network, inputs, candidates), network)
    training = best.training._replace(network=surgery.softened(network, inputs), easing=~going)
    return state._replace(training=training, best=best, spared=spared, n_refusals=n_refusals)


def _ease(state: _State, now: _Judged, inputs: Data, tol: Array) -> tuple[_State, Array]:
    """Stop if the error is within its target. If it has stalled above, bring a unit back."""
    network, n_eased = now.training.network, state.n_eased + 1
    settled, met = n_eased >= _EASING_ROUNDS, now.error <= network.target_error
    stalled = settled & ~met & (now.error > state.best.error - tol * now.error)
    stalled &= now.training.pressure < 2 * LEAST_PRESSURE
    pressure = jnp.where(met, now.training.pressure, now.training.pressure / 2)
    grow = stalled & ~network.active.all()
    network = select(
        grow, surgery.with_new_unit(surgery.softened(network, inputs), inputs), network
    )
    state = state._replace(
        training=now.training._replace(network=network, pressure=pressure),
        # Restarts are compared as the search left them, under one pressure; a new unit counts too.
        best=now._replace(criterion=state.best.criterion + grow.astype(tol.dtype)),
        n_eased=jnp.where(grow, 0, n_eased),
    )
    return state, (settled & met) | (stalled & ~grow)
