"""Comparing learners at their best settings, which are chosen and scored on different seeds."""

from functools import cached_property
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
import pandas
import xarray

from dualtd_jax.core import checks
from dualtd_jax.reporting.pairs import paired_tests
from dualtd_jax.reporting.repeats import without_repeats
from dualtd_jax.results import layout, results_file, storage
from dualtd_jax.results.frame import CONTROL_VALUES
from dualtd_jax.results.statistics import mean_interval

Results: TypeAlias = "xarray.Dataset | Comparison | str | PathLike[str]"


class Best(Protocol):
    """A row of `Comparison.best` as a named tuple, which also has a field for each extra axis."""

    Index: int
    learner: str
    gamma: float
    lam: float
    step_size: float
    seeds: int
    diverged: int


def compare(results: Results, metric: str | None = None) -> "Comparison":
    """Each learner's best setting, and the differences between learners, at each discount.

    Args:
      results: a sweep's dataset or a selection from it, or its folder or file.
      metric: how to score a run: by its "mean" error over time (the default) or its "final" error.
    """
    if isinstance(results, Comparison):
        return results if metric in (None, results.metric) else compare(results.results, metric)
    checks.require_known("metric", [metric := metric or "mean"], ["mean", "final"])
    if isinstance(results, str | PathLike):
        results = storage.opened(results_path(Path(results)))
    if not isinstance(results, xarray.Dataset) or "error" not in results:
        raise ValueError(f"results is a {type(results).__name__} without errors; pass a sweep's")
    return Comparison(results, metric)


def results_path(given: Path) -> Path:
    path = given / results_file.NAME if given.is_dir() else given
    if not path.is_file() or path.suffix in (".csv", ".toml"):
        begun = (given / "work").is_dir()
        cure = "finish the sweep, or merge its shards" if begun else "pass a sweep's folder"
        raise ValueError(f"there are no results in {given}; {cure}")
    return path


class Comparison:
    """The tables `best`, `differences` and `settings`, as pandas data frames.

    Each learner's setting is chosen on the first, third, fifth… seeds, and scored on the others.
    If every learner has only one setting, it is scored on all seeds. A diverged run scores +inf,
    and so does any mean that includes it.

    The folds of a log are not independent. All of them are used both to choose and to score, and
    they give no confidence interval or test.
    """

    def __init__(self, results: xarray.Dataset, metric: str) -> None:
        self.metric, self.folds = metric, layout.has_folds(results)
        self.axes, self.time = layout.setting_axes(results), layout.time_axis(results)
        self.extras = self.axes[len(layout.SETTINGS) :]
        errors = results["error"]
        named = {"learner", "gamma", "lam", "seed", self.time} <= {*errors.coords}
        if not named or not {*errors.dims} <= {*self.axes, "seed", self.time} or not errors.size:
            raise ValueError(
                f"the errors have the sizes {dict(errors.sizes)}; pass some of a sweep's, "
                "with all of its coordinates and no other dimension"
            )
        packed = np.dtype(errors.encoding.get("dtype", float)).kind != "f"
        if packed and (results.get("diverged", xarray.DataArray(False)) == 1).any():
            raise ValueError(
                "the errors were saved as whole numbers, which cannot hold a diverged run's ∞; "
                "pass results that were saved as floats"
            )
        results = _in_rising_order(results, ["seed", self.time])
        if self.folds:  # older results lack the attribute that `mean_interval` reads
            results = results.assign_coords(seed=results["seed"].assign_attrs(layout.FOLDS))
        self.results = results
        scores = _scores(results["error"], self.time, metric)
        self._every_score = every = without_repeats(_on_every_axis(scores, self.axes), self.extras)
        self._diverged = every == np.inf
        if "diverged" in results:  # the user's own error can be infinite without divergence
            self._diverged &= self._per_run("diverged") == 1
        self.infinite = int((every == np.inf).sum() - self._diverged.sum())
        # Earlier sweeps may have left settings with fewer seeds, whose means are not comparable.
        seeds = every.count("seed")
        complete = seeds == seeds.max(self.axes[2:])
        self.scores, self.unfinished = every.where(complete), int((~complete & (seeds > 0)).sum())
        if not seeds.any():
            raise ValueError("none of these runs was run; select others")

    def step_size_name(self, learner: str, step_size: float) -> str:
        """A step size as text. NaN means the default or none; older results do not say which."""
        if not np.isnan(step_size):
            return f"{step_size:.3g}"
        taken = layout.defaults(self.results).get(learner)
        if taken is None or "step_size" in layout.lost_axes(self.results):
            return "not given"
        return "default" if "step_size" in taken else "none"

    def gamma(self, given: float | None = None) -> float:
        """The sweep's discount that matches `given`, which is optional if there is only one."""
        gammas = self.scores["gamma"].values
        if given is None and len(gammas) == 1:
            return float(gammas[0])
        number = np.nan if given is None else checks.finite_number("gamma", given)
        tolerance = max(1e-12, np.finfo(np.result_type(gammas, 1.0)).eps)
        if not (close := np.isclose(gammas, number, tolerance, atol=0)).any():
            listed = ", ".join(f"{gamma:.12g}" for gamma in gammas[:20])
            raise ValueError(f"gamma is {given}; pass one of the sweep's: {listed}")
        return float(gammas[close][0])

    def best_at(self, gamma: float | None = None) -> list[Best]:
        """The rows of `best` at one discount, as named tuples."""
        return list(self.best[self.best["gamma"] == self.gamma(gamma)].itertuples())

    def runs(self, row: Best, variable: str = "error") -> xarray.DataArray:
        """A variable for the runs of one row of `best`, over the seeds that score it."""
        found = self.results[variable]
        found = found.sel({axis: getattr(row, axis) for axis in self.axes if axis in found.dims})
        found = found if "seed" in found.dims else found.expand_dims("seed")
        return found.isel(seed=np.flatnonzero(~np.isnan(self._chosen[1][row.Index])))

    def metrics(self) -> list[str]:
        """The scalar metrics that were recorded beside the error."""
        names = (name for name in layout.metrics(self.results) if name in self.results)
        return [
            name for name in names if {*self.results[name].dims} <= {*self.results["error"].dims}
        ]

    def plane(self, row: Best) -> xarray.DataArray:
        """The scores over λ, step size and seed, with the other settings fixed as in `row`."""
        return self.scores.sel({x: getattr(row, x) for x in ("learner", "gamma", *self.extras)})

    @cached_property
    def settings(self) -> pandas.DataFrame:
        """Every setting's score over all seeds. The minimum of these is biased low."""
        summary = self._summary(self._every_score, self._diverged)
        for name in self._control_values():
            summary[name] = self._per_run(name).mean("seed")
        table = summary.to_dataframe(self.axes).reset_index()
        return table[table["seeds"] > 0].reset_index(drop=True)

    @cached_property
    def best(self) -> pandas.DataFrame:
        """Each learner's best setting at each discount.

        `diverged` counts among the scoring seeds, and `grid_diverged` among all the learner's runs.
        """
        table, *runs = self._chosen
        on_seeds = (xarray.DataArray(x, dims=("row", "seed")) for x in runs)
        summary = self._summary(*on_seeds).to_dataframe()
        for name in self._control_values():
            summary[name] = [float(self.runs(row, name).mean()) for row in table.itertuples()]
        parts = [table[table.columns[: len(self.axes)]].assign(metric=self.metric), summary]
        return pandas.concat([*parts, table.iloc[:, len(self.axes) :]], axis=1)

    @cached_property
    def differences(self) -> pandas.DataFrame:
        """First minus second, seed by seed, for each pair of best settings at one discount.

        `p` is from a paired t-test or, where a run diverged, a sign test. `adjusted_p` controls the
        false discovery rate over the whole table by Benjamini and Yekutieli's method, which allows
        for pairs that share runs. `better` names the winner if `adjusted_p` is below 0.05, unless
        that learner diverged more often or leads only by rounding. Folds have no test or winner.
        """
        best, scores, diverged = self._chosen
        groups = best.groupby("gamma", sort=False).indices.values()
        pairs = [pair for rows in groups for pair in combinations(rows, 2)]
        first, second = sides = np.reshape(pairs, (-1, 2)).astype(int).T
        held_out, names = best["held_out"].to_numpy(), best["learner"].to_numpy()
        testable, dtype = held_out[first] & held_out[second], self.results["error"].dtype
        tests = paired_tests(scores[sides], diverged[sides], testable & (not self.folds), dtype)
        if self.folds:
            tests = tests.assign(low=np.nan, high=np.nan, test="none")
        better = np.choose(tests.pop("winner") + 1, ["", names[first], names[second]])
        pair = {
            "gamma": best["gamma"].to_numpy()[first],
            "first": names[first],
            "second": names[second],
        }
        return pandas.concat([pandas.DataFrame(pair), tests.assign(better=better)], axis=1)

    def _control_values(self) -> list[str]:
        ours = CONTROL_VALUES if layout.is_control(self.results) else ()  # users may add such names
        return [name for name in ours if name in self.results]

    def _per_run(self, name: str) -> xarray.DataArray:
        found = self.results[name].compute()
        found = found.max(self.time) if self.time in found.dims else found  # `where` broadcasts
        return _on_every_axis(found, self.axes)

    def _summary(self, scores: xarray.DataArray, diverged: xarray.DataArray) -> xarray.Dataset:
        summary = mean_interval(scores).rename(mean="score")
        ends = {end: summary[end].where(not self.folds) for end in ("low", "high")}
        return summary.assign(ends).assign(
            seeds=scores.count("seed"), diverged=diverged.sum("seed")
        )

    @cached_property
    def _chosen(self) -> tuple[pandas.DataFrame, np.ndarray, np.ndarray]:
        """A row per discount and learner, its scores, and which of those runs diverged.

        A seed that does not score has NaN.
        """
        grid = self.scores.transpose("gamma", "learner", ...)
        scores = grid.values.reshape(*grid.shape[:2], -1, grid.sizes["seed"])
        ran, infinite = ~np.isnan(scores), np.isinf(scores)
        odd = np.arange(scores.shape[-1]) % 2 == 1
        counts = ran.any(-1).sum(-1)
        has_both = (ran[..., odd].any(-1) & ran[..., ~odd].any(-1)).any(-1)
        split = (counts > 1).any(1, keepdims=True) & has_both & (not self.folds)

        choosing = ran & ~(split[..., None, None] & odd)
        with np.errstate(invalid="ignore", divide="ignore"):
            share_infinite = (infinite & choosing).sum(-1) / choosing.sum(-1)
            finite = choosing & ~infinite
            mean = np.where(finite, scores, 0).sum(-1) / finite.sum(-1)
        setting = np.lexsort((mean, share_infinite))[..., 0]  # NaN sorts last
        chosen = np.take_along_axis(scores, setting[..., None, None], 2)[:, :, 0]
        chosen = np.where(split[..., None] & ~odd, np.nan, chosen)

        gamma, learner = at = np.nonzero(counts)
        tuned = np.unravel_index(setting[at], grid.shape[2:-1])
        indices = {"gamma": gamma, "learner": learner} | dict(
            zip(self.axes[2:], tuned, strict=True)
        )
        step_size, others = indices["step_size"], (2, *range(4, len(self.axes)))
        tried = ran.any(-1).reshape(grid.shape[:-1]).any(others)[at]
        sizes = np.where(tried, grid["step_size"].values, np.nan)
        every = self._every_score.values.reshape(*self._every_score.shape[:2], -1)
        diverged = self._diverged.values.reshape(*every.shape[:2], *scores.shape[2:])
        own = grid["step_size"].values[step_size, None]
        columns = {axis: grid[axis].values[index] for axis, index in indices.items()} | {
            "held_out": (split | (counts == 1))[at],
            "at_edge": (sizes < own).any(1) != (sizes > own).any(1),
            "grid_settings": counts[at],
            "grid_runs": (~np.isnan(every)).sum(2)[learner, gamma],
            "grid_diverged": diverged.sum((2, 3))[learner, gamma],
        }
        scoring = ~np.isnan(chosen[at])
        return (
            pandas.DataFrame(columns),
            chosen[at],
            diverged[learner, gamma, setting[at]] & scoring,
        )


def _in_rising_order(results: xarray.Dataset, axes: list[str]) -> xarray.Dataset:
    indexes = results.indexes
    unsorted = [x for x in axes if x in indexes and not indexes[x].is_monotonic_increasing]
    return results.isel({axis: indexes[axis].argsort() for axis in unsorted})


def _scores(errors: xarray.DataArray, time: str, metric: str) -> xarray.DataArray:
    last = errors.isel({time: -1}, missing_dims="ignore")
    if metric == "final" or time not in errors.dims:
        return last.astype(np.float64).load()
    means = np.empty(last.shape)
    for block in results_file.blocks(last.shape, errors.sizes[time] * errors.dtype.itemsize):
        by_name = dict(zip(last.dims, block, strict=True))
        means[block] = results_file.read_block(errors.variable, by_name, last.dims).mean(-1, float)
    return last.copy(deep=False, data=means)


def _on_every_axis(scores: xarray.DataArray, axes: list[str]) -> xarray.DataArray:
    for axis in *axes, "seed":
        if axis not in scores.dims:
            scores = scores.expand_dims(axis if axis in scores.coords else {axis: [np.nan]})
    return scores.transpose(*axes, "seed").reset_coords(drop=True)
