"""The claims of section 5, each as a number per run that must stay within bounds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas
import xarray

from dualtd_jax.paper.experiment import GAMMA, TIMINGS
from dualtd_jax.results.statistics import mean_interval

SIMILAR = 0.05  # a relative difference that counts as none
SETTLED = 0.1  # the share of a run's whole gain that may still be missing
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
    figures: xarray.DataArray  # over seeds
    least: float
    most: float


def claims(results: xarray.Dataset) -> Iterator[Claim]:
    """Those that one problem's runs can speak to."""

    def curve(name: str) -> xarray.DataArray:
        return results["error"].sel(learner=name, drop=True).astype(np.float64)

    def final(name: str) -> xarray.DataArray:
        return curve(name).isel(episode=-1, drop=True)

    def choppiness(name: str) -> xarray.DataArray:
        return abs(curve(name).diff("episode"))[:, episodes // 2 - 1 :].mean(
            "episode", skipna=False
        )

    episodes = results.sizes["episode"]
    for name, scale in ("Lower error", 1), ("Lower error, unscaled", 1 - GAMMA):
        for dual, primal in _TWINS:
            yield Claim(name, f"{dual} − {primal}", scale * final(dual) - final(primal), -np.inf, 0)
    for dual, primal in _TWINS if episodes > 1 else ():
        yield Claim(
            "Steadier", f"{dual} − {primal}", choppiness(dual) - choppiness(primal), -np.inf, 0
        )
    for form in "vM":
        gap = abs(curve(f"GT(λ){form}") / curve(f"GT(0){form}") - 1).mean("episode", skipna=False)
        yield Claim("Overlap", f"GT(0){form}, GT(λ){form}", gap, -np.inf, SIMILAR)
    if episodes > 100 and str(results["problem"].values).startswith("mountain_car"):
        for dual, _ in _TWINS:
            gain = results["initial_error"].sel(learner=dual, drop=True) - final(dual)
            missing = (curve(dual).sel(episode=100, drop=True) - final(dual)) / gain
            yield Claim("Within 100 episodes", dual, missing, -SETTLED, SETTLED)
    for timing in TIMINGS:
        if timing in results["learner"]:
            yield Claim("Timing", timing, final(timing) / final("GT(λ)M") - 1, -SIMILAR, SIMILAR)


def verdicts(results: xarray.Dataset, draws: xarray.Dataset | None = None) -> pandas.DataFrame:
    """A row per problem and claim. It holds or fails if its whole 95% interval over seeds does.

    `draws_held` counts the fresh `draws` whose one run meets it.
    """
    rows = []
    for problem in results["problem"].values:
        again = [] if draws is None else list(claims(draws.sel(problem=problem)))
        for number, (name, about, figures, least, most) in enumerate(
            claims(results.sel(problem=problem))
        ):
            # A diverged run makes its figure infinite or undefined, and must not be left out.
            interval = mean_interval(figures.fillna(np.inf))
            mean, low, high = (float(interval[end]) for end in ("mean", "low", "high"))
            holds, fails = least < low and high < most, low > most or high < least
            row = {
                "problem": problem,
                "claim": name,
                "about": about,
                "figure": mean,
                "low": low,
                "high": high,
            }
            row["verdict"] = "holds" if holds else "fails" if fails else "undecided"
            if again:
                held = (again[number].figures > least) & (again[number].figures < most)
                row |= {"draws_held": int(held.sum()), "draws": held.size}
            rows.append(row)
    return pandas.DataFrame(rows)
