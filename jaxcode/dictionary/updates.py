"""The two halves of dictionary learning: better codes for atoms, and better atoms for codes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxcode.core.batches import Data, observed
from jaxcode.core.chunks import map_rows, sweep, usual_rows
from jaxcode.core.linalg import divide, epsilon, matmul, row_dot, unit_rows
from jaxcode.core.sparse import Sparse
from jaxcode.core.trees import when
from jaxcode.dictionary.constraints import Atoms
from jaxcode.dictionary.model import Dictionary
from jaxcode.encoders.learning import improve_codes
from jaxcode.encoders.problem import Problem, Rows

_MOST_ENTRIES = 2**30


class Statistics(NamedTuple):
    """Weighted means over a batch: all that the atoms need to know of it."""

    gram: Float[Array, "k k"]
    """`zᵀz`."""
    pull: Float[Array, "k d"]
    """`zᵀ(x − zD)` over the observed entries: minus the gradient in the atoms."""
    loss: Float[Array, ""]
    gain: Float[Array, ""]
    """How far improving the codes lowered the loss."""
    push: Float[Array, "k d"] | None = None
    """Under a beta divergence, the positive part of that gradient."""


class Memory(NamedTuple):
    """What a rule carries from one full-batch step to the next."""

    codes: Array
    extra: Any = None


class Rule(eqx.Module):
    """One step for any penalty, constraint and mask. Subclasses are faster for some, or keep more.

    Full-batch learners call `step`. Online ones call its two halves, with running statistics.
    """

    sweeps: int = eqx.field(default=6, static=True, kw_only=True)
    exact: Bool[Array, ""] | None = eqx.field(default=None, kw_only=True)
    """Whether sparse codes are solved for, and not only improved."""

    def start(self, model: Dictionary, data: Data) -> Memory:
        problem = Problem(model.components, model.penalty)
        codes = problem.nothing(len(data.X)) / problem.lengths
        return Memory(codes, self.first_extra(model, data, False))

    def step(
        self, model: Dictionary, memory: Memory, data: Data, momentum: Array
    ) -> tuple[Atoms, Memory, Statistics]:
        """Improve the codes, then the atoms."""
        codes, found = self.code(model, data, memory.codes, 1e-3)
        atoms, extra = self.move(model, Memory(codes, memory.extra), data, found)
        return atoms, Memory(codes, extra), found

    def code(
        self, model: Dictionary, data: Data, codes: Array | None, accuracy: Array | float
    ) -> tuple[Float[Array, "n k"], Statistics]:
        """Improve `codes`, or start from nothing, and gather their statistics."""

        def visit(
            model: Dictionary, exact: Any, shares: Array, rows: Rows, z: Any
        ) -> tuple[Array, Statistics]:
            z, gains = improve_codes(
                rows, model.components, model.penalty, z, shares, accuracy, exact
            )
            residual = observed(rows.X - matmul(z, model.components), rows.mask)
            losses = row_dot(residual, residual)[:, 0] / 2 + jax.vmap(model.penalty.value)(z)
            weighted = (shares[:, None] * z).T
            gram, pull = matmul(weighted, z), matmul(weighted, residual)
            return z, Statistics(gram, pull, jnp.sum(shares * losses), jnp.sum(shares * gains))

        return sweep(Partial(visit, model, self.exact), data.shares, Rows(data.X, data.mask), codes)

    def move(
        self, model: Dictionary, memory: Memory, data: Data, found: Statistics
    ) -> tuple[Atoms, Any]:
        """Better atoms for these codes, and the new `Memory.extra`."""
        project = model.constraint.project
        step = safe_steps(found.gram)
        atoms = descend_quadratic(
            model.components, found.gram, found.pull, project, step, self.sweeps
        )
        return atoms, None

    def first_extra(self, model: Dictionary, data: Data, is_fitted: bool) -> Any:
        """What `move` needs at first. `is_fitted` says that the same method found these atoms."""
        return None

    def expand(self, codes: Array) -> Float[Array, "n k"]:
        """The codes that rows of `Memory.codes` stand for."""
        return codes

    def _accurate(self, loss: Array, size: Array, atoms: Atoms, data: Data, codes: Array) -> Array:
        """A loss found as the difference of terms of this `size`, redone if few digits are left."""
        if isinstance(data.X, Sparse) and math.prod(data.X.shape) > _MOST_ENTRIES:
            return loss.clip(0)  # a pass over its zeros would outlast the whole fit
        return when(
            ~(loss > 1000 * epsilon(loss) * size),
            lambda: data.mean(squared_errors(data, codes, atoms, self.expand)) / 2,
            loss,
        )

    def forget(self, model: Dictionary, memory: Memory, replaced: Bool[Array, " k"]) -> Memory:
        """The memory, after the marked atoms of `model` were replaced."""
        if model.penalty.sums_to_one:  # zeroing an entry would break the sum
            return memory
        return memory._replace(codes=jnp.where(replaced[None], 0, memory.codes))


def squared_errors(
    data: Data, codes: Array, atoms: Atoms, expand: Callable[[Array], Array], *, rough: bool = False
) -> Float[Array, " n"]:
    """Each row's `‖x − zD‖²`, for `z = expand(codes)`. Sparse rows are far quicker if `rough`."""

    def errors(x: Any, mask: Array | None, z: Array) -> Array:
        z = expand(z).astype(atoms.dtype)
        if isinstance(x, Sparse):
            cross = matmul(z, matmul(atoms, atoms.T)) - 2 * matmul(x, atoms.T)
            return x.squared_lengths() + row_dot(z, cross)[:, 0]
        return jnp.sum(observed(x - matmul(z, atoms), mask) ** 2, axis=1)

    chunk = usual_rows(max(atoms.shape))
    return map_rows(errors, data.X, data.mask, codes, chunk=chunk, products=rough)


def momentum_after(streak: Array) -> Array:
    """Nesterov's momentum, after `streak` steps without a setback."""
    return streak / (streak + 3)


def descend_quadratic(
    start: Float[Array, "k m"],
    gram: Float[Array, "k k"],
    pull: Float[Array, "k m"],
    project: Callable[[Array], Array],
    step: Float[Array, "k 1"],
    n_steps: int,
) -> Float[Array, "k m"]:
    """Lower `½ tr(Δᵀ gram Δ) − tr(Δᵀ pull)`: the change in loss when a factor moves by Δ.

    With a mask it is an upper bound on that change. All rows move at once, by accelerated
    projected steps, since a sweep over them one by one would leave the processor idle.
    """

    def move(i: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        last, ahead = pair
        new = project(ahead + step * (pull - matmul(gram, ahead - start)))
        return new, new + momentum_after(i.astype(start.dtype)) * (new - last)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(n_steps), move, (start, start))[0]


def safe_steps(gram: Float[Array, "k k"]) -> Float[Array, "k 1"]:
    """A step for each atom that lowers the loss although all move at once."""
    energy = jnp.diag(gram)[:, None]
    inverse_size = divide(1, jnp.sqrt(energy))
    correlation = inverse_size * gram * inverse_size.T
    # Power iteration from the most correlated rows estimates the largest eigenvalue.
    strongest = jax.lax.top_k(row_dot(correlation, correlation)[:, 0], min(4, len(gram)))[1]
    probes = jax.lax.fori_loop(
        0, 5, lambda _, v: matmul(unit_rows(v), correlation), correlation[strongest]
    )
    return divide(1, energy * 1.1 * jnp.sqrt(row_dot(probes, probes).max()))
