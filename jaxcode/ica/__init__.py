"""Linear unmixing: whitening, PCA, ICA, orthonormal ICA and RICA."""

from jaxcode.ica.ica import ICA
from jaxcode.ica.model import Unmixing
from jaxcode.ica.pca import PCA
from jaxcode.ica.sparse_filters import RICA, OrthonormalICA
from jaxcode.ica.whiten import Whitening, whitening

__all__ = ["ICA", "PCA", "RICA", "OrthonormalICA", "Unmixing", "Whitening", "whitening"]
