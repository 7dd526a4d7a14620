"""Public data sets, downloaded on first use, and data that needs no download."""

from jaxcode.datasets.cache import DownloadError, cache_folder, is_cached
from jaxcode.datasets.mixtures import Mixture, gaussian_factors, helix, independent_factors
from jaxcode.datasets.offline import Bars, Planted, bars, photograph, planted_dictionary
from jaxcode.datasets.public import (
    Digits,
    Labelled,
    Recording,
    Scene,
    cars,
    cocktail,
    documents,
    eeg,
    faces,
    foetal_ecg,
    leukaemia,
    natural,
    samson,
    usps,
)

__all__ = [
    "Bars",
    "Digits",
    "DownloadError",
    "Labelled",
    "Mixture",
    "Planted",
    "Recording",
    "Scene",
    "bars",
    "cache_folder",
    "cars",
    "cocktail",
    "documents",
    "eeg",
    "faces",
    "foetal_ecg",
    "gaussian_factors",
    "helix",
    "independent_factors",
    "is_cached",
    "leukaemia",
    "natural",
    "photograph",
    "planted_dictionary",
    "samson",
    "usps",
]
