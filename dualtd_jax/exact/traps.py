"""Finding the actions that keep termination certain, which control needs at γ=1.

A trap is a state from which no policy terminates with probability 1. An action is safe if it cannot
lead to a trap. All of this runs on the host.
"""

from dataclasses import replace

import numpy as np
import scipy  # its subpackages load on first use

from dualtd_jax.exact import sums
from dualtd_jax.problems.pairs import offers, pair_sums
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.reachability import reachable

_LONG_EPISODE = 1e6


def safe_actions(problem: Problem) -> np.ndarray:
    """The mask of safe actions, (S, A). A trap's row is all False."""
    state, action, next_state, probability, *_ = problem.outcomes
    moving = (probability > 0) & (next_state != state)
    leaves = pair_sums(problem, moving) > 0
    safe, trapped = offers(problem), np.zeros(problem.states, bool)
    while True:
        used = moving & safe[state, action]
        found = np.flatnonzero(
            ~trapped & ~reachable(problem.terminal, next_state[used], state[used])
        )
        if not len(found):
            return safe & ~trapped[:, None]
        links = next_state[used], (state * problem.actions + action)[used]
        entering = scipy.sparse.csr_array((used[used], links), (problem.states, safe.size))
        # Propagate backwards from the new traps. Searching the whole graph again for each layer of
        # a long chain of traps would take quadratic time.
        while len(found):
            trapped[found] = True
            pairs = entering[found].indices
            safe.flat[pairs] = False
            before = np.unique(pairs // problem.actions)
            found = before[~trapped[before] & ~(safe[before] & leaves[before]).any(1)]


def terminating_policy(problem: Problem, safe: np.ndarray) -> np.ndarray:
    """A proper policy, (S, A): one that terminates with probability 1. Traps get rows of zeros.

    It is uniform over the safe actions, unless that makes episodes too long to evaluate accurately.
    """
    uniform = safe / np.maximum(safe.sum(1, keepdims=True), 1)
    walk = replace(problem, policy=uniform, endless=~safe.any(1))
    lengths = sums.discounted_sums(walk, np.ones(1), np.ones((1, problem.states)))
    if np.all(lengths <= _LONG_EPISODE):
        return uniform
    return uniform.astype(bool) & (np.arange(problem.actions) == ways_out(problem, safe)[:, None])


def ways_out(problem: Problem, allowed: np.ndarray) -> np.ndarray:
    """Each state's allowed action on a short, likely path to termination, or else its first one."""
    state, action, next_state, probability, *_ = problem.outcomes
    used, states = allowed[state, action] & (probability > 0), problem.states
    pairs = np.flatnonzero(allowed)
    # The graph runs backwards: from a next state to a pair, and from the pair to its state.
    tails = np.r_[next_state[used], states + pairs]
    heads = np.r_[states + (state * problem.actions + action)[used], pairs // problem.actions]
    tries = np.r_[1 / np.maximum(probability[used], 1e-100), np.ones(len(pairs))]
    graph = scipy.sparse.csr_matrix((tries, (tails, heads)), (states + allowed.size,) * 2)
    _, through, _ = scipy.sparse.csgraph.dijkstra(
        graph, indices=np.flatnonzero(problem.terminal), min_only=True, return_predecessors=True
    )
    through = through[:states] - states
    return np.where(through >= 0, through % problem.actions, allowed.argmax(1))
