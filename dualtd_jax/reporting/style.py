"""The colours, dashes and ticks that all figures share."""

from typing import TypedDict

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"
_DASHES = "-", "--", "-.", ":"


class LineStyle(TypedDict):
    color: str
    ls: str


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # importing it chooses a GUI back end

        return pyplot.subplots(layout="constrained")[1]
    return ax


def line_style(number: int) -> LineStyle:
    """A colour and a dash pattern, so that lines differ in print and where they overlap."""
    return {"color": _COLORS[number % len(_COLORS)], "ls": _DASHES[number % len(_DASHES)]}


def spread(values: np.ndarray, most: int) -> np.ndarray:
    """At most this many of the values, evenly picked from the first to the last."""
    return values[np.unique(np.linspace(0, len(values) - 1, most).round().astype(int))]


def plain_log_ticks(axis: Axis, low: float, high: float) -> None:
    """Label a logarithmic axis with ordinary numbers, even where it spans under a decade."""
    decades = abs(np.log10(high / low))
    subs = (1, 2, 3, 5) if decades < 1.5 else (1, 2, 5) if decades < 2.5 else (1,)
    if decades < 0.8:
        axis.set_major_locator(ticker.MaxNLocator(5))
    elif high < 0:
        axis.set_major_locator(ticker.SymmetricalLogLocator(None, subs, -high / 10, 10))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=subs))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())
