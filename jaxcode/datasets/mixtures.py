"""Nonlinear mixtures after Lappalainen and Honkela (2000). The weights' scales are our own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, PRNGKeyArray

from jaxcode.core import arguments
from jaxcode.core.linalg import divide, matmul


class Mixture(NamedTuple):
    """Noisy data, its true sources, and the network `asinh(sA + a) B + b` behind it, if any."""

    X: Float32[Array, "n d"]
    sources: Float32[Array, "n k"]
    layers: tuple[Array, Array, Array, Array] | None


def independent_factors(n_samples: int = 1000, *, noise: float = 0.1, key: PRNGKeyArray) -> Mixture:
    """Four peaked sources, `sinh(z)`, and four flat ones, `asinh(z)`, through an 8-30-20 network.

    Sources and outputs are standardised, and then the noise is added. The network depends on the
    key alone; split the rows to get new samples from it.
    """
    source_key, key = jax.random.split(arguments.key(key))
    z = jax.random.normal(source_key, (arguments.count(n_samples, "n_samples", 2), 8), jnp.float32)
    return _mix(jnp.hstack([jnp.sinh(z[:, :4]), jnp.arcsinh(z[:, 4:])]), 30, 20, noise, key)


def gaussian_factors(n_samples: int = 1000, *, noise: float = 0.1, key: PRNGKeyArray) -> Mixture:
    """Five Gaussian sources through a 5-20-10 network, otherwise as `independent_factors`."""
    source_key, key = jax.random.split(arguments.key(key))
    z = jax.random.normal(source_key, (arguments.count(n_samples, "n_samples", 2), 5), jnp.float32)
    return _mix(z, 20, 10, noise, key)


def helix(n_samples: int = 1000, *, noise: float = 0.05, key: PRNGKeyArray) -> Mixture:
    """`(sin πs, cos πs, s)` for one standard normal source `s`, with noise."""
    source_key, key = jax.random.split(arguments.key(key))
    s = jax.random.normal(source_key, (arguments.count(n_samples, "n_samples"), 1), jnp.float32)
    return Mixture(
        _noisy(jnp.hstack([jnp.sin(jnp.pi * s), jnp.cos(jnp.pi * s), s]), noise, key), s, None
    )


def _mix(sources: Array, hidden: int, d: int, noise: float, key: PRNGKeyArray) -> Mixture:
    *keys, noise_key = jax.random.split(key, 4)
    shapes = (sources.shape[1], hidden), (hidden,), (hidden, d)
    A, a, B = (jax.random.normal(k, s, jnp.float32) for k, s in zip(keys, shapes, strict=True))
    sources = divide(sources - sources.mean(axis=0)[None], sources.std(axis=0)[None])
    outputs = matmul(jnp.arcsinh(matmul(sources, A) + a[None]), B)
    mean, spread = outputs.mean(axis=0)[None], outputs.std(axis=0)[None]
    layers = A, a, B / spread, -(mean / spread)[0]
    return Mixture(_noisy((outputs - mean) / spread, noise, noise_key), sources, layers)


def _noisy(clean: Array, noise: float, key: PRNGKeyArray) -> Array:
    return clean + arguments.number(noise, "noise") * jax.random.normal(
        key, clean.shape, jnp.float32
    )
