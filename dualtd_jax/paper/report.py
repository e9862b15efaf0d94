"""Writing the report of `dualtd paper`: its figures, claims and tables."""

from pathlib import Path

import numpy as np
import pandas
import xarray

from dualtd_jax.paper import claims, experiment, files
from dualtd_jax.paper.experiment import CONTROLS, CURVES, EXPECTED_REWARDS, GAMMA, TITLES
from dualtd_jax.paper.figure import figure1
from dualtd_jax.reporting.page import Page
from dualtd_jax.reporting.text import estimate
from dualtd_jax.results import storage
from dualtd_jax.results.statistics import mean_interval

_CONTROLS = (
    "Controls are compared, seed by seed, with GT(λ)M, and Ov fed Πr with OM. “Constant” replaces "
    "one random feature with 1. “φ = Γ” is primal TD on the dual learner's features. “Sampled” "
    "has five powers of the chain, estimated with the rewards from {episodes} earlier episodes "
    "({steps} steps in all, by problem)."
)


def write(out: Path, results: xarray.Dataset, draws: xarray.Dataset | None) -> Path:
    """Store the results and write the report. Returns its path. `draws` means a full run."""
    full, seeds, episodes = draws is not None, results.sizes["seed"], results.sizes["episode"]
    papers = results.isel(problem=[0, 1]).sel(learner=list(CURVES))
    page = files.new_page(out, full)
    page.data("figure1", storage.as_netcdf(papers.drop_vars("steps_for_bases", errors="ignore")))
    if draws is not None:
        page.data("controls", storage.as_netcdf(results))
        page.data("draws", storage.as_netcdf(draws))

    title = "Dual Temporal Difference Learning, section 5"
    page.add("p", f"{title}: {seeds} seeds of {episodes} episodes.")
    if not full:
        omitted = "Projection timing, the controls, the restarting goal and fresh draws"
        page.add("p", f"{omitted} need --full.")
    page.figure("figure1", figure1(papers), "Every error on the scale of v.", quickly=True)
    if full:
        scale = xarray.where(papers["learner"].str.endswith("M"), 1 - GAMMA, 1)
        unscaled = figure1(papers.assign(error=papers["error"] * scale), "on each form's own scale")
        caption = "The same runs, with dual errors left on their own scale."
        page.figure("figure1-unscaled", unscaled, caption, quickly=True)
    _claims(page, claims.verdicts(results, draws))
    _errors(page, results)
    return page.finish()


def _claims(page: Page, table: pandas.DataFrame) -> None:
    shown = {
        "Problem": table["problem"].map(TITLES),
        "Claim": table["claim"],
        "About": table["about"],
        "Figure": list(map(estimate, table["figure"], table["high"])),
        "Verdict": table["verdict"],
    }
    if "draws" in table:
        shown["Fresh draws"] = [f"{row.draws_held}/{row.draws}" for row in table.itertuples()]
    notes = ["A claim holds or fails if its whole 95% interval over paired seeds does."]
    notes += [f"{name}: {claims.MEANINGS[name]}." for name in table["claim"].unique()]
    page.add("h2", "The claims")
    page.table("claims", table, pandas.DataFrame(shown), notes)


def _final_errors(results: xarray.Dataset) -> pandas.DataFrame:
    """A row per problem and learner, with each control's paired difference from its rival."""
    final = results["error"].isel(episode=-1).reset_coords(drop=True)
    rivals = dict.fromkeys(CONTROLS, "GT(λ)M") | {EXPECTED_REWARDS: "OM"}
    names = final["learner"].values
    others = final.sel(learner=[rivals.get(name, name) for name in names])
    gaps = mean_interval(final - others.assign_coords(learner=names))
    gaps = gaps.where(final["learner"].isin(list(rivals)))
    table = mean_interval(final)[["mean", "high"]].rename(mean="error")
    table["untrained"] = results["initial_error"].mean("seed").reset_coords(drop=True)
    table["minus_dual"], table["minus_dual_high"] = gaps["mean"], gaps["high"]
    table = table.astype(float).reindex(learner=[*names, "Best constant"])
    table["error"][{"learner": -1}] = list(map(experiment.best_constant, final["problem"].values))
    return table.to_dataframe(["problem", "learner"]).reset_index()


def _errors(page: Page, results: xarray.Dataset) -> None:
    table = _final_errors(results)
    shown = {
        "Problem": table["problem"].map(TITLES),
        "Learner": table["learner"],
        "Final error": list(map(estimate, table["error"], table["high"])),
        "Untrained": [estimate(x, np.nan) for x in table["untrained"]],
    }
    notes = ["± is half of the 95% interval."]
    if "steps_for_bases" in results:
        gaps = map(estimate, table["minus_dual"], table["minus_dual_high"])
        shown["Minus the dual's"] = list(gaps)
        steps = ", ".join(f"{count:,}" for count in results["steps_for_bases"].values)
        notes.append(_CONTROLS.format(episodes=experiment.EPISODES_FOR_BASES, steps=steps))
    page.add("h2", "Final errors, on the scale of v")
    page.table("errors", table, pandas.DataFrame(shown), notes)
