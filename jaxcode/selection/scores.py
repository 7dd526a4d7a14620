"""How well each size of a method explains data: by held-out entries, or by its ensemble cost."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcode import losses
from jaxcode.core import divergence, offsets
from jaxcode.core.batches import Data
from jaxcode.core.centred import for_rows
from jaxcode.core.loop import Fit
from jaxcode.core.trees import compiled
from jaxcode.losses.ensemble import unknowns_cost
from jaxcode.nonlinear import BayesianNetwork, idle
from jaxcode.selection import trials

_unknowns_cost = compiled(unknowns_cost)


class Score(NamedTuple):
    """Lower is better."""

    mean: float
    standard_error: float
    start: Any = None
    """A model for the final fit to start from."""


def held_out(
    methods: dict[int, Any], X: Any, data: Data, key: PRNGKeyArray, options: Any, folds: int
) -> dict[int, Score]:
    """The mean loss of an entry that the fit did not see, and its standard error over folds."""
    n, d = data.X.shape
    if d < 2 or n * d < 2 * folds:
        raise ValueError(f"X has shape {(n, d)}, too few entries a row to hold any out.")
    origin = methods[max(methods)]._origin(data)
    if all(method._origin(data) is not None for method in methods.values()):
        data = offsets.centre_data(X, data, origin)
    data, (fold_key, key) = jax.device_put(data), jax.random.split(key)
    fold_of = _folds(n, d, folds, fold_key)

    def call(method: Any, fold: int) -> dict[str, Any]:
        masks = {"mask": lambda: _without(data.mask, fold_of, np.int32(fold))}
        return {"method": method, "X": data.X, "key": key, "weights": lambda: data.weights} | masks

    def error(fit: Fit, call: dict[str, Any]) -> float:
        estimate = fit.model.reconstruct(data.X, mask=call["mask"])
        beta = getattr(fit.model, "beta", divergence.SQUARED)
        return float(_held_out_loss(data, call["mask"], estimate, beta))

    calls = [call(method, fold) | options for method in methods.values() for fold in range(folds)]
    errors = np.reshape(trials.run(calls, error, data), (len(methods), folds))
    # Exact fits differ only by how far each has converged. The smallest size sets the scale, since
    # an oversized model can predict a held-out entry a millionfold worse.
    spread = np.maximum(errors.std(axis=1, ddof=1) / folds**0.5, 1e-6 * errors[0].mean())
    return {size: Score(errors[i].mean(), spread[i]) for i, size in enumerate(methods)}


@compiled
def _folds(n: int, d: int, folds: int, key: PRNGKeyArray) -> Int[Array, "n d"]:
    """Each entry's fold. Every row loses the same share to each, so none is left with too few."""
    places = jnp.arange(n * d, dtype=jnp.int32).reshape(n, d) % folds
    return jax.random.permutation(key, places, axis=1, independent=True)


@compiled
def _without(mask: Array | None, fold_of: Array, fold: Any) -> Array:
    return fold_of != fold if mask is None else mask & (fold_of != fold)


@partial(jax.jit, static_argnums=3)
def _held_out_loss(data: Data, seen: Array, estimate: Array, beta: float) -> Float[Array, ""]:
    unseen = ~seen if data.mask is None else data.mask & ~seen
    if beta != divergence.SQUARED:  # one estimate of zero would outweigh all others
        estimate = jnp.maximum(estimate, data.column_means() / 100)
    loss = losses.beta_divergence(data.X, estimate, beta, mask=unseen, weights=data.weights)
    return loss / data.mean(unseen.sum(axis=1, dtype=loss.dtype))


def ensemble_costs(
    methods: dict[int, Any], X: Any, data: Data, key: PRNGKeyArray, options: Any
) -> dict[int, Score]:
    """The cost a sample, and its standard error over the samples."""
    rows = {"X": X, "key": key, "mask": lambda: data.mask, "weights": lambda: data.weights}
    calls = [{"method": method} | rows | options for method in methods.values()]
    models = trials.run(calls, lambda fit, _: fit.model, data)
    sizes, found = {size: method._size for size, method in methods.items()}, {}
    for own, model in zip(methods, models, strict=True):
        # A fit that left sources unused is a smaller model too, and often the better one.
        n_used = int(model.active_sources.sum())
        for size in (size for size in sizes if size == own or n_used <= sizes[size] < sizes[own]):
            if size == own or _alike(methods[size], methods[own]):
                score = _cost(model, sizes[size], X, data)
                found[size] = min(found.get(size, score), score, key=lambda score: score.mean)
    return {size: found[size] for size in methods}


def _alike(a: Any, b: Any) -> bool:
    return (a._shape[1:], a.activation, a.factorial) == (b._shape[1:], b.activation, b.factorial)


def _cost(model: BayesianNetwork, size: int, X: Any, data: Data) -> Score:
    costs = np.asarray(for_rows(idle.silenced(model, size), "_row_costs", X, data.mask), float)
    mean = np.average(costs, weights=data.weights)
    variance, n = np.average((costs - mean) ** 2, weights=data.weights), float(model.n_samples)
    leading = idle.without(model, size)
    shared = float(_unknowns_cost(leading.unknowns)) / n
    return Score(mean + shared, np.sqrt(variance / n), leading)
