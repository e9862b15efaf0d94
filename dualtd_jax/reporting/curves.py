"""Learning curves, and figures of scores over the grid and between learners."""

from functools import partial
from typing import Any

import numpy as np
import xarray
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from dualtd_jax.core import checks
from dualtd_jax.reporting.comparison import Best, Comparison, Results, compare
from dualtd_jax.reporting.style import LineStyle, axes_or_new, line_style, plain_log_ticks, spread
from dualtd_jax.reporting.text import TITLE_WIDTH, for_matplotlib, symbol
from dualtd_jax.results.frame import EPISODE_METRICS
from dualtd_jax.results.statistics import mean_interval

_MOST_POINTS = 1000
_MOST_WINDOWS = 50
_MOST_LINES = 8
_MOST_TICKS = 7
_MOST_NUMBERED_CELLS = 200
_STEP_SIZES = {"default": "default step size", "none": "no step size"}
_AXIS_NAMES = {"episode_return": "Episode return", "episode_length": "Episode length"}
# Axes stop at this multiple of the initial error, or nearly diverged runs would flatten the rest.
_WORST_SHOWN = 2


def learning_curves(
    results: Results,
    ax: Axes | None = None,
    *,
    gamma: float | None = None,
    metric: str | None = None,
    variable: str = "error",
) -> Axes:
    """The mean curve of each learner's best setting over its scoring seeds, with 95% intervals.

    Once a run has diverged there is no mean, and a thin line continues with the median.
    The folds of a log get no intervals.

    Args:
      variable: "error", "episode_return", "episode_length", or the name of a scalar metric. The
        best setting is always the one with the least error. Each run's returns and lengths are
        averaged within at most 50 windows of time.
    """
    comparison, ax, shown = compare(results, metric), axes_or_new(ax), []
    _require_curve(comparison, variable)
    for row in comparison.best_at(gamma):
        runs, style = _curves_of(comparison, row, variable), style_of(comparison, row.learner)
        times, infinite = runs[comparison.time].values, np.isinf(runs.values)
        # A diverged run has the worst error, but it has no rank on another metric.
        ranked = np.ma.masked_array(runs, np.isnan(runs.values) | infinite & (variable != "error"))
        median = np.ma.median(ranked, 0).filled(np.nan)
        label = _setting(comparison, row)
        label += f" ({row.diverged} of {row.seeds} diverged)" * (row.diverged > 0)
        if unrecorded := int(runs.isnull().all(comparison.time).sum()):
            label += f" ({unrecorded} of {row.seeds} have no record)"
        shown.append(_band(ax, times, runs, label, style, "o" if len(times) == 1 else ""))
        if infinite.any():
            shown.append(np.where(infinite.any(0) & np.isfinite(median), median, np.nan))
            ax.plot(times, shown[-1], color=style["color"], lw=0.5)
            _mark_top(ax, times[infinite.argmax(1)[infinite.any(1)]], "x", style)
    ax.set(xlabel=comparison.time.title(), ylabel=_axis_name(comparison, variable))
    ax.margins(x=0.01)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    return _set_scale_and_legend(ax, np.concatenate(shown), np.inf)


def sensitivity(
    results: Results,
    ax: Axes | None = None,
    *,
    gamma: float | None = None,
    learner: str | None = None,
    metric: str | None = None,
) -> Axes:
    """The score against the step size, over all seeds, with 95% intervals.

    Each learner has a line at its best λ. Given one `learner`, up to eight of its λ have a line.
    A triangle at the top edge is a score beyond the axis.
    """
    comparison, ax, shown = compare(results, metric), axes_or_new(ax), []
    worst = _worst_shown(comparison, gamma)
    lines = [(x, x.lam, style_of(comparison, x.learner)) for x in comparison.best_at(gamma)]
    if learner is not None:
        best = _best_of(comparison, learner, gamma)
        lams = _grid_of(comparison, best)["lam"].values
        lines = [(best, lam, line_style(i)) for i, lam in enumerate(spread(lams, _MOST_LINES))]
    for row, lam, style in lines:
        runs = comparison.plane(row).sel(lam=lam).dropna("step_size", how="all").sortby("step_size")
        infinite, sizes = (runs == np.inf).sum("seed").values, runs["step_size"].values
        label = f"λ = {lam:.3g}"
        label = label if learner else f"{row.learner}, {label}{_extras(comparison, row)}"
        if infinite.any():
            label += f" ({infinite.sum()} of {int(runs.count())} {_word_for_infinite(comparison)})"
        if np.isnan(sizes[-1]):
            level = float(runs[-1].mean())
            size = comparison.step_size_name(row.learner, np.nan)
            text = for_matplotlib(f"{label}, {_STEP_SIZES.get(size, f'step size {size}')}")
            ax.axhline(level if np.isfinite(level) else np.nan, label=text, **style)
            shown.append(np.array([level]))
        if (given := ~np.isnan(sizes)).any():
            marker = "o" if given.sum() <= 30 else ""
            shown.append(_band(ax, sizes[given], runs[given], label, style, marker, worst))
            _mark_top(ax, sizes[given & (infinite > 0)], "x", style)
            _mark_top(ax, sizes[given][shown[-1] > worst], "^", style)
    sizes = np.sort(comparison.scores["step_size"].dropna("step_size"))
    if len(sizes) > 1 and 0 < 10 * sizes[0] <= sizes[-1] and np.ptp(np.diff(sizes)) > 1e-9:
        ax.set_xscale("log")
        plain_log_ticks(ax.xaxis, sizes[0], sizes[-1])
    else:
        ax.locator_params("x", nbins=5)
    ax.set(xlabel="Step size α", ylabel=_score_name(comparison))
    if learner is not None:
        ax.set_title(for_matplotlib(learner + _extras(comparison, best), TITLE_WIDTH))
    return _set_scale_and_legend(ax, np.concatenate(shown), worst)


def heat_map(
    results: Results,
    ax: Axes | None = None,
    *,
    gamma: float | None = None,
    learner: str | None = None,
    metric: str | None = None,
) -> Axes:
    """One learner's score over λ and the step size, on a colour scale that all learners share.

    A grey cell has diverged runs, and shows how many. A star marks the chosen setting.
    """
    comparison, ax = compare(results, metric), axes_or_new(ax)
    names = [row.learner for row in comparison.best_at(gamma)]
    learner = names[0] if learner is None and len(names) == 1 else learner
    grid = _grid_of(comparison, row := _best_of(comparison, learner, gamma))
    means, infinite = grid.mean("seed").values, (grid == np.inf).sum("seed").values
    every = comparison.scores.sel(gamma=comparison.gamma(gamma)).mean("seed").values
    low, high = _span(every, _worst_shown(comparison, gamma))

    cells: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    norm = LogNorm(low, high) if low > 0 else Normalize(low, high)
    image = ax.imshow(np.ma.masked_invalid(means), colormaps["viridis_r"], norm, **cells)
    beyond = (np.isfinite(means) & (means > high)).any()
    bar = ax.figure.colorbar(image, ax=ax, extend="max" if beyond else "neither")
    bar.set_label(_score_name(comparison, "\n"))
    if low > 0:
        plain_log_ticks(bar.ax.yaxis, low, high)
    if infinite.any():
        ax.imshow(np.ma.masked_equal(infinite, 0), ListedColormap(["0.8"]), **cells)
    for y, x in np.argwhere(infinite).tolist() if infinite.size <= _MOST_NUMBERED_CELLS else ():
        ax.text(x, y, infinite[y, x], ha="center", va="center", size="x-small")
    spot = (grid.indexes[axis].get_loc(getattr(row, axis)) for axis in ("step_size", "lam"))
    ax.plot(*spot, "*", mfc="none" if row.diverged else "white", mec="black", ms=11, zorder=2)

    size_name = partial(comparison.step_size_name, row.learner)
    for axis, name, text in (ax.xaxis, "step_size", size_name), (ax.yaxis, "lam", "{:.3g}".format):
        ticks = np.arange(0, grid.sizes[name], -(-grid.sizes[name] // _MOST_TICKS))
        axis.set_ticks(ticks, [text(x) for x in grid[name].values[ticks]])
    for label in ax.get_xticklabels():
        label.set(rotation=45, ha="right", rotation_mode="anchor")
    title = for_matplotlib(row.learner + _extras(comparison, row), TITLE_WIDTH)
    if infinite.any():
        title += f"\n(grey: {infinite.sum():,} runs {_word_for_infinite(comparison)})"
    ax.set(xlabel="Step size α", ylabel="λ", title=title)
    return ax


def differences(
    results: Results,
    ax: Axes | None = None,
    *,
    gamma: float | None = None,
    metric: str | None = None,
) -> Axes:
    """Each pair's mean difference with its 95% interval. A filled dot is significant."""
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


def _require_curve(comparison: Comparison, variable: str) -> None:
    results = comparison.results
    checks.require_known("variable", [variable], list(map(str, results.data_vars)))
    for dim in {*results[variable].dims} ^ {*results["error"].dims}:
        if dim in results[variable].dims:
            raise ValueError(
                f"{variable!r} is a vector; pass one entry, such as results.isel({dim}=0)"
            )
        raise ValueError(f"{variable!r} does not vary with {dim!r}; pass a recorded metric's name")


def _curves_of(comparison: Comparison, row: Best, variable: str) -> xarray.DataArray:
    """A variable over the scoring seeds and evenly spaced records, +inf after divergence."""
    runs, time = comparison.runs(row, variable), comparison.time
    runs = runs if time in runs.dims else runs.expand_dims(time)
    points = spread(np.arange(runs.sizes[time]), _MOST_POINTS)
    runs = runs.isel({time: points}).compute().transpose("seed", ...)
    if variable != "error":
        diverged = _curves_of(comparison, row, "error") == np.inf
        if "diverged" in comparison.results:
            diverged &= comparison.runs(row, "diverged") == 1
        runs = runs.where(~diverged, np.inf)
    if variable in EPISODE_METRICS:  # single episodes are too noisy to show a trend
        windows = runs.coarsen({time: -(-runs.sizes[time] // _MOST_WINDOWS)}, boundary="pad")
        runs = windows.mean()
    return runs


def _best_of(comparison: Comparison, learner: str | None, gamma: float | None) -> Best:
    rows = {row.learner: row for row in comparison.best_at(gamma)}
    checks.require_known("learner", [learner], rows)
    return rows[str(learner)]


def _grid_of(comparison: Comparison, row: Best) -> xarray.DataArray:
    """The learner's scores over its own λ and step sizes, in rising order."""
    grid = comparison.plane(row)
    return grid.dropna("lam", how="all").dropna("step_size", how="all").sortby(["lam", "step_size"])


def style_of(comparison: Comparison, learner: str) -> LineStyle:
    return line_style(comparison.scores.indexes["learner"].get_loc(learner))


def _setting(comparison: Comparison, row: Best) -> str:
    size = "" if np.isnan(row.step_size) else f", α = {row.step_size:.3g}"
    return f"{row.learner}, λ = {row.lam:.3g}{size}{_extras(comparison, row)}"


def _extras(comparison: Comparison, row: Best) -> str:
    given = {name: getattr(row, name) for name in comparison.extras}
    return "".join(f", {symbol(name)} = {x:.3g}" for name, x in given.items() if not np.isnan(x))


def _word_for_infinite(comparison: Comparison) -> str:
    """What to call the runs that score +inf."""
    return "infinite" if comparison.infinite else "diverged"


def _axis_name(comparison: Comparison, variable: str = "error") -> str:
    names = _AXIS_NAMES | {"error": comparison.results.attrs.get("error_name", "RMS error")}
    return for_matplotlib(names.get(variable, variable))


def _score_name(comparison: Comparison, space: str = " ") -> str:
    when = "mean over {}s" if comparison.metric == "mean" else "last {}"
    return f"{_axis_name(comparison)},{space}{when.format(comparison.time)}"


def _band(
    ax: Axes,
    x: np.ndarray,
    runs: xarray.DataArray,
    label: str,
    style: LineStyle,
    marker: str,
    worst: float = np.inf,
) -> np.ndarray:
    """Draw the mean over seeds and its interval where they are finite, and return the mean."""
    summary = mean_interval(runs)
    mean, low, high = (summary[name].where(np.isfinite).values for name in ("mean", "low", "high"))
    ax.plot(x, mean, label=for_matplotlib(label), marker=marker, ms=3, lw=1.3, **style)
    low = np.maximum(low, 0) if runs.min() >= 0 else low
    # The interval of a score beyond the axis would flood the whole panel.
    ax.fill_between(x, low, high, ~(mean > worst), color=style["color"], alpha=0.2, lw=0)
    if len(x) == 1:
        ax.vlines(x, low, high, style["color"])
    ax.update_datalim(np.c_[x, x], updatey=False)
    return mean


def _mark_top(ax: Axes, x: np.ndarray, marker: str, style: LineStyle) -> None:
    """Draw triangles at the top edge, and crosses in a row below those of the earlier lines."""
    if len(x):
        taken = sum(marks.get_gid() == marker == "x" for marks in ax.collections)
        edge: Any = {"transform": ax.get_xaxis_transform(), "clip_on": False, "gid": marker}
        heights = np.full(len(x), 0.98 - 0.035 * (taken % 8))
        ax.scatter(x, heights, 20, style["color"], marker=marker, zorder=3, **edge)


def _worst_shown(comparison: Comparison, gamma: float | None) -> float:
    """The upper limit of axes and colours, which leaves every learner's least score visible."""
    gamma = comparison.gamma(gamma)
    untrained: Any = comparison.results.get("initial_error", xarray.DataArray(np.inf))
    untrained = untrained.sel(gamma=gamma) if "gamma" in untrained.dims else untrained
    least = comparison.scores.sel(gamma=gamma).mean("seed").min(comparison.axes[2:]).values
    worst = _WORST_SHOWN * least[np.isfinite(least)].max(initial=float(untrained.max()))
    return worst if worst > 0 else np.inf


def _span(values: np.ndarray, worst: float) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (1.0, 10.0)
    high = min(high, worst) if low < worst else high
    return low, high if high > low else low + (abs(low) or 1) / 100


def _set_scale_and_legend(ax: Axes, shown: np.ndarray, worst: float) -> Axes:
    low, high = _span(shown, worst)
    if 0 < 10 * low < high:
        ax.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        plain_log_ticks(ax.yaxis, low, high)
    elif low < 10 * high < 0:  # such as returns, when each step has a cost
        ax.set_yscale("symlog", linthresh=-high / 2)
        ax.set_ylim(low * 1.3, high / 1.3)
        plain_log_ticks(ax.yaxis, low, high)
    elif (shown[np.isfinite(shown)] > high).any():
        ax.set_ylim(low - (high - low) / 10, high)
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small")
    return ax
