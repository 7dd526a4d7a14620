"""First atoms, and new ones for atoms that have died."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode.core import devices, offsets
from jaxcode.core.batches import Data, draw_rows, observed
from jaxcode.core.chunks import sweep
from jaxcode.core.linalg import divide, epsilon, matmul, row_dot, row_norm, unit_rows
from jaxcode.core.sparse import Sparse
from jaxcode.core.spectrum import leading_directions
from jaxcode.core.trees import take, when
from jaxcode.dictionary.constraints import Atoms
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.updates import squared_errors


def atoms_from_rows(data: Data, n_atoms: int, key: PRNGKeyArray) -> Atoms:
    """Unit atoms near random rows. The noise tells apart rows that are zero or drawn twice."""
    row_key, noise_key = jax.random.split(key)
    rows = unit_rows(observed(*data.draw(n_atoms, row_key)[:2]))
    return unit_rows(rows + 0.1 * unit_rows(jax.random.normal(noise_key, rows.shape, rows.dtype)))


def _sample(data: Data, n_atoms: int, key: PRNGKeyArray) -> tuple[Array, Array, Array]:
    """Enough complete rows to choose from; the same, centred; and their weights."""
    means, shares = data.column_means(), data.shares
    enough = min(max(1024, 32 * n_atoms), max(data.n_resident, n_atoms))
    index = jnp.arange(len(shares))
    if len(shares) > enough:
        # Far rows are drawn more often and count less, so that small clusters are not missed.
        far = data.squared_lengths(means)
        boost = 1 + divide(far, data.mean(far))
        index = draw_rows(shares * boost, len(shares), enough, key)
        shares = 1 / boost[index]

    def centred(rows: Array, shares: Array) -> tuple[Array, Array, Array]:
        return rows, rows - offsets.middle(rows), shares

    return devices.alone(centred, data.filled(index, means), shares)


def extreme_rows(data: Data, n_atoms: int, key: PRNGKeyArray) -> Atoms:
    """From a random row on, each time the row farthest from the flat through those before."""
    sample_key, key = jax.random.split(key)
    rows, X, shares = _sample(data, n_atoms, sample_key)

    def farthest(distances: Array) -> Array:
        return jnp.argmax(jnp.where(shares > 0, distances[:, 0], -1))

    def choose(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        outside, nearest = carry
        # Once the flat holds all the data, plain distance decides.
        index = farthest(row_dot(outside, outside) + 1e-6 * nearest)
        direction = unit_rows(outside[index][None])
        outside -= row_dot(outside, direction) * direction
        return (outside, jnp.minimum(nearest, row_norm(X - X[index][None]) ** 2)), index

    first = farthest(row_norm(X - X[draw_rows(shares, len(X), 1, key)]))[None]
    start = X - X[first], row_norm(X - X[first]) ** 2
    return rows[jnp.concatenate([first, jax.lax.scan(choose, start, length=n_atoms - 1)[1]])]


def spread_rows(data: Data, n_atoms: int, key: PRNGKeyArray) -> Atoms:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007), on a sample if there are many rows."""
    sample_key, key = jax.random.split(key)
    is_sparse, tries = isinstance(data.X, Sparse), 2 + n_atoms.bit_length()
    rows, X, shares = (
        (data.X, data.X, data.shares) if is_sparse else _sample(data, n_atoms, sample_key)
    )
    squares = X.squared_lengths()[None] if isinstance(X, Sparse) else row_dot(X, X).T
    # Transposed once, and not in every product.
    columns = None if is_sparse else jax.lax.optimization_barrier(X.T)

    def overlaps(index: Array) -> Array:
        return matmul(X, take(X, index).T).T if is_sparse else matmul(X[index], columns)

    def choose(nearest: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        first, key = step
        chances = shares * nearest
        chances = jnp.where(first | (chances.sum() == 0), shares, chances)
        index = draw_rows(chances, len(X), tries, key)
        # The first is uniform over rows; being greedy about it would make all starts alike.
        index = jnp.where(first, jax.random.choice(key, index), index)
        sizes = squares[0, index][:, None] + squares
        # Without the last term, rounding would leave a far row far from itself, to be drawn again.
        distances = sizes - 2 * overlaps(index) - 8 * epsilon(sizes) * sizes
        options = jnp.where(first, distances, jnp.minimum(distances, nearest[None])).clip(0)
        best = jnp.argmin(row_dot(options, shares[None])[:, 0])
        return options[best], index[best]

    steps = jnp.arange(n_atoms) == 0, jax.random.split(key, n_atoms)
    return take(rows, jax.lax.scan(choose, squares[0], steps)[1])


def nndsvd(data: Data, n_atoms: int, key: PRNGKeyArray) -> Atoms:
    """Each singular pair's heavier sign (Boutsidis and Gallopoulos 2008); zero past the rank."""
    sizes, right = leading_directions(data, n_atoms, key, centred=False, passes=3)

    def energies(shares: Array, x: Any, mask: Array | None) -> tuple[None, list[Array]]:
        left = matmul(observed(x, mask), right.T)
        return None, [matmul(shares, (sign * left).clip(0) ** 2)[:, None] for sign in (1, -1)]

    left = sweep(energies, data.shares, data.X, data.mask, products=True)[1]
    weight = [jnp.sqrt(left[i]) * row_norm((s * right).clip(0)) for i, s in enumerate((1, -1))]
    atoms = jnp.where(weight[0] >= weight[1], right, -right).clip(0)
    return jnp.where(sizes > 1e-3 * sizes[0, 0], atoms, 0)


def replace_weakest(
    model: Dictionary,
    energy: Float[Array, " k"],
    loss: Array,
    data: Data,
    share: Array,
    codes: Array,
    expand: Callable[[Array], Float[Array, "n k"]] = jnp.asarray,
) -> tuple[Atoms, Bool[Array, " k"]]:
    """Restart the least useful atom from the worst-fitted row; `expand(codes)` are the codes.

    That happens only if it is worth under `share` of the mean: if it is dead, or a near copy.
    Beside a small `loss`, a faint atom still counts.
    Returns the atoms, and a mask of the one replaced.
    """
    atoms, n_fixed = model.components, model.constraint.n_fixed
    unchanged = atoms, jnp.zeros(len(atoms), bool)
    if n_fixed == len(atoms) or len(atoms) == 1:
        return unchanged

    def weigh() -> tuple[Array, Array]:
        live = ~model.constraint.idle(len(atoms))[n_fixed:]
        worth = jnp.where(live, (energy * _novelty(model))[n_fixed:], jnp.inf)
        usual = jnp.minimum(worth.mean(where=live), 10 * loss)
        return n_fixed + jnp.argmin(worth), worth.min() <= share * usual

    def estimate(z: Array) -> Array:
        return matmul(expand(z).astype(atoms.dtype), atoms)

    def replace() -> tuple[Atoms, Array]:
        errors = squared_errors(data, codes, atoms, expand, rough=True)
        errors = jnp.where(data.shares > 0, errors, 0)
        x, mask, z = take((data.X, data.mask, codes), jnp.argmax(errors)[None])
        if model.penalty.sums_to_one:
            fresh = x if mask is None else jnp.where(mask, x, estimate(z))
        else:
            fresh = unit_rows(observed(x - estimate(z), mask))
        replaced = (errors.max() > 0) & (jnp.arange(len(atoms)) == weakest)
        allowed = model.constraint.project(jnp.broadcast_to(fresh, atoms.shape))
        return jnp.where(replaced[:, None], allowed, atoms), replaced

    weakest, weak = when(share > 0, weigh, (jnp.argmin(energy), jnp.array(False)))
    return when(weak, replace, unchanged)


def _novelty(model: Dictionary) -> Float[Array, " k"]:
    """The squared length of what each atom's nearest neighbour could not stand in for."""
    atoms = model.components
    ignored = jnp.eye(len(atoms), dtype=bool) | model.constraint.idle(len(atoms))[None]
    if not model.penalty.sums_to_one:
        left = row_dot(atoms, atoms) - matmul(atoms, unit_rows(atoms).T) ** 2
        return jnp.where(ignored, jnp.inf, left).min(axis=1).clip(0)
    # Products find the neighbour. Beside a far atom, they keep too few digits to measure it.
    near = atoms - offsets.middle(atoms)
    distances = jnp.where(ignored, jnp.inf, row_dot(near, near).T - 2 * matmul(near, near.T))
    gaps = atoms - atoms[distances.argmin(axis=1)]
    return jnp.where(ignored.all(axis=1), jnp.inf, row_dot(gaps, gaps)[:, 0])
