"""Every learner, beside the oracle's loop for it."""

from functools import partial

import numpy as np

import dualtd_jax as dtd
import oracle

TIMINGS = {"step": "step", "every 3": 3, "episode": "episode", "end": "end", "never": None}
KINDS = ["table", "dual table", "linear", *(f"dual, {name}" for name in TIMINGS)]


def pair(kind, arrays, problem, features, **options):
    """The learner, and a function of (steps, gamma=, lam=, alpha=) that should match it."""
    if kind == "table":
        return dtd.tabular_td(problem, **options), partial(oracle.table, states=problem.states)
    if kind == "dual table":
        known = {"reward": oracle.model(arrays)[1], "terminal": arrays["terminal"]}
        return dtd.dual_tabular_td(problem, **options), partial(oracle.dual_table, **known)
    loop = partial(oracle.linear, features=features)
    if kind == "linear":
        return dtd.td(features, **options), loop
    timing = TIMINGS[kind.removeprefix("dual, ")]
    return dtd.dual_td(features, timing, **options), partial(loop, dual=True, project=timing)


def errors(history, arrays, gamma, max_steps):
    """The error after every step of an oracle's loop."""
    gaps = np.array([values for _, values in history]) - oracle.values(arrays, gamma)
    return np.sqrt(gaps**2 @ oracle.distribution(arrays, max_steps))


def episode_ends(steps):
    return np.flatnonzero(steps.terminated | steps.truncated)
