"""The Flat Minimum Search term (Hochreiter and Schmidhuber 1999).

For one sample, with `g = ∂y_k/∂w`, `n_w² = Σ_k g²` and `W` weights:

    B = Σ_w log n_w²  +  W log Σ_k (Σ_w |g| / n_w)²

It is low where the outputs are insensitive to the weights, and each weight affects few outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxcode.core import arguments, checks, platforms
from jaxcode.core.batches import Data
from jaxcode.core.chunks import chunk_rows, map_rows
from jaxcode.core.linalg import divide, matmul
from jaxcode.core.trees import cast

_JACOBIAN_ENTRIES = 2**21
# The floors of the stabilised form: for h², (h′r)², r² and the squares of the decoder's weights.
_ACTIVITY, _SENSITIVITY, _LENGTH, _WEIGHT = 1e-5, 1e-2, 0.1, 1e-6


def flatness(
    X: ArrayLike,
    layers: Sequence[ArrayLike],
    *,
    floor: ArrayLike = 1e-6,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of `B` for the network `y = tanh(sigmoid(x Wᵀ + b) V + c)`, in closed form.

    `layers` is `(W, b, V, c)`, with a row of `W` and of `V` for each hidden unit. `B` has no lower
    bound, so `floor` is added to each square under a logarithm or a root.
    """
    data, (W, b, V, c) = _checked(X, layers, weights)
    floor = cast(arguments.number(floor, "floor"), W.dtype)
    (n_hidden, n_in), n_out = W.shape, len(c)
    n_weights = n_hidden * (n_in + 1) + n_out * (n_hidden + 1)

    def logs(squares: Array) -> Array:
        return jnp.log(squares + floor).sum(axis=1)

    def term(x: Array) -> Array:
        h, slope = _hidden(x, W, b)
        out_slope = 1 - jnp.tanh(matmul(h, V) + c[None]) ** 2
        r2 = matmul(out_slope**2, (V**2).T)
        spread = out_slope * matmul(jax.lax.rsqrt(r2 + floor), jnp.abs(V))
        sensitivity = (n_hidden + 1) * logs(out_slope**2) + n_out * logs(h**2)
        sensitivity += (n_in + 1) * logs(slope**2 * r2) + n_hidden * logs(x**2)
        sharing = jnp.sum((n_hidden + 1 + (n_in + 1) * spread) ** 2, axis=1)
        return sensitivity + n_weights * jnp.log(sharing)

    return data.mean(map_rows(term, data.X))


def stabilised_flatness(
    X: ArrayLike, layers: Sequence[ArrayLike], *, weights: ArrayLike | None = None
) -> Float[Array, ""]:
    """The form of `flatness` that `Lococode` trains on, for inputs and outputs of about unit size.

    - It is taken before the outputs' tanh, which `B` would otherwise drive into saturation.
    - Each part has its own floor, and is zero for a unit with no activity and no outgoing weights.
    - Weights are counted as if there were as many units as outputs, so that such a unit leaves no
      trace.
    """
    data, (W, b, V, _) = _checked(X, layers, weights)
    n_in, n_out = W.shape[1], V.shape[1]
    r2 = jnp.sum(V**2, axis=1)

    def sensitivity(x: Array) -> Array:
        h, slope = _hidden(x, W, b)
        outgoing = n_out * jnp.log1p(h**2 / _ACTIVITY)
        return jnp.sum(
            outgoing + (n_in + 1) * jnp.log1p(slope**2 * r2[None] / _SENSITIVITY), axis=1
        )

    magnitudes = jnp.sqrt(V**2 + _WEIGHT) - _WEIGHT**0.5
    spread = matmul(jax.lax.rsqrt(r2 + _LENGTH), magnitudes)
    sharing = jnp.mean((1 + (n_in + 1) / (n_out + 1) * spread) ** 2)
    n_weights = n_out * (n_in + n_out + 2)
    return data.mean(map_rows(sensitivity, data.X)) + n_weights * jnp.log(sharing)


def network_flatness(
    network: Callable[[Array], Array],
    X: Any,
    *,
    floor: ArrayLike = 1e-6,
    weights: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of `B` for any equinox network, called on one sample, through its Jacobian.

    Every float array in the network counts as weights. `floor` is added to each `n_w²`.
    """
    params, rest = eqx.partition(network, eqx.is_inexact_array)
    n_weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    if n_weights == 0:
        raise ValueError("network has no float arrays; pass an equinox module, not a closure.")
    X = checks.floats(X, "X")
    if X.ndim < 2:
        raise ValueError(f"X has shape {X.shape}; give it a leading axis of samples.")
    data = checks.data(X.reshape(len(X), -1), None, weights)
    floor = cast(arguments.number(floor, "floor"), X.dtype)

    def outputs(params: Any, x: Array) -> Array:
        return jnp.ravel(eqx.combine(params, rest)(x.reshape(X.shape[1:])))

    @jax.checkpoint  # a gradient then holds the Jacobians of one chunk at a time
    def term(params: Any, x: Array) -> Array:
        sensitivity = spread = 0
        for g in jax.tree.leaves(jax.jacrev(outputs)(params, x)):
            g = g.reshape(len(g), -1)
            squares = jnp.sum(g**2, axis=0) + floor
            sensitivity += jnp.log(squares).sum()
            spread += matmul(jnp.abs(g), divide(1, jnp.sqrt(squares)))
        return sensitivity + n_weights * jnp.log(jnp.sum(jnp.square(spread)))

    n_outputs = jax.eval_shape(outputs, params, data.X[0]).size
    entries = n_outputs * n_weights

    def compute_terms(params: Any, X: Array) -> Array:
        chunk = chunk_rows(max(1, _JACOBIAN_ENTRIES // entries), entries)
        return map_rows(jax.vmap(lambda x: term(params, x)), X, chunk=chunk)

    return data.mean(platforms.specialise(compute_terms, params, data.X))


def _hidden(x: Array, W: Array, b: Array) -> tuple[Array, Array]:
    """The logistic units, and their slopes."""
    h = jax.nn.sigmoid(matmul(x, W.T) + b[None])
    return h, h * (1 - h)


def _checked(X: Any, layers: Any, weights: Any) -> tuple[Data, list[Array]]:
    found = [checks.floats(layer, "layers") for layer in layers]
    shapes = [layer.shape for layer in found]
    ranks = [len(shape) for shape in shapes]
    if (
        ranks != [2, 1, 2, 1]
        or shapes[2] != shapes[0][:1] + shapes[3]
        or shapes[1] != shapes[0][:1]
    ):
        raise ValueError(
            f"layers has the shapes {shapes}; pass (W, b, V, c), shaped (hidden, inputs), "
            "(hidden,), (hidden, outputs) and (outputs,)."
        )
    data, _ = checks.samples(X, None, found[0], weights)
    return cast((data, found), data.X.dtype)
