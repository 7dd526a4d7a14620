"""`stability`: which components come back when the start and the sample change."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray

from jaxcode.classifier import ReconstructionClassifier
from jaxcode.core import arguments, checks, spool
from jaxcode.core.fitting import fit
from jaxcode.core.method import Method
from jaxcode.core.shards import Shards
from jaxcode.dictionary import NMF
from jaxcode.lococode import PublishedLococode
from jaxcode.selection import trials

# The components of this many restarts are tried as the centres of clusters.
_SEEDING_RESTARTS = 5
# NMF's last steps move its atoms far less than another start or sample does.
_NMF_TOL = 2e-4

Found = Float[np.ndarray, "restarts k d"]


class Stability(NamedTuple):
    """What `stability` returns."""

    model: Any
    """A fit to all the data, from the median of each cluster of matched components."""
    scores: Float[np.ndarray, " k"]
    """For each of its components, from 0 to 1. Those above about 0.8 can be trusted."""
    matches: Found
    """Each restart's components, in the order and with the signs of the model's."""


def stability(
    method: Method,
    X: Any,
    *,
    key: PRNGKeyArray,
    restarts: int = 50,
    resample: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    **options: Any,
) -> Stability:
    """Fit many times, match the components across the fits, and score each.

    A score is the mean over restarts of `1 − sin²a / sin²b`. Here `a` is the angle from the
    restart's match to the component, and `b` that to the nearest component that is more stable.

    Args:
        method: what to learn.
        X: the samples, as `fit` takes them.
        key: the JAX key behind every random choice.
        restarts: how many fits to compare.
        resample: whether each fit also weighs the rows at random (Rubin's Bayesian bootstrap).
            If not, a component that fits only this sample's noise can come back every time.
        mask: true where `X` is observed.
        weights: a count for each row.
        options: `max_steps`, `tol` and `batch_size`, for every fit.
    """
    trials.check_call("stability", (X, key, mask, weights), options)
    if not isinstance(method, Method) or isinstance(
        method, ReconstructionClassifier | PublishedLococode
    ):
        raise ValueError("method must have one set of components to start from, as NMF(4) has.")
    if isinstance(X, Shards):
        raise ValueError("stability weighs the rows itself; pass them unsharded, or as an array.")
    restarts, key = arguments.count(restarts, "restarts", 2), arguments.key(key)
    X = spool.gather(X, None)[0] if spool.is_batches(X) else X
    X = X if hasattr(X, "shape") else checks.array(X, "X")
    checks.check_matrix(X, "X", "n_samples, n_features")
    counts = 1.0 if weights is None else checks.row_weights(weights, X, np.float32)
    keys = list(jax.random.split(key, restarts + 1))
    rough = {"tol": _NMF_TOL} if isinstance(method, NMF) else {}

    def call(key: PRNGKeyArray) -> dict[str, Any]:
        def drawn() -> Any:
            rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
            return rng.standard_gamma(counts, X.shape[0]).astype(np.float32)

        rows = {"X": X, "mask": lambda: mask, "weights": drawn if resample else lambda: weights}
        return {"method": method._by_chance(), "key": key} | rows | rough | options

    def keep(fit: Any, _: Any) -> tuple[np.ndarray, Any]:
        return np.asarray(fit.model.components), getattr(fit.model, "penalty", None)

    kept = trials.run([call(key) for key in keys[1:]], keep, X)
    if len({found.shape for found, _ in kept}) > 1:
        raise ValueError("The rank of X changes with its weights; give the number of components.")
    found, penalty = np.stack([found for found, _ in kept]), kept[0][1]
    is_point = penalty is not None and penalty.sums_to_one and found.shape[1] > 1
    origin = found.mean(axis=(0, 1), dtype=float) if is_point else 0.0
    signless = penalty is None or penalty.signless
    directions = _unit(found - origin if is_point else found)

    seeds = directions[:_SEEDING_RESTARTS].reshape(-1, found.shape[2])
    centres, places, signs = _clusters(seeds, directions, signless, are_members=True)
    medians = np.median(_aligned(found, places, signs), axis=0)
    # In the first restart's order, fixed components and groups are where the method expects them.
    init = medians[np.argsort(places[0])]
    if resample and weights is None:  # so that the restarts' compiled loop serves again
        weights = np.ones(X.shape[0], np.float32)
    options |= {"mask": mask, "weights": weights, "init": init, "progress": False}
    model = fit(method._by_chance(), X, key=keys[0], **options).model

    own = _unit(np.asarray(model.components) - origin).astype(found.dtype)
    centres, places, signs = _clusters(own, directions, signless, are_members=False)
    order, scores = np.argsort(centres), _scores(own[centres], directions, places, signless)
    return Stability(model, scores[order], _aligned(found, places, signs)[:, order])


def _unit(rows: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def _clusters(
    seeds: Float[np.ndarray, "m d"], directions: Found, signless: bool, *, are_members: bool
) -> tuple[Int[np.ndarray, " k"], Int[np.ndarray, "restarts k"], Float[np.ndarray, "restarts k"]]:
    """The seeds that head clusters, most stable first, and each one's match in every restart.

    The most stable chooses first, so a component keeps its matches when a surplus one copies it.
    """
    n, k, d = directions.shape
    cosines = (seeds @ directions.reshape(-1, d).T).reshape(len(seeds), n, k)
    likeness = np.abs(cosines) if signless else cosines.copy()
    each, used, chosen = np.arange(n), np.zeros(len(seeds), bool), []
    for _ in range(k):
        seed = np.argmax(np.where(used, -np.inf, likeness.max(axis=2).mean(axis=1)))
        places = likeness[seed].argmax(axis=1)
        signs = np.where(signless & (cosines[seed, each, places] < 0), -1, 1)
        chosen.append((seed, places, signs.astype(directions.dtype)))
        likeness[:, each, places], used[seed] = -2, True
        if are_members:
            used[(k * each + places)[: len(seeds) // k]] = True
    heads, places, signs = map(np.array, zip(*chosen, strict=True))
    return heads, places.T, signs.T


def _aligned(found: Found, places: np.ndarray, signs: np.ndarray) -> Found:
    return signs[..., None] * found[np.arange(len(found))[:, None], places]


def _scores(
    centres: np.ndarray, directions: Found, places: np.ndarray, signless: bool
) -> np.ndarray:
    cosines = np.take_along_axis(directions @ centres.T, places[..., None], axis=1).astype(float)
    shared = cosines**2 if signless else cosines.clip(0) ** 2
    own, rival = np.diagonal(shared, axis1=1, axis2=2), np.tril(shared, -1).max(axis=2)
    return np.clip((own - rival) / np.maximum(1 - rival, 1e-6), 0, 1).mean(axis=0)
