"""Copies host rows to an accelerator in blocks, each while the one before it is processed."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcode.core import platforms

BLOCK_ENTRIES = 2**25


def can_prefetch(X: Any, inputs: Any) -> bool:
    """Whether `X` is several float32 blocks on the host, for an eager call on an accelerator."""
    is_large = isinstance(X, np.ndarray) and X.ndim == 2 and X.size > 2 * BLOCK_ENTRIES
    if not is_large or X.dtype != np.float32:  # wider types are centred on the host first
        return False
    return platforms.get_eager_platform(jax.tree.leaves(inputs)) not in (None, "cpu")


def prefetch[T](blocks: Iterable[T]) -> Iterator[T]:
    """Each block on the device, while the asynchronous copy of the next is under way."""
    copies = itertools.chain(map(jax.device_put, blocks), [None])
    for block, _ in itertools.pairwise(copies):
        yield jax.block_until_ready(block)


def map_prefetched[T](function: Callable[[Any], T], rows: Any) -> T:
    """`function(rows)`, for a compiled function that treats rows apart, on blocks of one size."""
    X = jax.tree.leaves(rows)[0]
    size = -(-len(X) // -(-X.size // BLOCK_ENTRIES))
    # The last block overlaps the one before it, so that one shape serves all.
    starts = [min(start, len(X) - size) for start in range(0, len(X), size)]
    blocks = (jax.tree.map(lambda a, i=start: a[i : i + size], rows) for start in starts)
    results = [function(block) for block in prefetch(blocks)]
    return _concatenate(results, -len(X) % size)


@jax.jit(static_argnums=1)
def _concatenate[T](results: list[T], overlap: int) -> T:
    return jax.tree.map(
        lambda *parts: jnp.concatenate([*parts[:-1], parts[-1][overlap:]]), *results
    )
