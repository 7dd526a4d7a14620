"""PCA with missing entries: EM for probabilistic PCA, with the coordinates refitted each step."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcode.core.batches import Data, observed
from jaxcode.core.chunks import sweep
from jaxcode.core.linalg import divide, einsum, epsilon, invert_stack, matmul, row_dot
from jaxcode.core.method import Learner, Review, Seed
from jaxcode.core.spectrum import leading_directions
from jaxcode.core.status import Status
from jaxcode.ica.principal import PrincipalComponents, rows_a_chunk

_IDLE_ROUNDS = 20


class _Sums(NamedTuple):
    """Weighted means over rows, where `u` is a row's coordinates with a one appended."""

    grams: Float[Array, "m m d"]
    """`uᵀu`, over the rows in which each feature is observed."""
    gram: Float[Array, "m m"]
    pull: Float[Array, "m d"]
    """`uᵀ residual`, with the posterior's spread counted."""
    error: Float[Array, ""]
    """The expected squared residual."""
    surprise: Float[Array, ""]
    """Twice the negative log likelihood, less a constant."""
    loss: Float[Array, ""]


class _State(NamedTuple):
    model: PrincipalComponents
    surprise: Float[Array, ""]
    change: Float[Array, ""]
    least_surprise: Float[Array, ""]
    n_idle: Int[Array, ""]


class MissingPCA(Learner):
    """Optimal when a step raises the expected log likelihood by under `tol` an entry."""

    n_components: int = eqx.field(static=True)
    n_live: Int[Array, ""] | None = None
    """The components from this one on are held at zero."""

    success: ClassVar[Status] = Status.optimal

    @property
    def defaults(self) -> tuple[float, int]:
        return 1e-6, 10_000

    @property
    def period(self) -> int:
        return 2

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        k, mean = self.n_components, data.column_means()
        sizes, directions = leading_directions(data, k, seed.key, centred=True, passes=3)
        directions = directions if init is None else jnp.linalg.qr(init.T)[0].T
        total = data.mean_square(mean) * data.X.shape[1]
        model = self._model(mean, directions, sizes[:, 0] ** 2, total)
        return _State(
            model, 0 * total, 0 * total, 0 * total + jnp.finfo(total.dtype).max, jnp.int32(0)
        )

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        model, (k, d) = state.model, state.model.components.shape
        noise, sums = model.prior()[0], _expect(state.model, data)
        seen = sums.grams[k, k].sum()

        # Each feature is a regression on the coordinates. One never observed stays as it is.
        ridge = 8 * epsilon(noise) * jnp.diag(sums.gram) + jnp.finfo(noise.dtype).tiny
        inverses, _ = invert_stack(sums.grams + jnp.diag(ridge)[..., None], ridge.min())
        move = einsum("ijd,jd->id", inverses, sums.pull)
        gain = jnp.sum(move * sums.pull)
        new_noise = jnp.maximum(sums.error - gain, 0) / seen

        # Fitting the coordinates' own mean and covariance too (Liu et al. 1998) saves most steps.
        loadings, centre = model.components + move[:k], sums.gram[k:, :k]
        mean = model.mean[None] + move[k:] + matmul(centre, loadings)
        variances, axes = jnp.linalg.eigh(sums.gram[:k, :k] - centre.T * centre)
        root = jnp.sqrt(jnp.maximum(variances, 0))[:, None] * matmul(axes.T, loadings)
        _, sizes, directions = jnp.linalg.svd(root, full_matrices=False)
        total = jnp.sum(sizes**2) + d * new_noise
        moved = self._model(mean, directions, sizes**2 + new_noise, total)

        # An exact fit would gain for ever, so gains are measured against a little noise at least.
        floor = noise + 1e-3 * model.total_variance / d
        drift = divide(
            moved.explained_variance - model.explained_variance, moved.explained_variance + floor
        )
        change = divide(gain / seen, floor) + divide(moved.prior()[0] - noise, floor) ** 2
        change += jnp.sum(drift**2) / seen
        return state._replace(model=moved, surprise=sums.surprise / seen, change=change), sums.loss

    def _model(
        self, mean: Array, axes: Array, variances: Array, total: Array
    ) -> PrincipalComponents:
        if self.n_live is not None:
            k, d = axes.shape
            live = jnp.arange(k, dtype=jnp.int32) < self.n_live
            left = total - variances.sum(where=live)
            noise = left / jnp.maximum(d - self.n_live, 1).astype(total.dtype)
            axes, variances = jnp.where(live[:, None], axes, 0), jnp.where(live, variances, noise)
        return PrincipalComponents.of(mean, axes, variances, total)

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        # Each step raises the likelihood, so when many have not, only rounding is still moving.
        gained = state.surprise < state.least_surprise - tol
        state = state._replace(
            least_surprise=jnp.where(gained, state.surprise, state.least_surprise),
            n_idle=jnp.where(gained, 0, state.n_idle + 1),
        )
        return Review(state, state.surprise, (state.change <= tol) | (state.n_idle >= _IDLE_ROUNDS))

    def model(self, state: _State) -> PrincipalComponents:
        return state.model


def _expect(model: PrincipalComponents, data: Data) -> _Sums:
    C, (noise, ridge) = model.components, model.prior()
    k, d = C.shape

    def part(shares: Array, x: Array, mask: Array) -> tuple[None, tuple[Array, ...]]:
        x = observed(x - model.mean[None], mask)
        means, spreads, log_det = model.infer(Data(x, mask))
        residual = observed(x - matmul(means, C), mask)
        u = jnp.pad(means.T, ((0, 1), (0, 0)), constant_values=1)
        spreads = jnp.pad(noise * spreads, ((0, 1), (0, 1), (0, 0)))
        counted = jnp.where(mask, shares[:, None], 0)
        seconds = u[:, None] * u[None] + spreads
        squares = row_dot(residual, residual)[:, 0]
        surprise = divide(squares + matmul(means**2, ridge), noise) + log_det
        shrunk = observed(matmul(means * ridge[None], C), mask)  # what `encode` adds back
        return None, (
            matmul(seconds, counted),
            matmul(spreads, counted),
            matmul(seconds, shares),
            matmul(u * shares[None], residual),
            *(jnp.sum(shares * v) for v in (squares, surprise)),
            jnp.sum(shares[:, None] * (residual - shrunk) ** 2) / 2,
        )

    sums = sweep(part, data.shares, data.X, data.mask, chunk=rows_a_chunk(k, data.X.shape[1]))[1]
    grams, spreads, gram, pull, squares, surprise, loss = sums
    drag = einsum("ijd,jd->id", spreads[:, :k], C)
    log_noise = jnp.log(jnp.where(noise > 0, noise, 1))
    surprise += grams[k, k].sum() * log_noise - jnp.log(ridge).sum()
    return _Sums(grams, gram, pull - drag, squares + jnp.sum(drag[:k] * C), surprise, loss)
