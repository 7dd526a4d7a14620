"""Comparing two sets of components up to order, sign and length."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcode.metrics._inputs import Components, component_rows, peak_scaled


class Match(NamedTuple):
    """`sign[i] * found[index[i]]` points along `true[i]`, with a cosine of `cosine[i]` ≥ 0.

    A true component left without a partner has index −1, sign 0 and cosine 0.
    """

    index: Int[np.ndarray, " k"]  # pyright: ignore[reportIncompatibleMethodOverride]
    sign: Int[np.ndarray, " k"]
    cosine: Float[np.ndarray, " k"]


def match(found: Components, true: Components) -> Match:
    """Pair found and true components one to one, for the largest sum of absolute cosines.

    Their numbers may differ. A zero row has cosine 0 with everything.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    ours, theirs = _unit(component_rows(found, "found")), _unit(component_rows(true, "true"))
    if ours.shape[1] != theirs.shape[1]:
        raise ValueError(
            f"found has {ours.shape[1]} features and true has {theirs.shape[1]}. "
            "Pass both with one component a row."
        )
    cosines = theirs @ ours.T
    rows, partners = linear_sum_assignment(np.abs(cosines), maximize=True)
    k = len(theirs)
    index, sign, cosine = np.full(k, -1, np.int32), np.zeros(k, np.int32), np.zeros(k)
    index[rows] = partners
    sign[rows] = np.where(cosines[rows, partners] < 0, -1, 1)
    cosine[rows] = np.minimum(np.abs(cosines[rows, partners]), 1)
    return Match(index, sign, cosine)


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = peak_scaled(rows)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)  # 0, or at least 1
