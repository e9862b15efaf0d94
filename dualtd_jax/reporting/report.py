"""A whole report from a sweep's results."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dualtd_jax.core import checks
from dualtd_jax.exact import sums
from dualtd_jax.exact.control import policy_iteration, with_every_action
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.reporting import curves, maps, replay, tables
from dualtd_jax.reporting.comparison import Comparison, Results, compare, results_path
from dualtd_jax.reporting.page import Page
from dualtd_jax.reporting.style import spread
from dualtd_jax.reporting.text import TITLE_WIDTH, for_matplotlib
from dualtd_jax.results import layout, storage, stored_problem
from dualtd_jax.results.frame import EPISODE_METRICS
from dualtd_jax.results.share import PROVENANCE
from dualtd_jax.sweeps import identity
from dualtd_jax.sweeps.simulations import Simulations

MOST_DISCOUNTS_DRAWN = 4
_FIGURES = (
    "curves",
    "episodes",
    "metrics",
    "sensitivity",
    "heat-maps",
    "lambda-curves",
    "differences",
    "values",
    "occupancy",
)
_MONTE_CARLO_NOTE = (
    "The true values are Monte Carlo estimates, with a standard error of {:.3g}. "
    "A learner that had the exact values would show about that error."
)
_SMALL_LEGEND: Any = {"ncols": 2, "fontsize": 5.5, "frameon": False, "columnspacing": 0.8}
_STYLE: Any = {
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 9,
    "axes.titlesize": 9,
    "text.usetex": False,
    "text.parse_math": True,
}


def report(
    results: Results,
    out: str | PathLike[str] | None = None,
    *,
    metric: str | None = None,
    gamma: float | Sequence[float] | None = None,
    problem: Problem | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Path:
    """Write figures as PDF and PNG, tables as CSV and LaTeX, and a page. Returns the page's path.

    It replaces an earlier report's files, but never a file that you made or edited.

    Args:
      results: a sweep's folder, file or dataset.
      out: the folder to write to. Default: `report`, beside `results.nc`.
      metric: as in `compare`.
      gamma: the discounts to draw. Default: up to four, evenly picked. Tables have them all.
      problem: the problem whose values and rows of M to draw. Default: the stored one.
      say: a function that is called with the table of best settings, as text.
    """
    path = results_path(Path(results)) if isinstance(results, str | PathLike) else None
    if out is None and path is None:
        raise ValueError("out is missing; pass the folder to write the report to")
    folder = Path(out) if out is not None else path.with_name("report")  # type: ignore[union-attr]
    with storage.opened(path) if path else nullcontext(results) as opened:
        comparison = compare(opened, metric)
        gammas = comparison.best["gamma"].unique()
        drawn = list(spread(gammas, MOST_DISCOUNTS_DRAWN))
        drawn = drawn if gamma is None else list(map(comparison.gamma, np.atleast_1d(gamma)))
        page = Page(folder / "index.html", _files(comparison, drawn))
        checks.writable_folder("out", folder)

        _tables(page, comparison)
        say(tables.best(comparison).to_string(index=False))
        problem, work = _problem_and_work(page, comparison, path, problem)
        with matplotlib.rc_context(_STYLE):
            for one in drawn:
                page.add("h2", f"Figures at γ = {one:.12g}")
                if noise := comparison.results.attrs.get(layout.monte_carlo_attribute(one)):
                    page.add("p", _MONTE_CARLO_NOTE.format(noise))
                _error_figures(page, comparison, one)
                if problem is not None:
                    _state_figures(page, comparison, one, problem, work)
                elif work is not None:
                    _surfaces(page, comparison, one, work)
        if len(drawn) < len(gammas):
            page.add(
                "p", f"{len(drawn)} of {len(gammas)} discounts are drawn; choose with --gamma."
            )
        _provenance(page, comparison.results.attrs)
    return page.finish()


def _files(comparison: Comparison, gammas: Iterable[float]) -> list[str]:
    """Every file that the page may have."""
    names = ["best", *["differences"] * bool(len(comparison.differences))]
    figures = [f"{kind}-{_suffix(gamma)}" for gamma in gammas for kind in _FIGURES]
    files = [
        *product(names, ["csv", "tex"]),
        ("settings", "csv"),
        *product(figures, ["pdf", "png"]),
    ]
    return [f"{name}.{extension}" for name, extension in files]


def _suffix(gamma: float) -> str:
    return f"gamma-{gamma:.12g}"


def _tables(page: Page, comparison: Comparison) -> None:
    best, differences = comparison.best, comparison.differences
    when = "mean over time" if comparison.metric == "mean" else "last value"
    page.add(
        "p",
        f"{best['grid_runs'].sum():,} runs, of which {best['grid_diverged'].sum():,} diverged. "
        f"The measure is: {comparison.results.attrs.get('error_name', 'RMS error')}. "
        f"A run's score is its {when}, and lower is better. A diverged run scores ∞.",
    )
    page.add("h2", "Best settings")
    page.table("best", best, tables.best(comparison), tables.best_notes(comparison))
    if len(differences):
        page.add("h2", "Differences between the best settings")
        shown, notes = tables.differences(comparison), tables.differences_notes(comparison)
        page.table("differences", differences, shown, notes)
    page.add("h2", "Every setting, over all seeds")
    page.table("settings", comparison.settings)


def _problem_and_work(
    page: Page, comparison: Comparison, path: Path | None, problem: Problem | None
) -> tuple[Problem | None, Simulations | None]:
    attrs = comparison.results.attrs
    if problem is not None:
        require_problem(problem)
        if attrs.get("problem_hash") not in (None, identity.of_problem(problem)):
            raise ValueError("problem is not the one that was swept; pass that, or leave it out")
    on_simulator = "experiment_toml" in attrs and layout.is_on_simulator(comparison.results)
    if problem is not None or path is None or not ("problem_hash" in attrs or on_simulator):
        return problem, None
    try:
        work = replay.recorded_work(attrs, path.parent)
    except ValueError as error:
        page.add("p", f"Learned values are not drawn: {error}.")
        stored = stored_problem.load(path)
        return None if stored is None else stored_problem.as_problem(stored), None
    return work.problem(), work


def _error_figures(page: Page, comparison: Comparison, gamma: float) -> None:
    suffix, rows = _suffix(gamma), comparison.best_at(gamma)
    settings = comparison.settings[comparison.settings["gamma"] == gamma]
    sizes = settings.groupby("learner", sort=False)[["lam", "step_size"]].nunique()

    def single(name: str, draw: Callable[..., Axes], height: float, caption: str) -> None:
        figure = Figure((4.6, height), layout="constrained")
        ax = draw(comparison, figure.subplots(), gamma=gamma)
        boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
        width, line = np.max([box.size for box in boxes], 0) / figure.dpi
        figure.set_size_inches(max(4.6, width + 3), max(height, 0.8 + len(boxes) * (line + 0.1)))
        page.figure(f"{name}-{suffix}", _with_legend_below(figure), caption)

    crosses = "Crosses at the top mark diverged runs"
    crosses += " and other infinite errors" if comparison.infinite else ""
    seeds = "folds, which give no intervals" if comparison.folds else "seeds, with 95% intervals"
    caption = "The best settings, on the seeds that score them, with 95% intervals of the mean."
    caption = f"The best settings, over all {seeds}." if comparison.folds else caption
    caption += f" {crosses}, and a thin line is the median from there on."
    single("curves", curves.learning_curves, 3.2, caption)
    _metric_figures(page, comparison, gamma)
    marks = f"{crosses}, and triangles scores beyond the axis."
    if (sizes["step_size"] > 1).any():
        caption = f"Each learner at its best λ, over all {seeds}. {marks}"
        single("sensitivity", curves.sensitivity, 3.2, caption)
    if names := list(sizes.index[sizes["lam"] > 1]):
        figure, panels = _panels(len(names), 3.3, 2.8)
        for name, ax in zip(names, panels, strict=True):
            curves.heat_map(comparison, ax, gamma=gamma, learner=name)
        caption = "Means over all seeds. A star marks the chosen setting; grey cells score ∞."
        page.figure(f"heat-maps-{suffix}", figure, caption)
    if names := list(sizes.index[(sizes > 1).all(axis=1)]):
        figure, panels = _panels(len(names), 3.6, 3.8)
        for name, ax in zip(names, panels, strict=True):
            curves.sensitivity(comparison, ax, gamma=gamma, learner=name)
            ax.legend(loc="upper center", bbox_to_anchor=(0.45, -0.2), **_SMALL_LEGEND)
        caption = f"Each learner's score against the step size, for up to eight of its λ. {marks}"
        page.figure(f"lambda-curves-{suffix}", figure, caption)
    if 0 < math.comb(len(rows), 2) <= 66:
        caption = "Paired differences with 95% intervals. A filled dot survives the correction."
        caption = f"Paired differences over all {seeds}." if comparison.folds else caption
        single("differences", curves.differences, 1, caption)


def _metric_figures(page: Page, comparison: Comparison, gamma: float) -> None:
    rows = comparison.best_at(gamma)
    recorded = [
        name
        for name in comparison.metrics()
        if any(comparison.runs(row, name).notnull().any() for row in rows)
    ]
    episodes = [name for name in EPISODE_METRICS if name in recorded]
    for kind, names, what in [
        ("episodes", episodes, "Undiscounted returns and lengths of episodes, in up to 50 windows"),
        ("metrics", [name for name in recorded if name not in episodes], "The other metrics"),
    ]:
        if names:
            figure, panels = _panels(len(names), 4.6 if len(names) == 1 else 3.6, 3)
            for name, ax in zip(names, panels, strict=True):
                curves.learning_curves(comparison, ax, gamma=gamma, variable=name)
            caption = (
                f"{what}, for the same settings and seeds as the error's curves. After a cross, "
                "which marks a diverged run, a thin line is the median of the runs that remain."
            )
            page.figure(f"{kind}-{_suffix(gamma)}", _with_legend_below(figure), caption)


def _state_figures(
    page: Page, comparison: Comparison, gamma: float, problem: Problem, work: Simulations | None
) -> None:
    learned, suffix = {}, _suffix(gamma)
    for row in comparison.best_at(gamma) if work else ():
        try:
            learned[row.learner] = replay.replay(work, comparison, row)  # type: ignore[arg-type]
        except ValueError as error:
            page.add("p", f"The values of {row.learner} are not drawn: {error}.")
    if acts := layout.is_control(comparison.results):
        exact = np.asarray(policy_iteration(problem, gamma).values)
        exact = np.where(np.isneginf(exact), np.nan, exact)  # leave states that cannot end blank
        problem = with_every_action(problem)
    else:
        rewards = (problem.expected_reward * ~problem.terminal)[None]
        exact = sums.discounted_sums(problem, np.array([gamma]), rewards)[0, :, 0]
    of_runs = ", and what each best setting learned on the first seed" * bool(learned)

    if problem.positions is None:
        figure, (ax,) = _panels(1, 4.6, 3.2)
        maps.values(problem, exact, ax, label="exact", color="black", lw=1.6)
        for name, (values, _) in learned.items():
            maps.values(problem, values, ax, label=name, **curves.style_of(comparison, name))
        _with_legend_below(figure)
    else:
        figure, panels = _panels(1 + len(learned), 3.2, _map_height(problem))
        shown = exact[problem.reachable]
        scale = {"vmin": np.nanmin(shown), "vmax": np.nanmax(shown)}
        named = [("exact", exact), *((name, x.values) for name, x in learned.items())]
        for (name, values), ax in zip(named, panels, strict=True):
            maps.values(problem, values, ax, **scale).set_title(for_matplotlib(name, TITLE_WIDTH))
    page.figure(f"values-{suffix}", figure, f"The exact {'optimal ' * acts}values{of_runs}.")

    if gamma < 1 and not acts:
        start = int(np.argmax(problem.initial))
        matrices = {name: x for name, (_, x) in learned.items() if x is not None}
        live = np.flatnonzero(problem.reachable & ~problem.terminal)
        states = dict.fromkeys([start, *live[[len(live) // 2, -1]]])
        figure, panels = _panels(
            len(states) * (1 + len(matrices)), 3.2, _map_height(problem), len(states)
        )
        sources: list[tuple[str, Any]] = [("exact", {"gamma": gamma})]
        sources += [(name, {"learned": x}) for name, x in matrices.items()]
        for column, state in enumerate(states):  # each column has one scale
            own, style = panels[column :: len(states)], dict[str, Any]()
            for (name, source), ax in zip(sources, own, strict=True):
                maps.occupancy(problem, state, ax, **source, **style)
                ax.set_title(f"{ax.get_title()}\n{for_matplotlib(name, TITLE_WIDTH)}")
                style = {"norm": own[0].images[0].norm} if ax.images else {}
            limits = [ax.get_ylim() for ax in own]
            for ax in own if problem.positions is None else ():
                ax.set_ylim(np.min(limits), np.max(limits))
        of_runs = ", exact and as learned on the first seed" * bool(matrices)
        page.figure(f"occupancy-{suffix}", figure, f"Rows of M{of_runs}.")


def _surfaces(page: Page, comparison: Comparison, gamma: float, work: Simulations) -> None:
    env: Any = work.drawn(int(work.seeds[0]))[0]
    runs = {}
    with jax.enable_x64(work.dtype == np.float64):
        for row in comparison.best_at(gamma) if maps.has_surface(env) else ():
            try:
                runs[row.learner] = replay.rerun(work, comparison, row)
            except ValueError as error:
                page.add("p", f"The values of {row.learner} are not drawn: {error}.")
        if runs:
            figure, panels = _panels(len(runs), 3.6, 2.8)
            for (name, run), ax in zip(runs.items(), panels, strict=True):
                maps.value_surface(env, *run, ax).set_title(for_matplotlib(name, TITLE_WIDTH))
            what = "The best action's value" if work.acts else "The value"
            caption = f"{what}, as each best setting learned it on the first seed."
            page.figure(f"values-{_suffix(gamma)}", figure, caption)


def _map_height(problem: Problem) -> float:
    if problem.positions is None:
        return 2.4
    rows, columns = problem.positions.max(0) + 1
    return float(np.clip(0.4 + 2.3 * rows / columns, 1.9, 4))


def _panels(count: int, width: float, height: float, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2 if count == 4 and columns == 3 else columns)
    rows = math.ceil(count / columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _with_legend_below(figure: Figure) -> Figure:
    """Move the legend below the panels, which share it, and enlarge the figure to make room."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    for inside in filter(None, (ax.get_legend() for ax in figure.axes)):
        inside.remove()
    if labels:
        columns = 2 if max(map(len, labels)) <= 30 else 1
        legend = figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            fontsize="small",
        )
        _, _, width, height = np.divide(legend.get_window_extent().bounds, figure.dpi)
        figure.set_size_inches(
            np.clip(width + 0.2, figure.get_figwidth(), 20), figure.get_figheight() + height
        )
    return figure


def _provenance(page: Page, attrs: Mapping[str, str]) -> None:
    page.add("h2", "How these results were made")
    known = [key for key in (*PROVENANCE, "precision", "problem_hash") if key in attrs]
    page.add("pre", "\n".join(f"{key}: {attrs[key]}" for key in known))
    if experiment := attrs.get("experiment_toml", attrs.get("experiment")):
        page.add("pre", experiment)
