"""What the ICA solvers need to know of the current sources, from one pass over the data."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode.core.batches import Data
from jaxcode.core.chunks import sweep
from jaxcode.core.linalg import matmul
from jaxcode.ica.objectives import GAUSSIAN_VALUE, Filters, contrast

DEFAULTS = 1e-5, 10_000
"""The `tol` and `max_steps` of every ICA solver."""


class Sources(NamedTuple):
    """Means over the rows, for sources `y`, the contrast `G` and its derivative `g`."""

    values: Float[Array, " k"]
    """`G(y)`, less its mean for a Gaussian."""
    coupling: Float[Array, "k k"]
    """`g(yᵢ) yⱼ`."""
    slopes: Float[Array, " k"]
    """`g′(y)`."""

    @property
    def peakedness(self) -> Float[Array, " k"]:
        """At unit variance: above zero for a super-Gaussian source, below for a sub-Gaussian."""
        return self.slopes - jnp.diag(self.coupling)

    @property
    def signs(self) -> Float[Array, " k"]:
        return jnp.where(self.peakedness < 0, -1, 1).astype(self.slopes.dtype)

    def raw_values(self, name: str) -> Float[Array, " k"]:
        """The mean of `G(y)` itself."""
        return self.values + GAUSSIAN_VALUE[name]

    def torque(self, signs: Float[Array, " k"]) -> Float[Array, "k k"]:
        """The gradient of `Σ sign · G(y)` in a rotation of the sources."""
        signed = signs[:, None] * self.coupling
        return (signed - signed.T) / 2

    def steepest(self, gradient: Float[Array, "k k"]) -> Float[Array, ""]:
        """The largest entry of a gradient; relative to its terms, if these are large."""
        size = jnp.abs(jnp.diag(self.coupling)) / 3
        return jnp.max(jnp.abs(gradient) / jnp.maximum(jnp.maximum(size[:, None], size[None]), 1))


def measure(data: Data, W: Filters, name: str) -> Sources:
    """The statistics of the sources `x Wᵀ`."""

    def weighted(shares: Array, x: Array) -> tuple[None, Sources]:
        y = matmul(x, W.T)
        value, g, slope = (shares[:, None] * term for term in contrast(name, y))
        return None, Sources(value.sum(axis=0), matmul(g.T, y), slope.sum(axis=0))

    def unweighted(shares: Array, x: Array) -> tuple[None, Sources]:
        # A third quicker: the rows that a chunk repeats become zeros, whose terms are known.
        y = matmul(x if len(x) == n else jnp.where(shares[:, None] > 0, x, 0), W.T)
        value, g, slope = contrast(name, y)
        repeats, at_zero = jnp.sum(shares == 0, dtype=W.dtype), contrast(name, 0 * W[0])
        values, slopes = value.sum(0) - repeats * at_zero[0], slope.sum(0) - repeats * at_zero[2]
        return None, Sources(values / n, matmul(g.T, y) / n, slopes / n)

    n = len(data.X)
    means = sweep(unweighted if data.weights is None else weighted, data.shares, data.X)[1]
    return means._replace(values=means.values - GAUSSIAN_VALUE[name])


def curvatures(data: Data, W: Filters, name: str) -> Float[Array, "k k"]:
    """The mean of `g′(yᵢ) yⱼ²`."""

    def part(shares: Array, x: Array) -> tuple[None, Array]:
        y = matmul(x, W.T)
        return None, matmul((shares[:, None] * contrast(name, y)[2]).T, y**2)

    return sweep(part, data.shares, data.X)[1]


def white_sample(data: Data, size: int, key: PRNGKeyArray) -> Data:
    """Up to `size` rows, made white again, which removes most of their sampling error."""
    if size >= len(data.X):
        return data
    rows = data.batch(size, key)
    variances, axes = jnp.linalg.eigh(matmul(rows.X.T * rows.shares[None], rows.X))
    whitener = matmul(axes / jnp.sqrt(jnp.maximum(variances, 0.25))[None], axes.T)
    return rows._replace(X=matmul(rows.X, whitener))
