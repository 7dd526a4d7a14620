"""The objectives of linear codes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxcode.core import arguments, checks, divergence
from jaxcode.core.batches import Data, observed
from jaxcode.core.linalg import matmul, row_sum
from jaxcode.core.trees import cast
from jaxcode.penalties import Penalty


def reconstruction(
    X: ArrayLike,
    estimate: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of `½‖x − estimate‖²`."""
    data, estimate = _paired(X, estimate, mask, weights)
    return data.mean(jnp.sum(observed(data.X - estimate, data.mask) ** 2, axis=-1) / 2)


def beta_divergence(
    X: ArrayLike,
    estimate: ArrayLike,
    beta: float | str,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of `Σ (x^β + (β − 1) y^β − β x y^(β−1)) / (β (β − 1))`, for the estimate `y`.

    `beta` is a Python number, `"squared"` (2), `"kl"` (1) or `"itakura-saito"` (0). For β ≤ 0, a
    row with a zero is offset, with its estimate, by a millionth of its mean.
    """
    beta = divergence.parse(beta)
    if beta == divergence.SQUARED:
        return reconstruction(X, estimate, mask=mask, weights=weights)
    data, estimate = _paired(X, estimate, mask, weights)
    checks.nonnegative(data.X, "X", data.mask, "this loss needs nonnegative data")
    x, counted, lift = divergence.prepare(data.X, data.mask, beta)
    y = (estimate if counted is None else jnp.where(counted, estimate, x)) + lift
    return data.mean(row_sum(observed(divergence.value(x, y, beta), counted))[:, 0])


def sparse_coding(
    X: ArrayLike,
    Z: ArrayLike,
    D: ArrayLike,
    penalty: Penalty,
    *,
    loss: float | str = "squared",
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of `½‖x − zD‖² + penalty(z)`, for codes `Z` and atoms `D`.

    `loss` may name a beta divergence to stand in for the squared error.
    """
    atoms = checks.matrix(D, "D", "n_atoms, n_features")
    data, _ = checks.samples(X, mask, atoms, weights)
    codes = jnp.atleast_2d(checks.floats(Z, "Z"))
    if codes.shape != (len(data.X), len(atoms)):
        raise ValueError(f"Z has shape {codes.shape}; X and D need {(len(data.X), len(atoms))}.")
    codes, atoms, penalty = cast((codes, atoms, penalty), data.X.dtype)
    error = beta_divergence(
        data.X, matmul(codes, atoms), loss, mask=data.mask, weights=data.weights
    )
    return error + data.mean(jax.vmap(penalty.value)(codes))


def orthonormal_ica(
    X: ArrayLike,
    W: ArrayLike,
    *,
    smoothing: ArrayLike = 1e-2,
    group_size: int = 1,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of `Σ √((Wx)² + smoothing)`, for whitened rows and filters `W` with `WWᵀ = I`.

    Each run of `group_size` squared responses is added up under one root.
    """
    data, W = _filtered(X, W, weights)
    size = arguments.groups(len(W), group_size)
    squares = (matmul(data.X, W.T) ** 2).reshape(len(data.X), -1, size).sum(axis=2)
    smoothing = cast(arguments.number(smoothing, "smoothing"), W.dtype)
    return data.mean(jnp.sqrt(squares + smoothing).sum(axis=1))


def rica(
    X: ArrayLike,
    W: ArrayLike,
    weight: ArrayLike = 0.5,
    *,
    smoothing: ArrayLike = 1e-2,
    group_size: int = 1,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of `weight · Σ √((Wx)² + smoothing) + ½‖WᵀWx − x‖²`, for unit filters `W`.

    The sum is that of `orthonormal_ica`.
    """
    data, W = _filtered(X, W, weights)
    sparsity = orthonormal_ica(
        data.X, W, smoothing=smoothing, group_size=group_size, weights=data.weights
    )
    error = reconstruction(data.X, matmul(data.X, matmul(W.T, W)), weights=data.weights)
    return cast(arguments.number(weight, "weight"), W.dtype) * sparsity + error


def _filtered(X: Any, W: Any, weights: Any) -> tuple[Data, Array]:
    """Checked rows, and filters of the same width and type."""
    W = checks.matrix(W, "W", "n_filters, n_features")
    data, _ = checks.samples(X, None, W, weights)
    return cast((data, W), data.X.dtype)


def _paired(X: Any, estimate: Any, mask: Any, weights: Any) -> tuple[Data, Array]:
    """Checked rows, and an estimate of the same shape and type."""
    estimate = jnp.atleast_2d(checks.floats(estimate, "estimate"))
    data, _ = checks.samples(X, mask, estimate, weights)
    if estimate.shape != data.X.shape:
        raise ValueError(f"estimate has shape {estimate.shape}; give it that of X, {data.X.shape}.")
    return cast((data, estimate), data.X.dtype)
