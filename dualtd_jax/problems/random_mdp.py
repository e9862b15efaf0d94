"""The random MDP of the paper's experiments."""

import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.problems.problem import Problem

MOST_OUTCOMES = 10**8


def random_mdp(seed: int = 0, states: int = 100, actions: int = 5) -> Problem:
    """The paper's random MDP, whose episodes start uniformly and never terminate.

    Transition and policy probabilities are drawn from U(0, 1) and normalised by row. The rewards
    r(s, a) are drawn from N(0, 1).

    >>> random_mdp(seed=0, states=10, actions=2)
    Problem(states=10, actions=2)
    """
    rng = np.random.default_rng(checks.seed_number("seed", seed))
    states, actions = checks.whole_number("states", states), checks.whole_number("actions", actions)
    if states**2 * actions > MOST_OUTCOMES:
        raise ValueError(
            f"states={states} and actions={actions} make {states**2 * actions:,} outcomes; "
            f"lower them to at most {MOST_OUTCOMES:,}"
        )
    transitions = random_distributions(rng, states, actions, states)
    rewards = rng.standard_normal((states, actions))
    return Problem.from_arrays(transitions, rewards, random_distributions(rng, states, actions))


def random_distributions(rng: np.random.Generator, *shape: int) -> np.ndarray:
    draws = rng.random(shape)
    return draws / draws.sum(-1, keepdims=True)
