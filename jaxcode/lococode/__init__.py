"""Autoencoders that prune themselves by Flat Minimum Search, and their baseline."""

from jaxcode.lococode.autoencoder import Autoencoder
from jaxcode.lococode.lococode import Lococode
from jaxcode.lococode.network import Network
from jaxcode.lococode.published import PublishedLococode

__all__ = ["Autoencoder", "Lococode", "Network", "PublishedLococode"]
