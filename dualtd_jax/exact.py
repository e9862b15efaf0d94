"""Exact solutions, in JAX's current precision."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax import checks
from dualtd_jax.hyper import check_dual_discount, check_representable, check_unit_interval
from dualtd_jax.problems.problem import Problem, require_problem


def values(problem: Problem, gamma: Any) -> jax.Array:
    """The policy's values v = Πr + γΠPv, (S,).

    At γ=1, a state that sampling cannot reach and that may never terminate has the value NaN.

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0])
    >>> values(loop, gamma=0.5).tolist()
    [4.0, 2.0]
    """
    _check(problem, gamma)
    problem.check_discount(gamma)
    return _values(problem, jnp.asarray(gamma, float))


def occupancy(problem: Problem, gamma: Any) -> jax.Array:
    """The paper's M = (1−γ)I + γΠPM, (S, S): row s is where discounted time is spent from s.

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0])
    >>> print(3 * occupancy(loop, gamma=0.5)[0])
    [2. 1.]
    """
    _check(problem, gamma)
    check_dual_discount(gamma)
    identity = jnp.eye(problem.states)
    gamma = jnp.asarray(gamma, float)
    return jnp.linalg.solve(identity - gamma * chain(problem), (1 - gamma) * identity)


def state_distribution(problem: Problem, max_steps: int = 1000) -> jax.Array:
    """The paper's D, (S,): each non-terminal state's expected share of an episode's steps.

    It follows the policy that is sampled, from `problem.initial`, for at most `max_steps` steps.

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0], initial=[1, 0])
    >>> print(3 * state_distribution(loop, max_steps=3))
    [2. 1.]
    """
    require_problem(problem)
    return _state_distribution(problem, checks.whole_number("max_steps", max_steps))


@partial(jax.jit, static_argnames="sampled")
def chain(problem: Problem, sampled: bool = False) -> jax.Array:
    """The paper's ΠP, (S, S), under the policy to evaluate or the one that is `sampled`."""
    policy = problem.behavior if sampled and problem.behavior is not None else problem.policy
    state, action, next_state, probability, *_ = problem.outcomes
    empty = jnp.zeros((problem.states, problem.states), probability.dtype)
    return empty.at[state, next_state].add(policy[state, action] * probability)


@jax.jit
def discounted_sum(problem: Problem, gamma: jax.Array, reward: jax.Array) -> jax.Array:
    """The expected discounted sums of each column of `reward`, (S, n), up to termination."""
    undefined = problem.endless[:, None] & (gamma == 1)
    solved = ~problem.terminal[:, None] & ~undefined
    system = jnp.eye(problem.states) - gamma * jnp.where(solved, chain(problem), 0)
    return jnp.where(undefined, jnp.nan, jnp.linalg.solve(system, jnp.where(solved, reward, 0)))


@jax.jit
def _values(problem: Problem, gamma: jax.Array) -> jax.Array:
    # Πr from the outcomes, not as stored, so that a gradient reaches the policy and the rewards.
    state, action, _, probability, reward, _ = problem.outcomes
    paid = problem.policy[state, action] * probability * reward
    return discounted_sum(
        problem, gamma, jax.ops.segment_sum(paid, state, problem.states)[:, None]
    )[:, 0]


@partial(jax.jit, static_argnames="steps")
def _state_distribution(problem: Problem, steps: int) -> jax.Array:
    product = partial(jnp.matmul, precision="highest")
    moves, current = chain(problem, sampled=True), problem.initial
    visits = jnp.zeros_like(current)
    # Squaring costs as much as about S steps, and halves the number of steps that are left.
    while steps > max(problem.states, 1024):
        if steps % 2:
            visits, current = visits + current, product(current, moves)
        current, moves, steps = current + product(current, moves), product(moves, moves), steps // 2
        moves /= moves.sum(axis=1, keepdims=True)  # or rounding would be squared too

    visits, _ = lax.fori_loop(
        0, steps, lambda _, sums: (sums[0] + sums[1], product(sums[1], moves)), (visits, current)
    )
    visits = jnp.where(problem.terminal, 0, visits)
    return visits / visits.sum()


def _check(problem: Problem, gamma: Any) -> None:
    require_problem(problem)
    check_unit_interval("gamma", gamma)
    checks.require_shape("gamma", gamma, (), "one number, and use jax.vmap for more")
    check_representable(gamma)
