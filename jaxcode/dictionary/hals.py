"""Hierarchical alternating least squares (Cichocki and Phan 2009): the fast path of plain NMF."""

import math

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxcode.core import platforms
from jaxcode.core.batches import Data
from jaxcode.core.chunks import sweep
from jaxcode.core.linalg import divide, matmul, row_norm
from jaxcode.dictionary.constraints import Atoms
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.updates import Memory, Rule, Statistics, descend_quadratic

_SWEEPS = 2
# This many joint steps, times √k, lower the loss about as far as the sweeps do.
_JOINT_STEPS = 2.5


class Hals(Rule):
    """Two products with the data a step; all else works on the small factors."""

    def start(self, model: Dictionary, data: Data) -> Memory:
        squares = data.mean_square() * data.X.shape[1]
        codes = super().start(model, data).codes
        return Memory(codes, (squares, jnp.ones_like(model.components[:, 0]), codes))

    def step(
        self, model: Dictionary, memory: Memory, data: Data, momentum: Array
    ) -> tuple[Atoms, Memory, Statistics]:
        atoms, (squares, lengths, last) = model.components, memory.extra
        overlaps = matmul(atoms, atoms.T)

        def visit(
            overlaps: Array, shares: Array, x: Array, z: Array, last: Array
        ) -> tuple[tuple, tuple]:
            z = z * lengths[None]
            old, targets = (z + momentum * (z - last)).clip(0).T, matmul(x, atoms.T).T
            new = _descend(overlaps, targets, old, 0)
            weighted = new * shares[None]
            gain = jnp.sum(shares[None] * (new - old) * (targets - matmul(overlaps, old)))
            return (new.T, z), (matmul(weighted, new.T), matmul(weighted, x), gain)

        (codes, last), (gram, targets, gain) = sweep(
            Partial(visit, overlaps), data.shares, data.X, memory.codes, last, products=True
        )
        pull = targets - matmul(gram, atoms)
        loss = (squares - jnp.sum(atoms * (targets + pull))) / 2
        loss = self._accurate(loss, squares, atoms, data, codes)
        grown = _descend(gram, targets, atoms, model.constraint.n_fixed)
        grown = jnp.where(row_norm(grown) > 0, grown, atoms)
        # The atoms go back to unit length, and the codes take over the difference.
        unit = model.constraint.project(grown)
        lengths = divide(row_norm(grown), row_norm(unit), 1)[:, 0]
        return unit, Memory(codes, (squares, lengths, last)), Statistics(gram, pull, loss, gain)


def _descend(
    gram: Float[Array, "k k"], targets: Float[Array, "k m"], factor: Float[Array, "k m"], first: int
) -> Float[Array, "k m"]:
    """Lower `½ tr(Fᵀ gram F) − tr(Fᵀ targets)` over `F ≥ 0`, in the rows from `first` on."""
    descend = _descend_jointly if platforms.is_accelerated() else _descend_by_rows
    return descend(gram, targets, factor, first)


def _descend_jointly(gram: Array, targets: Array, factor: Array, first: int) -> Array:
    """All rows at once: √k sequential products, where a sweep over the rows needs k."""
    # Gershgorin's bound on the correlation matrix is tight, since no entry is negative.
    inverse_root = divide(1, jnp.sqrt(jnp.diag(gram)))
    curvature = jnp.sum(gram * inverse_root[None], axis=1) * jnp.sqrt(jnp.diag(gram))
    step = divide(1, curvature).at[:first].set(0)[:, None]
    pull = targets - matmul(gram, factor)
    step_count = math.ceil(_JOINT_STEPS * len(gram) ** 0.5)
    return descend_quadratic(factor, gram, pull, lambda f: f.clip(0), step, step_count)


def _descend_by_rows(gram: Array, targets: Array, factor: Array, first: int) -> Array:
    """Coordinate descent, exact in each row."""
    k = len(gram)
    inverse = divide(1, jnp.diag(gram))[:, None]
    coupling, targets = jnp.eye(k, dtype=gram.dtype) - inverse * gram, inverse * targets

    def update(i: Array, factor: Array) -> Array:
        j = first + i % (k - first)
        row = targets[j] + matmul(coupling[j], factor)
        return jax.lax.dynamic_update_index_in_dim(factor, jnp.maximum(row, 0), j, 0)

    return jax.lax.fori_loop(0, _SWEEPS * (k - first), update, factor) if first < k else factor
