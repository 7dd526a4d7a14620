"""Pictures of components, signals and learning curves. matplotlib is imported on first use."""

from jaxcode.plot.curves import history
from jaxcode.plot.mosaic import atoms
from jaxcode.plot.sizes import selection
from jaxcode.plot.sources import scatter, signals
from jaxcode.plot.weights import hinton

__all__ = ["atoms", "hinton", "history", "scatter", "selection", "signals"]
