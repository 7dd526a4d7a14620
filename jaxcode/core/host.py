"""Passes over large NumPy arrays, on all cores, into memory that JAX takes over without a copy.

JAX copies an array that is not aligned to 64 bytes, and faulting in the pages of that copy takes
longer than most products with it.
"""

import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxcode.core import platforms

_ALIGNMENT = 64
_BLOCK_ENTRIES = 2**17
# Below this, waking a thread takes longer than the work.
LARGE_ENTRIES = 2**20


def n_cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork leaves its threads behind."""
    return ThreadPoolExecutor(n_cores(), "jaxcode")


def share[T](function: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
    """`function` of each part, among the cores. It must not call this itself."""
    if len(parts) == 1:
        return [function(parts[0])]
    return list(_pool(os.getpid()).map(function, parts))


def in_blocks[T](function: Callable[[slice], T], array: np.ndarray) -> list[T]:
    """`function` of each stretch of rows, in order. A stretch fits a core's cache."""
    rows = max(_BLOCK_ENTRIES * len(array) // array.size, 1)
    starts = range(0, len(array), rows)
    each = -(-len(starts) // (n_cores() if array.size > LARGE_ENTRIES else 1))
    runs = [starts[i : i + each] for i in range(0, len(starts), each)]
    found = share(lambda run: [function(slice(start, start + rows)) for start in run], runs)
    return [result for results in found for result in results]


def is_far(array: Any) -> bool:
    """Whether this is a large array on an accelerator, which the host would take long to fetch."""
    is_large = isinstance(array, jax.Array) and array.size > LARGE_ENTRIES
    return is_large and next(iter(array.devices())).platform != "cpu"


@jax.jit
def _extremes_on_device(array: jax.Array, mask: Any) -> jax.Array:
    array = array if mask is None else jax.numpy.where(mask, array, 0)
    return jax.numpy.stack([array.min(), array.max()])


def extremes(array: Any, mask: Any = None) -> tuple[float, float]:
    """The least and the greatest entry, with zero in place of hidden ones; NaN if any is."""
    if is_far(array):
        with jax.ensure_compile_time_eval():  # the array may be a constant in a trace
            low, high = _extremes_on_device(array, mask).tolist()
        return low, high
    array, mask = np.atleast_1d(np.asarray(array)), None if mask is None else np.asarray(mask)
    if mask is None and array.flags.f_contiguous:
        array = array.T

    def bounds(rows: slice) -> tuple[Any, Any]:
        part = array[rows] if mask is None else np.where(mask[rows], array[rows], 0)
        return part.min(), part.max()

    lows, highs = np.array(in_blocks(bounds, array), float).T
    return float(lows.min()), float(highs.max())


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An aligned array."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def converted(array: np.ndarray, dtype: Any, origin: np.ndarray | None = None) -> np.ndarray:
    """`array − origin`, aligned, and only then rounded to `dtype`."""
    result = empty(array.shape, dtype)

    def write(rows: slice) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # the checks report it
            if origin is None:
                result[rows] = array[rows]
            else:
                np.subtract(array[rows], origin, out=result[rows], casting="unsafe")

    in_blocks(write, array)
    return result


def placed[T](tree: T) -> T:
    """`jax.device_put`."""
    is_cpu = platforms.get_default_platform() == "cpu"  # an accelerator copies in any case

    def place(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.size > LARGE_ENTRIES and is_cpu:
            is_ready = leaf.flags.c_contiguous and leaf.ctypes.data % _ALIGNMENT == 0
            leaf = leaf if is_ready else converted(leaf, leaf.dtype)
        return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)

    return jax.tree.map(place, tree)
