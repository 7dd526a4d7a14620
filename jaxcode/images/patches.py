"""Cutting images into patches, and rebuilding them. A patch is flattened as (h, w[, 3])."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Float32, PRNGKeyArray, Shaped
from numpy.lib.stride_tricks import sliding_window_view

from jaxcode.core.arguments import count
from jaxcode.images._checks import Size, host_image, image_shape, is_collection, pair

_CHUNK = 1024  # patches gathered at once, so that the temporary stays in the cache


def sample_patches(
    images: np.ndarray | Array | Sequence[np.ndarray | Array],
    n: int,
    size: Size,
    *,
    key: PRNGKeyArray,
    border: int = 4,
) -> Float32[np.ndarray, "n d"]:
    """Draw `n` patches, with replacement, from one image, a stack, or a list of mixed sizes.

    Every position at least `border` pixels from the edges is equally likely, so larger images
    give more patches, and those too small for one give none.

    This runs in NumPy, so that a new size costs no compilation; it cannot be traced.
    """
    n, border = count(n, "n"), count(border, "border", minimum=0)
    height, width = pair(size, "size")
    arrays = _same_kind(images)
    sides = np.array([image.shape[:2] for image in arrays])
    room = np.maximum(sides - 2 * border - (height, width) + 1, 0)
    positions = room.prod(axis=1)
    if not positions.any():
        largest = max(sides.tolist(), key=min)
        raise ValueError(
            f"No image has room for a patch: size {height}x{width} with border={border} needs "
            f"{height + 2 * border}x{width + 2 * border} pixels, and the largest image is "
            f"{largest[0]}x{largest[1]}. Lower size or border, or give larger images."
        )

    draws = _generator(key).integers(positions.sum(), size=n)
    ends = positions.cumsum()
    source = np.searchsorted(ends, draws, side="right")
    groups = np.split(np.argsort(source), np.bincount(source).cumsum()[:-1])
    shape = (height, width, *arrays[0].shape[2:])
    patches = np.empty((n, math.prod(shape)), np.float32)
    for i, rows in enumerate(groups):
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            y, x = np.divmod(draws[chunk] - (ends[i] - positions[i]), room[i, 1])
            windows = sliding_window_view(arrays[i], shape)
            patches[chunk] = windows[y + border, x + border].reshape(len(chunk), -1)
    return patches


def to_patches(
    image: Shaped[ArrayLike, "height width *rgb"], size: Size, *, stride: Size = 1
) -> Shaped[Array, "n d"]:
    """Every patch on a grid, row by row, in the image's dtype.

    Where the stride does not divide the image, a last row and column of patches lie flush with
    the edges, so every pixel is covered.
    """
    pixels = jnp.asarray(image)
    return _cut(pixels, *_grid(image_shape(pixels.shape, "image"), size, stride))


def from_patches(
    patches: Shaped[ArrayLike, "n d"], shape: Sequence[int], size: Size, *, stride: Size = 1
) -> Float[Array, "height width *rgb"]:
    """The inverse of `to_patches`: an image of `shape`, averaged where patches overlap."""
    values = jnp.asarray(patches)
    shape = image_shape(shape, "shape")
    size, stride = _grid(shape, size, stride)
    rows, columns = _indices(shape, size, stride)
    expected = (len(rows) * len(columns), math.prod(size + shape[2:]))
    if values.shape != expected:
        raise ValueError(
            f"patches has shape {values.shape}, but an image of shape {shape} with size {size} "
            f"and stride {stride} gives {expected}. Pass the same values as to to_patches."
        )
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        values = values.astype(jnp.float32)
    return _average(values, shape, size, stride)


def _same_kind(images: Any) -> list[np.ndarray]:
    if not is_collection(images):
        return [host_image(images, "images")]
    arrays = [host_image(image, f"images[{i}]") for i, image in enumerate(images)]
    if not arrays:
        raise ValueError("images is empty. Give at least one image.")
    if len({image.ndim for image in arrays}) > 1:
        raise ValueError("images mixes grey and colour. Load all of them with the same colour=.")
    return arrays


def _generator(key: PRNGKeyArray) -> np.random.Generator:
    # NumPy draws in 64 bits, as a large folder has more positions than int32 can count.
    if not isinstance(key, jax.Array | np.ndarray):
        raise ValueError(f"key must be a JAX key, such as jax.random.key(0), got {key!r}.")
    return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))


def _grid(
    shape: tuple[int, ...], size: Size, stride: Size
) -> tuple[tuple[int, int], tuple[int, int]]:
    size, stride = pair(size, "size"), pair(stride, "stride")
    if size[0] > shape[0] or size[1] > shape[1]:
        raise ValueError(f"size {size} does not fit in an image of shape {shape}. Lower size.")
    if any(step > side < total for step, side, total in zip(stride, size, shape[:2], strict=True)):
        raise ValueError(f"stride {stride} leaves gaps between patches of size {size}. Lower it.")
    return size, stride


def _indices(shape: Sequence[int], size: Sequence[int], stride: Sequence[int]) -> list[np.ndarray]:
    """For rows, then columns: the pixel at each (patch, offset within it)."""
    return [
        np.append(np.arange(0, total - side, step), total - side)[:, None] + np.arange(side)
        for total, side, step in zip(shape[:2], size, stride, strict=True)
    ]


@partial(jax.jit, static_argnums=(1, 2))
def _cut(image: Array, size: tuple[int, int], stride: tuple[int, int]) -> Array:
    rows, columns = _indices(image.shape, size, stride)
    # One axis at a time keeps the index arrays far smaller than the patches.
    return image[rows][:, :, columns].swapaxes(1, 2).reshape(len(rows) * len(columns), -1)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _average(
    patches: Array, shape: tuple[int, ...], size: tuple[int, int], stride: tuple[int, int]
) -> Array:
    rows, columns = _indices(shape, size, stride)
    blocks = patches.reshape(len(rows), len(columns), *size, -1).swapaxes(1, 2)
    blocks = blocks.reshape(rows.size, columns.size, -1)
    rows, columns = rows.ravel(), columns.ravel()

    # Averaging the differences from one copy of each pixel makes a round trip exact.
    first_row, first_column = (np.unique(i, return_index=True)[1] for i in (rows, columns))
    copy = jax.lax.stop_gradient(blocks[first_row][:, first_column])
    strips = jax.ops.segment_sum(blocks - copy[rows][:, columns], rows, shape[0])
    total = jnp.zeros_like(copy).at[:, columns].add(strips)
    down, across = (jnp.asarray(np.bincount(i), patches.dtype) for i in (rows, columns))
    return (copy + total / (down[:, None, None] * across[None, :, None])).reshape(shape)
