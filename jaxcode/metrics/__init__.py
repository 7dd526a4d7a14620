"""Measures of learned components and codes. They run in NumPy, and none depends on scale."""

from jaxcode.metrics.codes import bits_per_pixel, entropy, hoyer, kurtosis, sparsity
from jaxcode.metrics.gabor import GaborFit, gabor_fit
from jaxcode.metrics.matching import Match, match
from jaxcode.metrics.separation import amari, match_sources, source_snr

__all__ = [
    "GaborFit",
    "Match",
    "amari",
    "bits_per_pixel",
    "entropy",
    "gabor_fit",
    "hoyer",
    "kurtosis",
    "match",
    "match_sources",
    "source_snr",
    "sparsity",
]
