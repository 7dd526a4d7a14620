"""Archetypal analysis (Cutler and Breiman 1994)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode.core import offsets
from jaxcode.core.batches import Data
from jaxcode.core.chunks import map_rows
from jaxcode.core.linalg import divide, einsum, first_largest, matmul
from jaxcode.core.method import Learner, Seed
from jaxcode.core.trees import select, take
from jaxcode.dictionary.alternating import Alternating
from jaxcode.dictionary.constraints import Atoms
from jaxcode.dictionary.hull import hull_model, widened_box
from jaxcode.dictionary.method import DictionaryMethod
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.starts import extreme_rows
from jaxcode.dictionary.updates import Memory, Rule, Statistics, safe_steps

_CORNERS = 16
_EXCHANGES = 12
_PASSES = 2


class Archetypes(DictionaryMethod):
    """Convex coding whose atoms are themselves convex combinations of the samples.

    Args:
        n_components: the number of archetypes.
    """

    def __init__(self, n_components: int):
        super().__init__(n_components)

    def _origin(self, data: Data) -> Array:
        return offsets.exact_origin(data)

    def _full_batch_learner(self, data: Data) -> Learner:
        return Alternating(self, _InHull(), tol=1e-5, steps_a_round=4)

    def _online_rule(self) -> Rule:
        return _InHull()

    def _widen(self, model: Dictionary, batch: Data) -> Dictionary:
        return widened_box(model, batch)

    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        # Atoms that start inside the hull would take hundreds of steps to reach its corners.
        atoms = extreme_rows(data, self.n_components, seed.key) if init is None else init
        return hull_model(data, atoms)

    def _present(self, model: Dictionary, energy: Array) -> Dictionary:
        return model.project().ordered(energy)


class _Blend(NamedTuple):
    """Each atom as a convex combination of a few points of the data's hull."""

    corners: Float[Array, "k m d"]
    weights: Float[Array, "k m"]

    @property
    def atoms(self) -> Atoms:
        return einsum("km,kmd->kd", self.weights, self.corners)


def _single(points: Atoms) -> _Blend:
    weights = jnp.zeros((len(points), _CORNERS), points.dtype).at[:, 0].set(1)
    return _Blend(jnp.repeat(points[:, None], _CORNERS, axis=1), weights)


class _InHull(Rule):
    """Simplicial decomposition: each step offers each atom the row that it is pulled towards most.

    An atom then needs only a few corners, where a weight for every row would cost a pass over the
    data for each inner step.
    """

    def first_extra(self, model: Dictionary, data: Data, is_fitted: bool) -> _Blend:
        if is_fitted:
            return _single(model.components)
        # A user's atoms may lie outside the hull, so each begins at its nearest row.
        means, atoms = data.column_means(), model.components
        middle = atoms - means

        def nearness(x: Array, mask: Array | None) -> Array:
            x = x - means if mask is None else jnp.where(mask, x - means, 0)
            return matmul(x, middle.T) - jnp.sum(x**2, axis=1, keepdims=True) / 2

        nearest = data.filled(_best_rows(map_rows(nearness, data.X, data.mask), data), means)
        return _single(nearest)

    def move(
        self, model: Dictionary, memory: Memory, data: Data, found: Statistics
    ) -> tuple[Atoms, Any]:
        ahead, step = model.components, safe_steps(found.gram)

        def pull_at(atoms: Atoms) -> Atoms:
            return found.pull - matmul(found.gram, atoms - ahead)

        def complete(x: Array, mask: Array | None, z: Array) -> Array:
            return x if mask is None else jnp.where(mask, x, matmul(z, ahead))

        def improve(_: Array, blend: _Blend) -> _Blend:
            atoms = blend.atoms
            pull = pull_at(atoms)
            rows = data.X, data.mask, memory.codes
            best = _best_rows(map_rows(lambda *r: matmul(complete(*r), pull.T), *rows), data)
            blend = _admit(blend, complete(*take(rows, best)))
            return _approach(blend, atoms + step * pull)

        blend = jax.lax.fori_loop(0, _PASSES, improve, memory.extra)
        return blend.atoms, blend

    def forget(self, model: Dictionary, memory: Memory, replaced: Bool[Array, " k"]) -> Memory:
        return memory._replace(extra=select(replaced, _single(model.components), memory.extra))


def _best_rows(scores: Float[Array, "n k"], data: Data) -> Array:
    """The row with the highest score in each column, among rows that have weight."""
    if data.weights is not None:
        scores = jnp.where(data.weights[:, None] > 0, scores, -jnp.inf)
    return first_largest(scores.T)


def _admit(blend: _Blend, points: Atoms) -> _Blend:
    """Put a new corner in each atom's lightest place, merging that into the next lightest."""
    corners, weights = blend
    each, lightest = jnp.arange(len(points)), jnp.argmin(weights, axis=1)
    heir = jnp.argmin(weights.at[each, lightest].set(jnp.inf), axis=1)
    merged = weights[each, lightest] + weights[each, heir]
    part = divide(weights[each, lightest], merged)[:, None]
    corners = corners.at[each, heir].add(part * (corners[each, lightest] - corners[each, heir]))
    weights = weights.at[each, heir].set(merged).at[each, lightest].set(0)
    return _Blend(corners.at[each, lightest].set(points), weights)


def _approach(blend: _Blend, targets: Atoms) -> _Blend:
    """Reweigh the corners towards the point of their hull nearest each target, a pair at a time."""
    offsets = blend.corners - targets[:, None]
    gram, each = einsum("kmd,knd->kmn", offsets, offsets), jnp.arange(len(targets))

    def exchange(_: Array, weights: Array) -> Array:
        slopes = jnp.sum(gram * weights[:, None], axis=-1)
        taker = jnp.argmin(slopes, axis=1)
        giver = jnp.argmax(jnp.where(weights > 0, slopes, -jnp.inf), axis=1)
        way = jax.nn.one_hot(taker, _CORNERS, dtype=gram.dtype)
        way -= jax.nn.one_hot(giver, _CORNERS, dtype=gram.dtype)
        curvature = jnp.sum(way[:, :, None] * gram * way[:, None], axis=(1, 2))
        amount = divide(-jnp.sum(way * slopes, axis=1), curvature.clip(0))
        return weights + jnp.minimum(amount, weights[each, giver])[:, None] * way

    weights = jax.lax.fori_loop(0, _EXCHANGES, exchange, blend.weights)
    return _Blend(blend.corners, weights / weights.sum(axis=1, keepdims=True))
