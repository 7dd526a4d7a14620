"""The steps of orthogonal matching pursuit, in one form for CPUs and one for accelerators."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode.core.batches import observed
from jaxcode.core.linalg import (
    divide,
    einsum,
    epsilon,
    first_largest,
    matmul,
    multiply_split,
    row_dot,
)
from jaxcode.core.trees import pick
from jaxcode.encoders.problem import Rows

# The state grows in this many stages, so that early steps do not read empty slots.
_STAGE_COUNT = 4
_MIN_STAGE_STEPS = 8


class Support(NamedTuple):
    """The atoms that each row uses."""

    indices: Int[Array, "n depth"]
    values: Float[Array, "n depth"]
    step_count: Int[Array, " n"]


def pursue_by_overlaps(
    atoms: Float[Array, "k d"],
    gram: Float[Array, "k k"] | None,
    rows: Rows,
    lengths: Float[Array, "n k"],
    noise: Float[Array, "n 1"],
    depth: int,
) -> Support:
    """Up to `depth` unit atoms for each row. A correlation below `noise` ends a row.

    `lengths` are those of the atoms over each row's observed entries. This form needs the fewest
    operations, and `depth` by `k` numbers a row, which a CPU keeps in its cache.
    """
    x = observed(*rows)
    n, k = lengths.shape
    inverse_lengths = 1 if rows.mask is None else divide(1, lengths)
    each = jnp.arange(n)

    def add_atom(j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        # overlaps[:, j] holds every atom's component along the j-th Gram-Schmidt direction.
        pull, overlaps, chosen, sizes, pivots = state
        best = first_largest(jnp.abs(pull) * inverse_lengths)
        overlap = matmul(observed(atoms[best], rows.mask), atoms.T) if gram is None else gram[best]
        overlap -= einsum("nj,njk->nk", overlaps[each, :, best], overlaps)
        novelty, strength, length = (a[each, best][:, None] for a in (overlap, pull, lengths))
        useful = (novelty > 16 * epsilon(x) * length**2) & (jnp.abs(strength) > noise * length)
        pivot = jnp.where(useful, jax.lax.rsqrt(novelty), 0)
        overlap, size = overlap * pivot, strength * pivot
        return (
            (pull - size * overlap).at[each, best].set(0),
            overlaps.at[:, j].set(overlap),
            chosen.at[:, j].set(best),
            sizes.at[:, j].set(size[:, 0]),
            pivots.at[:, j].set(pivot[:, 0]),
        )

    zeros = jnp.zeros((n, depth), x.dtype)
    overlaps = jnp.zeros((n, depth, k), x.dtype)
    start = matmul(x, atoms.T), overlaps, zeros.astype(jnp.int32), zeros, zeros
    _, overlaps, chosen, sizes, pivots = jax.lax.fori_loop(0, depth, add_atom, start)

    def substitute(i: Array, values: Array) -> Array:
        j = depth - 1 - i
        later = jnp.take_along_axis(overlaps[:, j], chosen, axis=1)
        return values.at[:, j].set((sizes[:, j] - row_dot(later, values)[:, 0]) * pivots[:, j])

    values = jax.lax.fori_loop(0, depth, substitute, zeros)
    return Support(chosen, values, jnp.count_nonzero(pivots, axis=1))


class _State(NamedTuple):
    indices: Int[Array, "m n"]
    values: Float[Array, "m n"]
    inverse_factor: Float[Array, "m m n"]

    def grow(self, size: int) -> "_State":
        padding = (0, size - len(self.values))
        return _State(*(jnp.pad(leaf, [padding] * (leaf.ndim - 1) + [(0, 0)]) for leaf in self))


def pursue_by_residuals(
    atoms: Float[Array, "k d"],
    gram: Float[Array, "k k"] | None,
    rows: Rows,
    lengths: Float[Array, "n k"],
    noise: Float[Array, "n 1"],
    depth: int,
) -> Support:
    """The same support with less memory traffic, which sets an accelerator's time.

    Each row keeps the inverse Cholesky factor of its support's Gram matrix, and one product with
    the residuals ranks all atoms. That has 16 bits; the coefficients have full precision.
    """
    x = observed(*rows)
    inverse_lengths = 1 if rows.mask is None else divide(1, lengths)

    def add_atom(step: Array, state: _State) -> _State:
        indices, values, inverse_factor = state
        estimate = jnp.sum(values[..., None] * pick(atoms, indices), axis=0)
        residual = x - observed(estimate, rows.mask)
        best = first_largest(jnp.abs(multiply_split(residual, atoms.T)) * inverse_lengths)
        atom = observed(pick(atoms, best), rows.mask)
        if gram is None:
            overlaps = jnp.sum(pick(atoms, indices) * atom[None], axis=-1)
        else:
            overlaps = pick(gram, (best[None], indices))
        projection = jnp.sum(inverse_factor * overlaps[None], axis=1)
        squared_length = row_dot(atom, atom)[:, 0]
        strength = row_dot(residual, atom)[:, 0]
        novelty = squared_length - jnp.sum(projection**2, axis=0)
        is_useful = novelty > 16 * epsilon(x) * squared_length
        is_useful &= jnp.abs(strength) > noise[:, 0] * jnp.sqrt(squared_length)
        pivot = jnp.where(is_useful, jax.lax.rsqrt(novelty), 0)[None]
        # The new orthonormal direction, as a combination of the support's atoms.
        slot = jax.nn.one_hot(step, len(values), dtype=x.dtype)[:, None]
        direction = pivot * (slot - jnp.sum(inverse_factor * projection[:, None], axis=0))
        return _State(
            indices.at[step].set(best),
            values + strength[None] * pivot * direction,
            inverse_factor.at[step].set(direction),
        )

    empty = jnp.zeros((0, len(x)), x.dtype)
    state = _State(empty.astype(jnp.int32), empty, empty[:, None][:, :0])
    stage_steps = max(-(-depth // _STAGE_COUNT), _MIN_STAGE_STEPS)
    for start in range(0, depth, stage_steps):
        stop = min(start + stage_steps, depth)
        state = jax.lax.fori_loop(start, stop, add_atom, state.grow(stop))
    step_count = jnp.count_nonzero(jnp.diagonal(state.inverse_factor), axis=1)
    return Support(state.indices.T, state.values.T, step_count)
