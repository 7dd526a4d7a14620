"""Euclidean projections onto constraint sets, row by row. All work under `jit` and `grad`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxcode.core import checks
from jaxcode.core.linalg import divide, matmul, row_dot, row_norm

__all__ = ["box", "nonnegative", "orthonormal", "simplex", "unit_ball"]


def _rows(x: ArrayLike) -> Array:
    return jnp.asarray(checks.floats(x, "x"))


def nonnegative(x: ArrayLike) -> Float[Array, "*n k"]:
    """The nearest rows with no negative entry."""
    x = _rows(x)
    return jnp.where(x <= 0, 0, x)


def box(x: ArrayLike, lower: ArrayLike = 0.0, upper: ArrayLike = 1.0) -> Float[Array, "*n k"]:
    """The nearest rows between `lower` and `upper`: numbers, or one bound a column."""
    x = _rows(x)
    return jnp.clip(
        x, *(jnp.broadcast_to(jnp.asarray(b, x.dtype), x.shape) for b in (lower, upper))
    )


def unit_ball(x: ArrayLike) -> Float[Array, "*n k"]:
    """The nearest rows of length at most one."""
    x = _rows(x)
    return x / jnp.maximum(row_norm(x), 1)


def simplex(x: ArrayLike) -> Float[Array, "*n k"]:
    """The nearest rows that are nonnegative and sum to one: `max(x − τ, 0)` for the right τ."""
    x = _rows(x)
    # With the largest entry at zero, τ lies in [−1, 0) and large inputs lose no accuracy.
    x = jnp.maximum(x - jax.lax.stop_gradient(x.max(axis=-1, keepdims=True)), -2)
    fixed = jax.lax.stop_gradient(x)

    def threshold(values: Array, below: Array) -> Array:
        kept = (fixed > below).astype(x.dtype)
        return (row_dot(kept, values) - 1) / kept.sum(axis=-1, keepdims=True)

    # Newton's method rises to τ in a few passes (Michelot 1986); sorting is far slower.
    start = jnp.full_like(fixed[..., :1], -1)
    _, tau = jax.lax.while_loop(
        lambda pair: jnp.any(pair[1] > pair[0]),
        lambda pair: (pair[1], jnp.maximum(pair[1], threshold(fixed, pair[1]))),
        (start - 1, start),
    )
    return jnp.where(fixed <= tau, 0, jnp.maximum(x - threshold(x, tau), 0))


def orthonormal(x: ArrayLike) -> Float[Array, "k d"]:
    """The nearest matrix with orthonormal rows: `(x xᵀ)^(−½) x`."""
    x = _rows(x)
    if x.ndim != 2 or x.shape[0] > x.shape[1]:
        raise ValueError(f"x has shape {x.shape}; pass a matrix with no more rows than columns.")
    return _polar(x)


@jax.custom_jvp
def _polar(x: Array) -> Array:
    left, _, right = jnp.linalg.svd(x, full_matrices=False)
    return matmul(left, right)


@_polar.defjvp
def _polar_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The SVD's own rule divides by gaps between singular values, which vanish at the answer.
    left, values, right = jnp.linalg.svd(primals[0], full_matrices=False)
    moved = matmul(left.T, tangents[0])
    inside = matmul(moved, right.T)
    turn = divide(inside - inside.T, values[:, None] + values[None, :])
    tilt = divide(moved - matmul(inside, right), values[:, None])
    return matmul(left, right), matmul(left, matmul(turn, right) + tilt)
