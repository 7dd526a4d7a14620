"""The leading principal directions of data."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode.core.batches import Data
from jaxcode.core.chunks import sweep
from jaxcode.core.linalg import matmul
from jaxcode.core.sparse import Sparse

_SPARE_DIRECTIONS = 8


def second_moment_times(
    data: Data, basis: Float[Array, "d m"] | None, means: Array | float, *, centred: bool
) -> Float[Array, "d m"]:
    """The mean of `xᵀx basis`, or of `xᵀx`. `means` fill gaps and, if `centred`, are subtracted."""

    def part(shares: Array, x: Array, mask: Array | None) -> tuple[None, Array]:
        x = x if mask is None else jnp.where(mask, x, means)
        x = x - means if centred else x
        y = x if basis is None else matmul(x, basis)
        return None, matmul((shares[:, None] * y).T, x).T

    return sweep(part, data.shares, data.X, data.mask, products=True)[1]


def leading_directions(
    data: Data, count: int, key: PRNGKeyArray, *, centred: bool, passes: int
) -> tuple[Float[Array, "count 1"], Float[Array, "count d"]]:
    """The root mean square along each of the top directions, and the directions.

    This is subspace iteration (Halko et al. 2011), with missing entries at their column's mean:
    a start for a learner, not an answer. Directions past the width of the data are zero.
    """
    d = data.X.shape[1]
    width = min(count + _SPARE_DIRECTIONS, d)
    means = data.column_means() if centred or data.mask is not None else 0.0

    def multiply(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        basis = jnp.linalg.qr(pair[1])[0]
        return basis, second_moment_times(data, basis, means, centred=centred)

    is_complete = data.mask is None and not isinstance(data.X, Sparse)
    if centred and is_complete and d <= min(passes * width, 512, len(data.X)):
        basis = jnp.eye(d, dtype=data.X.dtype)  # the whole covariance costs less, and is exact
        image = second_moment_times(data, None, means, centred=centred)
    else:
        probe = jax.random.normal(key, (d, width), data.X.dtype)
        basis, image = jax.lax.fori_loop(0, passes, multiply, (probe, probe))
    variances, turn = jnp.linalg.eigh(matmul(basis.T, image))
    directions = matmul(basis, turn).T[::-1][:count]
    sizes = jnp.sqrt(jnp.maximum(variances, 0))[::-1][:count, None]
    missing = (0, count - len(directions)), (0, 0)
    return jnp.pad(sizes, missing), jnp.pad(directions, missing)
