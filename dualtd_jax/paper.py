"""The experiment of Yang, Li and Schuurmans (2009), section 5."""

from typing import Any

import jax
import xarray

import dualtd_jax as dtd

GAMMA, LAM, MAX_STEPS = 0.9, 0.5, 1000

# The paper's name for each curve, and the learner and λ that draw it.
CURVES = {
    "Ov": ("table", 0.0),
    "OM": ("dual table", 0.0),
    "GT(0)v": ("linear", 0.0),
    "GT(λ)v": ("linear", LAM),
    "GT(0)M": ("dual linear", 0.0),
    "GT(λ)M": ("dual linear", LAM),
}


def learners(problem: dtd.Problem) -> dict[str, Any]:
    """The four learners, on five random features or bases, with the λ of their curves."""
    dual_features = dtd.dual_features(dtd.bases.random(problem, k=5, seed=0), problem)
    built = {
        "table": dtd.tabular_td(problem),
        "dual table": dtd.dual_tabular_td(problem),
        "linear": dtd.td(dtd.features.random(problem, k=5, seed=0)),
        "dual linear": dtd.dual_td(dual_features, project="episode"),
    }
    return {
        name: (learner, {"lam": [lam for kind, lam in CURVES.values() if kind == name]})
        for name, learner in built.items()
    }


def run(seeds: int = 30, episodes: int = 1000, progress: bool = False) -> xarray.Dataset:
    """The data of Figure 1, over problem, learner, seed and episode, at default step sizes."""
    problems = {
        "random_mdp": dtd.problems.random_mdp(seed=0),
        "mountain_car": dtd.problems.mountain_car(seed=0),
    }
    kinds, lams = (
        xarray.DataArray(list(column), dims="curve")
        for column in zip(*CURVES.values(), strict=True)
    )
    panels = []
    for number, (name, problem) in enumerate(problems.items(), 1):
        results = dtd.sweep(
            problem,
            learners(problem),
            gamma=GAMMA,
            seeds=seeds,
            episodes=episodes,
            max_steps=MAX_STEPS,
            progress=progress and f"{number}/{len(problems)} {name}",
        )
        curves = results.sel(learner=kinds, lam=lams, gamma=GAMMA).drop_vars("learner")
        panels.append(curves.rename(curve="learner").expand_dims(problem=[name]))
    results = xarray.concat(panels, "problem").assign_coords(learner=list(CURVES))
    return results.assign_attrs(dualtd_jax=dtd.__version__, jax=jax.__version__)


def summary(results: xarray.Dataset) -> str:
    """A table of each curve's final error."""
    final = dtd.mean_interval(results["error"].isel(episode=-1, drop=True))
    table = final.rename(mean="final error", low="95% low", high="95% high")
    table["untrained"] = results["initial_error"].mean("seed")
    table["diverged"] = results["diverged"].sum("seed")
    frame = table.reset_coords(drop=True).to_dataframe(["problem", "learner"])
    return frame.to_string(float_format="{:#.4g}".format, na_rep="-")
