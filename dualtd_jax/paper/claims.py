"""The claims of the paper's section 5, each as a statistic per run that must lie within bounds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas
import xarray

from dualtd_jax.paper.experiment import GAMMA, TIMINGS
from dualtd_jax.results.statistics import mean_interval

SIMILAR = 0.05  # a relative difference that counts as none
SETTLED = 0.1  # the fraction of a run's total improvement that may still be missing
_TWINS = ("OM", "Ov"), ("GT(0)M", "GT(0)v"), ("GT(λ)M", "GT(λ)v")

MEANINGS = {
    "Lower error": "the dual learner's final error minus its twin's, which must be below 0",
    "Lower error, unscaled": "the same with the dual error left on the scale of (1−γ)v",
    "Steadier": "the same for the mean change from one episode to the next, in the second half",
    "Overlap": f"the mean relative gap between the two curves, which must be below {SIMILAR}",
    "Within 100 episodes": (
        f"the share of a run's whole gain that it lacks after 100, which must be within ±{SETTLED}"
    ),
    "Timing": (
        "the relative change in the final error from projecting after each episode, "
        f"which must be within ±{SIMILAR}"
    ),
}


class Claim(NamedTuple):
    name: str
    about: str
    figures: np.ndarray  # for each seed
    least: float
    most: float


def claims(results: xarray.Dataset) -> Iterator[Claim]:
    """Yield the claims that the runs on one problem can test."""
    names = results["learner"].values.tolist()
    errors = results["error"].transpose("learner", "seed", "episode").values.astype(np.float64)
    curves, untrained = dict(zip(names, errors, strict=True)), results["initial_error"]

    def final(name: str) -> np.ndarray:
        return curves[name][:, -1]

    def choppiness(name: str) -> np.ndarray:
        return np.abs(np.diff(curves[name][:, episodes // 2 - 1 :])).mean(1)

    episodes = results.sizes["episode"]
    for name, scale in ("Lower error", 1), ("Lower error, unscaled", 1 - GAMMA):
        for dual, primal in _TWINS:
            yield Claim(name, f"{dual} − {primal}", scale * final(dual) - final(primal), -np.inf, 0)
    for dual, primal in _TWINS if episodes > 1 else ():
        difference = choppiness(dual) - choppiness(primal)
        yield Claim("Steadier", f"{dual} − {primal}", difference, -np.inf, 0)
    for form in "vM":
        gap = np.abs(curves[f"GT(λ){form}"] / curves[f"GT(0){form}"] - 1).mean(1)
        yield Claim("Overlap", f"GT(0){form}, GT(λ){form}", gap, -np.inf, SIMILAR)
    if episodes > 100 and str(results["problem"].values).startswith("mountain_car"):
        for dual, _ in _TWINS:
            gain = untrained.sel(learner=dual).values - final(dual)
            missing = (curves[dual][:, 99] - final(dual)) / gain
            yield Claim("Within 100 episodes", dual, missing, -SETTLED, SETTLED)
    for timing in TIMINGS:
        if timing in curves:
            yield Claim("Timing", timing, final(timing) / final("GT(λ)M") - 1, -SIMILAR, SIMILAR)


def verdicts(results: xarray.Dataset, draws: xarray.Dataset | None = None) -> pandas.DataFrame:
    """Judge each claim on each problem, in a table with a row for each.

    A claim holds or fails if the whole 95% interval over seeds does, and is otherwise undecided.
    `draws_held` counts the fresh `draws` whose single run satisfies it.
    """
    with np.errstate(all="ignore"):
        found, again = _of_every_problem(results), [] if draws is None else _of_every_problem(draws)
    table = pandas.DataFrame(
        [(x, y.name, y.about) for x, y in found], columns=["problem", "claim", "about"]
    )
    least, most = np.array([(claim.least, claim.most) for _, claim in found]).T
    # A diverged run makes its figure infinite or undefined, and must not be left out.
    figures = xarray.DataArray([claim.figures for _, claim in found], dims=("row", "seed"))
    table = table.join(mean_interval(figures.fillna(np.inf)).rename(mean="figure").to_dataframe())
    low, high = table["low"], table["high"]
    outcomes = [(least < low) & (high < most), (low > most) | (high < least)]
    table["verdict"] = np.select(outcomes, ["holds", "fails"], "undecided")
    if again:
        held = [np.sum((x.figures > x.least) & (x.figures < x.most)) for _, x in again]
        table = table.assign(draws_held=held, draws=len(again[0][1].figures))
    return table


def _of_every_problem(results: xarray.Dataset) -> list[tuple[str, Claim]]:
    problems = results["problem"].values
    return [(name, claim) for name in problems for claim in claims(results.sel(problem=name))]
