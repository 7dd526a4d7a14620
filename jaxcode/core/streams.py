"""Gives each core of a CPU its own rows or restarts, in eager calls.

XLA splits every operation across the cores, so the data of a loop of short operations keeps
crossing between their caches. Independent blocks avoid that.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcode.core import host, platforms
from jaxcode.core.trees import is_eager

_LEAST_ROWS, _MOST_ROWS = 512, 8192


def n_cores(inputs: Any) -> int:
    """How many threads may share eager work on a tree of arrays."""
    # Other threads do not inherit a scoped x64 mode, default device or mesh.
    arrays = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.Array)]
    usual = platforms.get_eager_platform(arrays) == jax.default_backend() == "cpu"
    usual &= not jax.config.values["jax_enable_x64"]
    usual &= jax.sharding.get_abstract_mesh().empty
    if usual and (
        jax.device_count() == 1 or all(a.devices() == {jax.devices()[0]} for a in arrays)
    ):
        return host.n_cores()
    return 1


def in_parallel[T](function: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
    """A compiled `function` of each part, among the cores, once all are ready."""
    return host.share(lambda part: jax.block_until_ready(function(part)), parts)


def can_stream(X: Any, inputs: Any) -> bool:
    """Whether `X` has rows enough to share out, and a call on `inputs` runs now, on a CPU."""
    return len(X) >= 2 * _LEAST_ROWS and is_eager(inputs) and n_cores(inputs) > 1


def stream_rows[T](function: Callable[[Any], T], rows: Any, most: int = _MOST_ROWS) -> T:
    """`function(rows)`, for a compiled function that treats rows apart, on blocks of one size."""
    rows = jax.tree.map(np.asarray, rows)
    n = len(jax.tree.leaves(rows)[0])
    workers = min(host.n_cores(), n // _LEAST_ROWS)
    n_blocks = workers * -(-n // (workers * most))
    size, whole, lock = -(-n // n_blocks), [], threading.Lock()

    def run(start: int) -> Any:
        first = min(start, n - size)
        found = function(jax.tree.map(lambda a: a[first : first + size], rows))
        parts, structure = jax.tree.flatten(found)
        with lock:
            whole[:] = whole or [host.empty((n, *a.shape[1:]), a.dtype) for a in parts]
        for into, part in zip(list(whole), parts, strict=True):
            into[start : first + size] = np.asarray(part)[start - first :]
        return structure

    structure = host.share(run, range(0, n, size))[0]
    return jax.tree.unflatten(structure, jax.device_put(whole))
