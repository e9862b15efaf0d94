"""Compare the default step sizes with the best constant ones, after a million steps."""

import itertools
from collections import defaultdict
from functools import partial

import click
import jax
import numpy as np
from tqdm import tqdm

import dualtd_jax as dtd
import tables
from dualtd_jax import problems

STEPS, SEEDS = 10**6, 8
SETTINGS = [(0.9, 0), (0.9, 0.5), (0.9, 1), (0.99, 0), (0.99, 0.9), (0.99, 1)]


def with_rewards(problem, shift=0, scale=1):
    outcomes = problem.outcomes._replace(reward=problem.outcomes.reward * scale + shift)
    given = {name: getattr(problem, name) for name in ("policy", "initial", "terminal", "behavior")}
    return dtd.Problem.from_outcomes(*outcomes, **given)


SUITES = {
    # The defaults' constants were chosen on these,
    "tuning": {
        "random MDP": problems.random_mdp,
        "random MDP + 1": lambda: with_rewards(problems.random_mdp(), shift=1),
        "mountain car": problems.mountain_car,
        "Garnet, 1000 states": problems.garnet,
        "Garnet, 1000 states, + 1": lambda: with_rewards(problems.garnet(7, branching=2), shift=1),
        "random walk, 19 states": partial(problems.random_walk, 19, left=-1),
        "Collision": problems.collision,
    },
    # and not on these.
    "held out": {
        "random MDP, 30 states, × 1000": lambda: with_rewards(
            problems.random_mdp(7, 30), scale=1000
        ),
        "Garnet, 1000 states, + 1": lambda: with_rewards(problems.garnet(11, branching=3), shift=1),
        "Garnet that terminates": partial(problems.garnet, 8, 200, termination=0.02),
        "gridworld": problems.gridworld,
        "four rooms": problems.four_rooms,
        "Boyan's chain": problems.boyan_chain,
        "mountain car that restarts": partial(problems.mountain_car, 7, goal="restart"),
        "off-policy random MDP": lambda: problems.random_mdp(9, 50).with_policy(
            behavior=np.full((50, 5), 0.2)
        ),
    },
}


def learners(problem):
    random = dtd.dual_features(dtd.bases.random(problem), problem)
    powers = dtd.dual_features(dtd.bases.powers(problem), problem)
    return {
        "table": dtd.tabular_td(problem),
        "dual table": dtd.dual_tabular_td(problem),
        "primal, random": dtd.td(dtd.features.random(problem)),
        "primal, with a constant": dtd.td(dtd.features.random(problem, constant=True)),
        "dual, random": dtd.dual_td(random),
        "dual, random, per episode": dtd.dual_td(random, "episode"),
        "dual, powers": dtd.dual_td(powers),
        "dual, powers, unprojected": dtd.dual_td(powers, None),
    }


def cases(suite):
    """The names, the problem, the learner and the setting of each case."""
    for name, build in SUITES[suite].items():
        problem = build()
        for (kind, learner), (gamma, lam) in itertools.product(learners(problem).items(), SETTINGS):
            too_slow = kind == "dual table" and problem.states > (30 if lam else 300)
            if not too_slow and _moves(problem, learner, dtd.Hyper(gamma, lam)):
                yield name, kind, problem, learner, gamma, lam


def _moves(problem, learner, hyper):
    """Whether the learner has a limit, and starts away from it."""
    if (features := learner.feature_table()) is None:
        return True
    with jax.enable_x64(True):
        limit = np.asarray(dtd.exact.fixed_point(problem, learner, hyper, 1000))
    gap = np.asarray(features) @ np.nan_to_num(limit - np.asarray(learner.init().weights), posinf=0)
    return np.abs(gap).max() > 1e-6 * np.abs(features).max()


def left(problem, learner, gamma, lam, step_size=None):
    """The mean final error at each step size: a table's own, and a linear learner's distance from
    its limit as a share of that at the start."""
    linear = learner.feature_table() is not None
    grid = {"gamma": gamma, "lam": lam, "step_size": step_size, "seeds": SEEDS}
    budget = {"total_steps": STEPS, "record_every": STEPS, "error": "limit" if linear else "rms"}
    results = dtd.sweep(problem, learner, **grid, **budget)
    errors = results["error"].mean("seed").values.ravel()
    return errors / float(results["initial_error"].max()) if linear else errors


def tuned(problem, learner, gamma, lam):
    features = learner.feature_table()
    unit = 1 if features is None else 1 / np.mean(np.square(features).sum(1))
    sizes = 2.0 ** (np.arange(-18, 1) if features is None else np.arange(-22, 10))
    return left(problem, learner, gamma, lam, unit * sizes).min()


def _row(kind, found):
    """`found` has a problem's name, a setting, and the default's and the tuned result per case."""
    names, gammas, lams, default, best = map(np.array, zip(*found, strict=True))
    # Without noise, both end at the rounding of their precision.
    allowed = np.maximum(2 * best, 1e-6) if "table" in kind else np.maximum(best, 0.1)
    at = np.argmax(default / allowed)
    worst = f"{names[at]}, γ = {gammas[at]:g}, λ = {lams[at]:g}"
    worst += f": {default[at]:.2g} against {best[at]:.2g}"
    met, diverged = f"{np.sum(default <= allowed)} of {len(found)}", str(np.isinf(default).sum())
    return tables.line(kind, met, diverged, worst)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--suite", default="held out", type=click.Choice(list(SUITES)))
def main(suite):
    found = defaultdict(list)
    for name, kind, *case in tqdm(list(cases(suite))):
        found[kind].append((name, *case[2:], left(*case)[0], tuned(*case)))
    click.echo(tables.heading("Learner", "Target met", "Diverged", "Furthest from its target"))
    for kind, rows in found.items():
        click.echo(_row(kind, rows))


if __name__ == "__main__":
    main()
