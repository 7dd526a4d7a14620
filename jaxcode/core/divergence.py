"""The beta divergence, entry by entry: squared error at β = 2, KL at 1, Itakura-Saito at 0."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode.core.batches import observed
from jaxcode.core.linalg import divide, epsilon

SQUARED = 2.0

_NAMES = {"squared": SQUARED, "kl": 1.0, "itakura-saito": 0.0}
_OFFSET = 1e-6

Entries = Float[Array, "n d"]


def parse(loss: Any) -> float:
    """The β that a `loss=` argument stands for."""
    if isinstance(loss, str) and loss in _NAMES:
        return _NAMES[loss]
    if isinstance(loss, numbers.Real) and not isinstance(loss, bool) and math.isfinite(loss):
        return float(loss)
    raise ValueError(f"loss must be {', '.join(map(repr, _NAMES))} or a number β, not {loss!r}.")


def prepare(X: Entries, mask: Array | None, beta: float) -> tuple[Entries, Array | None, Array]:
    """The data, the entries that count, and what to add to each row's estimate.

    For β ≤ 0 a zero is infinitely far from anything, so a row with one is offset, with its
    estimate, by a millionth of its mean. In other rows, the estimate gets just enough to stay
    positive. Entries that do not count become the row's mean.
    """
    seen = observed(jnp.ones_like(X), mask).sum(axis=-1, keepdims=True)
    mean = divide(observed(X, mask).sum(axis=-1, keepdims=True), seen)
    lift = jnp.where(mean > 0, epsilon(X) ** 2 * mean, jnp.finfo(X.dtype).tiny ** 0.5)
    if beta <= 0:
        has_zero = jnp.any(observed((X == 0).astype(X.dtype), mask) > 0, axis=-1, keepdims=True)
        lift = jnp.where(has_zero, _OFFSET * mean, lift)
        X = X + jnp.where(has_zero, lift, 0)
        mask = jnp.broadcast_to(mean > 0, X.shape) & (True if mask is None else mask)
        lift = jnp.where(mean > 0, lift, 1)
    return (X if mask is None else jnp.where(mask, X, mean + lift)), mask, lift


def value(x: Entries, y: Entries, beta: float) -> Entries:
    """`(x^β + (β − 1) y^β − β x y^(β−1)) / (β (β − 1))`, and its limits at β = 1 and 0.

    The terms cancel in a close fit. Written in the one ratio `x / y`, their rounding errors do too.
    """
    if beta == SQUARED:
        return (x - y) ** 2 / 2
    ratio = x / y
    if beta == 0:
        return ratio - 1 - jnp.log(ratio)
    is_close = jnp.abs(ratio - 1) < 0.5
    if beta == 1:
        surplus = jnp.where(is_close, y * (ratio - 1), x - y)
        return x * jnp.log(jnp.where(x > 0, ratio, 1)) - surplus
    excess = jnp.where(is_close, ratio - 1, 0)
    close = y * (jnp.expm1(beta * jnp.log1p(excess)) - beta * excess)
    own = jnp.where(is_close | (x <= 0), 0, jnp.where(x > 0, x, 1) ** beta)
    rest = jnp.where(is_close, close, (beta - 1) * y - beta * x)
    return (own + rest * slope(y, beta)) / (beta * (beta - 1))


def slope(y: Entries, beta: float) -> Entries:
    """`y^(β−1)`."""
    if beta == 1:
        return jnp.ones_like(y)
    return 1 / y if beta == 0 else y ** (beta - 1)


def pull(x: Entries, y: Entries, beta: float) -> Entries:
    """Minus the derivative of the divergence in `y`."""
    return slope(y, beta) * (x / y - 1)
