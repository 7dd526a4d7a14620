"""Learning curves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcode.plot._axes import LITERAL, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def history(
    fits: Any, *, ax: "Axes | None" = None, labels: str | Sequence[Any] | None = None
) -> "Axes":
    """Draw the loss against the step, for one fit or array of losses, or for several.

    A batch of fits from `vmap` gives one curve each. NaN padding at the end is left out.
    """
    from matplotlib.ticker import MaxNLocator

    curves = _curves(fits)
    if not curves:
        raise ValueError("fits is empty. Pass a fit, an array of losses, or a list of them.")
    names = None if labels is None else [labels] if isinstance(labels, str) else list(labels)
    if names is not None and len(names) != len(curves):
        raise ValueError(
            f"labels has {len(names)} entries for {len(curves)} curves. Give one each."
        )

    if ax is None:
        ax = new_axes((6, 4))
    for i, losses in enumerate(curves):
        marker = "o" if len(losses) == 1 else None  # one point makes no line
        (line,) = ax.plot(np.arange(1, len(losses) + 1), losses, marker=marker)
        if names is not None:
            line.set(label=str(names[i]), gid=f"jaxcode-history-{len(ax.lines)}")
    ax.set(xlabel="step", ylabel="loss")
    if ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if names is not None:
        _legend(ax)
    return ax


def _curves(fits: Any) -> list[np.ndarray]:
    fits = getattr(fits, "history", fits)
    if isinstance(fits, list | tuple) and not (fits and all(map(_is_number, fits))):
        return [curve for fit in fits for curve in _curves(fit)]
    losses = np.asarray(fits)
    if losses.ndim == 0 or not np.can_cast(losses.dtype, np.longdouble):
        raise ValueError(
            f"fits must be a fit, an array of losses, or a list of them, got {type(fits).__name__}."
        )
    if losses.ndim > 1:
        return _curves(list(losses))
    steps = np.flatnonzero(~np.isnan(losses)).max(initial=-1) + 1
    return [losses[:steps].astype(np.float64)]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _legend(ax: "Axes") -> None:
    # matplotlib hides labels with a leading underscore, so the texts are filled in afterwards.
    ours = [line for line in ax.lines if (line.get_gid() or "").startswith("jaxcode-history")]
    handles = [h for h in ax.get_legend_handles_labels()[0] if h not in ours] + ours
    legend = ax.legend(handles, ["label"] * len(handles))
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), **(LITERAL if handle in ours else {}))
