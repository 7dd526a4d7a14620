"""Components as a mosaic of images."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxcode.core.arguments import count
from jaxcode.metrics._inputs import Components, component_rows, peak_scaled, tile_shape
from jaxcode.plot._axes import LITERAL, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def atoms(
    components: Components,
    shape: int | Sequence[int] | None = None,
    *,
    ax: "Axes | None" = None,
    columns: int | None = None,
    title: str | None = None,
) -> "Axes":
    """Draw a model's components, or the rows of an array, as a mosaic of images.

    `shape` is a tile's (height, width), needed unless it is square, in grey or colour. Each
    tile is scaled by its own largest magnitude. Zero is mid-grey, or black if no component has
    a negative value.
    """
    rows = peak_scaled(component_rows(components, "components"))
    height, width, channels = tile_shape(rows.shape[1], shape)
    if columns is None:
        columns = min(len(rows), math.ceil(math.sqrt(len(rows) * height / width)))
    columns = count(columns, "columns")
    signed = rows.min() < -1e-6 * rows.max()  # less than that is rounding error
    tiles = ((rows + 1) / 2 if signed else rows.clip(0)).reshape(-1, height, width, channels)

    size = (math.ceil(len(tiles) / columns) * (height + 1) + 1, columns * (width + 1) + 1)
    mosaic = np.full((*size, channels), 0.0 if signed else 1.0)  # the gaps contrast with zero
    for i, tile in enumerate(tiles):
        top, left = i // columns * (height + 1) + 1, i % columns * (width + 1) + 1
        mosaic[top : top + height, left : left + width] = tile

    if ax is None:
        inches = 7 / max(size)
        ax = new_axes((max(size[1] * inches, 3), size[0] * inches + 0.5))
    picture = mosaic if channels == 3 else mosaic[..., 0]
    ax.imshow(
        picture, "gray", vmin=0, vmax=1, interpolation="nearest", origin="upper", aspect="equal"
    )
    ax.set_axis_off()
    if title is not None:
        ax.set_title(title, **LITERAL)
    return ax
