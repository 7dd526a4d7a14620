"""Data that needs no download."""

import math
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, PRNGKeyArray

from jaxcode import images
from jaxcode.core import arguments
from jaxcode.core.arguments import count
from jaxcode.images._checks import pair


class Planted(NamedTuple):
    """Data `X = codes @ atoms + noise`, with its causes."""

    X: Float32[Array, "n d"]
    atoms: Float32[Array, "k d"]
    codes: Float32[Array, "n k"]


class Bars(NamedTuple):
    """Flattened images, which bars are on in each, and a picture of each bar: rows first."""

    X: Float32[Array, "n pixels"]
    causes: Bool[Array, "n bars"]
    bars: Float32[Array, "bars pixels"]


def photograph() -> Float32[np.ndarray, "600 512"]:
    """The portrait of Grace Hopper that ships with matplotlib, grey in [0, 1]."""
    import matplotlib

    return images.load(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg"))


def planted_dictionary(
    n_samples: int,
    n_features: int,
    n_atoms: int,
    n_active: int,
    *,
    snr_db: float = math.inf,
    key: PRNGKeyArray,
) -> Planted:
    """Samples that each mix `n_active` random unit atoms, with standard normal coefficients.

    White noise of one variance is added, `snr_db` decibels below the clean data's mean power.
    """
    n, d = count(n_samples, "n_samples"), count(n_features, "n_features")
    k, n_active = count(n_atoms, "n_atoms"), count(n_active, "n_active")
    if n_active > k:
        raise ValueError(f"n_active must be at most n_atoms ({k}), got {n_active}.")
    if not snr_db > -math.inf:
        raise ValueError(f"snr_db must be a number, or math.inf for no noise, got {snr_db!r}.")
    return _plant(arguments.key(key), 10 ** (-float(snr_db) / 20), n, d, k, n_active)


@jax.jit(static_argnums=(2, 3, 4, 5))
def _plant(key: PRNGKeyArray, noise_level: float, n: int, d: int, k: int, n_active: int) -> Planted:
    atom_key, support_key, value_key, noise_key = jax.random.split(key, 4)
    atoms = jax.random.normal(atom_key, (k, d), jnp.float32)
    atoms /= jnp.linalg.norm(atoms, axis=1, keepdims=True)
    _, support = jax.lax.top_k(jax.random.uniform(support_key, (n, k), jnp.float32), n_active)
    values = jax.random.normal(value_key, (n, n_active), jnp.float32)
    codes = jnp.put_along_axis(jnp.zeros((n, k), jnp.float32), support, values, 1, inplace=False)
    clean = jnp.matmul(codes, atoms, precision="highest")
    noise = jax.random.normal(noise_key, (n, d), jnp.float32)
    return Planted(clean + noise_level * jnp.sqrt(jnp.mean(clean**2)) * noise, atoms, codes)


def bars(
    n_samples: int = 500,
    size: int | tuple[int, int] = 5,
    *,
    noisy: bool = False,
    probability: float | None = None,
    key: PRNGKeyArray,
) -> Bars:
    """Horizontal and vertical bars of 0.5 on a background of −0.5; crossings take the brighter.

    `size` is the grid's side, or its (height, width). Each bar is on with `probability`; by
    default, two are on average. `noisy` bars are from 0.1 to 0.5, under noise of variance 0.05.
    """
    n, (height, width) = count(n_samples, "n_samples"), pair(size, "size")
    k = height + width
    chance = 2 / k if probability is None else arguments.number(probability, "probability")
    if chance > 1:
        raise ValueError(f"probability must be from 0 to 1, not {probability}.")
    on_key, level_key, noise_key = jax.random.split(arguments.key(key), 3)
    causes = jax.random.uniform(on_key, (n, k), jnp.float32) < chance
    lowest = 0.1 if noisy else 0.5
    levels = jnp.where(
        causes, jax.random.uniform(level_key, (n, k), jnp.float32, lowest, 0.5), -0.5
    )

    def draw(levels: Array) -> Array:
        images = jnp.maximum(levels[:, :height, None], levels[:, None, height:])
        return images.reshape(len(levels), -1)

    noise = noisy * 0.05**0.5 * jax.random.normal(noise_key, (n, height * width), jnp.float32)
    return Bars(draw(levels) + noise, causes, draw(jnp.eye(k, dtype=jnp.float32)))
