"""A problem indexed by state-action pairs, as control needs. Pair (s, a) has the index s·A + a."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.types import Array
from dualtd_jax.core.xla import on_host
from dualtd_jax.problems.alias import AliasTable

if TYPE_CHECKING:
    from dualtd_jax.problems.problem import Problem

MOST_PAIR_OUTCOMES = 10**8


def pair_sums(problem: "Problem", numbers: Array) -> Any:
    """Sum one number per outcome over the outcomes of each state and action, (S, A)."""
    state, action, *_ = problem.outcomes
    pair, shape = state * problem.actions + action, (problem.states, problem.actions)
    if checks.is_traced((pair, numbers)):
        return jax.ops.segment_sum(numbers, pair, shape[0] * shape[1]).reshape(shape)
    return np.bincount(pair, numbers, shape[0] * shape[1]).reshape(shape)


def pair_rewards(problem: "Problem") -> Any:
    """The expected reward r(s, a), (S, A)."""
    return pair_sums(problem, problem.outcomes.probability * problem.outcomes.reward)


def offers(problem: "Problem") -> Any:
    """The mask of the actions available in each state, (S, A)."""
    return pair_sums(problem, problem.outcomes.probability) > 0


def offered_actions(problem: "Problem") -> Any:
    """The mask `offers`, or None if every action is known to be available everywhere."""
    offered = offers(problem)
    return None if not checks.is_traced(offered) and offered.all() else offered


def sampled_by_pair(problem: "Problem") -> "Problem":
    """A copy whose outcome sampler has a row per pair, for learners that choose their actions.

    If each pair is known to have exactly one outcome, the sampler has no cells, and the outcome's
    index is the pair's.
    """
    state, action, _, probability, *_ = outcomes = problem.outcomes
    row = state * problem.actions + action, problem.terminal[state]
    pairs, cells = problem.states * problem.actions, 6 * len(state)

    def packed_table(pair: np.ndarray, absorbs: np.ndarray, probability: np.ndarray) -> np.ndarray:
        # Round to float32, so that the table is the same whether or not `jit` has rounded already.
        rounded = np.maximum(probability.astype(np.float32), 1e-37, dtype=float)
        table = AliasTable.build(np.where(absorbs | (probability == 0), -1, pair), rounded, pairs)
        return np.concatenate([*table, np.zeros(cells - len(table.cells), np.int32)])

    if checks.is_traced((outcomes, problem.terminal)):
        like = jnp.zeros(pairs + cells, jnp.int32)
        packed: Any = on_host(packed_table, like, *row, jax.lax.stop_gradient(probability))
    elif np.array_equal(row[0], np.arange(pairs)):
        return replace(problem, outcome_sampler=AliasTable(np.int32(~row[1]), None), behavior=None)
    else:
        packed = packed_table(*map(np.asarray, (*row, probability)))
    return replace(
        problem, outcome_sampler=AliasTable(packed[:pairs], packed[pairs:]), behavior=None
    )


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
