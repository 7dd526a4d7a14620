"""From a fit to an answer: how many components there are, and which to trust."""

from jaxcode.selection.consensus import Stability, stability
from jaxcode.selection.sizes import Selection, select

__all__ = ["Selection", "Stability", "select", "stability"]
