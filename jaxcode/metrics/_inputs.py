"""Reading codes and components into checked NumPy arrays."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike


class Model(Protocol):
    @property
    def components(self) -> Any: ...


Components = ArrayLike | Model


def real_array(values: Any, name: str) -> np.ndarray:
    """A finite, real, non-empty vector or matrix, in its own dtype."""
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.longdouble):
        hint = " For a fit, pass fit.model." if hasattr(values, "model") else ""
        raise ValueError(f"{name} must be a dense array of real numbers, got {array.dtype}.{hint}")
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"{name} must be a non-empty vector or matrix, got shape {array.shape}. "
            "Flatten each item to one row."
        )
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{name} has NaN or infinity at {place}. Remove or replace it.")
    return array


def component_rows(components: Components, name: str) -> Float[np.ndarray, "k d"]:
    """The rows of an array, or of a model's `components`, in float64."""
    array = real_array(getattr(components, "components", components), name)
    return np.atleast_2d(array).astype(np.float64)


def peak_scaled(rows: Float[np.ndarray, "k d"]) -> Float[np.ndarray, "k d"]:
    """Rows with a largest magnitude of 1, whose powers cannot overflow; zero rows stay zero."""
    peak = np.abs(rows).max(axis=1, keepdims=True)
    return rows / np.where(peak > 0, peak, 1)


def tile_shape(d: int, shape: int | Sequence[int] | None) -> tuple[int, int, int]:
    """(height, width, channels) of the image that a row of `d` values holds."""
    if shape is None:
        for channels in (1, 3):
            side = math.isqrt(d // channels)
            if side * side * channels == d:
                return side, side, channels
        raise ValueError(f"Components of {d} values are not square. Pass shape=(height, width).")
    sides: tuple[Any, ...] = tuple(np.ravel(shape).tolist()) * (1 if np.ndim(shape) else 2)
    if len(sides) >= 2 and all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        for channels in (1, 3):
            if sides[0] * sides[1] * channels == d and sides[2:] in ((), (channels,)):
                return sides[0], sides[1], channels
    raise ValueError(
        f"shape {shape} does not hold components of {d} values. "
        f"Pass (height, width) or (height, width, 3) with a product of {d}."
    )
