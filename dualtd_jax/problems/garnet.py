"""Sparse random problems of any size."""

import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.problems.outcomes import Outcomes
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.random_mdp import MOST_OUTCOMES, random_distributions


def garnet(
    seed: int = 0,
    states: int = 1000,
    actions: int = 4,
    branching: int = 5,
    *,
    termination: float = 0.0,
) -> Problem:
    """A Garnet problem (Archibald et al. 1995; Bhatnagar et al. 2009), with a random policy.

    Rewards r(s, a) are from N(0, 1), and episodes start uniformly.

    Args:
      branching: how many distinct next states each state and action has. Their probabilities are
        the gaps between sorted U(0, 1) cut points.
      termination: if positive, the probability that a step ends the episode. This adds a terminal
        state after the others.

    >>> garnet(seed=0, states=1000), garnet(seed=0, states=1000, termination=0.01)
    (Problem(states=1000, actions=4), Problem(states=1001, actions=4))
    """
    rng = np.random.default_rng(checks.seed_number("seed", seed))
    states, actions = checks.whole_number("states", states), checks.whole_number("actions", actions)
    branching = checks.whole_number("branching", branching, most=states)
    ending = checks.finite_number("termination", termination)
    checks.require(0 <= ending <= 1, "termination", ending, "pass a probability from 0 to 1")
    if (size := states * actions * branching) > MOST_OUTCOMES:
        raise ValueError(
            f"states={states}, actions={actions} and branching={branching} make {size:,} outcomes; "
            f"lower them to at most {MOST_OUTCOMES:,}"
        )

    next_state = _subsets(rng, states * actions, branching, states)
    cuts = np.sort(rng.random((states * actions, branching - 1)))
    probability = np.diff(cuts, prepend=0, append=1)
    reward = rng.standard_normal(states * actions)
    policy = random_distributions(rng, states, actions)
    if ending:
        added = (0, actions), (0, 1)  # the terminal state's rows, and the outcome that leads to it
        next_state = np.pad(next_state, added, constant_values=states)
        probability = np.pad((1 - ending) * probability, added)
        probability[:-actions, -1], probability[-actions:, -1] = ending, 1
        reward = np.pad(reward, added[0])
        policy = np.vstack([policy, np.full(actions, 1 / actions)])

    terminal, possible = np.arange(len(policy)) == states, probability > 0
    row, next_state = np.nonzero(possible)[0], next_state[possible]
    state, action = np.divmod(row.astype(np.int32), actions)
    outcomes = Outcomes(
        state, action, next_state, probability[possible], reward[row], terminal[next_state]
    )
    return Problem._assemble(outcomes, terminal, actions, policy)


def _subsets(rng: np.random.Generator, rows: int, size: int, states: int) -> np.ndarray:
    """Draw `rows` uniformly random sets of `size` states, each sorted, (rows, size)."""
    if 4 * size > states:  # repeats would be too common to redraw
        everything = np.broadcast_to(np.arange(states, dtype=np.int32), (rows, states))
        return np.sort(rng.permuted(everything, axis=1)[:, :size])
    chosen = np.sort(rng.integers(states, size=(rows, size), dtype=np.int32))
    while len((repeats := np.nonzero(chosen[:, 1:] == chosen[:, :-1]))[0]):
        chosen[repeats] = rng.integers(states, size=len(repeats[0]))
        changed = np.unique(repeats[0])
        chosen[changed] = np.sort(chosen[changed])
    return chosen
