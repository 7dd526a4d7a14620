"""Picard (Ablin et al. 2018): L-BFGS in relative steps, preconditioned by a sparse Hessian."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcode import projections
from jaxcode.core import platforms
from jaxcode.core.batches import Data
from jaxcode.core.linalg import divide, matmul, row_dot, row_norm, unit_rows
from jaxcode.core.method import Learner, Review, Seed
from jaxcode.core.quasi_newton import Search, Slope
from jaxcode.core.status import Status
from jaxcode.core.trees import select, when
from jaxcode.ica.fastica import compute_fixed_point_update
from jaxcode.ica.objectives import Contrast, Filters, Likelihood, log_normaliser
from jaxcode.ica.sources import DEFAULTS, Sources, curvatures, measure, white_sample
from jaxcode.ica.whitened import Learned, first_filters

_MEMORY = 10
_LEAST_CURVATURE = 0.01
# The Hessian's costly part changes slowly, so it is measured once in this many steps.
_REFRESH = 8
_OPENING_STEPS = 16
# Enough for singular values down to 1e-4 of the Frobenius norm.
_NEWTON_SCHULZ_STEPS = 28


class _State(NamedTuple):
    W: Filters
    sources: Sources
    signs: Float[Array, " k"]
    search: Search
    dependence: Float[Array, "k k"]
    """The covariance of `g′(yᵢ)` and `yⱼ²`, which independent sources would not have."""
    age: Int[Array, ""]
    n_switches: Float[Array, ""]


class Picard(Learner):
    """Optimal when no entry of the relative gradient exceeds `tol`."""

    contrast: str = eqx.field(static=True)

    success: ClassVar[Status] = Status.optimal
    orthogonal: ClassVar[bool]

    @property
    def defaults(self) -> tuple[float, int]:
        return DEFAULTS

    @abc.abstractmethod
    def _move(self, W: Filters, step: Array) -> Filters:
        """The filters after a relative step."""

    @abc.abstractmethod
    def _slope(self, W: Filters, sources: Sources, signs: Array) -> Slope:
        """The loss, and its gradient in the relative step."""

    @abc.abstractmethod
    def _precondition(self, state: _State, gradient: Array) -> Array:
        """The gradient, divided by the approximate Hessian."""

    def start(self, data: Data, init: Array | None, seed: Seed) -> _State:
        n, k = data.X.shape
        W = first_filters(data, k, init, seed.key)
        if init is None or self.orthogonal:
            W = projections.orthonormal(W)
        if init is None:
            # FastICA's long leaps, on a sample, land in better valleys than descent would.
            rows = white_sample(data, max(4096, 64 * k, min(n // 24, data.n_resident)), seed.key)
            W = _run_fastica(rows, W, self.contrast)
        zeros = jnp.zeros_like(W)
        sources, search = Sources(zeros[0], zeros, zeros[0]), Search.start(W, _MEMORY)
        return _State(W, sources, zeros[0] + 1, search, zeros, jnp.int32(0), zeros[0, 0])

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        W, search = self._move(state.W, state.search.step), state.search
        sources = measure(data, W, self.contrast)
        here = self._slope(state.W, state.sources, state.signs)
        there = self._slope(W, sources, state.signs)
        accepted = search.accepts(here, there, len(W) + jnp.abs(sources.values).sum())

        variances = row_dot(W, W)[:, 0]
        state = state._replace(age=state.age + 1)
        due, expected = (state.age % _REFRESH == 0) & accepted, jnp.outer(sources.slopes, variances)
        dependence = when(
            due, lambda: curvatures(data, W, self.contrast) - expected, state.dependence
        )
        signs = _signs(state, sources.slopes * variances - jnp.diag(sources.coupling))
        switched = (signs != state.signs).any()
        moved = state._replace(
            W=W,
            sources=sources,
            signs=signs,
            dependence=dependence,
            n_switches=state.n_switches + switched.astype(W.dtype),
        )
        learned = search.remember(there.gradient - here.gradient)
        learned = select(switched, Search.start(W, _MEMORY), learned)
        gradient = self._slope(W, sources, signs).gradient
        moved = moved._replace(search=learned.aim(gradient, lambda g: self._precondition(moved, g)))
        state = select(accepted, moved, state._replace(search=search.shorten(here, there)))
        return state, self._slope(state.W, state.sources, state.signs).loss

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        slope = self._slope(state.W, state.sources, state.signs)
        return Review(state, slope.loss, state.sources.steepest(slope.gradient) <= tol)


def _run_fastica(rows: Data, W: Filters, contrast: str) -> Filters:
    """Orthonormal filters after `_OPENING_STEPS` fixed-point updates."""
    is_accelerated = platforms.is_accelerated()

    def update(_: Array, W: Filters) -> Filters:
        W = compute_fixed_point_update(W, measure(rows, W, contrast))
        if is_accelerated:  # an SVD there is a long sequence of tiny kernels
            return _orthonormalise(divide(W, jnp.linalg.norm(W)), _NEWTON_SCHULZ_STEPS)
        return projections.orthonormal(W)

    W = jax.lax.fori_loop(0, _OPENING_STEPS, update, W)
    return projections.orthonormal(W) if is_accelerated else W


def _orthonormalise(W: Filters, step_count: int) -> Filters:
    """Newton-Schulz steps towards the nearest orthogonal matrix, from singular values below √3."""
    return jax.lax.fori_loop(0, step_count, lambda _, m: 1.5 * m - matmul(matmul(m, m.T), m) / 2, W)


def _signs(state: _State, peakedness: Array) -> Array:
    """Which sources count as super-Gaussian."""
    # A nearly Gaussian source could switch for ever, so switching gets harder with time.
    margin = 1e-3 * jnp.maximum(state.n_switches - 30, 0)
    return jnp.where(state.signs * peakedness < -margin, -state.signs, state.signs)


class OrthogonalPicard(Picard):
    """Picard-O: the sources stay uncorrelated."""

    orthogonal: ClassVar[bool] = True

    def _move(self, W: Filters, step: Array) -> Filters:
        # exp(step), by squaring a short series; the last line removes what rounding added.
        identity, small = jnp.eye(len(W), dtype=W.dtype), step / 16
        turn = identity + matmul(small, identity + matmul(small, identity / 2 + small / 6))
        W = matmul(jax.lax.fori_loop(0, 4, lambda _, m: matmul(m, m), turn), W)
        return _orthonormalise(W, 2)

    def _slope(self, W: Filters, sources: Sources, signs: Array) -> Slope:
        return Slope(jnp.sum(signs * sources.values), sources.torque(signs))

    def _precondition(self, state: _State, gradient: Array) -> Array:
        half = state.signs[:, None] * (state.sources.peakedness[:, None] + state.dependence) / 2
        return gradient / jnp.maximum(half + half.T, _LEAST_CURVATURE)

    def model(self, state: _State) -> Learned:
        return Learned(state.W, Contrast(state.signs, self.contrast))


class FreePicard(Picard):
    """The maximum of the likelihood, with the densities of extended Infomax."""

    orthogonal: ClassVar[bool] = False

    def _move(self, W: Filters, step: Array) -> Filters:
        return W + matmul(step, W)

    def _slope(self, W: Filters, sources: Sources, signs: Array) -> Slope:
        covariance = matmul(W, W.T)
        energy = jnp.trace(covariance) / 2 + jnp.sum(signs * sources.raw_values(self.contrast))
        loss = energy + log_normaliser(signs) - jnp.linalg.slogdet(W)[1]
        identity = jnp.eye(len(W), dtype=W.dtype)
        return Slope(loss, covariance + signs[:, None] * sources.coupling - identity)

    def _precondition(self, state: _State, gradient: Array) -> Array:
        # Entries (i, j) and (j, i) share the block [[h, 1], [1, hᵀ]].
        variances, signs = row_dot(state.W, state.W).T, state.signs[:, None]
        h = variances + signs * (state.sources.slopes[:, None] * variances + state.dependence)
        lowest = (h + h.T - jnp.sqrt((h - h.T) ** 2 + 4)) / 2
        lifted = h + jnp.maximum(_LEAST_CURVATURE - lowest, 0)
        paired = (lifted.T * gradient - gradient.T) / (lifted * lifted.T - 1)
        return jnp.where(jnp.eye(len(h), dtype=bool), gradient / (1 + jnp.maximum(h, 0)), paired)

    def model(self, state: _State) -> Learned:
        return Learned(unit_rows(state.W), Likelihood(state.signs, row_norm(state.W)[:, 0]))
