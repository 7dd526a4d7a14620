"""`select`: the number of components that the data supports."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray

from jaxcode.core import arguments, checks
from jaxcode.core.fitting import fit
from jaxcode.core.loop import Fit
from jaxcode.core.method import Method
from jaxcode.dictionary.method import DictionaryMethod
from jaxcode.ica import PCA
from jaxcode.nonlinear import NonlinearFA
from jaxcode.selection import scores, trials

# Up to this much work a step (entries times components), compiling takes longer than fitting.
_QUICK_WORK = 2e7


class Selection(NamedTuple):
    """What `select` returns. `jaxcode.plot.selection` draws it."""

    best: int
    """The smallest size whose score is within one standard error of the lowest."""
    fit: Fit
    """Of that size, to all the data."""
    sizes: Int[np.ndarray, " m"]
    scores: Float[np.ndarray, " m"]
    """Lower is better."""
    standard_errors: Float[np.ndarray, " m"]
    criterion: str
    """`"held-out error"`, an entry, or `"ensemble cost"`, in nats a sample."""


def select(
    make: Callable[[int], Method],
    X: ArrayLike,
    *,
    sizes: Iterable[int],
    key: PRNGKeyArray,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    folds: int = 5,
    **options: Any,
) -> Selection:
    """Choose the size of the code.

    Args:
        make: from a size to a method, such as `NMF` or `lambda k: NMF(k, "kl")`.
        X: the samples, dense and in memory.
        sizes: the sizes to try.
        key: the JAX key behind the folds and the fits.
        mask: true where `X` is observed.
        weights: a count for each row.
        folds: the entries are split into this many parts, and each is predicted from the others.
            Methods with an ensemble cost are scored by that instead.
        options: `restarts`, `max_steps`, `tol` and `batch_size`, for every fit.
    """
    trials.check_call("select", (X, key, mask, weights), options)
    methods = _methods(make, sizes)
    key, folds = arguments.key(key), arguments.count(folds, "folds", 2)
    data = checks.data(X, mask, weights)
    for method in methods.values():
        method._check(data, None, None)
    padded = _padded(methods, data.X.shape)
    if isinstance(methods[max(methods)], NonlinearFA):
        criterion, found = "ensemble cost", scores.ensemble_costs(padded, X, data, key, options)
    else:
        criterion, found = "held-out error", scores.held_out(padded, X, data, key, options, folds)

    means, errors = (np.array([score[i] for score in found.values()]) for i in range(2))
    lowest = np.nanargmin(means)
    best = list(methods)[np.argmax(means <= means[lowest] + errors[lowest])]
    options |= {"mask": mask, "weights": weights, "init": found[best].start, "progress": False}
    chosen = fit(methods[best], X, key=jax.random.fold_in(key, 1), **options)
    return Selection(best, chosen, np.array(list(methods)), means, errors, criterion)


def _methods(make: Any, sizes: Any) -> dict[int, Any]:
    if isinstance(make, Method) or not callable(make):
        raise ValueError("make must turn a size into a method; pass NMF, say, and not NMF(4).")
    if not isinstance(sizes, Iterable):
        raise ValueError(f"sizes must list the sizes to try, such as range(2, 12), not {sizes!r}.")
    methods = {
        size: make(size) for size in sorted({arguments.count(size, "sizes") for size in sizes})
    }
    if not methods:
        raise ValueError("sizes is empty; list the sizes to try, such as range(2, 12).")
    for method in methods.values():
        if not isinstance(method, DictionaryMethod | PCA | NonlinearFA):
            raise ValueError(
                f"select needs a method that takes a mask, which {type(method).__name__} does not. "
                "For ICA, select with PCA; Lococode chooses its own size."
            )
    if len({isinstance(method, NonlinearFA) for method in methods.values()}) > 1:
        raise ValueError("make mixes methods with and without an ensemble cost; use one kind.")
    return methods


def _padded(methods: dict[int, Any], shape: tuple[int, ...]) -> dict[int, Any]:
    """The methods with idle components added, so that several sizes share a compiled program."""
    padded, room = {}, 0
    for size, method in sorted(methods.items(), key=lambda item: -item[1]._size):
        wasteful = math.prod(shape) * room > _QUICK_WORK and room > 1.5 * method._size
        # With a component for every feature, PCA has no noise left to estimate.
        is_full = isinstance(method, PCA) and room == shape[1]
        room = method._size if wasteful or is_full or room == 0 else room
        padded[size] = method._with_idle(room) if len(methods) > 1 else method
    return dict(sorted(padded.items()))
