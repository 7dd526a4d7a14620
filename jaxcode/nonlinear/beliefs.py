"""Everything that a full-batch fit moves, and the cost of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode.core.batches import Data
from jaxcode.core.linalg import divide, matmul
from jaxcode.losses.ensemble import Sources, Unknowns, sample_costs, unknowns_cost

RESOLUTION = 1e-6
"""The variance to which standardised data is taken as known. It keeps the noise above zero."""
USED = 0.1
"""The `informed_share` above which a source is in use."""


class Beliefs(NamedTuple):
    """The unknowns, and the sources of each training row."""

    unknowns: Unknowns
    means: Float[Array, "k n"]
    packed: Float[Array, "p n"]
    """The sources' roots: the logs of the diagonal, then what lies below it, unless factorial."""

    @property
    def sources(self) -> Sources:
        return Sources(self.means, unpack(self.packed, len(self.means)))


def pack(lower: Float[Array, "k k n"], factorial: bool) -> Float[Array, "p n"]:
    """The diagonal of each matrix and then, unless `factorial`, the entries below it."""
    k = len(lower)
    below = np.tril_indices(0 if factorial else k, -1)
    return lower[np.append(np.arange(k), below[0]), np.append(np.arange(k), below[1])]


def spread_out(packed: Float[Array, "p n"], k: int) -> Float[Array, "k k n"]:
    """The lower triangular matrices that `pack` took these from."""
    place = np.full((k, k), len(packed))
    place[np.diag_indices(k)] = np.arange(k)
    if len(packed) > k:
        place[np.tril_indices(k, -1)] = np.arange(k, len(packed))
    return jnp.pad(packed, ((0, 1), (0, 0)))[place]


def pack_root(root: Float[Array, "k k n"], factorial: bool) -> Float[Array, "p n"]:
    """A root as free parameters."""
    k, packed = len(root), pack(root, factorial)
    return jnp.concatenate([jnp.log(packed[:k]), packed[k:]])


def unpack(packed: Float[Array, "p n"], k: int) -> Float[Array, "k k n"]:
    """The root that `pack_root` took these from."""
    return spread_out(jnp.concatenate([jnp.exp(packed[:k]), packed[k:]]), k)


def count(data: Data) -> Float[Array, ""]:
    """How many samples the rows stand for."""
    return jnp.asarray(len(data.X), data.X.dtype) if data.weights is None else data.weights.sum()


def row_costs(unknowns: Unknowns, sources: Sources, data: Data) -> Float[Array, " n"]:
    """Each standardised row's share of the ensemble cost."""
    x, mask = jax.tree.map(jnp.transpose, (data.X, data.mask))
    return sample_costs(unknowns, sources, x, mask, resolution=RESOLUTION)


def cost(unknowns: Unknowns, sources: Sources, data: Data, n_samples: Array) -> Float[Array, ""]:
    """The ensemble cost a sample."""
    return data.mean(row_costs(unknowns, sources, data)) + unknowns_cost(unknowns) / n_samples


def informed_share(sources: Sources, shares: Float[Array, " n"]) -> Float[Array, " k"]:
    """How much of each source's variance the data resolves."""
    resolved = matmul((sources.mean - matmul(sources.mean, shares)[:, None]) ** 2, shares)
    return divide(resolved, resolved + matmul(sources.variance, shares))
