"""Bellman backups and policy evaluation for exact control, as JAX functions without checks."""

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
    """Run a graph `search(marked, tails, heads)` on the host, along the `used` outcomes."""

    def run(
        marked: np.ndarray, tails: np.ndarray, heads: np.ndarray, used: np.ndarray
    ) -> np.ndarray:
        return search(marked, tails[used], heads[used])

    state, _, next_state, *_ = problem.outcomes
    return on_host(run, marked.astype(jnp.int32), marked, state, next_state, used) > 0


@jax.jit
def backed_up(problem: Problem, gamma: jax.Array, values: jax.Array) -> jax.Array:
    """The Bellman backup r + γPv, (S, A), with −inf for unavailable actions."""
    _, _, next_state, probability, reward, terminated = problem.outcomes
    next_values = jnp.where(terminated | (probability == 0), 0, values[next_state])
    return _where_offered(problem, pair_sums(problem, probability * (reward + gamma * next_values)))


def pair_moves(problem: Problem) -> jax.Array:
    """The transition matrix P from state-action pairs to next states, (S·A, S)."""
    state, action, next_state, probability, *_ = problem.outcomes
    empty = jnp.zeros((problem.policy.size, problem.states))
    return empty.at[state * problem.actions + action, next_state].add(probability)


def first_step(problem: Problem, gamma: jax.Array) -> jax.Array:
    """The term (1−γ)I of H, but with 1 for unavailable actions so that their rows sum to 1."""
    return jnp.diag(jnp.where(offers(problem).ravel(), 1 - gamma, 1))


@jax.jit
def occupancy_of(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    """A policy's state-action occupancy matrix H = (1−γ)(I − γPΠ)⁻¹, (S·A, S·A)."""
    chain = (pair_moves(problem)[:, :, None] * policy).reshape(policy.size, policy.size)
    return dense.solve(gamma * chain, first_step(problem, gamma))


def read_out(problem: Problem, gamma: jax.Array, occupancy: jax.Array) -> jax.Array:
    """The action values q = Hr/(1−γ), (S, A)."""
    mean_reward = jnp.matmul(occupancy, pair_rewards(problem).ravel(), precision="highest")
    return _where_offered(problem, mean_reward / (1 - gamma))


def _where_offered(problem: Problem, action_values: jax.Array) -> jax.Array:
    return jnp.where(offers(problem), action_values.reshape(problem.policy.shape), -jnp.inf)
