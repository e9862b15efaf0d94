"""Figures of errors: over time, over the grid, and between learners."""

from functools import partial
from typing import Any

import numpy as np
import xarray
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from dualtd_jax.core import checks
from dualtd_jax.reporting.comparison import Comparison, compare
from dualtd_jax.reporting.style import axes_or_new, line_style, plain_log_ticks
from dualtd_jax.reporting.text import TITLE_WIDTH, for_matplotlib, symbol
from dualtd_jax.results.statistics import mean_interval

_MOST_POINTS = 1000
_MOST_LINES = 8
_MOST_TICKS = 7
_MOST_NUMBERED_CELLS = 200
_STEP_SIZES = {"default": "default step size", "none": "no step size"}
_WORST_SHOWN = 2  # times the untrained error; runs on their way to diverging would flatten the rest


def learning_curves(
    results: Any, ax: Axes | None = None, *, gamma: Any = None, metric: str | None = None
) -> Axes:
    """Each learner's best setting, on the seeds that score it, with 95% intervals of the mean.

    Once a run has diverged there is no mean, and a thin line goes on with the median.
    The folds of a log get no intervals.
    """
    comparison, ax, shown = compare(results, metric), axes_or_new(ax), []
    for row in comparison.best_at(gamma):
        runs, style = comparison.runs(row), _style_of(comparison, row.learner)
        runs = runs if comparison.time in runs.dims else runs.expand_dims(comparison.time)
        points = np.linspace(0, runs.sizes[comparison.time] - 1, _MOST_POINTS).astype(int)
        runs = runs.isel({comparison.time: np.unique(points)}).compute().transpose("seed", ...)
        label = _setting(comparison, row) + f" ({row.diverged} of {row.seeds} diverged)" * (
            row.diverged > 0
        )
        times, lost = runs[comparison.time].values, np.isinf(runs.values)
        marker = "o" if len(times) == 1 else ""
        shown.append(_band(ax, times, runs, label, style, marker))
        if lost.any():
            median = np.median(runs.values, 0)
            shown.append(np.where(lost.any(0) & np.isfinite(median), median, np.nan))
            ax.plot(times, shown[-1], color=style["color"], lw=0.5)
            _mark_top(ax, times[lost.argmax(1)[lost.any(1)]], "x", style)
    ax.set(xlabel=comparison.time.title(), ylabel=_error_name(comparison))
    ax.margins(x=0.01)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    return _finish(ax, np.concatenate(shown), np.inf)


def sensitivity(
    results: Any,
    ax: Axes | None = None,
    *,
    gamma: Any = None,
    learner: str | None = None,
    metric: str | None = None,
) -> Axes:
    """The score against the step size, over all seeds, with 95% intervals.

    There is a line for each learner at its best λ or, for one `learner`, up to eight of its λ.
    A triangle at the top edge is a score beyond the axis.
    """
    comparison, ax, shown = compare(results, metric), axes_or_new(ax), []
    scores, worst = (
        comparison.scores.sel(gamma=comparison.gamma(gamma)),
        _worst_shown(comparison, gamma),
    )
    lines = [(x, x.lam, _style_of(comparison, x.learner)) for x in comparison.best_at(gamma)]
    if learner is not None:
        best = _best_of(comparison, learner, gamma)
        lams = _grid_of(comparison, best)["lam"].values
        lams = lams[np.unique(np.linspace(0, len(lams) - 1, _MOST_LINES).round().astype(int))]
        lines = [(best, lam, line_style(number)) for number, lam in enumerate(lams)]
    for row, lam, style in lines:
        runs = comparison.plane(row).sel(lam=lam).dropna("step_size", how="all").sortby("step_size")
        lost, sizes = (runs == np.inf).sum("seed").values, runs["step_size"].values
        label = (
            f"λ = {lam:.3g}"
            if learner
            else f"{row.learner}, λ = {lam:.3g}{_extras(comparison, row)}"
        )
        label += f" ({lost.sum()} of {int(runs.count())} {_lost(comparison)})" * bool(lost.any())
        if np.isnan(sizes[-1]):
            level = float(runs[-1].mean())
            size = comparison.step_size_name(row.learner, np.nan)
            text = for_matplotlib(f"{label}, {_STEP_SIZES.get(size, f'step size {size}')}")
            ax.axhline(level if np.isfinite(level) else np.nan, label=text, **style)
            shown.append(np.array([level]))
        if (given := ~np.isnan(sizes)).any():
            marker = "o" if given.sum() <= 30 else ""
            shown.append(_band(ax, sizes[given], runs[given], label, style, marker))
            _mark_top(ax, sizes[given & (lost > 0)], "x", style)
            _mark_top(ax, sizes[given][shown[-1] > worst], "^", style)
    sizes = scores["step_size"].dropna("step_size").values
    if (
        len(sizes) > 1
        and 0 < 10 * sizes.min() <= sizes.max()
        and np.ptp(np.diff(np.sort(sizes))) > 1e-9
    ):
        ax.set_xscale("log")
        plain_log_ticks(ax.xaxis, sizes.min(), sizes.max())
    else:
        ax.locator_params("x", nbins=5)
    ax.set(xlabel="Step size α", ylabel=_score_name(comparison))
    if learner is not None:
        ax.set_title(for_matplotlib(learner + _extras(comparison, best), TITLE_WIDTH))
    return _finish(ax, np.concatenate(shown), worst)


def heat_map(
    results: Any,
    ax: Axes | None = None,
    *,
    gamma: Any = None,
    learner: str | None = None,
    metric: str | None = None,
) -> Axes:
    """One learner's score over λ and the step size, on a scale of colours that all learners share.

    A grey cell has diverged runs, and shows how many. A star marks the chosen setting.
    """
    comparison, ax = compare(results, metric), axes_or_new(ax)
    names = [row.learner for row in comparison.best_at(gamma)]
    learner = names[0] if learner is None and len(names) == 1 else learner
    grid = _grid_of(comparison, row := _best_of(comparison, learner, gamma))
    means, lost = grid.mean("seed").values, (grid == np.inf).sum("seed").values
    every = comparison.scores.sel(gamma=comparison.gamma(gamma)).mean("seed").values
    low, high = _span(every, _worst_shown(comparison, gamma))

    cells: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    norm = LogNorm(low, high) if low > 0 else Normalize(low, high)
    image = ax.imshow(np.ma.masked_invalid(means), colormaps["viridis_r"], norm, **cells)
    beyond = (np.isfinite(means) & (means > high)).any()
    bar = ax.figure.colorbar(image, ax=ax, extend="max" if beyond else "neither")
    bar.set_label(_score_name(comparison))
    if low > 0:
        plain_log_ticks(bar.ax.yaxis, low, high)
    if lost.any():
        ax.imshow(np.ma.masked_equal(lost, 0), ListedColormap(["0.8"]), **cells)
    for y, x in np.argwhere(lost) if lost.size <= _MOST_NUMBERED_CELLS else ():
        ax.text(x, y, lost[y, x], ha="center", va="center", size="x-small")
    spot = (grid.indexes[axis].get_loc(getattr(row, axis)) for axis in ("step_size", "lam"))
    ax.plot(*spot, "*", mfc="none" if row.diverged else "white", mec="black", ms=11, zorder=2)

    for axis, name in (ax.xaxis, "step_size"), (ax.yaxis, "lam"):
        ticks = np.arange(0, grid.sizes[name], -(-grid.sizes[name] // _MOST_TICKS))
        text = (
            partial(comparison.step_size_name, row.learner) if axis is ax.xaxis else "{:.3g}".format
        )
        axis.set_ticks(ticks, [text(x) for x in grid[name].values[ticks]])
    for label in ax.get_xticklabels():
        label.set(rotation=45, ha="right", rotation_mode="anchor")
    title = for_matplotlib(row.learner + _extras(comparison, row), TITLE_WIDTH)
    title += f"\n(grey: {lost.sum():,} runs {_lost(comparison)})" * bool(lost.any())
    ax.set(xlabel="Step size α", ylabel="λ", title=title)
    return ax


def differences(
    results: Any, ax: Axes | None = None, *, gamma: Any = None, metric: str | None = None
) -> Axes:
    """Each pair's mean difference with its 95% interval. A filled dot survives the correction."""
    comparison, ax = compare(results, metric), axes_or_new(ax)
    table = comparison.differences
    rows = list(table[table["gamma"] == comparison.gamma(gamma)].itertuples())
    for y, row in enumerate(rows):
        if not np.isfinite(row.difference):
            note = f"{row.first_diverged} and {row.second_diverged} of {row.seeds} runs diverged"
            note = note if row.first_diverged or row.second_diverged else "some scores are infinite"
            middle: Any = {"transform": ax.get_yaxis_transform(), "ha": "center", "va": "center"}
            ax.text(0.5, y, note, size="small", backgroundcolor="white", **middle)
        else:
            ax.plot([row.low, row.high], [y, y], color="black", lw=1)
            ax.plot(row.difference, y, "o", color="black", mfc="black" if row.better else "white")
    ax.axvline(0, color="0.6", lw=0.8)
    ax.set_yticks(range(len(rows)), [for_matplotlib(f"{x.first} − {x.second}") for x in rows])
    ax.set(xlabel=f"Difference in {comparison.metric} error", ylim=(max(len(rows), 1) - 0.5, -0.5))
    ax.locator_params("x", nbins=5)
    return ax


def _best_of(comparison: Comparison, learner: Any, gamma: Any) -> Any:
    rows = {row.learner: row for row in comparison.best_at(gamma)}
    checks.require_known("learner", [learner], rows)
    return rows[learner]


def _grid_of(comparison: Comparison, row: Any) -> xarray.DataArray:
    """The learner's scores over its own λ and step sizes, in rising order."""
    grid = comparison.plane(row)
    return grid.dropna("lam", how="all").dropna("step_size", how="all").sortby(["lam", "step_size"])


def _style_of(comparison: Comparison, learner: str) -> dict[str, Any]:
    return line_style(comparison.scores.indexes["learner"].get_loc(learner))


def _setting(comparison: Comparison, row: Any) -> str:
    size = "" if np.isnan(row.step_size) else f", α = {row.step_size:.3g}"
    return f"{row.learner}, λ = {row.lam:.3g}{size}{_extras(comparison, row)}"


def _extras(comparison: Comparison, row: Any) -> str:
    given = {name: getattr(row, name) for name in comparison.extras}
    return "".join(f", {symbol(name)} = {x:.3g}" for name, x in given.items() if not np.isnan(x))


def _lost(comparison: Comparison) -> str:
    """What to call the runs that score +inf."""
    return "infinite" if comparison.infinite else "diverged"


def _error_name(comparison: Comparison) -> str:
    return for_matplotlib(comparison.results.attrs.get("error_name", "RMS error"))


def _score_name(comparison: Comparison) -> str:
    when = "mean over {}s" if comparison.metric == "mean" else "last {}"
    return f"{_error_name(comparison)}, {when.format(comparison.time)}"


def _band(ax: Axes, x: Any, runs: xarray.DataArray, label: str, style: Any, marker: str) -> Any:
    """Draw the mean over seeds and its interval, as far as no run has diverged."""
    summary = mean_interval(runs)
    mean, low, high = (summary[name].where(np.isfinite).values for name in ("mean", "low", "high"))
    ax.plot(x, mean, label=for_matplotlib(label), marker=marker, ms=3, lw=1.3, **style)
    low = np.maximum(low, 0) if runs.min() >= 0 else low
    ax.fill_between(x, low, high, color=style["color"], alpha=0.2, lw=0)
    if len(x) == 1:
        ax.vlines(x, low, high, style["color"])
    ax.update_datalim(np.c_[x, x], updatey=False)
    return mean


def _mark_top(ax: Axes, x: np.ndarray, marker: str, style: Any) -> None:
    """Marks hang from the top edge, each line's below those of the lines before it."""
    if len(x):
        taken = sum(marks.get_gid() == "top" for marks in ax.collections)
        edge: Any = {"transform": ax.get_xaxis_transform(), "clip_on": False, "gid": "top"}
        heights = np.full(len(x), 0.98 - 0.035 * (taken % 8))
        ax.scatter(x, heights, 20, style["color"], marker=marker, zorder=3, **edge)


def _worst_shown(comparison: Comparison, gamma: Any) -> float:
    """Where axes and colours stop. Every learner's least score is within them."""
    gamma = comparison.gamma(gamma)
    untrained: Any = comparison.results.get("initial_error", xarray.DataArray(np.inf))
    untrained = float(
        (untrained.sel(gamma=gamma) if "gamma" in untrained.dims else untrained).max()
    )
    least = comparison.scores.sel(gamma=gamma).mean("seed").min(comparison.axes[2:]).values
    worst = _WORST_SHOWN * least[np.isfinite(least)].max(initial=untrained)
    return worst if worst > 0 else np.inf


def _span(values: np.ndarray, worst: float) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (1.0, 10.0)
    high = min(high, worst) if low < worst else high
    return low, high if high > low else low + (abs(low) or 1) / 100


def _finish(ax: Axes, shown: np.ndarray, worst: float) -> Axes:
    low, high = _span(shown, worst)
    if 0 < 10 * low < high:
        ax.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        plain_log_ticks(ax.yaxis, low, high)
    elif (shown[np.isfinite(shown)] > high).any():
        ax.set_ylim(low - (high - low) / 10, high)
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small")
    return ax
