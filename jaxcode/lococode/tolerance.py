"""How much error the data itself suggests tolerating."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode.core.batches import Data
from jaxcode.core.linalg import epsilon
from jaxcode.core.spectrum import leading_directions

_MARGIN = 1.1
_LEAST_SHARE = 0.02


def tolerated_error(data: Data, k: int, key: PRNGKeyArray) -> Float[Array, ""]:
    """A little more than PCA leaves, with as many of `k` components as stand out from noise.

    Their number has the lowest Bayesian information criterion under probabilistic PCA.
    """
    n, d = data.n_counted, data.X.shape[1]
    total = d * data.mean_square(data.column_means())
    tiny = 100 * epsilon(total) * total + jnp.finfo(total.dtype).tiny
    sizes, _ = leading_directions(data, min(k, d), key, centred=True, passes=4)
    variances = sizes[: d - 1, 0] ** 2 + tiny
    kept = jnp.arange(len(variances) + 1, dtype=total.dtype)
    left = jnp.maximum(total - jnp.cumulative_sum(variances, include_initial=True), tiny * d)
    log_det = jnp.cumulative_sum(jnp.log(variances), include_initial=True)
    log_det += (d - kept) * jnp.log(left / (d - kept))
    criterion = n * log_det + kept * (d - (kept - 1) / 2) * jnp.log(n)
    return _MARGIN * left[jnp.argmin(criterion)] + _LEAST_SHARE * total
