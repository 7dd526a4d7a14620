"""Hinton diagrams."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxcode.core.arguments import count
from jaxcode.metrics._inputs import Components, component_rows, tile_shape
from jaxcode.plot._axes import LITERAL, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_WEIGHTS = 100_000


def hinton(
    components: Components,
    shape: int | Sequence[int] | None = None,
    *,
    ax: "Axes | None" = None,
    columns: int | None = None,
    title: str | None = None,
) -> "Axes":
    """Draw each weight as a square: white if positive, black if negative, its area its size.

    Each of a model's components, or an array's rows, is a tile of `shape`, which is needed unless
    it is square. All tiles share one scale, so a pruned unit is blank.
    """
    from matplotlib.collections import PolyCollection

    rows = component_rows(components, "components")
    height, width, channels = tile_shape(rows.shape[1], shape)
    if rows.size > _MOST_WEIGHTS or channels > 1:
        raise ValueError(
            f"A Hinton diagram shows at most {_MOST_WEIGHTS:,} weights, without colour. "
            "Draw these with plot.atoms."
        )
    columns = math.ceil(len(rows) ** 0.5) if columns is None else count(columns, "columns")
    unit, y, x = np.indices((len(rows), height, width)).reshape(3, -1)
    centres = np.stack([unit % columns * (width + 1) + x, unit // columns * (height + 1) + y], 1)
    sides = 0.9 * np.sqrt(np.abs(rows) / (np.abs(rows).max() or 1)).ravel()
    corners = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
    right, bottom = centres.max(axis=0) + 1

    if ax is None:
        inches = 6 / max(right, bottom)
        ax = new_axes((max(right * inches, 3), bottom * inches + 0.5))
    tiles = centres[:: height * width, None] + (corners + 0.5) * (width, height) - 0.5
    ax.add_collection(PolyCollection(list(tiles), facecolors="0.55"))
    squares = centres[:, None] + sides[:, None, None] * corners
    colours = np.repeat(rows.reshape(-1, 1) > 0, 3, axis=1).astype(float)
    ax.add_collection(PolyCollection(list(squares), facecolors=colours, linewidths=0))
    ax.set(xlim=(-1, right), ylim=(bottom, -1), aspect="equal")
    ax.set_axis_off()
    if title is not None:
        ax.set_title(title, **LITERAL)
    return ax
