"""Exact sparse codes for many atoms, by principal pivoting on a short list of those in use.

A row keeps only the inverse of its list's Gram matrix, so the work follows its nonzeros. Such rows
are the ones that ADMM and descent find hardest when the atoms are alike.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode.core.chunks import chunk_rows
from jaxcode.core.linalg import divide, epsilon, first_largest, matmul, row_dot
from jaxcode.core.trees import pick, put, select, take
from jaxcode.encoders.pivoting import Quadratic, can_pivot
from jaxcode.encoders.problem import Codes, Problem, Rows, Solution
from jaxcode.penalties import Penalty

Slots = Float[Array, "m n"]

_SLOTS, _GROUP = 32, 8
_ROWS = 64
_MOST_STEPS = 3 * _SLOTS


class _List(NamedTuple):
    atoms: Int[Array, "m n"]
    values: Slots
    allowed: Slots
    """The last values on the way there that had the right signs."""
    signs: Slots
    """Zero for a free slot."""
    inverse: Float[Array, "m m n"]
    """It lacks the last pivot's change, `ratio ⊗ column`."""
    column: Slots
    ratio: Slots
    n_steps: Int[Array, " n"]
    moved: Bool[Array, ""]
    n_groups: Int[Array, ""]
    """How many groups of slots any row has used."""


def can_list(penalty: Penalty, mask: Array | None) -> bool:
    """Whether the objective is quadratic on each orthant, with one Gram matrix for all rows."""
    return can_pivot(penalty) and not penalty.sums_to_one and mask is None


def solve_sparse_rows(
    problem: Problem, rows: Rows, start: Solution, tol: Array, max_steps: Array
) -> Solution:
    """`start`, with the rows solved whose codes fit on the list.

    Short rows have the sparsest codes, so they go first, until most of a batch is too dense.
    """
    terms, n = Quadratic.of(problem), len(rows.X)
    size = min(_SLOTS, _GROUP * -(-min(problem.atoms.shape) // _GROUP))
    gram = matmul(problem.atoms, problem.atoms.T) + jnp.diag(terms.ridge[:, 0])

    def improve(rows: Rows, old: Solution) -> Solution:
        z, n_steps = _listed_codes(terms, gram, problem.correlate(rows.X), size, max_steps)
        seen = problem.inspect(rows, z, tol)
        # The others start the next solver together, from these codes unless rounding spoilt them.
        n_steps = jnp.where(seen.converged, n_steps, old.n_steps)
        new = Solution(z / problem.lengths, seen.converged, seen.error, n_steps)
        is_worse = row_dot(seen.residual, seen.residual) > row_dot(rows.X, rows.X)
        return select((is_worse[:, 0] & ~seen.converged) | ~jnp.isfinite(z).all(axis=1), old, new)

    chunk = chunk_rows(_ROWS, max(size**2, *problem.atoms.shape))
    if n <= chunk:
        return improve(rows, start)
    order = jnp.argsort(row_dot(rows.X, rows.X)[:, 0], stable=False)

    def advance(carry: tuple[Solution, Array, Array]) -> tuple[Solution, Array, Array]:
        solution, first, _ = carry
        index = jax.lax.dynamic_slice_in_dim(order, first, chunk)
        found = improve(take(rows, index), take(solution, index))
        return put(solution, index, found), first + chunk, 2 * found.converged.sum() > chunk

    first = start, jnp.int32(0), jnp.array(True)
    return jax.lax.while_loop(lambda carry: (carry[1] < n) & carry[2], advance, first)[0]


def _listed_codes(
    terms: Quadratic, gram: Float[Array, "k k"], first_pull: Codes, m: int, max_steps: Array
) -> tuple[Codes, Int[Array, " n"]]:
    """The best codes that steps from zero reach with `m` slots, and how many steps that took."""
    (n, k), eps, price = first_pull.shape, epsilon(gram), terms.price[:, 0]
    each, places = jnp.arange(n)[None], jnp.arange(m, dtype=jnp.int32)[:, None]
    noise = 2 * eps * jnp.abs(first_pull).max(axis=1)[None]

    def over_slots(now: _List, term: Callable[[Array], Array], first: Array) -> Array:
        """`first + Σ term(slot)`, as far as any row's list reaches."""

        def add_group(i: Array, total: Array) -> Array:
            # Written out, these fuse into one loop, five times faster than a reduction.
            return reduce(jnp.add, (term(_GROUP * i + j) for j in range(_GROUP)), total)

        return jax.lax.fori_loop(jnp.int32(0), now.n_groups, add_group, first)

    def pull_at(now: _List) -> Float[Array, "n k"]:
        def term(slot: Array) -> Array:
            return -pick(now.values, slot)[:, None] * pick(gram, pick(now.atoms, slot))

        return over_slots(now, term, first_pull)

    def times_inverse(now: _List, v: Slots) -> Slots:
        return over_slots(now, lambda slot: pick(now.inverse, slot) * pick(v, slot)[None], 0 * v)

    def step(now: _List) -> _List:
        now = now._replace(inverse=now.inverse + now.ratio[:, None] * now.column[None])
        pull, used = pull_at(now), now.signs != 0
        best = first_largest(terms.size(pull) - price[None])[None]
        strongest = pick(pull, (each, best))
        excess, sign = terms.size(strongest) - pick(price, best), jnp.sign(strongest)

        # Drop the first entry to cross zero; with none, admit the atom most pulled on.
        wrong = _overshoot(now.values, now.allowed, now.signs)
        drops = wrong.max(axis=0)[None] > 0
        merit = jnp.where(drops, wrong, (~used).astype(wrong.dtype))
        top = merit.max(axis=0)[None]
        slot = first_largest(merit, axis=0)[None]
        here = places == slot
        overlaps = jnp.where(used, pick(gram, (best, now.atoms)), 0)
        probe = jnp.where(drops, here.astype(gram.dtype), overlaps)
        column, own = times_inverse(now, probe), pick(gram, (best, best))
        pivot = jnp.where(drops, 0, own) - jnp.sum(probe * column, axis=0)[None]
        # An atom that the list already spans, such as one of its own, has no pivot.
        moves = drops | ((excess > noise) & (top > 0) & (pivot > 64 * eps * own))
        moves &= now.n_steps[None] < jnp.minimum(max_steps, _MOST_STEPS)

        here, column = here & moves, jnp.where(here & ~drops, -1, column)
        ratio = column * jnp.where(moves, divide(1, pivot), 0)
        dropped = jnp.sum(probe * now.values, axis=0)[None]
        signs = jnp.where(here, jnp.where(drops, 0, sign), now.signs)
        values = now.values - ratio * jnp.where(drops, -dropped, excess * sign)
        allowed = now.values + jnp.where(drops, top, 0) * (now.allowed - now.values)
        last = jnp.where(moves, slot, -1).max()
        return _List(
            jnp.where(here, best, now.atoms),
            jnp.where(signs == 0, 0, values),
            jnp.where(signs == 0, 0, allowed),
            signs,
            now.inverse,
            column,
            ratio,
            now.n_steps + moves[0].astype(jnp.int32),
            last >= 0,
            jnp.maximum(now.n_groups, last // _GROUP + 1),
        )

    zeros, none = jnp.zeros((m, n), gram.dtype), jnp.zeros((m, n), jnp.int32)
    inverse = jnp.zeros((m, m, n), gram.dtype)
    now = _List(
        none, zeros, zeros, zeros, inverse, zeros, zeros, none[0], jnp.array(True), jnp.int32(0)
    )
    now = jax.lax.while_loop(lambda now: now.moved, step, now)

    # One more step on the list takes back what rounding added to the inverse.
    slopes = pick(pull_at(now), (each, now.atoms)) - pick(price, now.atoms) * now.signs
    values = now.values + times_inverse(now, jnp.where(now.signs == 0, 0, slopes))
    values = jnp.where(now.signs * values > 0, values, 0)
    return jnp.zeros((n, k), gram.dtype).at[each, now.atoms].add(values), now.n_steps


def _overshoot(values: Slots, allowed: Slots, signs: Slots) -> Slots:
    """For each entry, the share of the way from `allowed` to `values` that lies past zero.

    Dropping the entry with the most keeps the objective falling, so that no row can cycle (Lawson
    and Hanson 1974).
    """
    return jnp.where(signs * values < 0, values / (values - allowed), 0)
