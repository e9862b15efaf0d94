"""The steps that control's exact methods are made of, as JAX functions without checks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core.xla import on_host
from dualtd_jax.exact import dense
from dualtd_jax.exact.solutions import discounted_sum, mean_rewards, outcome_chances
from dualtd_jax.problems.pairs import offers, pair_rewards, pair_sums
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.reachability import endless


def under_policy(problem: Problem, gamma: jax.Array, policy: jax.Array) -> Problem:
    """The problem under another policy. A row of zeros ends the episode."""
    problem = replace(problem, policy=policy)
    ends, taken = problem.terminal | ~policy.any(1), outcome_chances(problem) > 0
    search = partial(searched, endless, problem, ends, taken)
    return replace(problem, endless=lax.cond(gamma == 1, search, lambda: jnp.zeros_like(ends)))


def evaluated(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    """The values of another policy. At γ=1 they are NaN where it may never terminate."""
    problem = under_policy(problem, gamma, policy)
    return discounted_sum(problem, gamma, mean_rewards(problem))


def searched(
    search: Callable[..., np.ndarray], problem: Problem, marked: jax.Array, used: jax.Array
) -> jax.Array:
    """The mask `search(marked, tails, heads)`, on the graph of the outcomes that are `used`."""

    def run(
        marked: np.ndarray, tails: np.ndarray, heads: np.ndarray, used: np.ndarray
    ) -> np.ndarray:
        return search(marked, tails[used], heads[used])

    state, _, next_state, *_ = problem.outcomes
    return on_host(run, marked.astype(jnp.int32), marked, state, next_state, used) > 0


@jax.jit
def backed_up(problem: Problem, gamma: jax.Array, values: jax.Array) -> jax.Array:
    """r + γPv, (S, A), with −inf for an action that a state does not offer."""
    _, _, next_state, probability, reward, terminated = problem.outcomes
    ahead = jnp.where(terminated | (probability == 0), 0, values[next_state])
    return _where_offered(problem, pair_sums(problem, probability * (reward + gamma * ahead)))


def pair_moves(problem: Problem) -> jax.Array:
    """P, (S·A, S)."""
    state, action, next_state, probability, *_ = problem.outcomes
    empty = jnp.zeros((problem.policy.size, problem.states))
    return empty.at[state * problem.actions + action, next_state].add(probability)


def first_step(problem: Problem, gamma: jax.Array) -> jax.Array:
    """(1−γ)I, except that the pair of an action which is not offered keeps all its time."""
    return jnp.diag(jnp.where(offers(problem).ravel(), 1 - gamma, 1))


@jax.jit
def occupancy_of(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    """A policy's H."""
    chain = (pair_moves(problem)[:, :, None] * policy).reshape(policy.size, policy.size)
    return dense.solve(gamma * chain, first_step(problem, gamma))


def read_out(problem: Problem, gamma: jax.Array, occupancy: jax.Array) -> jax.Array:
    """q = Hr/(1−γ)."""
    paid = jnp.matmul(occupancy, pair_rewards(problem).ravel(), precision="highest")
    return _where_offered(problem, paid / (1 - gamma))


def _where_offered(problem: Problem, action_values: jax.Array) -> jax.Array:
    return jnp.where(offers(problem), action_values.reshape(problem.policy.shape), -jnp.inf)
