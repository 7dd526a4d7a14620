"""Eager codes for clean rows, at little more than the cost of a jitted call.

Whatever depends on the model alone is done once. Anything unusual is left to the full path, which
owns every refusal and warning.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from jaxcode.core import host, platforms, streams, transfers
from jaxcode.core.checks import LARGEST_FLOAT32
from jaxcode.core.trees import is_eager, is_hidden

_FEW_ROWS, _FEW_ENTRIES = 512, 2**13
_BLOCK_ENTRIES = 2**19
_PACKED_ENTRIES = 2**10
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
# A sum of a few squares in this range shows that the largest entry is within the limits.
_LEAST, _MOST = _FEW_ENTRIES / LARGEST_FLOAT32**2, LARGEST_FLOAT32**2


class _Shortcut:
    """The program and the arrays of one model."""

    def __init__(self, model: Any):
        (self.run, self.leaves), self.centred = _compiled(model), None
        self.row_shape, self.nonnegative = model._row_like().shape[-1:], model._needs_nonnegative
        self.few = min(_FEW_ENTRIES, _FEW_ROWS * self.row_shape[0])

    def codes(self, model: Any, X: Any) -> Array | None:
        rows: Any = X if X.size > host.LARGE_ENTRIES and host.is_far(X) else np.asarray(X)
        if rows.ndim > 2 or rows.shape[-1:] != self.row_shape or rows.dtype not in _FLOATS:
            return None
        if rows.size <= self.few and not self.nonnegative:
            if not _LEAST < np.vdot(rows, rows) < _MOST:
                return None
        elif model._may_stop_short and rows.ndim == 2 and len(rows) > _FEW_ROWS:
            return None  # the full path gives each core a solver of its own
        elif rows.size == 0 or self._is_bad(rows):
            return None
        run, leaves, origin = self.run, self.leaves, None
        if rows.itemsize == 8 and not jax.config.jax_enable_x64:  # pyright: ignore
            if self.centred is None and not is_eager(()):
                return None
            origin, run, leaves = self.centred = self.centred or _at_origin(model)

        def encode(X: Any) -> tuple[Array, Array | None]:
            return run([X if origin is None else (X - origin).astype(np.float32), *leaves])

        if not model._may_stop_short and transfers.can_prefetch(X, leaves):
            return transfers.map_prefetched(encode, X)[0]
        if rows.size > 2 * host.LARGE_ENTRIES and rows is X and streams.can_stream(X, leaves):
            return streams.stream_rows(encode, X, max(_BLOCK_ENTRIES // rows.shape[1], 64))[0]
        codes, converged = encode(X if origin is None else rows)
        if converged is None or isinstance(converged, Tracer) or np.asarray(converged):
            return codes
        return None

    def _is_bad(self, rows: np.ndarray) -> bool:
        low, high = host.extremes(rows)
        is_in_range = 1 / LARGEST_FLOAT32 < max(high, -low) < LARGEST_FLOAT32
        return not is_in_range or (self.nonnegative and low < 0)


_SHORTCUTS: dict[int, _Shortcut | None] = {}


def codes(model: Any, X: Any) -> Array | None:
    """`model.encode(X)`, or None if that needs the full path."""
    if type(X) is not np.ndarray and (
        isinstance(X, Tracer) or not isinstance(X, jax.Array) or X.committed
    ):
        return None
    name = id(model)
    if name not in _SHORTCUTS:
        _SHORTCUTS[name] = _Shortcut(model) if _is_sound(model) else None
        weakref.finalize(model, _SHORTCUTS.pop, name, None)
    shortcut = _SHORTCUTS[name]
    return shortcut.codes(model, X) if shortcut else None


def _is_sound(model: Any) -> bool:
    """Whether the model passes the checks, and has no array that could change afterwards."""
    leaves = jax.tree.leaves(model)
    if is_hidden(leaves) or not all(isinstance(leaf, jax.Array) for leaf in leaves):
        return False
    return bool((np.abs(np.asarray(model._row_like())) < LARGEST_FLOAT32).all())


def _at_origin(model: Any) -> tuple[np.ndarray, Callable[..., Any], list[Array]]:
    origin, moved = model._at_origin()
    return np.array(origin, float).ravel(), *_compiled(moved)


def _compiled(model: Any) -> tuple[Callable[..., Any], list[Array]]:
    """The program and its arguments. Small arrays travel as one, since each adds to a call."""
    leaves, structure = jax.tree.flatten(model)
    shapes = tuple(
        a.shape if a.dtype == np.float32 and a.size <= _PACKED_ENTRIES and not a.committed else None
        for a in leaves
    )
    apart = [leaf for leaf, shape in zip(leaves, shapes, strict=True) if shape is None]
    if len(leaves) - len(apart) < 3 or not is_eager(()):
        return _program(structure, (None,) * len(leaves)), leaves
    small = [np.ravel(np.asarray(a)) for a, s in zip(leaves, shapes, strict=True) if s is not None]
    return _program(structure, shapes), [*apart, jax.device_put(np.concatenate(small))]


@functools.lru_cache(256)
def _program(structure: Any, shapes: tuple) -> Callable[..., tuple[Array, Array | None]]:
    def encode(X: Array, *arrays: Array) -> tuple[Array, Array | None]:
        leaves, apart, end = [], iter(arrays), 0
        for shape in shapes:
            start, end = end, end + (0 if shape is None else math.prod(shape))
            leaves.append(next(apart) if shape is None else arrays[-1][start:end].reshape(shape))
        return jax.tree.unflatten(structure, leaves)._reported_codes(X)

    def specialise(platform: str | None, arrays: list[Array]) -> tuple[Array, Array | None]:
        return platforms.specialise(encode, *arrays, platform=platform)

    return platforms.jit_by_platform(specialise)
