"""Checks on images and sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcode.core.arguments import count

Size = int | Sequence[int]


def pair(value: Any, name: str) -> tuple[int, int]:
    sides = (value, value) if np.ndim(value) == 0 else tuple(value)
    if len(sides) != 2:
        raise ValueError(f"{name} must be an integer or (height, width), got {value!r}.")
    return count(sides[0], name), count(sides[1], name)


def image_shape(shape: Sequence[int], name: str) -> tuple[int, ...]:
    sides = tuple(shape) if np.ndim(shape) == 1 else ()
    if len(sides) < 2 or sides[2:] not in ((), (3,)) or min(sides) < 1:
        raise ValueError(
            f"{name}: an image has shape (height, width) or (height, width, 3), with no side "
            f"empty, got {shape}. Drop any alpha or single channel, or use images.load."
        )
    return tuple(count(side, name) for side in sides)


def is_collection(images: Any) -> bool:
    """Whether this is a list or stack of images rather than one image."""
    if isinstance(images, list | tuple):
        return len(images) == 0 or np.ndim(images[0]) >= 2
    shape = np.shape(images)
    # A short last axis holds channels; nobody stacks images four pixels wide.
    return len(shape) > 3 or (len(shape) == 3 and shape[-1] > 4)


def host_image(image: Any, name: str) -> np.ndarray:
    """One finite, real image as a NumPy array of its own dtype."""
    pixels = np.asarray(image)
    if not np.can_cast(pixels.dtype, np.longdouble):
        raise ValueError(
            f"{name} must hold real numbers, got dtype {pixels.dtype}. Read files with images.load."
        )
    image_shape(pixels.shape, name)
    if not np.isfinite(pixels).all():
        place = np.argwhere(~np.isfinite(pixels))[0].tolist()
        raise ValueError(f"{name} has NaN or infinity at {place}. Fill or crop those pixels.")
    return pixels
