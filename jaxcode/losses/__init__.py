"""The objectives, as pure functions. Each is a mean over samples, which are rows.

`mask` is true where an entry is observed; the others may hold anything, NaN too. `weights` count
the rows.
"""

from jaxcode.losses.ensemble import Gaussian, Unknowns, ensemble_cost
from jaxcode.losses.flat_minima import flatness, network_flatness, stabilised_flatness
from jaxcode.losses.linear import (
    beta_divergence,
    orthonormal_ica,
    reconstruction,
    rica,
    sparse_coding,
)

__all__ = [
    "Gaussian",
    "Unknowns",
    "beta_divergence",
    "ensemble_cost",
    "flatness",
    "network_flatness",
    "orthonormal_ica",
    "reconstruction",
    "rica",
    "sparse_coding",
    "stabilised_flatness",
]
