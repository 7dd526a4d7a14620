"""How well sources were separated."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxcode.metrics._inputs import Components, component_rows, real_array
from jaxcode.metrics.matching import Match, match


def amari(found: Components, true: Components) -> float:
    """The Amari distance between two sets of components: 0 if they are the same, and at most 1.

    With `P` the magnitudes of `true @ pinv(found)`, it is the mean over rows and columns of
    `(sum / largest − 1) / (k − 1)`. Components are first scaled to unit length.
    """
    ours, theirs = component_rows(found, "found"), component_rows(true, "true")
    if ours.shape != theirs.shape:
        raise ValueError(
            f"found has shape {ours.shape} and true has {theirs.shape}. "
            "Pass as many of each, with one component a row."
        )
    for name, rows in (("found", ours), ("true", theirs)):
        if not rows.any(axis=1).all():
            raise ValueError(f"{name} has a zero component, which has no direction. Remove it.")
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    gains = np.abs(theirs @ np.linalg.pinv(ours))
    k = len(gains)
    peaks = np.concatenate([gains.max(axis=0), gains.max(axis=1)])
    sums = np.concatenate([gains.sum(axis=0), gains.sum(axis=1)])
    spread = np.divide(sums, peaks, out=np.full(2 * k, float(k)), where=peaks > 0)
    return float(np.mean(spread - 1) / max(k - 1, 1))


def match_sources(found: ArrayLike, true: ArrayLike) -> Match:
    """`match` for signals, one a column: its cosines are their correlations."""
    ours, theirs = centred_signals(found, "found"), centred_signals(true, "true")
    if ours.shape[1] != theirs.shape[1]:
        raise ValueError(
            f"found has {ours.shape[1]} samples and true has {theirs.shape[1]}. "
            "Pass both with one source a column."
        )
    return match(ours, theirs)


def source_snr(
    found: ArrayLike, true: ArrayLike, *, average: bool = True
) -> float | Float[np.ndarray, " k"]:
    """`−10 log₁₀` of the mean of `1 − ρ²`, for sources matched one to one with correlations `ρ`.

    Sources are columns. Without `average`, it gives each true source's own decibels.
    """
    unexplained = np.maximum(1 - match_sources(found, true).cosine ** 2, np.finfo(float).eps)
    return float(-10 * np.log10(unexplained.mean())) if average else -10 * np.log10(unexplained)


def centred_signals(values: ArrayLike, name: str) -> Float[np.ndarray, "k n"]:
    """Each column as a row of zero mean, in float64."""
    columns = real_array(values, name).astype(np.float64)
    rows = columns.reshape(len(columns), -1).T
    rows = rows - rows[:, :1]  # a constant signal becomes exactly zero
    return rows - rows.mean(axis=1, keepdims=True)
