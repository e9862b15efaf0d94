"""The errors that only a learner which chooses its actions has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax import checks
from dualtd_jax.hyper import Hyper
from dualtd_jax.problems import Problem

MOST_SUCCESSORS = 10**8  # pairs × the most outcomes that one of them has
_FADED = 1e-12
_LEAST_STEPS, _MOST_STEPS = 1000, 10**6


def widest(problem: Problem) -> int | None:
    """The most outcomes of any pair, or None if the problem is traced."""
    state, action, *_ = problem.outcomes
    if checks.is_traced(state):
        return None
    return int(np.bincount(np.asarray(state) * problem.actions + np.asarray(action)).max())


def for_regret(
    problem: Problem, gamma: Any, optimal: jax.Array, taken: Any, width: int | None, steps: int
) -> Any:
    """The numbers that `regret` reads, given q* and the mask of the pairs that can be taken."""
    state, action, next_state, probability, _, terminated = problem.outcomes
    pair, shape = state * problem.actions + action, (len(optimal), width or problem.states)
    if shape[0] * shape[1] > MOST_SUCCESSORS:
        raise ValueError(
            f"the regret needs a table of {shape[0]:,} × {shape[1]:,} outcomes; "
            f"above {MOST_SUCCESSORS:,}, choose another error"
        )
    at = pair, next_state if width is None else jnp.arange(len(pair)) - jnp.searchsorted(pair, pair)
    successors = jnp.zeros(shape, jnp.uint32).at[at].max(next_state.astype(jnp.uint32))
    chances = jnp.zeros(shape).at[at].add(jnp.where(terminated | ~taken[pair], 0, probability))
    optimal, taken = (x.reshape(problem.policy.shape) for x in (optimal, taken))
    best = jnp.where(taken.any(1), jnp.where(taken, optimal, -jnp.inf).max(1), 0)
    gaps = jnp.where(taken, best[:, None] - optimal, 0).ravel()
    # Undiscounted, going round for ever may have no gaps, so not having terminated costs too.
    stake = jnp.maximum(jnp.abs(best).max(), jnp.abs(problem.outcomes.reward).max())
    forgone = jnp.where((gamma == 1) & taken.any(1), stake, 0)
    horizon = jnp.where(gamma < 1, jnp.log(_FADED) / jnp.log(gamma) + 1, max(steps, _LEAST_STEPS))
    horizon = jnp.minimum(horizon, _MOST_STEPS).astype(jnp.int32)
    return successors, chances, gaps, forgone, jnp.asarray(problem.initial), horizon


def regret(numbers: Any, actor: Any, state: Any, hyper: Hyper, scale: Any) -> jax.Array:
    """v* less the greedy policy's value, as the discounted gaps v*(s) − q*(s, a) that it meets.

    Nothing cancels in that sum, so an optimal policy's is 0.
    """
    successors, chances, gaps, forgone, initial, steps = lax.stop_gradient(numbers)
    policy, gamma = actor.policy(state, hyper), lax.stop_gradient(hyper.gamma)
    pairs = jnp.arange(len(policy), dtype=jnp.int32) * actor.original.actions + policy
    successors, chances, gaps = (x.at[pairs].get(mode="clip") for x in (successors, chances, gaps))

    def back_up(carry: Any) -> Any:
        ahead, count, _ = carry
        new = gaps + gamma * (chances * ahead.at[successors].get(mode="clip")).sum(1)
        return new, count + 1, (new != ahead).any()

    start = forgone, jnp.int32(0), jnp.bool_(True)
    return (initial * lax.while_loop(lambda x: x[2] & (x[1] < steps), back_up, start)[0]).sum()
