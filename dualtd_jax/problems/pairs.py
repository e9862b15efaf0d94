"""A problem as control sees it: by pairs of a state and an action, numbered s·A + a."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.xla import on_host
from dualtd_jax.problems.alias import AliasTable

if TYPE_CHECKING:
    from dualtd_jax.problems.problem import Problem

MOST_PAIR_OUTCOMES = 10**8


def pair_sums(problem: "Problem", numbers: Any) -> Any:
    """The sum of a number for each outcome, by state and action, (S, A)."""
    state, action, *_ = problem.outcomes
    pair, shape = state * problem.actions + action, (problem.states, problem.actions)
    if checks.is_traced((pair, numbers)):
        return jax.ops.segment_sum(numbers, pair, shape[0] * shape[1]).reshape(shape)
    return np.bincount(pair, numbers, shape[0] * shape[1]).reshape(shape)


def pair_rewards(problem: "Problem") -> Any:
    """The paper's r, (S, A)."""
    return pair_sums(problem, problem.outcomes.probability * problem.outcomes.reward)


def offers(problem: "Problem") -> Any:
    """The mask of the actions that each state offers, (S, A)."""
    return pair_sums(problem, problem.outcomes.probability) > 0


def offered_actions(problem: "Problem") -> Any:
    """`offers`, or None if it is known that there is no other action."""
    offered = offers(problem)
    return None if not checks.is_traced(offered) and offered.all() else offered


def sampled_by_pair(problem: "Problem") -> "Problem":
    """The problem with a sampler that has a row for each pair, for runs that choose actions.

    The sampler has no cells if each pair is known to have one outcome, which then has its number.
    """
    state, action, _, probability, *_ = outcomes = problem.outcomes
    row = state * problem.actions + action, problem.terminal[state]
    pairs, cells = problem.states * problem.actions, 6 * len(state)

    def words(pair: np.ndarray, absorbs: np.ndarray, probability: np.ndarray) -> np.ndarray:
        # In float32, so that a problem gives the same table whether or not `jit` has rounded it.
        chance = np.maximum(probability.astype(np.float32), 1e-37, dtype=float)
        table = AliasTable.build(np.where(absorbs | (probability == 0), -1, pair), chance, pairs)
        return np.concatenate([*table, np.zeros(cells - len(table.cells), np.int32)])

    if checks.is_traced((outcomes, problem.terminal)):
        like = jnp.zeros(pairs + cells, jnp.int32)
        found: Any = on_host(words, like, *row, jax.lax.stop_gradient(probability))
    elif np.array_equal(row[0], np.arange(pairs)):
        return replace(problem, outcome_sampler=AliasTable(np.int32(~row[1]), None), behavior=None)
    else:
        found = words(*map(np.asarray, (*row, probability)))
    return replace(problem, outcome_sampler=AliasTable(found[:pairs], found[pairs:]), behavior=None)


def over_pairs(problem: "Problem") -> "Problem":
    state, action, next_state, probability, reward, _ = map(np.asarray, problem.outcomes)
    states, actions, policy = problem.states, problem.actions, np.asarray(problem.policy)
    if len(state) * actions > MOST_PAIR_OUTCOMES:
        raise ValueError(
            f"the problem's outcomes × actions is {len(state) * actions:,}; "
            f"its pairs are listed only up to {MOST_PAIR_OUTCOMES:,}"
        )
    outcome, next_action = np.nonzero(policy[next_state])
    next_state = next_state[outcome]
    return type(problem).from_outcomes(
        (state * actions + action)[outcome],
        0,
        next_state * actions + next_action,
        probability[outcome] * policy[next_state, next_action],
        reward[outcome],
        initial=(problem.initial[:, None] * policy).ravel(),
        terminal=(problem.terminal[:, None] | ~offers(problem)).reshape(states * actions),
    )
