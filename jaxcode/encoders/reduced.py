"""Smaller coding problems with the same solutions, for wide and for sparse rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode.core.batches import Data
from jaxcode.core.chunks import map_rows
from jaxcode.core.linalg import matmul, row_dot
from jaxcode.core.trees import compiled
from jaxcode.encoders.problem import Rows, Solution
from jaxcode.penalties import Penalty

_BLOCK_ROWS = 32


def in_span(rows: Rows, D: Float[Array, "k d"], penalty: Penalty) -> tuple[Rows, Array]:
    """Squared error in the span of a few atoms, with one more feature for what lies outside."""
    origin = D.mean(axis=0, keepdims=True) if penalty.sums_to_one else None
    basis, triangle = jnp.linalg.qr((D if origin is None else D - origin).T)

    def compress(x: Any) -> Array:
        x = x if origin is None else x - origin
        inside = matmul(x, basis)
        outside = Data(x).squared_lengths()[:, None] - row_dot(inside, inside)
        return jnp.concatenate([inside, jnp.sqrt(outside.clip(0))], axis=1)

    compressed = map_rows(compress, rows.X, products=True)
    return Rows(compressed, None), jnp.pad(triangle.T, ((0, 0), (0, 1)))


def by_used_features(
    solve: Callable[[Rows, Array], Solution], matrix: Any, D: Array, dtype: Any
) -> Solution:
    """KL codes of a CSR matrix, a few rows at a time.

    Where `x` is zero that loss is linear, so the features that a block lacks act as their sum.
    """
    n, size = matrix.shape[0], min(_BLOCK_ROWS, matrix.shape[0])
    # Rows of like length share a block, so that few blocks are wide.
    order = np.argsort(np.diff(matrix.indptr))
    parts, done = [], []
    for start in range(0, n, size):
        index = order[min(start, n - size) :][:size]
        block = matrix[index]
        used = np.unique(block.indices)
        width = 128 << 2 * -(-(len(used) >> 7).bit_length() // 2)  # few widths, as each compiles
        x, features = np.zeros((size, width), dtype), np.full(width, matrix.shape[1], np.int32)
        x[:, : len(used)], features[: len(used)] = block[:, used].toarray(), used
        parts.append(solve(Rows(x, None), _columns(D, features)))  # pyright: ignore
        done.append(index)
    first = np.unique(np.concatenate(done), return_index=True)[1]
    return _joined(parts, first)


@compiled
def _columns(D: Array, features: Any) -> Array:
    """The atoms at `features`, zero past their end, and the sum of all the others last."""
    kept = jnp.take(D, features, axis=1, mode="fill", fill_value=0)
    return kept.at[:, -1].set((D.sum(axis=1) - kept.sum(axis=1)).clip(0))


@compiled
def _joined(parts: list[Solution], index: Any) -> Solution:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[index], *parts)
