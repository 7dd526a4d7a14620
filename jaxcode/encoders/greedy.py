"""Codes that pick atoms: orthogonal matching pursuit, and the nearest atom."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode.core import offsets, platforms
from jaxcode.core.batches import observed
from jaxcode.core.chunks import chunk_rows, map_rows
from jaxcode.core.linalg import (
    divide,
    epsilon,
    first_largest,
    matmul,
    row_dot,
    row_norm,
    unit_rows,
)
from jaxcode.encoders.problem import Rows, Solution
from jaxcode.encoders.pursuit import pursue_by_overlaps, pursue_by_residuals

_PURSUIT_ENTRIES = 2**19


def _exact(codes: Array, witness: Float[Array, "n 1"], n_steps: Array) -> Solution:
    """The report of a solver with nothing left to converge. Bad rows have no finite `witness`."""
    finite = jnp.isfinite(witness)
    codes = jnp.where(finite, codes, jnp.nan)
    return Solution(codes, finite[:, 0], codes[:, 0] * 0, n_steps.astype(jnp.int32))


def _squared_lengths(atoms: Array, rows: Rows) -> Array:
    """The squared length of each atom, over the entries that each row observes."""
    if rows.mask is None:
        return row_dot(atoms, atoms).T
    return matmul(rows.mask.astype(atoms.dtype), atoms.T**2)


def closeness(atoms: Float[Array, "k d"], rows: Rows) -> Float[Array, "n padded"]:
    """`x·a − ½‖a‖²`, which is largest for the nearest atom. It is accurate near the origin.

    Columns of minus infinity pad the result to whole SIMD registers, which halves the time.
    """
    k = len(atoms)
    atoms = jnp.pad(atoms, ((0, -k % 16), (0, 0)))
    real = jnp.arange(len(atoms))[None] < k
    return matmul(observed(*rows), atoms.T) - jnp.where(
        real, _squared_lengths(atoms, rows) / 2, jnp.inf
    )


def nearest_atom(D: Float[Array, "k d"], rows: Rows) -> Solution:
    """One-hot codes."""
    middle = offsets.middle(D)

    def solve(rows: Rows) -> Solution:
        scores = closeness(D - middle, Rows(rows.X - middle, rows.mask))
        codes = jax.nn.one_hot(first_largest(scores), len(D), dtype=D.dtype)
        return _exact(codes, scores.max(axis=1, keepdims=True), jnp.ones(len(codes)))

    return map_rows(solve, rows, chunk=chunk_rows(2048, max(D.shape)))


def matching_pursuit(D: Float[Array, "k d"], rows: Rows, n_nonzero: int) -> Solution:
    """Add the atom most like the residual, refit, and repeat; stop early at an exact fit."""
    k, d = D.shape
    depth = min(n_nonzero, d)
    atoms = unit_rows(D)
    gram = matmul(atoms, atoms.T) if rows.mask is None and len(rows.X) * depth > k else None
    pursue = pursue_by_residuals if platforms.is_accelerated() else pursue_by_overlaps

    def solve(rows: Rows) -> Solution:
        x, n = observed(*rows), len(rows.X)
        lengths = jnp.broadcast_to(jnp.sqrt(_squared_lengths(atoms, rows)), (n, k))
        noise = 4 * epsilon(x) * row_norm(x)
        indices, values, step_count = pursue(atoms, gram, rows, lengths, noise, depth)
        codes = jnp.zeros((n, k), x.dtype).at[jnp.arange(n)[:, None], indices].add(values)
        codes = divide(codes, row_norm(D).T)
        return _exact(codes, noise + row_norm(codes), step_count)

    chunk = chunk_rows(max(1, _PURSUIT_ENTRIES // (depth * k)), max(depth * d, k))
    return map_rows(solve, rows, chunk=chunk)
