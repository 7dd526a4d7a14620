"""Learn codes without labels, in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxcode import losses, penalties, projections
from jaxcode.classifier import Classifier, ReconstructionClassifier
from jaxcode.core.fitting import fit
from jaxcode.core.loop import Fit
from jaxcode.core.model import combine, partition
from jaxcode.core.saving import load, save
from jaxcode.core.sharding import shard
from jaxcode.core.shards import Shards
from jaxcode.core.status import ConvergenceWarning, Status
from jaxcode.dictionary import NMF, VQ, Affine, Archetypes, Conic, Convex, Dictionary, SparseCoding
from jaxcode.encoders import Solution, encode, solve
from jaxcode.ica import ICA, PCA, RICA, OrthonormalICA, Unmixing, Whitening, whitening
from jaxcode.lococode import Autoencoder, Lococode, Network, PublishedLococode
from jaxcode.nonlinear import BayesianNetwork, NonlinearFA, NonlinearIFA, Posterior
from jaxcode.selection import Selection, Stability, select, stability

if TYPE_CHECKING:
    from jaxcode import datasets, images, metrics, plot
    from jaxcode import sklearn as sklearn

__version__ = "0.1.0"

__all__ = [
    "ICA",
    "NMF",
    "PCA",
    "RICA",
    "VQ",
    "Affine",
    "Archetypes",
    "Autoencoder",
    "BayesianNetwork",
    "Classifier",
    "Conic",
    "ConvergenceWarning",
    "Convex",
    "Dictionary",
    "Fit",
    "Lococode",
    "Network",
    "NonlinearFA",
    "NonlinearIFA",
    "OrthonormalICA",
    "Posterior",
    "PublishedLococode",
    "ReconstructionClassifier",
    "Selection",
    "Shards",
    "Solution",
    "SparseCoding",
    "Stability",
    "Status",
    "Unmixing",
    "Whitening",
    "combine",
    "datasets",
    "encode",
    "fit",
    "images",
    "load",
    "losses",
    "metrics",
    "partition",
    "penalties",
    "plot",
    "projections",
    "save",
    "select",
    "shard",
    "solve",
    "stability",
    "whitening",
]


def __getattr__(name: str) -> ModuleType:
    # These load on first use, so that models never pay for matplotlib, pooch or scikit-learn.
    if name in ("datasets", "images", "metrics", "plot", "sklearn"):
        return importlib.import_module(f"jaxcode.{name}")
    raise AttributeError(f"module 'jaxcode' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
