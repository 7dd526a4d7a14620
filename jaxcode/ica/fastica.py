"""Symmetric FastICA (Hyvärinen 1999), damped when its steps swing back and forth."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode import projections
from jaxcode.core.batches import Data
from jaxcode.core.linalg import matmul
from jaxcode.core.method import Learner, Review, Seed
from jaxcode.core.status import Status
from jaxcode.ica.objectives import Contrast, Filters
from jaxcode.ica.sources import DEFAULTS, Sources, measure
from jaxcode.ica.whitened import Learned, first_filters


def compute_fixed_point_update(W: Filters, sources: Sources) -> Filters:
    """`E[g(y) x] − E[g′(y)] W`: FastICA's next filters, before they are orthonormalised."""
    # The signs keep each filter from flipping at every step, which changes nothing else.
    update = sources.signs[:, None] * (jnp.diag(sources.slopes) - sources.coupling)
    return matmul(update, W)


def leap(W: Filters, sources: Sources, damping: Array | float = 0.0) -> Filters:
    """`W ← orthonormal(E[g(y) x] − E[g′(y)] W)`."""
    return projections.orthonormal(compute_fixed_point_update(W, sources) + damping * W)


class _State(NamedTuple):
    W: Filters
    sources: Sources
    damping: Float[Array, ""]

    @property
    def gradient(self) -> Float[Array, "k k"]:
        return self.sources.torque(self.sources.signs)

    @property
    def loss(self) -> Float[Array, ""]:
        return jnp.sum(self.sources.signs * self.sources.values)


class FastICA(Learner):
    """Optimal when no entry of the relative gradient exceeds `tol`."""

    contrast: str = eqx.field(static=True)

    success: ClassVar[Status] = Status.optimal

    @property
    def defaults(self) -> tuple[float, int]:
        return DEFAULTS

    def start(self, data: Data, init: Array | None, seed: Seed) -> _State:
        W = projections.orthonormal(first_filters(data, data.X.shape[1], init, seed.key))
        return _State(W, measure(data, W, self.contrast), jnp.zeros((), W.dtype))

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        W = leap(*state)
        moved = _State(W, measure(data, W, self.contrast), state.damping)
        before = state.gradient
        swung = jnp.sum(moved.gradient * before) < -0.7 * jnp.sum(before**2)
        more = 1.5 * state.damping + jnp.abs(state.sources.peakedness).mean() / 50
        return moved._replace(damping=jnp.where(swung, more, 0.95 * state.damping)), moved.loss

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        return Review(state, state.loss, state.sources.steepest(state.gradient) <= tol)

    def model(self, state: _State) -> Learned:
        return Learned(state.W, Contrast(state.sources.signs, self.contrast))
