"""The one model behind every dictionary method."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from jaxcode import encoders, losses
from jaxcode.core import checks, divergence, inputs, offsets
from jaxcode.core.batches import Data
from jaxcode.core.chunks import chunk_rows, map_rows, sweep
from jaxcode.core.lazy import is_lazy
from jaxcode.core.linalg import matmul, row_dot, upright
from jaxcode.core.model import Model
from jaxcode.core.trees import cast, compiled, compiled_rows, is_traced, take
from jaxcode.dictionary.constraints import Constraint, Unconstrained
from jaxcode.encoders.dispatch import is_direct
from jaxcode.encoders.interface import codes_of
from jaxcode.penalties import Penalty


class Dictionary(Model):
    """Atoms, and the penalty that encodes with them: `z = argmin ½‖x − zD‖² + penalty(z)`."""

    components: Float[Array, "k d"]
    penalty: Penalty
    constraint: Constraint = Unconstrained()
    beta: float = eqx.field(default=divergence.SQUARED, static=True)
    """The beta divergence that stands in for squared error."""
    remainder: Float[Array, "k d"] | None = None
    """What rounding took from `components`, for atoms that move with their data."""

    trainable: ClassVar[tuple[str, ...]] = ("components",)

    def decode(self, Z: ArrayLike) -> Float[Array, "*n d"]:
        return _decode(checks.codes(Z, self.components), self.components)

    def loss(
        self, X: ArrayLike, *, mask: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> Float[Array, ""]:
        if inputs.needs_blocks(X, self):
            return inputs.mean_in_blocks(self.loss, X, mask, weights)
        raw, data, _ = inputs.rows_like(X, mask, self.components, weights)
        model, data = self._centred(raw, data)
        rows = raw if model is self and is_lazy(data.X) else data.X
        return _optimal_value(model, data, model.encode(rows, mask=data.mask))

    def project(self) -> Self:
        constraint = cast(self.constraint, self.components.dtype)
        return dataclasses.replace(self, components=constraint.project(self.components))

    def shifted(self, origin: Float[Array, "1 d"]) -> Self:
        components, remainder = offsets.add_exactly(self.components, origin)
        constraint = self.constraint.shifted(origin)
        return dataclasses.replace(
            self, components=components, constraint=constraint, remainder=remainder
        )

    def ordered(self, energy: Float[Array, " k"]) -> Self:
        """The same model with its strongest atoms first, and their largest entries positive.

        `energy` is the mean square of each code. Atoms move and flip only as far as the penalty
        cannot tell, and fixed ones stay first.
        """
        atoms, run = self.components, self.penalty.swappable
        if not self.penalty.sums_to_one:
            energy *= row_dot(atoms, atoms)[:, 0]
        if self.penalty.signless:
            atoms = upright(atoms)
        if run is not None:
            energy = energy.at[: self.constraint.n_fixed].set(jnp.inf)
            # Ties, such as clusters of one size, go by the atoms themselves.
            tiebreak = matmul(atoms, jnp.sqrt(jnp.arange(1, atoms.shape[1] + 1, dtype=atoms.dtype)))
            tiebreak = tiebreak.at[: self.constraint.n_fixed].set(0)
            strength = jax.lax.reduce_precision(energy.reshape(-1, run).sum(axis=1), 11, 12)
            order = jnp.lexsort((tiebreak[::run], -strength))
            atoms = atoms.reshape(-1, run, atoms.shape[1])[order].reshape(atoms.shape)
        return dataclasses.replace(self, components=atoms)

    def _encode(self, X: Any, mask: Any) -> Float[Array, "*n k"]:
        return codes_of(self._solve(X, mask))

    def _reported_codes(self, X: Array) -> tuple[Array, Array | None]:
        solution = self._solve(X, None)
        return solution.codes, solution.converged.all() if self._may_stop_short else None

    def _solve(self, X: Any, mask: Any) -> encoders.Solution:
        if self.remainder is None:
            return encoders.solve(X, self.components, self.penalty, loss=self.beta, mask=mask)
        if inputs.needs_blocks(X, self):
            return inputs.in_blocks(self._solve, X, mask)
        raw, data, lone = inputs.rows_like(X, mask, self.components)
        if not (is_direct(self.penalty, data.mask) and is_traced(data.X)):
            model, data = self._centred(raw, data)
            solution = model._solve(data.X, data.mask)
        else:
            solution = _solve_in_chunks(self, data)
        return take(solution, 0) if lone else solution

    def _row_like(self) -> Array:
        return self.components

    def _at_origin(self) -> tuple[ArrayLike, "Dictionary"]:
        return (0.0, self) if self.remainder is None else _near_origin(self)

    @property
    def _may_stop_short(self) -> bool:
        return not is_direct(self.penalty, None)

    @property
    def _needs_nonnegative(self) -> bool:
        return self.beta != divergence.SQUARED

    def _centred(self, raw: Any, data: Data) -> tuple["Dictionary", Data]:
        """The model and the data, both moved next to the origin if the model may move."""
        if self.remainder is None:
            return self, data
        origin, model = _near_origin(self)
        return model, offsets.centre_data(raw, data, origin)


@compiled
def _near_origin(model: Dictionary) -> tuple[Array, Dictionary]:
    origin = jax.lax.stop_gradient(model.components[:1])
    atoms = jax.lax.optimization_barrier(model.components - origin) + model.remainder
    return origin, Dictionary(atoms, model.penalty)


@compiled_rows(1)
def _solve_in_chunks(model: Dictionary, data: Data) -> encoders.Solution:
    """A quick solver would spend most of its time on a centred copy of all the rows."""

    def part(origin: Array, model: Dictionary, x: Array, mask: Array | None) -> encoders.Solution:
        return model._solve(x - origin.astype(x.dtype), mask)

    chunk = chunk_rows(2048, max(model.components.shape))
    return map_rows(Partial(part, *_near_origin(model)), data.X, data.mask, chunk=chunk)


@compiled_rows(0)
def _decode(Z: Array, atoms: Array) -> Array:
    return matmul(Z, atoms.astype(Z.dtype))


@compiled
def _optimal_value(model: Dictionary, data: Data, codes: Array) -> Array:
    # Danskin's rule: at optimal codes, their own change adds nothing to the gradient.
    model, codes = cast(model, data.X.dtype), jax.lax.stop_gradient(codes)

    def part(model: Dictionary, shares: Array, X: Array, mask: Any, Z: Array) -> tuple[None, Array]:
        mean = losses.sparse_coding(
            X, Z, model.components, model.penalty, loss=model.beta, mask=mask, weights=shares
        )
        return None, mean * shares.sum()

    return sweep(Partial(part, model), data.shares, data.X, data.mask, codes)[1]
