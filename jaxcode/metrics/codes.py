"""How sparse a code is. `Z` has one sample a row and one unit a column."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from jaxcode.core.arguments import count, number
from jaxcode.metrics._inputs import peak_scaled, real_array

# A width of 0.04 on coefficients of variance 0.1, the scale of Olshausen and Field's images.
_BIN_WIDTH = 0.04 / math.sqrt(0.1)


def sparsity(Z: ArrayLike) -> float:
    """The fraction of coefficients that are exactly zero."""
    return float(np.mean(real_array(Z, "Z") == 0))


def hoyer(Z: ArrayLike) -> float:
    """The mean over rows of (√k − ‖z‖₁ / ‖z‖₂) / (√k − 1).

    It is 0 where all k units are equally active, and 1 where at most one is active.
    """
    rows = peak_scaled(np.atleast_2d(real_array(Z, "Z")).astype(np.float64))
    if rows.shape[1] < 2:
        raise ValueError("Z has one column, and hoyer compares units. Pass at least two.")
    # Both norms of a peak-scaled row are at least 1, unless the row is zero.
    l1, l2 = (np.maximum(np.linalg.norm(rows, order, axis=1), 1) for order in (1, 2))
    root = math.sqrt(rows.shape[1])
    return float(np.mean((root - l1 / l2) / (root - 1)))


def kurtosis(Z: ArrayLike) -> float:
    """Excess kurtosis of all coefficients, pooled after each unit is standardised.

    That is the mean over units of E[(z − mean)⁴] / variance² − 3: 0 for Gaussian codes and 3
    for Laplacian ones. Constant units are left out. A vector counts as one unit, so
    `kurtosis(Z.ravel())` pools the coefficients as they are.
    """
    moments = [np.mean(np.square(np.square(z - z.mean()))) for z in _unit_variance(Z)]
    if not moments:
        raise ValueError(
            "Every column of Z is constant, so it has no kurtosis. "
            "Pass more samples, or encode with a weaker penalty."
        )
    return float(np.mean(moments)) - 3


def entropy(Z: ArrayLike, *, bin_width: float = _BIN_WIDTH) -> float:
    """Bits a coefficient, in the histogram pooled after each unit is scaled to variance 1.

    Bins are `bin_width` standard deviations wide (0.126, at which a Gaussian has 5.03 bits).
    One is centred on each unit's median, so that the zeros of a sparse code share a bin.
    Constant units are left out, and a vector counts as one unit.
    """
    if not 0 < bin_width < math.inf:
        raise ValueError(f"bin_width must be positive and finite, got {bin_width!r}.")
    histogram: Counter[float] = Counter()
    for z in _unit_variance(Z):
        bins, counts = np.unique(np.rint((z - np.median(z)) / bin_width), return_counts=True)
        histogram.update(dict(zip(bins.tolist(), counts.tolist(), strict=True)))
    total = histogram.total()
    return math.fsum(n / total * math.log2(total / n) for n in histogram.values())


def bits_per_pixel(
    train: ArrayLike, test: ArrayLike, n_pixels: int, *, bins: int = 100, pseudocount: float = 0.5
) -> float:
    """The mean bits that a test code takes, unit by unit, for each pixel that it stands for.

    Each unit's training range is cut into `bins`, whose probabilities are their training counts
    plus `pseudocount`. Test codes are clipped to that range, and constant units cost nothing.
    """
    n_pixels, bins = count(n_pixels, "n_pixels"), count(bins, "bins")
    pseudocount = number(pseudocount, "pseudocount", positive=True)
    seen, fresh = real_array(train, "train"), real_array(test, "test")
    if seen.shape[1:] != fresh.shape[1:]:
        raise ValueError(f"train has shape {seen.shape} and test {fresh.shape}. Match their units.")
    bits = 0.0
    for old, new in zip(
        *(Z.reshape(len(Z), -1).T.astype(float) for Z in (seen, fresh)), strict=True
    ):
        if np.ptp(old) > 0:
            counts, edges = np.histogram(old, bins)
            chances = (counts + pseudocount) / (len(old) + bins * pseudocount)
            bits -= np.histogram(new.clip(edges[0], edges[-1]), edges)[0] @ np.log2(chances)
    return float(bits) / len(fresh) / n_pixels


def _unit_variance(Z: ArrayLike) -> Iterator[np.ndarray]:
    """Each varying column, scaled to variance 1; one at a time, as codes can fill memory."""
    codes = real_array(Z, "Z")
    for column in codes.reshape(len(codes), -1).T:
        z = column.astype(np.float64)
        if (extent := np.ptp(z)) > 0:
            z /= extent
            yield z / z.std()
