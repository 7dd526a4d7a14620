"""Keeps data far from the origin accurate, for models that can move with their data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode.core import checks, host, sparse
from jaxcode.core.batches import Data, draw_rows
from jaxcode.core.lazy import is_lazy
from jaxcode.core.trees import compiled, compiled_rows, is_eager, is_traced

_SAMPLE = 9


def middle(rows: Float[Array, "n d"]) -> Float[Array, "1 d"]:
    """A point among the rows that outliers cannot drag away: the median of a few, ignoring NaN."""
    sample = rows[:: -(-len(rows) // _SAMPLE)]
    return jnp.nanquantile(sample, 0.5, axis=0, keepdims=True, method="lower")


def typical_row(data: Data) -> Float[Array, "1 d"]:
    """An origin amid the data."""
    if _is_large(data.X) and data.mask is None and is_eager(data):  # spares it a copy of them all
        return _middle(data.X[np.asarray(_sample_rows(data.weights, len(data.X)))])
    return _typical_row(data)


def _is_large(X: Any) -> bool:
    return isinstance(X, np.ndarray) and X.size > host.LARGE_ENTRIES


_middle = compiled(middle)


@compiled
def _sample_rows(weights: Array | None, n: int) -> Array:
    return draw_rows(weights, n, _SAMPLE, jax.random.key(0))


@compiled
def _typical_row(data: Data) -> Array:
    sample = data.rows(_sample_rows(data.weights, len(data.X)))
    if sample.mask is None:
        return middle(sample.X)
    origin = middle(jnp.where(sample.mask, sample.X, jnp.nan))
    return jnp.where(jnp.isnan(origin), data.column_means(), origin)


@compiled
def exact_origin(data: Data) -> Float[Array, "1 d"]:
    """The middle of each column that lies far from zero, and zero for the others.

    Far means within a factor of two of itself. Subtraction is then exact (Sterbenz's lemma), so
    bounds found on the centred data hold exactly on the original.
    """
    low, high = data.column_range()
    return jnp.where((high <= 2 * low) | (2 * high <= low), (low + high) / 2, 0)


class Shift(NamedTuple):
    """The frame of a learner that works next to the origin, or, with None, where the data is."""

    origin: Float[Array, "1 d"] | None

    def enter(self, raw: Any, data: Data) -> Data:
        return centre_data(raw, data, self.origin)

    def leave(self, model: Any) -> Any:
        return model if self.origin is None else model.shifted(self.origin)


def add_exactly(small: Array, origin: Array) -> tuple[Array, Array]:
    """`small + origin`, and what rounding took from it."""
    total = small + origin
    # The barrier keeps the compiler from cancelling the two origins.
    return total, small - (jax.lax.optimization_barrier(total) - origin)


def centre_data(raw: Any, data: Data, origin: Array | None) -> Data:
    """The data less `origin`, if there is one."""
    return data if origin is None else data._replace(X=centre(raw, data.X, origin))


def centre(raw: Any, checked: Any, origin: Array) -> Any:
    """`checked − origin`, taken from `raw`, the array before its cast, if that had more digits."""
    X, left = centre_if_lossy(raw, checked, origin)
    if left is not None and _is_large(X) and not is_traced(left):
        return host.converted(X, X.dtype, np.asarray(left, X.dtype))
    return X if left is None else _subtract(X, left)


def centre_if_lossy(raw: Any, checked: Any, origin: Array) -> tuple[Any, Array | None]:
    """The rows, centred only if waiting would lose digits, and the origin still to subtract."""
    if is_lazy(checked):
        if isinstance(checked, sparse.Sparse) and not is_traced(origin):
            return sparse.centred(raw, checked, np.asarray(origin).reshape(1, -1)), None
        return checked - origin.reshape(1, -1).astype(checked.dtype), None
    if raw is not checked and not is_traced((checked, origin)):
        precise = checks.array(raw, "X")
        is_finer = precise.dtype.itemsize > checked.dtype.itemsize or precise.dtype.kind in "iu"
        if is_finer and not isinstance(precise, jax.Array):
            rows = precise.reshape(checked.shape)
            return host.converted(rows, checked.dtype, np.asarray(origin, np.float64)), None
    return checked, origin


@compiled_rows(0)
def _subtract(X: Array, origin: Array) -> Array:
    return X - origin.astype(X.dtype)
