"""Policy iteration and value iteration in float64, with tolerances relative to each state."""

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
from dualtd_jax.learners.policies import are_greedy, first_greedy
from dualtd_jax.problems.pairs import offers, pair_rewards
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.reachability import reachable

MOST_UNDISCOUNTED_ITERATIONS = 10**6
_MOST_DOUBLINGS = 12
_ROUNDING = np.finfo(np.float64).eps
# How much better an action must be to replace another, relative to the size of its value.
_LEAST_MARGIN, _USUAL_MARGIN = 32 * _ROUNDING, _ROUNDING**0.75

Carry = tuple[jax.Array, ...]


class Solution(NamedTuple):
    """An optimal policy and its values. At γ=1, they are −inf where no policy surely terminates."""

    policy: jax.Array  # (S, A), for `Problem.with_policy`
    values: jax.Array  # v*, (S,)
    action_values: jax.Array  # q*, (S, A), with −inf for unavailable actions
    occupancy: jax.Array | None  # H, (S·A, S·A), from the dual form only
    iterations: jax.Array


@partial(jax.jit, static_argnames=("dual", "look_ahead"))
def improve_policy(
    problem: Problem, gamma: jax.Array, dual: bool = False, look_ahead: bool = False
) -> Solution:
    """Policy iteration, without argument checks.

    `look_ahead` adds a doubling number of value-iteration steps before each improvement. That saves
    most evaluations in problems where improvements spread slowly along a chain.
    """
    fixed = lax.stop_gradient((problem, gamma))
    first, safe = _first_policy(*fixed)
    # A trap starts with no action, as if it were terminal. Its actions are tried only to find out
    # whether the return is unbounded there.
    allowed = safe | ~safe.any(1, keepdims=True)

    def improve(carry: Carry) -> Carry:
        policy, _, highest, count, _ = carry
        q, margin = _values_and_margins(*fixed, policy, dual)
        current = _mean_under(policy, q)
        # Switch only for a clear gain, since some of the tied actions may never terminate.
        better = allowed & (q - margin > current[:, None])
        # If no state's value reaches a new maximum, rounding is making the policy cycle.
        improving = better.any() & (current > highest).any()
        changed, choices = better.any(1) & improving, jnp.where(better, q, -jnp.inf)
        if look_ahead:  # except at γ=1, where a loop would look as good as terminating
            far = (fixed[1] < 1) & improving
            steps = far * (1 << jnp.minimum(count, _MOST_DOUBLINGS))
            q = lax.fori_loop(0, steps, lambda _, x: backed_up(*fixed, x.max(1)), q)
            changed, choices = changed | far, jnp.where(far, q, choices)
        greedy = jax.nn.one_hot(choices.argmax(1), problem.actions)
        policy = jnp.where(changed[:, None], greedy, policy)
        return policy, q, jnp.fmax(highest, current), count + 1, improving

    lowest = jnp.full(problem.states, -jnp.inf, float)
    start: Carry = first, jnp.zeros_like(first), lowest, jnp.int32(0), jnp.bool_(True)
    policy, q, _, count, _ = lax.while_loop(lambda x: x[-1], improve, start)
    unbounded = _leading_to(fixed[0], jnp.isnan(_mean_under(policy, q)))
    safe &= ~unbounded[:, None]
    taken = jnp.where(safe, policy, 0)  # an infinity or NaN would spoil the derivative
    occupancy = backups.occupancy_of(problem, gamma, taken) if dual else None
    if occupancy is None:
        q = _with_derivative(q, problem, gamma, taken)
    else:
        q = read_out(problem, gamma, occupancy)
    q = _with_special_values(problem, q, safe, unbounded)
    policy = jnp.where(safe.any(1, keepdims=True), policy, _uniform(offers(problem)))
    return Solution(policy, _mean_under(policy, q), q, occupancy, count)


@partial(jax.jit, static_argnames=("dual", "most", "may_be_undiscounted"))
def iterate_values(
    problem: Problem, gamma: jax.Array, dual: bool, most: int | None, may_be_undiscounted: bool
) -> Solution:
    """Value iteration without argument checks, for `most` steps or until it converges."""
    fixed, states = lax.stop_gradient((problem, gamma)), jnp.arange(problem.states)
    safe, unbounded = offers(problem), jnp.zeros(problem.states, bool)
    start = jnp.eye(problem.policy.size) if dual else jnp.zeros(problem.policy.shape)
    ways_out = jnp.zeros_like(safe)
    if may_be_undiscounted:
        first, safe = _first_policy(*fixed)
        # Start below q*, because at γ=1 a zero-reward loop would keep a value that is too high.
        from_below = partial(_action_values, problem, gamma, first)
        start = jnp.where(safe, lax.cond(gamma == 1, from_below, lambda: start), 0)
    if checked := may_be_undiscounted and most is None:
        # Values alone cannot tell slow growth from unbounded growth, or a zero-reward loop from an
        # action that terminates, so ask policy iteration.
        def check() -> tuple[jax.Array, jax.Array]:
            solution = improve_policy(problem, gamma)
            return solution.action_values, solution.policy > 0

        optimal, ways_out = lax.cond(gamma == 1, check, lambda: (start, ways_out))
        unbounded = jnp.isnan(optimal).any(1)
        safe &= ~unbounded[:, None]

    rewards = jnp.abs(pair_rewards(fixed[0]))
    negligible = NEGLIGIBLE * rewards.min(initial=1, where=rewards > 0)
    # A value that tends to 0 never converges in relative terms. If γ < 1, `step_limit` stops it.
    floor = jnp.where(gamma == 1, negligible, 0)
    steps_to_decay = jnp.log(negligible / rewards.max(initial=1)) / jnp.log(fixed[1])
    step_limit = jnp.where(gamma < 1, problem.states + steps_to_decay, MOST_UNDISCOUNTED_ITERATIONS)
    if dual:
        moves, kept = backups.pair_moves(problem), backups.first_step(problem, gamma)

    def advance(carry: Carry) -> Carry:
        estimate, old, count, _ = carry
        if dual:
            next_rows = estimate[
                states * problem.actions + first_greedy(jnp.where(safe, old, -jnp.inf))
            ]
            new = kept + gamma * jnp.matmul(moves, next_rows, precision="highest")
            q = jnp.where(safe, read_out(problem, gamma, new), 0)
            # H may still be changing in directions that do not affect q.
            settled = jnp.abs(new - estimate).max() <= _ROUNDING
        else:
            values = jnp.where(safe.any(1), jnp.where(safe, old, -jnp.inf).max(1), 0)
            new = q = jnp.where(safe, backed_up(problem, gamma, values), 0)
            settled = jnp.bool_(True)
        moving = jnp.abs(q - old) > _ROUNDING * (jnp.abs(q) + rewards) + floor
        return new, q, count + 1, settled & ~moving.any()

    q = jnp.where(safe, read_out(problem, gamma, start), 0) if dual else start
    initial: Carry = start, q, jnp.int32(0), jnp.bool_(False)
    estimate, q, count, settled = lax.while_loop(
        lambda x: ~x[3] & (x[2] < (step_limit if most is None else most)), advance, initial
    )
    if checked:  # episodes may be too long for any number of steps
        q = jnp.where(settled | (gamma < 1), q, optimal)
    q = _with_special_values(problem, q, safe, unbounded)
    policy = _uniform(are_greedy(q) & offers(problem) | ways_out)
    return Solution(policy, q.max(1), q, estimate if dual else None, count)


def _action_values(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    return backed_up(problem, gamma, evaluated(problem, gamma, policy))


@jax.custom_jvp
def _with_derivative(
    q: jax.Array, problem: Problem, gamma: jax.Array, policy: jax.Array
) -> jax.Array:
    """Return the policy's known `q`, with a derivative that solves for it again."""
    return q


_with_derivative.defjvp(lambda given, tangents: jax.jvp(_action_values, given[1:], tangents[1:]))


def _first_policy(problem: Problem, gamma: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A policy to start from, and the mask of the actions whose q* is above −inf."""

    def terminating() -> tuple[jax.Array, jax.Array]:
        safe = on_host(traps.safe_actions, offered.astype(jnp.int32), problem) > 0
        return on_host(traps.terminating_policy, problem.policy, problem, safe), safe

    offered = offers(problem)
    return lax.cond(gamma == 1, terminating, lambda: (_uniform(offered), offered))


def _values_and_margins(
    problem: Problem, gamma: jax.Array, policy: jax.Array, dual: bool
) -> tuple[jax.Array, jax.Array]:
    """The policy's q, and for each entry the smallest gain that clearly exceeds rounding error."""
    reward = jnp.abs(problem.outcomes.reward)
    unsigned = replace(problem, policy=policy, outcomes=problem.outcomes._replace(reward=reward))
    if dual:
        q = read_out(problem, gamma, backups.occupancy_of(problem, gamma, policy))
        sizes = jnp.abs(_mean_under(policy, q))
    else:
        # At γ=1, a spurious gain could close a loop, so the margin counts rewards that cancel in v.
        chain = backups.under_policy(problem, gamma, policy)
        rewards = jnp.column_stack([mean_rewards(chain), (gamma == 1) * mean_rewards(unsigned)])
        values, gross = discounted_sum(chain, gamma, rewards).T
        q = backed_up(problem, gamma, values)
        sizes = jnp.abs(values) + gross * (_LEAST_MARGIN / _USUAL_MARGIN)
    # The horizon multiplies any gain that is ignored, so a long one needs a smaller margin.
    share = jnp.clip(1e-9 * (1 - gamma), _LEAST_MARGIN, _USUAL_MARGIN)
    share = jnp.where(gamma < 1, share, _USUAL_MARGIN)
    return q, share * jnp.maximum(backed_up(unsigned, gamma, sizes), 0)


def _leading_to(problem: Problem, marked: jax.Array) -> jax.Array:
    """The states from which some policy may reach a marked one."""

    def backwards(marked: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
        return reachable(marked, heads, tails)

    search = partial(backups.searched, backwards, problem, marked, problem.outcomes.probability > 0)
    return lax.cond(marked.any(), search, lambda: marked)


def _with_special_values(
    problem: Problem, action_values: jax.Array, safe: jax.Array, unbounded: jax.Array
) -> jax.Array:
    """Put −inf in q for unsafe actions, and NaN for states whose value is unbounded."""
    q = jnp.where(safe, action_values, -jnp.inf)
    return jnp.where(unbounded[:, None] & offers(problem), jnp.nan, q)


def _uniform(chosen: jax.Array) -> jax.Array:
    return chosen / chosen.sum(1, keepdims=True, dtype=float)


def _mean_under(policy: jax.Array, action_values: jax.Array) -> jax.Array:
    return (policy * jnp.where(policy > 0, action_values, 0)).sum(1)
