"""Signals over time, and found sources against true ones."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcode.core.arguments import count, number
from jaxcode.metrics._inputs import peak_scaled, real_array
from jaxcode.metrics.separation import centred_signals, match_sources
from jaxcode.plot._axes import LITERAL, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SIGNALS = 512
_MOST_POINTS = 2000


def signals(
    X: ArrayLike,
    rate: float | None = None,
    *,
    ax: "Axes | None" = None,
    labels: Sequence[Any] | None = None,
    title: str | None = None,
) -> "Axes":
    """Draw each column of `X` against time, stacked from the top and scaled to its own peak.

    `rate` is in hertz. `labels` default to a DataFrame's columns, or else to the numbers.
    """
    rows = _signals(X, "X")
    names = getattr(X, "columns", range(len(rows))) if labels is None else labels
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != len(rows):
        raise ValueError(f"labels has {len(names)} entries for {len(rows)} signals. Give one each.")
    time = np.arange(rows.shape[1]) / (1 if rate is None else number(rate, "rate", positive=True))

    if ax is None:
        ax = new_axes((8, min(1 + 0.5 * len(rows), 12)))
    levels = -np.arange(len(rows))
    ax.plot(time, 0.48 * rows.T + levels, color="C0", linewidth=0.7)
    ax.set_yticks(levels, names, **LITERAL)
    ax.set(xlabel="sample" if rate is None else "seconds", ylim=(levels[-1] - 0.6, 0.6))
    ax.margins(x=0)
    if title is not None:
        ax.set_title(title, **LITERAL)
    return ax


def scatter(
    found: ArrayLike,
    true: ArrayLike,
    *,
    ax: "Axes | None" = None,
    columns: int | None = None,
    title: str | None = None,
) -> "Axes":
    """Draw each true source (across) against the found one that matches it (up), in a grid.

    Sources are columns. A recovered source is a thin rising line; its correlation stands above it.
    """
    ours, theirs = _signals(found, "found"), _signals(true, "true")
    pairs = match_sources(found, true)
    columns = min(len(theirs), 4) if columns is None else count(columns, "columns")
    rows = math.ceil(len(theirs) / columns)
    shown = slice(None, None, math.ceil(theirs.shape[1] / _MOST_POINTS))

    if ax is None:
        ax = new_axes((1.8 * columns + 0.2, 1.8 * rows + 0.5))
    for i, (index, sign, correlation) in enumerate(zip(*pairs, strict=True)):
        left, top = i % columns, -(i // columns)
        across, up = theirs[i, shown], sign * ours[index, shown]
        ax.plot(left + 0.5 + 0.44 * across, top - 0.5 + 0.44 * up, ".", color="C0", markersize=1.5)
        ax.text(left + 0.05, top - 0.05, f"{correlation:.3f}", va="top", size="small")
    ax.set(xlim=(0, columns), ylim=(-rows, 0), aspect="equal", xlabel="true", ylabel="found")
    ax.set(xticks=range(columns + 1), yticks=range(-rows, 1))
    ax.tick_params(length=0, labelbottom=False, labelleft=False)
    ax.grid(visible=True)
    if title is not None:
        ax.set_title(title, **LITERAL)
    return ax


def _signals(values: ArrayLike, name: str) -> np.ndarray:
    """The columns as centred rows, with a largest magnitude of one."""
    shape = real_array(values, name).shape
    if len(shape) == 2 and shape[1] > _MOST_SIGNALS:
        raise ValueError(
            f"{name} has {shape[1]} columns, and at most {_MOST_SIGNALS} signals fit in a plot. "
            "Pass one signal a column; transpose it if they are rows."
        )
    return peak_scaled(centred_signals(values, name))
