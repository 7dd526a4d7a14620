"""Hands rows from the quickest solver that suits a problem to the most robust."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode.core import platforms
from jaxcode.core.batches import observed
from jaxcode.core.chunks import chunk_rows, map_rows
from jaxcode.core.divergence import SQUARED
from jaxcode.core.trees import put, select, take
from jaxcode.encoders.admm import AdaptiveAdmm, FixedAdmm
from jaxcode.encoders.descent import Descent
from jaxcode.encoders.pivoting import FEW_ATOMS, can_pivot, pivot, rows_at_once
from jaxcode.encoders.pool import run_pool, unfinished
from jaxcode.encoders.problem import Problem, Rows, Solution, unsolved
from jaxcode.encoders.scaled import Newton, ScaledDescent, first_codes
from jaxcode.encoders.shortlist import can_list, solve_sparse_rows
from jaxcode.penalties import CertifiedPenalty, NonNegative, Simplex

# A pool this large keeps two cores busy and still fits their caches; the next fits one.
_BULK_ENTRIES = 2**18
_ONE_CORE_ENTRIES = 2**15
_BULK_MIN_ROWS = 256
# The steps after which a row moves on to the next solver.
_BULK_STEPS = 72
_DESCENT_STEPS = 300
_NEWTON_STEPS = 40
# Up to here, pivoting still pays for hard rows, small batches and Newton's steps.
_SOME_ATOMS = 64
_NEWTON_ENTRIES = 2**23
# Beyond this, one Newton step costs more than descent is ever allowed.
_NEWTON_ATOMS = 1024
# The size of a Gram matrix that only sparse codes will repay, and what each row may spend on it.
_GRAM_ATOMS, _GRAM_WORK = 2048, 2**22

type Stage = Callable[[Relay, Solution], Solution]


class Relay(eqx.Module):
    """The rows of one problem. Each stage improves those that are still unfinished."""

    problem: Problem
    D: Float[Array, "k d"]
    """The atoms as they were given."""
    rows: Rows
    tol: Array
    max_steps: Array
    one_core: bool = eqx.field(static=True)

    def solve(self) -> Solution:
        problem, n = self.problem, len(self.rows.X)
        if problem.beta == SQUARED:
            codes, (first, *rest) = problem.nothing(n), self._stages()
        else:
            codes = map_rows(partial(first_codes, problem), self.rows)
            first, *rest = self._divergence_stages()

        def later(carry: tuple[Array, Solution]) -> tuple[Array, Solution]:
            # The barrier keeps their set-up inside the loop.
            own, waiting = jax.lax.optimization_barrier((problem, carry[0]))
            relay, solution = eqx.tree_at(lambda r: r.problem, self, own), carry[1]
            for stage in rest:
                solution = stage(relay, solution)
            return ~waiting, solution

        solution = first(self, unsolved(codes / problem.lengths))
        # Setting the others up can take longer than the first took to finish every row. Unlike
        # `when`, this loop works in place, and holds no second copy of the codes.
        waiting = unfinished(solution, self.max_steps).any() & bool(rest)
        return jax.lax.while_loop(lambda carry: carry[0], later, (waiting, solution))[1]

    def _stages(self) -> list[Stage]:
        penalty, (k, d) = self.problem.penalty, self.problem.atoms.shape
        bulk: list[Stage] = [Relay._bulk] if self._has_many_rows else []
        descend: list[Stage] = [Relay._descend]
        if not self._is_convex:
            return bulk + descend
        # With more atoms than features, a lasso's support can fill up and leave no room to pivot.
        has_room = k <= d or isinstance(penalty, NonNegative | Simplex)
        gram_pays = k <= _GRAM_ATOMS and k * k * d <= _GRAM_WORK * len(self.rows.X)
        # On an accelerator, the short list's gathers move more bytes than a pool's products do.
        prefers_products = self._has_many_rows and platforms.is_accelerated()
        lists = can_list(penalty, self.rows.mask) and gram_pays and not prefers_products
        if not (can_pivot(penalty) and has_room and k <= _SOME_ATOMS):
            return [*([Relay._shortlist] if lists else []), *bulk, *descend, Relay._polish]
        opening: list[Stage] = []
        if lists and k > FEW_ATOMS // 2 and not isinstance(penalty, NonNegative):
            opening.append(Relay._shortlist)
        if bulk and k > FEW_ATOMS:
            opening.append(partial(Relay._bulk, briefly=True))
        opening.append(Relay._pivot_unfinished if opening else Relay._pivot)
        return [*opening, *(descend if self._is_masked else []), Relay._polish]

    def _divergence_stages(self) -> list[Stage]:
        k, d = self.problem.atoms.shape
        if not can_pivot(self.problem.penalty) or k > _NEWTON_ATOMS:
            return [Relay._scaled_descent]
        if k <= _SOME_ATOMS and k * k * d <= _NEWTON_ENTRIES:
            return [Relay._newton, Relay._scaled_descent]
        # Descent gets about the work that Newton's method would take, and finishes easy rows.
        steps = max(k * k // 64, 100)
        opening = partial(Relay._scaled_descent, limit=steps)
        return [opening, partial(Relay._newton, taken=steps), Relay._scaled_descent]

    @property
    def _has_many_rows(self) -> bool:
        return len(self.rows.X) > _BULK_MIN_ROWS

    @property
    def _is_masked(self) -> bool:
        return self.rows.mask is not None

    @property
    def _is_convex(self) -> bool:
        return isinstance(self.problem.penalty, CertifiedPenalty)

    @property
    def _descent(self) -> Descent:
        return Descent(self.problem, self._is_masked, rough=self._is_convex)

    @property
    def _descent_limit(self) -> Array:
        # A masked row pays for an SVD of its own, so it waits longer.
        patience = _DESCENT_STEPS + (8 * min(self.problem.atoms.shape) if self._is_masked else 0)
        return jnp.minimum(patience, self.max_steps) if self._is_convex else self.max_steps

    def _slots(self, on_cpu: int, few: bool = False) -> int:
        """The size of a pool. An empty slot costs as much as a full one, so `few` get fewer."""
        return chunk_rows(on_cpu, max(self.problem.atoms.shape) * (64 if few else 16))

    def _shortlist(self, start: Solution) -> Solution:
        return solve_sparse_rows(self.problem, self.rows, start, self.tol, self.max_steps)

    def _pivot(self, _: Solution) -> Solution:
        return pivot(self.problem, self.rows, self.tol, self.max_steps)

    def _pivot_unfinished(self, solution: Solution) -> Solution:
        n, problem = len(self.rows.X), self.problem
        # Few rows may be waiting, and a chunk costs as much however many it holds.
        chunk = min(rows_at_once(problem), max(n, 128), 2048)
        waiting = unfinished(solution, self.max_steps)
        (queue,) = jnp.nonzero(waiting, size=n + chunk, fill_value=n)

        def solve(i: Array, solution: Solution) -> Solution:
            index = jax.lax.dynamic_slice_in_dim(queue, i * chunk, chunk)
            rows, old = take((self.rows, solution), index)
            new = pivot(problem, rows, self.tol, self.max_steps - old.n_steps)
            new = new._replace(n_steps=new.n_steps + old.n_steps)
            return put(solution, index, select(new.converged, new, old))

        return jax.lax.fori_loop(0, -(-waiting.sum() // chunk), solve, solution)

    def _bulk(self, solution: Solution, briefly: bool = False) -> Solution:
        """Most rows, from nothing, in a large pool."""
        problem, n = self.problem, len(self.rows.X)
        entries, share = (_ONE_CORE_ENTRIES, 4) if self.one_core else (_BULK_ENTRIES, 2)
        slots = max(min(n // share, self._slots(entries // len(problem.atoms))), 128)
        # Descent needs a third of the steps on the simplex, where each costs a projection.
        admm = self._is_convex and not self._is_masked and not isinstance(problem.penalty, Simplex)
        limit = jnp.minimum(_BULK_STEPS, self.max_steps) if admm or briefly else self._descent_limit
        solver = FixedAdmm(problem) if admm else self._descent
        pool = partial(run_pool, slots=slots, block=12, fresh=True, leave=slots // 4)
        return pool(solver, self.rows, solution, tol=self.tol, limit=limit)

    def _descend(self, solution: Solution) -> Solution:
        least = 16 if self.one_core else 64 if self._has_many_rows else 32
        slots = self._slots(max(least, min(2**13 // len(self.problem.atoms), 256)), few=True)
        pool = partial(run_pool, tol=self.tol, limit=self._descent_limit, slots=slots, block=10)
        return pool(self._descent, self.rows, solution)

    def _polish(self, solution: Solution) -> Solution:
        problem, limit = self.problem, self.max_steps
        pool = partial(
            run_pool, tol=self.tol, limit=limit, slots=self._slots(32, few=True), block=16
        )

        def all_rows(solution: Solution) -> Solution:
            # The barrier stops XLA from hoisting the SVD out of the loop below.
            own, solution = jax.lax.optimization_barrier((problem, solution))
            return pool(AdaptiveAdmm(own), self.rows, solution)

        def one_row(solution: Solution) -> Solution:
            # A mask gives each row a dictionary of its own.
            index = jnp.argmax(unfinished(solution, limit))[None]
            x, mask = take(self.rows, index)
            own = Problem(observed(self.D, mask), problem.penalty)
            row = pool(AdaptiveAdmm(own), Rows(observed(x, mask), None), take(solution, index))
            return put(solution, index, row)

        # A loop, because under vmap a cond would pay for the SVD even when no row needs it.
        finish = one_row if self._is_masked else all_rows
        return jax.lax.while_loop(lambda s: unfinished(s, limit).any(), finish, solution)

    def _newton(self, solution: Solution, taken: int = 0) -> Solution:
        limit = jnp.minimum(taken + _NEWTON_STEPS, self.max_steps)
        slots = 16 if taken else rows_at_once(self.problem, 256)
        pool = partial(run_pool, tol=self.tol, limit=limit, slots=slots, block=1)
        return pool(Newton(self.problem), self.rows, solution)

    def _scaled_descent(self, solution: Solution, limit: int | None = None) -> Solution:
        steps = self.max_steps if limit is None else jnp.minimum(limit, self.max_steps)
        entries = _BULK_ENTRIES // (16 if self.one_core else 4)
        slots = self._slots(max(entries // max(self.problem.atoms.shape), 16), few=limit is None)
        pool = partial(run_pool, tol=self.tol, limit=steps, slots=slots, block=10)
        return pool(ScaledDescent(self.problem), self.rows, solution)
