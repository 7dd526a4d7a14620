"""The scores behind a choice of size."""

from typing import TYPE_CHECKING

import numpy as np

from jaxcode.plot._axes import new_axes
from jaxcode.selection import Selection

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def selection(result: Selection, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each size's score with its standard error, the bar to get under, and the choice."""
    from matplotlib.ticker import MaxNLocator

    if not isinstance(result, Selection):
        raise ValueError(f"result must come from jaxcode.select, got {type(result).__name__}.")
    ax = new_axes((6, 4)) if ax is None else ax
    sizes, scores, errors = result.sizes, result.scores, result.standard_errors
    lowest, chosen = np.nanargmin(scores), scores[sizes == result.best]
    ax.errorbar(sizes, scores, errors, marker="o", capsize=3)
    bar = scores[lowest] + errors[lowest]
    ax.axhline(bar, color="grey", linestyle=":", label="lowest score + one standard error")
    ax.scatter(result.best, chosen, 200, "none", edgecolors="C3", label=f"best: {result.best}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="size", ylabel=result.criterion)
    ax.legend()
    return ax
