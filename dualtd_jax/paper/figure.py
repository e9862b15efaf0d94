"""Drawing the paper's Figure 1."""

import numpy as np
import xarray
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dualtd_jax.paper.experiment import TITLES
from dualtd_jax.results.statistics import mean_interval

# Primal curves are warm and dual ones cool. TD(λ) is dashed over TD(0), which it nearly covers.
_STYLES = {
    "Ov": ("primal table", "#B8860B", "-", 1.4),
    "OM": ("dual table", "#009E73", "-", 1.4),
    "GT(0)v": ("primal TD(0)", "#F4A582", "-", 2.6),
    "GT(λ)v": ("primal TD(λ)", "#B2182B", "--", 1.1),
    "GT(0)M": ("dual TD(0)", "#56B4E9", "-", 2.6),
    "GT(λ)M": ("dual TD(λ)", "#053061", "--", 1.1),
}


def figure1(results: xarray.Dataset, scale: str = "on the scale of v") -> Figure:
    """A panel of learning curves for each problem of `paper.run`."""
    figure = Figure(figsize=(11, 4.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, letter, name in zip(panels, "ab", results["problem"].values, strict=True):
        _draw_panel(axes, results.sel(problem=name))
        axes.set(title=f"({letter}) {TITLES[name]}", ylabel=f"RMS error, {scale}")
    figure.suptitle(
        f"Mean of {results.sizes['seed']} seeds with 95% intervals; "
        f"γ = {float(results['gamma']):g}, λ = {float(results['lam'].max()):g}",
        fontsize="medium",
    )
    return figure


def _draw_panel(axes: Axes, results: xarray.Dataset) -> None:
    episodes, summary = results["episode"], mean_interval(results["error"])
    for name, (meaning, color, line, width) in _STYLES.items():
        curve = summary.sel(learner=name)
        curve = curve.where(np.isfinite(curve["mean"]))
        diverged = int(results["diverged"].sel(learner=name).sum())
        label = f"{name}: {meaning}" + (f" ({diverged} diverged)" if diverged else "")
        marker = "o" if len(episodes) == 1 else None
        axes.plot(episodes, curve["mean"], line, color=color, lw=width, marker=marker, label=label)
        axes.fill_between(episodes, curve["low"], curve["high"], color=color, alpha=0.25, lw=0)

    means = summary["mean"].where(np.isfinite(summary["mean"]))
    axes.set(xscale="log", yscale="log", xlabel="Episode")
    axes.set_ylim(float(means.min()) / 1.5, float(means.max()) * 1.5)
    axes.margins(x=0)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left", fontsize="small")
