"""Principal component analysis."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode.core import arguments, checks, devices, offsets
from jaxcode.core.batches import Data
from jaxcode.core.lazy import is_lazy
from jaxcode.core.linalg import divide, epsilon, matmul, orthonormal_rows, row_norm, unit_rows
from jaxcode.core.method import Learner, Method, Review, Seed
from jaxcode.core.spectrum import second_moment_times
from jaxcode.core.status import Status
from jaxcode.core.stored import Stored
from jaxcode.core.trees import with_fields
from jaxcode.ica.factor import factorise, moments
from jaxcode.ica.missing import MissingPCA
from jaxcode.ica.principal import PrincipalComponents

# Up to this many features or rows, a whole decomposition is quicker than iterating.
_DIRECT_SIZE = 512
_DIRECT_FILE_SIZE = 2048


class PCA(Method):
    """Find orthonormal `components` that minimise the mean of `½‖x − mean − z components‖²`.

    With a mask it maximises the likelihood of probabilistic PCA, on the observed entries.

    Args:
        n_components: how many; by default, as many as the features, or the rows if fewer.
    """

    n_components: int | None = eqx.field(static=True)

    _needs_key: ClassVar[bool] = False
    _takes_sparse: ClassVar[bool] = True

    def __init__(self, n_components: int | None = None):
        self.n_components = arguments.optional_count(n_components, "n_components")

    def _size_for(self, data: Data) -> int:
        return self.n_components or min(data.X.shape)

    @property
    def _size(self) -> int:
        if self.n_components is None:
            raise ValueError("make must give PCA its number of components.")
        return self.n_components

    def _with_idle(self, room: int) -> "PCA":
        """The same method, for masked data, with zero components up to `room`."""
        return with_fields(self, n_components=room, n_live=np.int32(self._size))

    def _origin(self, data: Data) -> Array:
        return offsets.typical_row(data)

    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        k, d = self._size_for(data), data.X.shape[1]
        if k > d:
            raise ValueError(
                f"X has {d} features, so too low a rank for {k} components; ask for at most {d}."
            )
        return None if init is None else checks.components(init, (k, d))

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        checks.whole_batch(batch_size, data, self)
        k = self._size_for(data)
        if data.mask is not None:
            return MissingPCA(k, self.n_live)
        n, d = data.X.shape
        # Wide data is decomposed by products of its rows, which must then all be in one place.
        if n <= d and (is_lazy(data.X) or devices.is_spread(data.X)):
            return _Iterated(k)
        limit = _DIRECT_FILE_SIZE if isinstance(data.X, Stored) else _DIRECT_SIZE
        return _Direct(k) if min(n, d) <= max(limit, 8 * k) else _Iterated(k)


def _left_over(model: PrincipalComponents) -> Array:
    """The loss on the training data."""
    k, d = model.components.shape
    return (d - k) * model.noise_variance / 2


class _Direct(Learner):
    """One step decomposes the covariance."""

    n_components: int = eqx.field(static=True)

    success: ClassVar[Status] = Status.optimal

    @property
    def defaults(self) -> tuple[float, int]:
        return 0.0, 1

    def start(self, data: Data, init: Any, seed: Seed) -> PrincipalComponents:
        axes = jnp.eye(self.n_components, data.X.shape[1], dtype=data.X.dtype)
        return PrincipalComponents.of(0 * axes[:1], axes, 0 * axes[:, 0], 0 * axes[0, 0])

    def step(self, state: Any, data: Data, key: PRNGKeyArray) -> tuple[PrincipalComponents, Array]:
        k, (n, d) = self.n_components, data.X.shape
        origin = jnp.zeros((1, d), data.X.dtype)

        def from_root(mean: Array, root: Array) -> PrincipalComponents:
            # With its large columns first, the SVD resolves directions of very different sizes.
            order = jnp.argsort(-jnp.sum(root**2, axis=0))
            root = jnp.pad(root[:, order], ((0, max(k - len(root), 0)), (0, 0)))
            _, sizes, directions = jnp.linalg.svd(root, full_matrices=False)
            return leading(mean, directions[:, jnp.argsort(order)], sizes**2)

        def leading(mean: Array, directions: Array, variances: Array) -> PrincipalComponents:
            model = PrincipalComponents.of(mean, directions[:k], variances[:k], variances.sum())
            rest = jnp.maximum(variances[k:].sum(), 0) / max(d - k, 1)
            return eqx.tree_at(lambda m: m.noise_variance, model, rest)

        def from_factor() -> PrincipalComponents:
            factor = factorise(data, origin, threshold=jnp.ones_like(origin[0, 0]), grain=0.0)
            return from_root(factor.mean, factor.root * factor.scale)

        if n <= d:
            mean = data.column_means()
            root = jnp.sqrt(data.shares)[:, None] * (data.X - mean)
            carefully = partial(from_root, mean, root)
            if k >= n:
                return (model := carefully()), _left_over(model)
            variances, axes = jnp.linalg.eigh(matmul(root, root.T))
            directions = unit_rows(matmul(axes.T[::-1][:k], root))
        else:
            mean, covariance = moments(data, origin)
            variances, axes = jnp.linalg.eigh(covariance)
            directions, carefully = axes.T[::-1], from_factor
        # A product of the data with itself keeps half the digits, too few for small components.
        blurred = variances[-k] <= 1e3 * epsilon(mean) * variances[-1]
        model = jax.lax.cond(blurred, carefully, lambda: leading(mean, directions, variances[::-1]))
        return model, _left_over(model)

    def review(self, state: PrincipalComponents, data: Data, tol: Array) -> Review:
        return Review(state, _left_over(state), jnp.array(True))

    def model(self, state: PrincipalComponents) -> PrincipalComponents:
        return state


class _State(NamedTuple):
    model: PrincipalComponents
    block: Float[Array, "m d"]
    """Spans the next guess at the leading directions, with some to spare."""
    residual: Float[Array, ""]


class _Iterated(Learner):
    """Subspace iteration. Optimal when `‖Cv − λv‖ ≤ tol · λ` for each component `v`."""

    n_components: int = eqx.field(static=True)

    success: ClassVar[Status] = Status.optimal

    @property
    def defaults(self) -> tuple[float, int]:
        return 1e-4, 5000

    def start(self, data: Data, init: Any, seed: Seed) -> _State:
        k, d, mean = self.n_components, data.X.shape[1], data.column_means()
        block = jax.random.normal(seed.key, (min(16 * (k // 8 + 2), d), d), data.X.dtype)
        block = block if init is None else block.at[:k].set(init)
        total = d * data.mean_square(mean)
        axes = jnp.eye(k, d, dtype=data.X.dtype)
        return _State(PrincipalComponents.of(mean, axes, 0 * axes[:, 0], total), block, total)

    def step(self, state: _State, data: Data, key: PRNGKeyArray) -> tuple[_State, Array]:
        k, mean = self.n_components, state.model.mean[None]
        basis = orthonormal_rows(state.block).T
        image = second_moment_times(data, basis, mean, centred=True)
        variances, turn = (part[..., ::-1] for part in jnp.linalg.eigh(matmul(basis.T, image)))
        directions, images = matmul(basis, turn).T, matmul(image, turn).T
        residuals = row_norm(images - variances[:, None] * directions)[:k, 0]
        beyond_rounding = jnp.maximum(residuals - 16 * epsilon(mean) * variances[0], 0)
        total = state.model.total_variance
        model = PrincipalComponents.of(mean, directions[:k], variances[:k], total)
        # Centring the unwanted part of the spectrum on zero doubles the rate.
        block = images - jnp.maximum(variances[-1], 0) / 2 * directions
        residual = divide(beyond_rounding, jnp.abs(variances[:k])).max()
        return _State(model, block, residual), _left_over(model)

    def review(self, state: _State, data: Data, tol: Array) -> Review:
        return Review(state, _left_over(state.model), state.residual <= tol)

    def model(self, state: _State) -> PrincipalComponents:
        return state.model
