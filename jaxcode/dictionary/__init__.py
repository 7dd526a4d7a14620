"""Methods that learn a dictionary: `½‖x − zD‖² + penalty(z)`, with `D` in a constraint set."""

from jaxcode.dictionary.archetypes import Archetypes
from jaxcode.dictionary.hull import VQ, Affine, Convex
from jaxcode.dictionary.model import Dictionary
from jaxcode.dictionary.nmf import NMF, Conic
from jaxcode.dictionary.sparse_coding import SparseCoding

__all__ = ["NMF", "VQ", "Affine", "Archetypes", "Conic", "Convex", "Dictionary", "SparseCoding"]
