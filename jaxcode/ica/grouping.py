"""Sorts filters into groups whose responses are large at the same time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode.core.batches import Data
from jaxcode.core.linalg import matmul, unit_rows


def grouped_order(white: Data, W: Float[Array, "k r"], size: int) -> Int[Array, " k"]:
    """An order of the filters in which each run of `size` belongs together, chosen greedily."""
    magnitudes = white._replace(X=jnp.abs(matmul(white.X, W.T)))
    centred = unit_rows(
        (jnp.sqrt(white.shares)[:, None] * (magnitudes.X - magnitudes.column_means())).T
    )
    affinity = jnp.where(jnp.eye(len(W), dtype=bool), -1, matmul(centred, centred.T))

    def pick(so_far: tuple[Array, Array], opens: Array) -> tuple[tuple[Array, Array], Array]:
        free, pull = so_far
        best_partner = jnp.where(free[None], affinity, -1).max(axis=1)
        chosen = jnp.argmax(jnp.where(free, jnp.where(opens, best_partner, pull), -jnp.inf))
        return (free.at[chosen].set(False), jnp.where(opens, 0, pull) + affinity[chosen]), chosen

    first = jnp.ones(len(W), bool), jnp.zeros_like(affinity[0])
    return jax.lax.scan(pick, first, jnp.arange(len(W)) % size == 0)[1]
