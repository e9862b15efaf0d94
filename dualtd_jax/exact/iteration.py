"""Policy iteration and value iteration, in float64. Each state is judged on its own scale."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core.xla import on_host
from dualtd_jax.exact import backups, traps
from dualtd_jax.exact.backups import backed_up, evaluated, read_out
from dualtd_jax.exact.linear import NEGLIGIBLE
from dualtd_jax.exact.solutions import discounted_sum, mean_rewards
from dualtd_jax.learners.choices import are_greedy, first_greedy
from dualtd_jax.problems.pairs import offers, pair_rewards
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.reachability import reachable

MOST_UNDISCOUNTED_ITERATIONS = 10**6
_MOST_DOUBLINGS = 12
_ROUNDING = np.finfo(np.float64).eps
# How much better an action must be to replace another, as a share of its own terms.
_LEAST_MARGIN, _USUAL_MARGIN = 32 * _ROUNDING, _ROUNDING**0.75

Carry = tuple[jax.Array, ...]


class Solution(NamedTuple):
    """An optimal policy and its values. At γ=1, they are −inf where no policy is sure to end."""

    policy: jax.Array  # (S, A), for `Problem.with_policy`
    values: jax.Array  # v*, (S,)
    action_values: jax.Array  # q*, (S, A); −inf for an action that a state does not offer
    occupancy: jax.Array | None  # H, (S·A, S·A), in dual form
    iterations: jax.Array


@partial(jax.jit, static_argnames=("dual", "look_ahead"))
def improve_policy(
    problem: Problem, gamma: jax.Array, dual: bool = False, look_ahead: bool = False
) -> Solution:
    """To `look_ahead` ever further saves most evaluations where gains spread along a chain."""
    fixed = lax.stop_gradient((problem, gamma))
    first, safe = _first_policy(*fixed)
    # A trap starts without an action, as if it ended. Its actions are tried only to find out
    # whether one can gain without end there.
    allowed = safe | ~safe.any(1, keepdims=True)

    def improve(carry: Carry) -> Carry:
        policy, _, highest, count, _ = carry
        found, margin = _assessed(*fixed, policy, dual)
        now = _mean_under(policy, found)
        # Only a clear gain changes an action: among equal ones, some may never terminate.
        better = allowed & (found - margin > now[:, None])
        # If no state reaches a new high, rounding is leading the policy in a circle.
        goes_on = better.any() & (now > highest).any()
        changed, choices = better.any(1) & goes_on, jnp.where(better, found, -jnp.inf)
        if look_ahead:  # but not at γ=1, where it makes a loop look as good as the way out
            far = (fixed[1] < 1) & goes_on
            steps = far * (1 << jnp.minimum(count, _MOST_DOUBLINGS))
            found = lax.fori_loop(0, steps, lambda _, q: backed_up(*fixed, q.max(1)), found)
            changed, choices = changed | far, jnp.where(far, found, choices)
        greedy = jax.nn.one_hot(choices.argmax(1), problem.actions)
        policy = jnp.where(changed[:, None], greedy, policy)
        return policy, found, jnp.fmax(highest, now), count + 1, goes_on

    lowest = jnp.full(problem.states, -jnp.inf, float)
    start: Carry = first, jnp.zeros_like(first), lowest, jnp.int32(0), jnp.bool_(True)
    policy, found, _, count, _ = lax.while_loop(lambda x: x[-1], improve, start)
    unbounded = _leading_to(fixed[0], jnp.isnan(_mean_under(policy, found)))
    safe &= ~unbounded[:, None]
    taken = jnp.where(safe, policy, 0)  # an infinity or NaN would spoil the derivative
    occupancy = backups.occupancy_of(problem, gamma, taken) if dual else None
    if occupancy is None:
        found = _with_derivative(found, problem, gamma, taken)
    else:
        found = read_out(problem, gamma, occupancy)
    found = _reported(problem, found, safe, unbounded)
    policy = jnp.where(safe.any(1, keepdims=True), policy, _uniform(offers(problem)))
    return Solution(policy, _mean_under(policy, found), found, occupancy, count)


@partial(jax.jit, static_argnames=("dual", "most", "may_be_undiscounted"))
def iterate_values(
    problem: Problem, gamma: jax.Array, dual: bool, most: int | None, may_be_undiscounted: bool
) -> Solution:
    """Value iteration, for `most` steps or until it settles."""
    fixed, states = lax.stop_gradient((problem, gamma)), jnp.arange(problem.states)
    safe, unbounded = offers(problem), jnp.zeros(problem.states, bool)
    start = jnp.eye(problem.policy.size) if dual else jnp.zeros(problem.policy.shape)
    ways_out = jnp.zeros_like(safe)
    if may_be_undiscounted:
        first, safe = _first_policy(*fixed)
        # From above, a loop could keep its value.
        from_below = partial(_action_values, problem, gamma, first)
        start = jnp.where(safe, lax.cond(gamma == 1, from_below, lambda: start), 0)
    if examined := may_be_undiscounted and most is None:
        # Values alone cannot tell a slow gain from an endless one, nor a free loop from a way out.
        def examine() -> tuple[jax.Array, jax.Array]:
            solution = improve_policy(problem, gamma)
            return solution.action_values, solution.policy > 0

        optimal, ways_out = lax.cond(gamma == 1, examine, lambda: (start, ways_out))
        unbounded = jnp.isnan(optimal).any(1)
        safe &= ~unbounded[:, None]

    rewards = jnp.abs(pair_rewards(fixed[0]))
    negligible = NEGLIGIBLE * rewards.min(initial=1, where=rewards > 0)
    # A value that tends to 0 never settles on its own scale. Below γ=1, `enough` ends that.
    floor = jnp.where(gamma == 1, negligible, 0)
    faded = jnp.log(negligible / rewards.max(initial=1)) / jnp.log(fixed[1])
    enough = jnp.where(gamma < 1, problem.states + faded, MOST_UNDISCOUNTED_ITERATIONS)
    if dual:
        moves, kept = backups.pair_moves(problem), backups.first_step(problem, gamma)

    def advance(carry: Carry) -> Carry:
        estimate, old, count, _ = carry
        if dual:
            ahead = estimate[
                states * problem.actions + first_greedy(jnp.where(safe, old, -jnp.inf))
            ]
            new = kept + gamma * jnp.matmul(moves, ahead, precision="highest")
            found = jnp.where(safe, read_out(problem, gamma, new), 0)
            # H may still move where the rewards do not show it.
            settled = jnp.abs(new - estimate).max() <= _ROUNDING
        else:
            values = jnp.where(safe.any(1), jnp.where(safe, old, -jnp.inf).max(1), 0)
            new = found = jnp.where(safe, backed_up(problem, gamma, values), 0)
            settled = jnp.bool_(True)
        moving = jnp.abs(found - old) > _ROUNDING * (jnp.abs(found) + rewards) + floor
        return new, found, count + 1, settled & ~moving.any()

    found = jnp.where(safe, read_out(problem, gamma, start), 0) if dual else start
    begun: Carry = start, found, jnp.int32(0), jnp.bool_(False)
    estimate, found, count, settled = lax.while_loop(
        lambda x: ~x[3] & (x[2] < (enough if most is None else most)), advance, begun
    )
    if examined:  # episodes may be too long for any number of steps
        found = jnp.where(settled | (gamma < 1), found, optimal)
    found = _reported(problem, found, safe, unbounded)
    policy = _uniform(are_greedy(found) & offers(problem) | ways_out)
    return Solution(policy, found.max(1), found, estimate if dual else None, count)


def _action_values(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    return backed_up(problem, gamma, evaluated(problem, gamma, policy))


@jax.custom_jvp
def _with_derivative(
    found: jax.Array, problem: Problem, gamma: jax.Array, policy: jax.Array
) -> jax.Array:
    """The policy's q, which has been `found` already. Only a derivative solves for it again."""
    return found


_with_derivative.defjvp(lambda given, tangents: jax.jvp(_action_values, given[1:], tangents[1:]))


def _first_policy(problem: Problem, gamma: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A policy to start from, and the mask of the actions whose q* is above −inf."""

    def terminating() -> tuple[jax.Array, jax.Array]:
        safe = on_host(traps.safe_actions, offered.astype(jnp.int32), problem) > 0
        return on_host(traps.terminating_policy, problem.policy, problem, safe), safe

    offered = offers(problem)
    return lax.cond(gamma == 1, terminating, lambda: (_uniform(offered), offered))


def _assessed(
    problem: Problem, gamma: jax.Array, policy: jax.Array, dual: bool
) -> tuple[jax.Array, jax.Array]:
    """The policy's q, and for each entry, the least gain that is clearly more than rounding."""
    reward = jnp.abs(problem.outcomes.reward)
    unsigned = replace(problem, policy=policy, outcomes=problem.outcomes._replace(reward=reward))
    if dual:
        found = read_out(problem, gamma, backups.occupancy_of(problem, gamma, policy))
        sizes = jnp.abs(_mean_under(policy, found))
    else:
        # At γ=1, a false gain could close a loop, so rewards that cancel in v must count too.
        chain = backups.under_policy(problem, gamma, policy)
        paid = jnp.column_stack([mean_rewards(chain), (gamma == 1) * mean_rewards(unsigned)])
        values, gross = discounted_sum(chain, gamma, paid).T
        found = backed_up(problem, gamma, values)
        sizes = jnp.abs(values) + gross * (_LEAST_MARGIN / _USUAL_MARGIN)
    # The horizon multiplies a gain that is passed over, so a long one needs a thinner margin.
    share = jnp.clip(1e-9 * (1 - gamma), _LEAST_MARGIN, _USUAL_MARGIN)
    share = jnp.where(gamma < 1, share, _USUAL_MARGIN)
    return found, share * jnp.maximum(backed_up(unsigned, gamma, sizes), 0)


def _leading_to(problem: Problem, marked: jax.Array) -> jax.Array:
    """The states from which some policy may reach a marked one."""

    def backwards(marked: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
        return reachable(marked, heads, tails)

    search = partial(backups.searched, backwards, problem, marked, problem.outcomes.probability > 0)
    return lax.cond(marked.any(), search, lambda: marked)


def _reported(
    problem: Problem, action_values: jax.Array, safe: jax.Array, unbounded: jax.Array
) -> jax.Array:
    """q, with −inf for an action that is not safe, and NaN in a state whose value is unbounded."""
    found = jnp.where(safe, action_values, -jnp.inf)
    return jnp.where(unbounded[:, None] & offers(problem), jnp.nan, found)


def _uniform(chosen: jax.Array) -> jax.Array:
    return chosen / chosen.sum(1, keepdims=True, dtype=float)


def _mean_under(policy: jax.Array, action_values: jax.Array) -> jax.Array:
    return (policy * jnp.where(policy > 0, action_values, 0)).sum(1)
