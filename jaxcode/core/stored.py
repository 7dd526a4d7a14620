"""Rows that stay in a memory-mapped file. Compiled code asks the host for a few at a time."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode.core.lazy import LazyRows

LARGE_BYTES = 2**26
"""Smaller files are simply loaded."""

# Programs name a file by its number, so that they neither keep it open nor recompile for the next.
_OPEN: dict[int, np.ndarray] = {}
_NUMBERS = itertools.count()


def is_large(X: Any) -> bool:
    """Whether `X` is a memory-mapped matrix that is better left on disk."""
    return isinstance(X, np.memmap) and X.ndim == 2 and X.nbytes > LARGE_BYTES


class Stored(LazyRows):
    """The rows of an open file, less `origin`, and then passed through `then`."""

    number: Int[Array, ""]
    width: int = eqx.field(static=True)
    then: Callable[[Array], Array] | None = None

    @property
    def read_width(self) -> int:
        return self.width

    def through(self, function: jax.tree_util.Partial, width: int) -> Self:
        """These rows, once `function` has turned each into `width` numbers."""
        return dataclasses.replace(self, then=function, shape=(len(self), width))

    def take(self, index: Int[Array, " m"]) -> Float[Array, "m d"]:
        return self._read(index, len(index))

    def stretch(self, start: Int[Array, ""] | int, size: int) -> Float[Array, "size d"]:
        return self._read(start, size)

    def _read(self, where: Array | int, size: int) -> Array:
        dtype = self.dtype
        # float64 travels as pairs of words, since callbacks do not inherit a scoped x64 mode.
        wire = np.dtype((np.uint32, 2)) if dtype == np.float64 else dtype

        def read(number: Any, where: Any, origin: Any) -> np.ndarray:
            source, where = _OPEN[int(np.asarray(number))], np.asarray(where)
            rows = source[where] if where.ndim else source[where : where + size]
            if origin is not None:  # before the cast, since the file may hold more digits
                rows = rows - np.frombuffer(np.asarray(origin).tobytes(), dtype)
            return np.ascontiguousarray(rows, dtype).view(wire.base).reshape(like.shape)

        origin = None if self.origin is None else _recast(self.origin, wire.base)
        like = jax.ShapeDtypeStruct((size, self.width, *wire.shape), wire.base)
        where = jnp.asarray(where, jnp.int32)
        rows = jax.pure_callback(read, like, self.number, where, origin, vmap_method="sequential")
        rows = _recast(rows, dtype)
        return rows if self.then is None else self.then(rows)


def _recast(array: Array, dtype: Any) -> Array:
    return array if array.dtype == dtype else jax.lax.bitcast_convert_type(array, dtype)


@contextlib.contextmanager
def opened(source: np.ndarray, dtype: Any) -> Iterator[Stored]:
    """`source` as lazy rows. All work on them must have ended before the block does."""
    if len(source) >= 2**31:
        raise ValueError(f"X has {len(source):,} rows; pass fewer than 2**31.")
    number: Any = np.int32(next(_NUMBERS))
    _OPEN[int(number)] = source.view(np.ndarray)
    try:
        yield Stored(source.shape, np.dtype(dtype), None, number, source.shape[1])
    finally:
        del _OPEN[int(number)]
