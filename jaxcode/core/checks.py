"""Checks on arrays. Each names the argument, the first bad place and the remedy.

Values are read on the host, so that a refusal comes before anything compiles. Under a trace only
shapes and types can be checked.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcode.core import host, sparse
from jaxcode.core.batches import Data
from jaxcode.core.lazy import is_lazy
from jaxcode.core.shards import Shards
from jaxcode.core.trees import is_hidden, is_traced

LARGEST_FLOAT32 = 1e15
"""Sums of the squares of larger entries could overflow."""

_HOST_CHUNK_ENTRIES = 2**20


def no_mask(mask: Any, owner: Any) -> None:
    """Refuse a mask, for a method or model that needs whole rows."""
    if mask is not None:
        raise ValueError(
            f"{type(owner).__name__} takes no mask; drop the incomplete rows, or fill them in "
            "with a PCA fit."
        )


def whole_batch(batch_size: int | None, rows: Data, owner: Any) -> None:
    """Refuse a batch size, for a method whose every step sees all the data."""
    if batch_size is not None and batch_size < len(rows.X):
        raise ValueError(f"{type(owner).__name__} learns from all the data; leave out batch_size.")


def components(init: Any, shape: tuple[int, int]) -> Any:
    """The components of a model, or an array of them, to start from."""
    found = matrix(getattr(init, "components", init), "init", "n_components, n_features")
    if found.shape != shape:
        raise ValueError(f"init has components of shape {found.shape}; this fit needs {shape}.")
    return found


def floats(value: Any, name: str, default: DTypeLike = float) -> Any:
    """An array of float32 or float64; integers and booleans become `default`.

    Host arrays stay on the host.
    """
    found = array(value, name)
    dtype = float_type(found.dtype, name, default)
    if found.dtype == dtype:
        return found
    if isinstance(found, jax.Array):
        return found.astype(dtype)
    if found.size > host.LARGE_ENTRIES:
        return host.converted(found, dtype)
    with np.errstate(over="ignore"):  # `values` reports it
        return np.asarray(found).astype(dtype)


def float_type(dtype: Any, name: str, default: DTypeLike = float) -> Any:
    """The type that `floats` gives numbers of this type."""
    if dtype == np.float32:  # the tests below take microseconds
        return dtype
    if not is_real(dtype):
        raise ValueError(f"{name} must hold real numbers, not {dtype}; convert it first.")
    if jnp.issubdtype(dtype, jnp.floating):
        default = np.float64 if dtype.itemsize > 4 else np.float32
    return jax.dtypes.canonicalize_dtype(default)


def matrix(value: Any, name: str, axes: str, default: DTypeLike = float) -> Any:
    """A finite matrix of floats, with the named axes."""
    array = floats(value, name, default)
    check_matrix(array, name, axes)
    values(array, name)
    return array


def data(X: Any, mask: Any = None, weights: Any = None, default: DTypeLike = float) -> Data:
    """Rows, with their mask and weights."""
    if isinstance(X, Shards):
        if mask is not None or weights is not None:
            raise ValueError("X is sharded with its mask and weights; pass those to shard.")
        return Data(X.X, X.mask, X.weights)
    if not is_lazy(X):
        X = floats(X, "X", default)
        check_matrix(X, "X", "n_samples, n_features")
        mask = None if mask is None else entry_mask(mask, X.shape)
        values(X, "X", mask)
    return Data(X, mask, None if weights is None else row_weights(weights, X, X.dtype))


def sparse_rows(X: Any, mask: Any, default: DTypeLike = float) -> tuple[Any, Any]:
    """A SciPy matrix in canonical form, and the float type for its entries."""
    if mask is not None:
        raise ValueError("A sparse X takes no mask, since its zeros are data; pass X.toarray().")
    check_matrix(X, "X", "n_samples, n_features")
    dtype, X = float_type(X.dtype, "X", default), sparse.canonical(X)
    _refuse_first(~np.isfinite(X.data), X, "X", "replace it")
    values(X.data, "X", dtype=dtype)
    return X, dtype


def samples(X: Any, mask: Any, like: Any, weights: Any = None) -> tuple[Data, bool]:
    """Rows with as many features as `like`, and whether `X` was a lone sample."""
    lone = False
    if not isinstance(X, Shards) and not is_lazy(X):
        X = floats(X, "X", like.dtype)
        if lone := X.ndim == 1:
            X, mask = X[None], None if mask is None else array(mask, "mask")[None]
    rows = data(X, mask, weights)
    _check_width(rows.X, "X", like.shape[-1], "features")
    return rows, lone


def codes(Z: Any, components: Array) -> Any:
    """Finite codes, with one entry for each of the `components`."""
    Z = floats(Z, "Z", components.dtype)
    _check_width(Z, "Z", len(components), "entries, one a component")
    values(Z, "Z")
    return Z


def _check_width(array: Any, name: str, expected: int, what: str) -> None:
    if array.shape[-1:] != (expected,):
        raise ValueError(
            f"{name} has shape {array.shape}, but its rows must have {expected} {what}; "
            "transpose it if its columns are the rows."
        )


def values(array: Any, name: str, mask: Any = None, dtype: Any = None) -> None:
    """Refuse NaN and infinity among observed entries, and sizes whose squares overflow `dtype`."""
    if is_hidden((array, mask)) or array.size == 0:
        return
    low, high = host.extremes(array, mask)
    largest = max(high, -low)
    if not math.isfinite(largest):
        remedy = ", or mark it as missing with mask=" if name == "X" else ""
        for start, part in _observed_blocks(array, mask):
            _refuse_first(~np.isfinite(part), part, name, f"replace it{remedy}", start)
    dtype = array.dtype if dtype is None else dtype
    limit = LARGEST_FLOAT32 if dtype == np.float32 else 1e140
    if largest > limit or (name == "X" and 0 < largest < 1 / limit):
        raise ValueError(
            f"The largest entry of {name} has size {largest:.3g}, and {dtype} can only "
            f"square sizes from {1 / limit:.0e} to {limit:.0e}; rescale it."
        )


def nonnegative(array: Any, name: str, mask: Any, reason: str) -> None:
    """Refuse a negative observed entry."""
    remedy = f"{reason}, so shift or clip it"
    if sparse.is_scipy(array):
        _refuse_first(array.data < 0, array, name, remedy)
    elif not is_hidden((array, mask)) and host.extremes(array, mask)[0] < 0:
        for start, part in _observed_blocks(array, mask):
            _refuse_first(part < 0, part, name, remedy, start)


def _observed_blocks(array: Any, mask: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Blocks of rows on the host, with zeros outside the mask, and where each starts."""
    array, mask = np.atleast_1d(np.asarray(array)), None if mask is None else np.asarray(mask)
    rows = max(1, _HOST_CHUNK_ENTRIES * len(array) // array.size)
    for start in range(0, len(array), rows):
        part = array[start : start + rows]
        yield start, part if mask is None else np.where(mask[start : start + rows], part, 0)


def is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def array(value: Any, name: str) -> Any:
    """Any container as a JAX or NumPy array, in its own type."""
    if type(value) is np.ndarray and value.dtype != object or isinstance(value, jax.Array):
        return value
    if isinstance(value, Shards):
        return value.X
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array; pass {name}.data and mask=~{name}.mask.")
    if sparse.is_scipy(value):
        raise ValueError(f"{name} is a sparse matrix; this needs {name}.toarray().")
    try:
        if isinstance(value, list | tuple) and is_traced(value):
            return jnp.asarray(value)
        found = np.asarray(value)
        return found.astype(float) if found.dtype == object else found
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error


def check_matrix(array: Any, name: str, axes: str) -> None:
    """Refuse anything but a matrix with entries."""
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}; reshape it to ({axes}).")
    if 0 in array.shape:
        raise ValueError(f"{name} is empty, with shape {array.shape}; pass at least one entry.")


def entry_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    """A boolean for each entry."""
    mask = array(mask, "mask")
    if mask.shape != shape:
        raise ValueError(f"mask has shape {mask.shape}, but X has {shape}; make them the same.")
    if mask.dtype == bool:
        return mask
    if is_hidden(mask):
        return mask != 0
    mask = np.asarray(mask)
    _refuse_first((mask != 0) & (mask != 1), mask, "mask", "use True where observed, else False")
    return mask != 0


def some_observed(mask: Any) -> None:
    """Refuse to learn from nothing."""
    if mask is not None and not is_hidden(mask) and not np.asarray(mask).any():
        raise ValueError("mask hides every entry; it must be true where X is observed.")


def row_weights(weights: Any, X: Any, dtype: Any) -> Any:
    """A count for each row of `X`."""
    weights = floats(weights, "weights", dtype).astype(dtype)
    if weights.shape != X.shape[:1]:
        raise ValueError(f"weights has shape {weights.shape}; pass one a row, {X.shape[:1]}.")
    values(weights, "weights")
    if not is_hidden(weights):
        counts = np.asarray(weights)
        _refuse_first(counts < 0, counts, "weights", "weights are counts, so make it at least zero")
        if not counts.any():
            raise ValueError("weights are all zero; give at least one row a positive weight.")
    return weights


def _refuse_first(bad: np.ndarray, array: Any, name: str, remedy: str, start: int = 0) -> None:
    """Name the first `bad` entry of rows from `start` on, or of a CSR matrix's stored entries."""
    if not bad.any():
        return
    place = np.argwhere(bad)[0].tolist()
    if sparse.is_scipy(array):
        place = [
            int(np.searchsorted(array.indptr, place[0], "right")) - 1,
            int(array.indices[*place]),
        ]
    raise ValueError(f"{name}{[start + place[0], *place[1:]]} is {array[*place]}; {remedy}.")
