"""What all plots share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# Users' text is neither mathtext nor TeX.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes(inches: tuple[float, float]) -> "Axes":
    """The axes of a new pyplot figure."""
    from matplotlib import pyplot

    return pyplot.subplots(figsize=inches, layout="constrained")[1]
