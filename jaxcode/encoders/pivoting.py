"""Exact codes for a few atoms, by principal pivoting.

Each row keeps its Gram matrix swept on the atoms in use, and a step admits or drops one atom. The
steps needed do not grow when the atoms are alike, as those of descent do. Rows lie on the last
axis, so that all take their steps at once.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode.core.chunks import chunk_rows, map_rows
from jaxcode.core.linalg import divide, epsilon, first_largest, matmul, row_dot, row_grams
from jaxcode.core.trees import select
from jaxcode.encoders.problem import Problem, Rows, Solution, unsolved
from jaxcode.penalties import L1, ElasticNet, NonNegative, Penalty, Simplex, SumToOne

Entries = Float[Array, "k n"]

FEW_ATOMS = 32
"""Pivoting costs k³ a row; up to here, it is quicker than descent."""

_CACHE_ENTRIES = 2**17
_ATTEMPTS = 5
# A pivot this many times the least that is allowed has digits enough to judge a code by.
_TRUSTED = 4


def can_pivot(penalty: Penalty) -> bool:
    """Whether the objective is quadratic, once the signs of the code are known."""
    return type(penalty) in (L1, ElasticNet, NonNegative, Simplex, SumToOne)


class Quadratic(NamedTuple):
    """Such a penalty, as `Σ price·|z| + ½ ridge·z²` in the problem's coordinates."""

    price: Float[Array, "k 1"]
    ridge: Float[Array, "k 1"]
    is_signed: bool

    @classmethod
    def of(cls, problem: Problem) -> "Quadratic":
        penalty = problem.penalty
        lengths = jnp.broadcast_to(problem.lengths.T, (len(problem.atoms), 1))
        return cls(
            getattr(penalty, "weight", getattr(penalty, "l1", 0)) / lengths,
            getattr(penalty, "l2", 0) / lengths**2,
            isinstance(penalty, SumToOne) or not getattr(penalty, "nonnegative", True),
        )

    def size(self, pull: Array) -> Array:
        """What must exceed the price before an atom is used."""
        return jnp.abs(pull) if self.is_signed else pull


class _Tableau(NamedTuple):
    swept: Float[Array, "k k n"]
    """Among the atoms in use, minus the inverse of their Gram matrix. Its diagonal is stale."""
    diagonal: Entries
    values: Entries
    """The code of each atom in use, and the pull on each other."""
    signs: Entries
    """Zero for an atom that is not in use."""
    n_steps: Int[Array, " n"]

    @property
    def codes(self) -> Entries:
        return jnp.where(self.signs * self.values > 0, self.values, 0)


class _Pending(NamedTuple):
    """The last pivot's change to `swept`."""

    kept: Entries
    """Zero at the pivot, whose row and column are replaced: subtracting would lose their digits."""
    column: Entries
    ratio: Entries
    moved: Bool[Array, ""]


def rows_at_once(problem: Problem, most: int = 1024) -> int:
    """How many rows get a tableau at a time: on a CPU, at most `most`."""
    k, d = problem.atoms.shape
    return chunk_rows(min(max(_CACHE_ENTRIES // k**2, 128), most), max(k * k, d))


def pivot(problem: Problem, rows: Rows, tol: Array, max_steps: Array) -> Solution:
    """Solve from nothing. A row that rounding has led astray is reported as not converged."""
    solve = partial(_pivot, problem, tol=tol, max_steps=max_steps)
    return map_rows(solve, rows, chunk=rows_at_once(problem))


def _pivot(problem: Problem, rows: Rows, tol: Array, max_steps: Array) -> Solution:
    penalty, k, terms = problem.penalty, len(problem.atoms), Quadratic.of(problem)
    price, ridge, _ = terms
    first = _first_tableau(problem, rows, ridge)
    least, eps = 8 * epsilon(price) * first.diagonal, epsilon(price)

    def attempt(carry: tuple[_Tableau, Array, Solution, Array]) -> tuple:
        tableau, noise, so_far, count = carry
        limit = jnp.minimum(max_steps, tableau.n_steps + 2 * k + 8)
        tableau = _sweep(tableau, terms, least, noise, limit)
        (_, diagonal, _, signs, n_steps), z = tableau, tableau.codes.T
        if penalty.sums_to_one:
            z = problem.lengths * divide(z, z.sum(axis=1, keepdims=True), 1 / k)
        seen = problem.inspect(rows, z, tol)
        pull = seen.pull
        if penalty.sums_to_one:
            pull -= row_dot(z, pull) / problem.lengths
        slopes = pull.T - price * signs - ridge * z.T

        # The Gram matrix has half the digits; a step from the true residual brings back the rest.
        tableau, step = _corrected(tableau, z.T, slopes)
        free = jnp.where(signs == 0, 0, slopes)

        # Where no gap can be certified, the tableau may show that nothing is left to gain.
        excess = (terms.size(tableau.values) - price).clip(0)
        curvature = (diagonal - _TRUSTED * least).clip(eps**2)
        reach = jnp.minimum(excess / curvature, 100 * seen.rounding.T / eps)
        gains = jnp.where(signs == 0, excess * reach, jnp.abs(free * step))
        objective = problem.objective(z, seen.residual)
        settled = gains.sum(axis=0) <= (tol / 100 * objective + 4 * seen.rounding**2)[:, 0]
        settled &= jnp.abs(free).max(axis=0) <= 4 * seen.rounding[:, 0]
        settled &= jnp.max(-diagonal * _TRUSTED * least, axis=0) < 1
        converged = seen.converged | (settled & jnp.isfinite(seen.error))
        found = Solution(z / problem.lengths, converged, seen.error, n_steps)
        found = select(so_far.converged, so_far, found)
        return tableau, seen.rounding.T * eps, found, count + 1

    noise, nothing = eps * jnp.abs(first.values).max(axis=0)[None], unsolved(first.signs.T)
    found = jax.lax.while_loop(
        lambda carry: (carry[3] < _ATTEMPTS) & ~carry[2].converged.all(),
        attempt,
        (first, noise, nothing, jnp.int32(0)),
    )[2]
    if isinstance(penalty, SumToOne):
        # An atom left out means that many codes fit. Descent finds the one that strays least.
        start = unsolved(problem.nothing(len(rows.X)) / problem.lengths)
        return select((found.codes != 0).all(axis=1), found, start)
    return found


def least_on_orthant(gram: Float[Array, "k k n"], start: Entries, pull: Entries) -> Entries:
    """The `z ≥ 0` that minimises `½ sᵀ gram s − pull·s` in each row, where `s = z − start`."""
    (k, n), eps, zeros = pull.shape, epsilon(pull), jnp.zeros_like(pull)
    diagonal = jnp.diagonal(gram).T
    free = Quadratic(zeros[:, :1], zeros[:, :1], False)

    def attempt(_: Array, tableau: _Tableau) -> _Tableau:
        z = tableau.codes
        tableau = _corrected(tableau, z, pull - (gram * (z - start)[:, None]).sum(axis=0))[0]
        return _sweep(tableau, free, 8 * eps * diagonal, zeros[:1], tableau.n_steps + 2 * k + 8)

    # After the first attempt, rounding errors are a share of the step, not of the whole code.
    first = _Tableau(gram, diagonal, zeros, zeros, jnp.zeros(n, jnp.int32))
    return jax.lax.fori_loop(0, 2, attempt, first).codes


def _corrected(tableau: _Tableau, z: Entries, slopes: Entries) -> tuple[_Tableau, Entries]:
    """The tableau after a Newton step from `z` on the atoms in use; and that step."""
    swept, diagonal, _, signs, _ = tableau
    free = jnp.where(signs == 0, 0, slopes)
    others = jnp.where(jnp.eye(len(z), dtype=bool)[..., None], 0, swept * free[:, None])
    step = -others.sum(axis=0) - diagonal * free
    return tableau._replace(values=jnp.where(signs == 0, slopes, z) + step), step


def _first_tableau(problem: Problem, rows: Rows, ridge: Float[Array, "k 1"]) -> _Tableau:
    atoms, x = problem.atoms, problem.targets(rows)
    k, n, pull = len(atoms), len(x), problem.correlate(x).T
    if rows.mask is None:
        gram = matmul(atoms, atoms.T)[..., None]
    else:
        gram = row_grams(atoms, rows.mask.astype(x.dtype))
    gram += jnp.diag(ridge[:, 0])[..., None]
    if problem.penalty.sums_to_one:
        # The least of ‖Σ z (atom − x)‖² + (1 − Σz)² over z ≥ 0 is a multiple of the code.
        pull, squares = pull / problem.lengths, row_dot(x, x).T / problem.lengths**2
        gram, pull = gram + (squares + 1 - pull)[None] - pull[:, None], jnp.ones_like(pull)
    swept, diagonal = (
        jnp.broadcast_to(gram, (k, k, n)),
        jnp.broadcast_to(jnp.diagonal(gram).T, (k, n)),
    )
    return _Tableau(swept, diagonal, pull, jnp.zeros_like(pull), jnp.zeros(n, jnp.int32))


def _sweep(
    first: _Tableau, terms: Quadratic, least: Entries, noise: Array, limit: Array
) -> _Tableau:
    """Drop the atom whose wrong sign matters most; with none, admit the one most pulled on."""
    k, price, nothing = len(terms.price), terms.price, jnp.zeros_like(first.values)
    places = jnp.arange(k, dtype=jnp.int32)[:, None]

    def step(carry: tuple[_Tableau, _Pending]) -> tuple[_Tableau, _Pending]:
        (swept, diagonal, values, signs, n_steps), last = carry
        # Updating first and reading afterwards lets XLA work in place, which is six times faster.
        swept = (
            swept * last.kept[:, None] * last.kept[None] - last.ratio[:, None] * last.column[None]
        )
        excess = terms.size(values) - price
        admit = jnp.where((signs == 0) & (excess > noise) & (diagonal > least), excess, 0)
        drop = jnp.where(signs * values < 0, values**2 / -diagonal, 0)
        merit = jnp.where(drop.max(axis=0)[None] > 0, drop, admit)
        best = jnp.where(n_steps < limit, merit.max(axis=0), 0)[None]
        index = first_largest(merit, axis=0)[None]
        here = (places == index) & (best > 0)

        def at(entries: Array) -> Float[Array, "1 n"]:
            return jnp.where(here, entries, 0).sum(axis=0)[None]

        old, value, inverse = at(signs), at(values), divide(1, at(diagonal))
        new = jnp.where(old == 0, jnp.sign(value), 0)
        column = jnp.take_along_axis(swept, index[None], 0, mode="clip")[0]
        column = jnp.where(here, 2 * jnp.abs(old) - 1, column)
        ratio = column * inverse
        moved = best[0] > 0
        tableau = _Tableau(
            swept,
            jnp.where(here, 0, diagonal) - ratio * column,
            jnp.where(here, old * price, values) - ratio * (value - new * at(price)),
            jnp.where(here, new, signs),
            n_steps + moved.astype(jnp.int32),
        )
        return tableau, _Pending(1 - here.astype(ratio.dtype), column, ratio, moved.any())

    pending = _Pending(nothing + 1, nothing, nothing, jnp.array(True))
    return jax.lax.while_loop(lambda carry: carry[1].moved, step, (first, pending))[0]
