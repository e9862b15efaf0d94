"""This library on the peers' workload, through the call that users make."""

import numpy as np

import dualtd_jax as dtd
from peers.workload import Workload


def _sweep(work: Workload, build):
    problem = dtd.Problem.from_arrays(work.transitions, work.rewards, work.policy)
    learner = build(problem)

    def run() -> np.ndarray:
        results = dtd.sweep(
            problem,
            {"timed": learner},
            gamma=work.gammas,
            lam=work.lams,
            step_size=work.step_sizes,
            seeds=work.seeds,
            episodes=work.episodes,
            max_steps=work.steps,
        )
        if results["updates"].sum() != work.updates:
            raise RuntimeError("the sweep did not make the updates that it is credited with")
        return results["error"].sel(learner="timed").transpose("seed", ...).values

    return run


def dual_td(work: Workload):
    bases = dtd.bases.from_matrices(work.bases)
    return _sweep(work, lambda problem: dtd.dual_td(dtd.dual_features(bases, problem), "episode"))


def td(work: Workload):
    return _sweep(work, lambda problem: dtd.td(work.primal_features))


def tabular_td(work: Workload):
    return _sweep(work, dtd.tabular_td)


def dual_tabular_td(work: Workload):
    return _sweep(work, dtd.dual_tabular_td)
