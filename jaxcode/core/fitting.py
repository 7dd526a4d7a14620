"""`fit`: checks the inputs, and runs the compiled loop from the host or inside a trace."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

from jaxtyping import ArrayLike, PRNGKeyArray

from jaxcode.core import arguments, checks, devices, inputs, loop, spool, stored
from jaxcode.core.checkpoint import Checkpoint
from jaxcode.core.driver import EagerFit
from jaxcode.core.lazy import is_lazy
from jaxcode.core.loop import Fit, Job
from jaxcode.core.method import Method
from jaxcode.core.shards import Shards
from jaxcode.core.status import ConvergenceWarning, Status
from jaxcode.core.trees import is_eager, is_traced

_ADVICE = {
    Status.max_steps: "it reached max_steps before converging. Raise max_steps or tol.",
    Status.non_finite: "it turned non-finite, so the model is the last good one. "
    "Lower the learning rate, if you set one.",
    Status.interrupted: "it was interrupted, so the model has not converged.",
}


def fit(
    method: Method,
    X: Any,
    *,
    key: PRNGKeyArray | None = None,
    labels: Any = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    init: Any = None,
    restarts: int = 1,
    max_steps: int | None = None,
    tol: ArrayLike | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Fit], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fit:
    """Learn a model of the rows of `X`.

    Args:
        method: what to learn, such as `SparseCoding(64)`.
        X: the samples, `(n_samples, n_features)`: an array, a memory map, a SciPy sparse matrix,
            an iterable of batches, or rows sharded over devices.
        key: the JAX key behind every random choice. `PCA` needs none.
        labels: each row's class, for a classifier.
        mask: true where `X` is observed. The other entries have no influence.
        weights: a count for each row.
        init: a model, or components, to start from.
        restarts: how many starts to try; the one with the lowest loss is kept.
        max_steps: the most steps for each start.
        tol: the relative gain below which learning has converged.
        batch_size: the rows in a step. With `n_samples` or more, every step sees all the data.
        progress: whether to show a bar. By default, long fits do in a terminal or a notebook.
        callback: called with the `Fit` so far after each round of steps; returning true stops it.
        checkpoint: a file for the state of the fit. The same call carries on from it.

    Ctrl-C stops an eager fit, and returns the model so far.
    """
    if not isinstance(method, Method):
        raise ValueError(f"method must be a method, such as SparseCoding(64), not {method!r}.")
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of the fit so far, not {callback!r}.")
    if checkpoint is not None and not isinstance(checkpoint, str | os.PathLike):
        raise ValueError(f"checkpoint must be the path of a file, not {checkpoint!r}.")
    key, restarts = method._key(key), arguments.count(restarts, "restarts")
    batch_size = arguments.optional_count(batch_size, "batch_size")
    max_steps = arguments.optional_count(max_steps, "max_steps")
    # Lists of numbers are left out, since looking through them would take long.
    settings = method, key, init, tol, *(a for a in (labels, mask, weights) if type(a) is not list)
    eager, unread = is_eager(settings), False
    if spool.is_batches(X):
        _require(eager, "An iterable X")
        X, unread = spool.gather(X, max_steps)
    on_disk = eager and stored.is_large(X) and (batch_size or 0) < len(X)
    if isinstance(X, Shards) and labels is not None:
        labels = X.padded(labels)

    with inputs.for_fit(method, X, mask, weights, on_disk) as (raw, given):
        checks.some_observed(given.mask)
        method, given = method._label(given, labels)
        learner, restarts = method._learner(given, batch_size).with_restarts(restarts)
        tol = arguments.number(learner.defaults[0] if tol is None else tol, "tol")
        data, init, frame = method._prepare(raw, given, init)
        max_steps = max_steps or learner.defaults[1]
        job = Job(method, learner, data, init, frame, key, tol, max_steps, restarts)
        if not eager or is_traced(data):
            _require(callback is None, "callback")
            _require(checkpoint is None, "checkpoint")
            return loop.run_traced(job)
        file = None
        if checkpoint is not None:
            if devices.is_remote(given.X):
                raise ValueError(
                    "checkpoint needs one process; across hosts, save fit.model from a callback, "
                    "and resume with init=."
                )
            rows = (raw, mask) if is_lazy(given.X) else given[:2]
            file = Checkpoint(checkpoint, job, (rows, given.weights, given.labels))
        with devices.beside(given.X, data, job._replace(data=None)) as (data, job):
            result = EagerFit(job._replace(data=data), file).drive(progress, callback)
    return _reported(result, unread)


def _require(is_allowed: bool, what: str) -> None:
    if not is_allowed:
        raise ValueError(f"{what} needs an eager fit; leave it out under jit or vmap.")


def _reported(result: Fit, unread: bool) -> Fit:
    """The result as the caller gets it, after a warning if it stopped short."""
    advice = _ADVICE.get(result.status)
    if unread and result.converged:
        result = dataclasses.replace(result, status=Status.max_steps, converged=False)
        advice = "X has more batches than max_steps, and those were not read."
    if advice is not None:
        message = f"The fit stopped after {result.n_steps} steps: {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if not devices.is_spread(result.model):
        return result
    model, history = devices.released((result.model, result.history))
    return dataclasses.replace(result, model=model, history=history)
