"""Olshausen and Field's whitening filter."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxcode.images._checks import host_image, is_collection


@overload
def whiten(
    image: Shaped[np.ndarray | Array, "*shape"], *, cutoff: float = ..., variance: float = ...
) -> Float[np.ndarray, "*shape"]: ...
@overload
def whiten(
    image: Sequence[np.ndarray | Array], *, cutoff: float = ..., variance: float = ...
) -> list[np.ndarray]: ...
def whiten(image: Any, *, cutoff: float = 0.4, variance: float = 0.1) -> Any:
    """Filter an image with f·exp(−(f / cutoff)⁴), then scale it to `variance`.

    Frequencies are in cycles a pixel. The image is mirrored at its edges, so one side does not
    wrap round to the other. Colour channels are filtered apart and scaled together. A constant
    image gives zeros. Each image of a list or stack is whitened by itself.

    This runs in NumPy, so that a new size costs no compilation; it cannot be traced.
    """
    for name, value in (("cutoff", cutoff), ("variance", variance)):
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value!r}.")
    if not is_collection(image):
        return _whiten(host_image(image, "image"), cutoff, variance)
    if len(image) == 0:
        raise ValueError("image is an empty collection. Give at least one image.")
    each = [_whiten(host_image(x, f"image[{i}]"), cutoff, variance) for i, x in enumerate(image)]
    return each if isinstance(image, list | tuple) else np.stack(each)


def _whiten(image: np.ndarray, cutoff: float, variance: float) -> np.ndarray:
    from scipy import fft  # slow to import

    dtype = np.float64 if image.dtype == np.float64 else np.float32
    pixels = np.atleast_3d(image).astype(np.float64)
    contrast = np.ptp(pixels, axis=(0, 1)).max()
    rounding = 4 * np.finfo(dtype).eps * np.abs(pixels).max() if image.dtype.kind == "f" else 0
    if contrast <= rounding:
        return np.zeros(image.shape, dtype)
    pixels = (pixels - pixels.mean(axis=(0, 1))) / contrast

    # The cosine transform is the Fourier transform of the mirrored image.
    height, width = image.shape[:2]
    f = np.hypot(np.arange(height)[:, None] / (2 * height), np.arange(width) / (2 * width))
    gain = f * np.exp(-((f / cutoff) ** 4))
    spectrum = np.asarray(fft.dctn(pixels, axes=(0, 1), norm="ortho")) * gain[..., None]
    white = np.asarray(fft.idctn(spectrum, axes=(0, 1), norm="ortho")).reshape(image.shape)

    spread = white.std()
    if spread <= 4 * np.finfo(np.float64).eps * gain.max():  # only rounding noise got through
        return np.zeros(image.shape, dtype)
    return (white * (math.sqrt(variance) / spread)).astype(dtype)
