"""A square root of the covariance, with the accuracy of an SVD at the cost of a few products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode.core.batches import Data
from jaxcode.core.chunks import sweep
from jaxcode.core.linalg import divide, epsilon, matmul


class Factor(NamedTuple):
    """A whitening of `(x − mean) / scale`, in no special orientation."""

    mean: Float[Array, "1 d"]
    scale: Float[Array, "1 d"]
    filters: Float[Array, "r d"]
    root: Float[Array, "r d"]
    """The inverse of the filters: `rootᵀ root` is the covariance."""
    live: Bool[Array, " r"]
    """Which rows stand above rounding. These come first."""


def moments(
    data: Data,
    origin: Array,
    centre: Array | float = 0.0,
    filters: Array | None = None,
    stride: Array | int = 1,
) -> tuple[Float[Array, "1 m"], Float[Array, "m m"]]:
    """The mean and covariance of `(x − origin − centre) filtersᵀ`, if that mean is small."""

    def part(shares: Array, x: Array) -> tuple[None, tuple[Array, ...]]:
        roots = jnp.sqrt(shares)[:, None]
        y = roots * (x - origin - centre)
        y = y if filters is None else matmul(y, filters.T)
        return None, (matmul(roots.T, y), matmul(y.T, y), shares.sum())

    first, second, seen = sweep(part, data.shares, data.X, stride=stride)[1]
    mean = divide(first, seen)
    return mean, divide(second, seen) - mean.T * mean


def rank_threshold(like: Array, precision: Array | float) -> Array:
    """The share of the largest singular value below which a direction counts as null.

    Far above the rounding of one entry, since the data has been through arithmetic before.
    """
    return jnp.maximum(precision, epsilon(like)).astype(like.dtype) ** (2 / 3)


def factorise(data: Data, origin: Array, threshold: Array, grain: Array | float) -> Factor:
    """Whiten `x − origin`, whose entries were rounded to about `grain`, a column at a time."""

    def scale_for(variances: Array) -> Array:
        # Columns of any unit count alike, except that their rounding must stay below the threshold.
        scale = jnp.maximum(jnp.sqrt(jnp.maximum(variances, 0)), grain / threshold)
        return jnp.where(scale > 0, scale, jnp.where(scale.max() > 0, scale.max(), 1))

    n, d = data.X.shape
    if n <= d:
        rows = data._replace(X=data.X - origin)
        mean = rows.column_means()
        rows = jnp.sqrt(data.shares)[:, None] * (rows.X - mean)
        scale = scale_for(jnp.sum(rows**2, axis=0, keepdims=True))
        _, sizes, directions = jnp.linalg.svd(rows / scale, full_matrices=False)
        live, sizes = sizes > threshold * jnp.maximum(sizes[0], 1), sizes[:, None]
        return Factor(mean, scale, divide(directions, sizes), sizes * directions, live)

    @jax.jit  # traced once, for its shapes and for the loop
    def twice(stride: Array) -> tuple[Factor, Array]:
        # A covariance keeps half the digits, so another is taken after a first, gentle whitening.
        mean, rough = moments(data, origin, stride=stride)
        scale = scale_for(jnp.diag(rough)[None])
        variances, directions = jnp.linalg.eigh(rough / scale / scale.T)
        top = jnp.maximum(variances[-1], 1)
        damping, least = 32 * epsilon(mean) * top, threshold**2 * top
        sizes = jnp.sqrt(jnp.maximum(variances, 0) + damping)[:, None]
        gentle, inverse = directions.T / sizes, directions.T * sizes
        drift, covariance = moments(data, origin, mean, gentle / scale)
        variances, turn = (part[..., ::-1] for part in jnp.linalg.eigh(covariance))
        sizes = jnp.sqrt(jnp.maximum(variances, 0))[:, None]
        factor = Factor(
            mean + matmul(drift, inverse) * scale,
            scale,
            divide(matmul(turn.T, gentle), sizes),
            matmul(turn.T, inverse) * sizes,
            variances > least / (least + damping),
        )
        typical = (variances[0] + jnp.sum(drift**2) < 4) & (jnp.diag(rough).min() > 0)
        return factor, (stride == 1) | (typical & factor.live.all())

    # A sample of the rows will do for the first covariance, unless the second belies it.
    stride = jnp.int32(max(n * d // 2**23, 1))
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(twice, stride))
    first: Any = *nothing, stride
    return jax.lax.while_loop(lambda c: ~c[1], lambda c: (*twice(c[2]), jnp.int32(1)), first)[0]
