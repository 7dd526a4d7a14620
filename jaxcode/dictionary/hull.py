"""Codes that sum to one (Lee and Seung 1997): one-hot, affine and convex."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from jaxcode.core import offsets
from jaxcode.core.batches import Data
from jaxcode.core.linalg import upright
from jaxcode.core.method import Learner, Seed
from jaxcode.core.spectrum import leading_directions
from jaxcode.dictionary.alternating import Alternating
from jaxcode.dictionary.constraints import Atoms, Box
from jaxcode.dictionary.lloyd import Lloyd
from jaxcode.dictionary.method import DictionaryMethod
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.starts import spread_rows
from jaxcode.dictionary.updates import Rule
from jaxcode.penalties import OneHot, Simplex, SumToOne


class VQ(DictionaryMethod):
    """k-means: minimise the mean of `½‖x − nearest atom‖²`, from k-means++ starts.

    Args:
        n_components: the number of centres.
        optimizer: any optax optimiser, to move the centres by gradient and not to their means.
    """

    def _origin(self, data: Data) -> Array:
        return offsets.typical_row(data)

    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        atoms = spread_rows(data, self.n_components, seed.key) if init is None else init
        return Dictionary(atoms, OneHot())

    def _full_batch_learner(self, data: Data) -> Learner:
        return Alternating(self, Lloyd(self.n_components), steps_a_round=3)


class Affine(DictionaryMethod):
    """Minimise the mean of `½‖x − zD‖²` with `Σz = 1`: the best flat of `k − 1` dimensions.

    Any `k` points that span the flat would do. The first atom is the mean, and each other lies one
    standard deviation from it along a principal axis; with a mask, only roughly.

    Args:
        n_components: the number of atoms.
        optimizer: any optax optimiser, to learn the atoms by gradient.
    """

    def _origin(self, data: Data) -> Array:
        return offsets.typical_row(data)

    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        if init is None:
            count = self.n_components - 1
            sizes, axes = leading_directions(data, count, seed.key, centred=True, passes=12)
            init = data.column_means() + jnp.pad(sizes * upright(axes), ((1, 0), (0, 0)))
        return Dictionary(init, SumToOne())

    def _full_batch_learner(self, data: Data) -> Learner:
        return Alternating(self, Rule(), steps_a_round=2 if data.mask is None else 8)

    def _present(self, model: Dictionary, energy: Array) -> Dictionary:
        return model

    def _with_idle(self, room: int) -> DictionaryMethod:
        return self  # copies of an atom could take on huge codes of opposite signs


class Convex(DictionaryMethod):
    """Minimise the mean of `½‖x − zD‖²` with `z ≥ 0`, `Σz = 1`, and atoms in the data's range.

    Args:
        n_components: the number of atoms.
        optimizer: any optax optimiser, to learn the atoms by the paper's projected gradient.
    """

    def _origin(self, data: Data) -> Array:
        return offsets.exact_origin(data)

    def _first_model(self, data: Data, init: Atoms | None, seed: Seed) -> Dictionary:
        atoms = spread_rows(data, self.n_components, seed.key) if init is None else init
        return hull_model(data, atoms)

    def _full_batch_learner(self, data: Data) -> Learner:
        return Alternating(self, Rule(), tol=1e-5)

    def _widen(self, model: Dictionary, batch: Data) -> Dictionary:
        return widened_box(model, batch)


def widened_box(model: Dictionary, batch: Data) -> Dictionary:
    """A `hull_model` whose range also takes in this batch."""
    box = model.constraint
    assert isinstance(box, Box)
    return dataclasses.replace(model, constraint=Box(*batch.column_range((box.lower, box.upper))))


def hull_model(data: Data, atoms: Atoms) -> Dictionary:
    """Convex codes, and atoms that lie within the range of each feature."""
    return Dictionary(atoms, Simplex(), Box(*data.column_range())).project()
