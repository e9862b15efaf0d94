"""The runs: the paper's six curves and, in full, their controls."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray

import dualtd_jax as dtd
from dualtd_jax.sweeps.truth import Truth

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


def learners(problem: dtd.Problem, curves: Any = CURVES, seed: int = 0) -> dict[str, Any]:
    """The curves' learners, each with its λ. They have five features or bases, drawn by `seed`."""
    return {kind: (build(problem, seed), own) for kind, (build, own) in _builders(curves).items()}


def run(
    seeds: int = 30, episodes: int = 1000, progress: bool = False, full: bool = False
) -> xarray.Dataset:
    """The data of Figure 1, over problem, learner, seed and episode, at default step sizes.

    In `full`, there are also the other timings, the controls and the goal that restarts.
    """
    curves, panels = CURVES | TIMINGS | CONTROLS if full else CURVES, []
    for name in list(PROBLEMS)[: 3 if full else 2]:
        problem, sweep = PROBLEMS[name](0), partial(_sweep, seeds, episodes, progress and name)
        results = sweep(problem, learners(problem, curves), curves)
        if full:
            # The same trajectories, each of whose steps pays its state's expected reward.
            outcomes = problem.outcomes._replace(
                reward=problem.expected_reward[problem.outcomes.state]
            )
            fed = sweep(
                replace(problem, outcomes=outcomes),
                learners(problem, {"": CURVES["Ov"]}),
                {EXPECTED_REWARDS: CURVES["Ov"]},
            )
            results = xarray.concat([results, fed], "learner")
            results["steps_for_bases"] = len(_log_for_bases(problem))
        panels.append(results.expand_dims(problem=[name]))
    return xarray.concat(panels, "problem").assign_attrs(
        dualtd_jax=dtd.__version__, jax=jax.__version__
    )


def fresh_draws(draws: int, episodes: int, progress: bool = False) -> xarray.Dataset:
    """One run of each curve and timing for each of many problems, features and bases."""
    curves = CURVES | TIMINGS
    panels = [
        _sweep(
            draws, episodes, progress and f"draws of {name}", draw, _builders(curves), curves
        ).expand_dims(problem=[name])
        for name, draw in PROBLEMS.items()
    ]
    return xarray.concat(panels, "problem")


def best_constant(name: str) -> float:
    """The error of the best single number as every state's value."""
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
    key = jax.random.key(2**32 - 1)  # which no run has
    return dtd.Log.from_steps(dtd.sample(problem, key, EPISODES_FOR_BASES, MAX_STEPS), problem)


def _sampled_bases(problem: dtd.Problem) -> Any:
    """Γ from a log alone, rewards included."""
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


def _builders(curves: Any) -> dict[str, Any]:
    kinds = dict.fromkeys(kind for kind, _ in curves.values())
    lams = {kind: [lam for own, lam in curves.values() if own == kind] for kind in kinds}
    return {kind: (_LEARNERS[kind], {"lam": lams[kind]}) for kind in kinds}


def _sweep(seeds: int, episodes: int, progress: Any, problem: Any, built: Any, curves: Any) -> Any:
    """A sweep whose learners are the curves."""
    budget = {"seeds": seeds, "episodes": episodes, "max_steps": MAX_STEPS}
    results = dtd.sweep(problem, built, gamma=GAMMA, **budget, progress=progress)  # type: ignore[arg-type]
    columns = zip(*curves.values(), strict=True)
    kinds, lams = (xarray.DataArray(list(column), dims="curve") for column in columns)
    results = results.sel(learner=kinds, lam=lams, gamma=GAMMA).drop_vars("learner")
    return results.rename(curve="learner").assign_coords(learner=list(curves))
