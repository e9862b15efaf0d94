"""What every figure shares."""

from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"
_DASHES = "-", "--", "-.", ":"


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # it picks a window system

        return pyplot.subplots(layout="constrained")[1]
    return ax


def line_style(number: int) -> dict[str, Any]:
    """Dashes differ too, for print and for curves that cover each other."""
    return {"color": _COLORS[number % len(_COLORS)], "ls": _DASHES[number % len(_DASHES)]}


def plain_log_ticks(axis: Any, low: float, high: float) -> None:
    """Label a logarithmic axis with ordinary numbers, even where it spans under a decade."""
    decades = np.log10(high / low)
    if decades < 0.8:
        axis.set_major_locator(ticker.MaxNLocator(5))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())
