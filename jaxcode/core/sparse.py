"""SciPy sparse matrices inside compiled code: their products, and a few dense rows at a time."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode.core import platforms
from jaxcode.core.lazy import LazyRows
from jaxcode.core.segments import sum_sorted_by_label
from jaxcode.core.trees import pick

# A scatter costs as much as several gathers, so this many entries are summed before each.
_WIDTH = 8
_BLOCK_SEGMENTS = 2**16


def is_scipy(value: Any) -> bool:
    """Whether `value` is a SciPy sparse matrix or array."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(value)


class _Segments(NamedTuple):
    """The entries of each line (row or column), in runs of `_WIDTH` that zeros fill up."""

    owners: Int[Array, "blocks size"]
    places: Int[Array, "blocks width size"]
    values: Float[Array, "blocks width size"]

    def times(self, matrix: Float[Array, "m k"], n_lines: int) -> Float[Array, "lines k"]:
        def add(total: Array, block: _Segments) -> tuple[Array, None]:
            if platforms.is_accelerated():  # one fused kernel, where slices would each be copied
                terms = block.values[..., None] * pick(matrix, block.places)
                sums = terms.sum(axis=1).reshape(-1, matrix.shape[1])
            else:
                terms = (
                    block.values[j][:, None] * pick(matrix, block.places[j]) for j in range(_WIDTH)
                )
                sums = functools.reduce(jnp.add, terms)
            return _add_runs(total, block.owners.ravel(), sums), None

        total = jnp.zeros((n_lines, matrix.shape[1]), matrix.dtype)
        return jax.lax.scan(add, total, self._group_blocks(matrix.shape[1]))[0]

    def mapped(self, function: Callable[[Array, Array], Array], own: Array, other: Array) -> Self:
        """Each entry `x` as `function(x, y)`, where `y` is that entry of `own otherᵀ`."""

        def estimates(block: _Segments) -> Array:
            terms = pick(own, block.owners)[..., None, :, :] * pick(other, block.places)
            if platforms.is_accelerated():  # fused with the gathers, `terms` is never stored
                return terms.sum(axis=-1)
            return jnp.matmul(terms, jnp.ones_like(own[0]), precision="highest")

        y = jax.lax.map(estimates, self._group_blocks(own.shape[1])).reshape(self.values.shape)
        return self._replace(values=jnp.where(self.values != 0, function(self.values, y), 0))

    def _group_blocks(self, width: int) -> Self:
        """On an accelerator, as many blocks for each step as fit with `width` numbers a segment."""
        if not platforms.is_accelerated():
            return self
        block_count, block_size = self.owners.shape
        max_size = max(platforms.ACCELERATOR_ENTRIES // (block_size * width), 1)
        sizes = range(1, min(max_size, block_count) + 1)
        size = max(size for size in sizes if block_count % size == 0)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), self)


def _add_runs(
    total: Float[Array, "lines k"], owners: Int[Array, " m"], values: Float[Array, "m k"]
) -> Float[Array, "lines k"]:
    """Add each row of `values` to its owner's. The owners are in order."""
    if not platforms.is_accelerated():
        return total.at[owners].add(values, indices_are_sorted=True)
    return total + sum_sorted_by_label(values, owners, len(total))


class Sparse(LazyRows):
    """A sparse matrix less `origin`. `linalg.matmul` takes it on either side."""

    by_row: _Segments
    by_column: _Segments | None
    """Only a fit needs this second copy."""
    ends: Int[Array, " n+1"]
    """Where each row's segments begin and end."""
    longest: int = eqx.field(static=True)

    def times(self, matrix: Float[Array, "d k"]) -> Float[Array, "n k"]:
        product = self.by_row.times(matrix, len(self))
        if self.origin is None:
            return product
        return product - jnp.matmul(self.origin, matrix, precision="highest")

    def combined(self, weights: Float[Array, "k n"]) -> Float[Array, "k d"]:
        """`weights @ self`."""
        assert self.by_column is not None
        product = self.by_column.times(weights.T, self.shape[1]).T
        if self.origin is None:
            return product
        return product - weights.sum(axis=1, keepdims=True) * self.origin

    def squared_lengths(self) -> Float[Array, " n"]:
        owners, places, values = self.by_row
        origin = jnp.zeros(self.shape[1], self.dtype) if self.origin is None else self.origin[0]
        sums = jnp.sum(values * (values - 2 * pick(origin, places)), axis=1)
        total = jnp.full((len(self), 1), jnp.sum(origin**2))
        return _add_runs(total, owners.ravel(), sums.reshape(-1, 1))[:, 0].clip(0)

    def mapped(
        self,
        function: Callable[[Array, Array], Array],
        codes: Float[Array, "n k"],
        atoms: Float[Array, "k d"],
    ) -> Self:
        """Each nonzero `x` as `function(x, y)`, where `y` is that entry of `codes @ atoms`."""
        assert self.by_column is not None
        return dataclasses.replace(
            self,
            by_row=self.by_row.mapped(function, codes, atoms.T),
            by_column=self.by_column.mapped(function, atoms.T, codes),
        )

    def take(self, index: Int[Array, " m"]) -> Float[Array, "m d"]:
        ends = jnp.asarray(self.ends)
        segments = ends[index][:, None] + jnp.arange(self.longest, dtype=ends.dtype)[None]
        block, place = jnp.divmod(segments, self.by_row.owners.shape[1])
        places, values = (jnp.asarray(part)[block, :, place] for part in self.by_row[1:])
        values = jnp.where((segments < ends[index + 1][:, None])[..., None], values, 0)
        rows = jnp.zeros((len(index), self.shape[1]), self.dtype)
        rows = rows.at[jnp.arange(len(index))[:, None, None], places].add(values)
        return rows if self.origin is None else rows - self.origin

    def stretch(self, start: Int[Array, ""] | int, size: int) -> Float[Array, "size d"]:
        return self.take(start + jnp.arange(size))


def canonical(matrix: Any) -> Any:
    """A CSR array with each entry stored once. The caller's matrix stays as it is."""
    from scipy.sparse import csr_array

    matrix = csr_array(matrix)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def pack(matrix: Any, dtype: Any, *, columns: bool) -> Sparse:
    """A `canonical` matrix, and with `columns`, a copy for products from the left."""
    by_row, ends = _segments(matrix, dtype)
    by_column = _segments(matrix.tocsc(), dtype)[0] if columns else None
    longest = 1 << (int(np.diff(ends).max(initial=1)) - 1).bit_length()
    return Sparse(matrix.shape, np.dtype(dtype), None, by_row, by_column, ends, longest)


def centred(matrix: Any, packed: Sparse, origin: Float[np.ndarray, "1 d"]) -> Sparse:
    """A `packed` matrix less `origin`."""
    # Only a column without zeros can lie far from the origin, and that one can be moved exactly.
    full = np.bincount(matrix.indices, minlength=matrix.shape[1]) == matrix.shape[0]
    if full.any():
        matrix = matrix.astype(np.float64)
        matrix.data -= np.where(full, origin[0], 0)[matrix.indices]
        packed = pack(matrix, packed.dtype, columns=packed.by_column is not None)
    left: Any = np.where(full, 0, origin).astype(packed.dtype)
    return packed - left


def _segments(matrix: Any, dtype: Any) -> tuple[_Segments, Any]:
    lengths = np.diff(matrix.indptr)
    counts = -(-lengths // _WIDTH)
    ends = np.concatenate([[0], np.cumsum(counts)])
    n_blocks = max(-(-int(ends[-1]) // _BLOCK_SEGMENTS), 1)
    # A multiple of a large power of two divides into the equal groups that an accelerator takes.
    group_size = 1 << max(n_blocks.bit_length() - 3, 0)
    n_blocks = group_size * -(-n_blocks // group_size)
    # Rounded sizes let matrices of one shape and much the same fill share a compiled program.
    size = max(-(-int(ends[-1]) // n_blocks), 1)
    grain = 1 << max(size.bit_length() - 4, 3)
    total = n_blocks * grain * -(-size // grain)

    owners = np.full(total, len(lengths) - 1, np.int32)
    owners[: ends[-1]] = np.repeat(np.arange(len(lengths), dtype=np.int32), counts)
    slots = np.arange(matrix.nnz) + np.repeat(_WIDTH * ends[:-1] - matrix.indptr[:-1], lengths)

    def spread(entries: np.ndarray, dtype: Any) -> Any:
        padded = np.zeros(total * _WIDTH, dtype)
        padded[slots] = entries[: matrix.nnz]
        return np.ascontiguousarray(padded.reshape(n_blocks, -1, _WIDTH).swapaxes(1, 2))

    blocks: Any = owners.reshape(n_blocks, -1)
    places, values = spread(matrix.indices, np.int32), spread(matrix.data, dtype)
    return _Segments(blocks, places, values), ends.astype(np.int32)
