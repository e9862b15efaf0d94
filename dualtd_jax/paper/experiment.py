"""Running the paper's experiment: its six learning curves and, optionally, control experiments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray

import dualtd_jax as dtd
from dualtd_jax.sweeps.truth import Truth

Curves = Mapping[str, tuple[str, float]]  # each curve's learner and λ, by its name

GAMMA, LAM, MAX_STEPS = 0.9, 0.5, 1000
EPISODES_FOR_BASES = 100

PROBLEMS: dict[str, Callable[[int], dtd.Problem]] = {
    "random_mdp": dtd.problems.random_mdp,
    "mountain_car": dtd.problems.mountain_car,
    "mountain_car_restart": partial(dtd.problems.mountain_car, goal="restart"),
}
TITLES = {
    "random_mdp": "Random MDP",
    "mountain_car": "Mountain car",
    "mountain_car_restart": "Mountain car, restarting",
}
# The paper's name for each curve, and the learner and λ that draw it.
CURVES = {
    "Ov": ("table", 0.0),
    "OM": ("dual table", 0.0),
    "GT(0)v": ("linear", 0.0),
    "GT(λ)v": ("linear", LAM),
    "GT(0)M": ("dual linear", 0.0),
    "GT(λ)M": ("dual linear", LAM),
}
TIMINGS = {name: (name, LAM) for name in ("GT(λ)M, each step", "GT(λ)M, at the end")}
CONTROLS = {
    name: (name, LAM)
    for name in ("GT(λ)v, constant", "GT(λ)v, φ = Γ", "GT(λ)M, sampled", "GT(λ)v, sampled")
}
EXPECTED_REWARDS = "Ov, fed Πr"


def learners(problem: dtd.Problem, curves: Curves = CURVES, seed: int = 0) -> dict[str, Any]:
    """The curves' learners and their λs, for `sweep`. `seed` draws the five features or bases."""
    return {kind: (build(problem, seed), own) for kind, (build, own) in _builders(curves).items()}


def run(
    seeds: int = 30, episodes: int = 1000, progress: bool = False, full: bool = False
) -> xarray.Dataset:
    """Run the experiment of Figure 1, with results by problem, learner, seed and episode.

    Step sizes are the defaults. `full` adds the other projection timings, the controls, and
    mountain car with restarts.
    """
    curves, panels = CURVES | TIMINGS | CONTROLS if full else CURVES, []
    for name in list(PROBLEMS)[: 3 if full else 2]:
        problem, sweep = PROBLEMS[name](0), partial(_sweep, seeds, episodes, progress and name)
        results = sweep(problem, learners(problem, curves), curves)
        if full:
            # The same trajectories, with each reward replaced by its state's expected reward.
            rewards = problem.expected_reward[problem.outcomes.state]
            noiseless = replace(problem, outcomes=problem.outcomes._replace(reward=rewards))
            curve = {EXPECTED_REWARDS: CURVES["Ov"]}
            fed = sweep(noiseless, learners(problem, curve), curve)
            results = xarray.concat([results, fed], "learner")
            results["steps_for_bases"] = len(_log_for_bases(problem))
        panels.append(results.expand_dims(problem=[name]))
    versions = {"dualtd_jax": dtd.__version__, "jax": jax.__version__}
    return xarray.concat(panels, "problem").assign_attrs(versions)


def fresh_draws(draws: int, episodes: int, progress: bool = False) -> xarray.Dataset:
    """Run each curve and timing once on each of `draws` random problems, features and bases."""
    curves, panels = CURVES | TIMINGS, []
    for name, draw in PROBLEMS.items():
        label = progress and f"draws of {name}"
        results = _sweep(draws, episodes, label, draw, _builders(curves), curves)
        panels.append(results.expand_dims(problem=[name]))
    return xarray.concat(panels, "problem")


def best_constant(name: str) -> float:
    """The root MSVE of the best constant prediction on the named problem."""
    truth = Truth(PROBLEMS[name](0), np.array([GAMMA]), MAX_STEPS)
    return float(np.sqrt(np.cov(truth.values[:, 0], aweights=truth.distribution, ddof=0)))


def summary(results: xarray.Dataset) -> str:
    """A table of each curve's final error."""
    final = dtd.mean_interval(results["error"].isel(episode=-1, drop=True))
    table = final.rename(mean="final error", low="95% low", high="95% high")
    table["untrained"] = results["initial_error"].mean("seed")
    table["diverged"] = results["diverged"].sum("seed")
    frame = table.reset_coords(drop=True).to_dataframe(["problem", "learner"])
    return frame.to_string(float_format="{:#.4g}".format, na_rep="-")


def _random_bases(problem: dtd.Problem, seed: int) -> Any:
    return dtd.dual_features(dtd.bases.random(problem, k=5, seed=seed), problem)


def _log_for_bases(problem: dtd.Problem) -> dtd.Log:
    key = jax.random.key(2**32 - 1)  # a seed that no run uses
    return dtd.Log.from_steps(dtd.sample(problem, key, EPISODES_FOR_BASES, MAX_STEPS), problem)


def _sampled_bases(problem: dtd.Problem) -> Any:
    """The dual features Γ, with both the bases and the rewards estimated from a log."""
    log = _log_for_bases(problem)
    return dtd.dual_features(dtd.bases.powers(log), log)


_LEARNERS: dict[str, Callable[[dtd.Problem, int], Any]] = {
    "table": lambda problem, _: dtd.tabular_td(problem),
    "dual table": lambda problem, _: dtd.dual_tabular_td(problem),
    "linear": lambda problem, seed: dtd.td(dtd.features.random(problem, 5, seed)),
    "dual linear": lambda *draw: dtd.dual_td(_random_bases(*draw), "episode"),
    "GT(λ)M, each step": lambda *draw: dtd.dual_td(_random_bases(*draw), "step"),
    "GT(λ)M, at the end": lambda *draw: dtd.dual_td(_random_bases(*draw), "end"),
    "GT(λ)v, constant": lambda problem, seed: dtd.td(dtd.features.random(problem, 5, seed, True)),
    "GT(λ)v, φ = Γ": lambda *draw: dtd.td(_random_bases(*draw)),
    "GT(λ)M, sampled": lambda problem, _: dtd.dual_td(_sampled_bases(problem), "episode"),
    "GT(λ)v, sampled": lambda problem, _: dtd.td(_sampled_bases(problem)),
}


def _builders(curves: Curves) -> dict[str, Any]:
    kinds = dict.fromkeys(kind for kind, _ in curves.values())
    lams = {kind: [lam for own, lam in curves.values() if own == kind] for kind in kinds}
    return {kind: (_LEARNERS[kind], {"lam": lams[kind]}) for kind in kinds}


def _sweep(
    seeds: int,
    episodes: int,
    progress: bool | str,
    problem: dtd.Problem | Callable[[int], dtd.Problem],
    built: Any,
    curves: Curves,
) -> xarray.Dataset:
    """Run a sweep of the `built` learners, and index its results by curve."""
    budget = {"seeds": seeds, "episodes": episodes, "max_steps": MAX_STEPS}
    results = dtd.sweep(problem, built, gamma=GAMMA, **budget, progress=progress)  # type: ignore[arg-type]
    columns = zip(*curves.values(), strict=True)
    kinds, lams = (xarray.DataArray(list(column), dims="curve") for column in columns)
    results = results.sel(learner=kinds, lam=lams, gamma=GAMMA).drop_vars("learner")
    return results.rename(curve="learner").assign_coords(learner=list(curves))
