"""From image files to rows of data, and back."""

from jaxcode.images.files import load, load_folder
from jaxcode.images.patches import from_patches, sample_patches, to_patches
from jaxcode.images.whitening import whiten

__all__ = ["from_patches", "load", "load_folder", "sample_patches", "to_patches", "whiten"]
