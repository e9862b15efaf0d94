"""Exact action values, and optimal policies by policy and value iteration in both forms."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax import checks
from dualtd_jax.exact.precision import in_float64_if_concrete
from dualtd_jax.exact.solutions import MOST_MATRIX_STATES, check_problem_and_gamma, values
from dualtd_jax.hyper import check_dual_discount
from dualtd_jax.learners.choices import are_greedy, first_greedy
from dualtd_jax.problems.pairs import offers, pair_rewards, pair_sums
from dualtd_jax.problems.policies import Choices
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.reachability import endless, reachable
from dualtd_jax.xla import on_host

MOST_UNDISCOUNTED_ITERATIONS = 10**6
_MOST_DOUBLINGS = 12


class Solution(NamedTuple):
    """An optimal policy and its values."""

    policy: jax.Array  # (S, A), for `Problem.with_policy`
    values: jax.Array  # v*, (S,)
    action_values: jax.Array  # q*, (S, A); −inf for an action that a state does not offer
    occupancy: jax.Array | None  # H, (S·A, S·A), in dual form
    iterations: jax.Array


def action_values(problem: Problem, gamma: Any) -> jax.Array:
    """The policy's q = r + γPv, (S, A), with −inf for an action that a state does not offer.

    >>> stay_or_swap = Problem.from_arrays([np.eye(2), np.eye(2)[::-1]], rewards=[2, 0])
    >>> action_values(stay_or_swap, gamma=0.5).tolist()
    [[3.5, 2.5], [0.5, 1.5]]
    """
    found = values(problem, gamma)
    return _backed_up(problem, jnp.asarray(gamma, float), found)


def pair_occupancy(problem: Problem, gamma: Any) -> jax.Array:
    """H = (1−γ)(I − γPΠ)⁻¹, (S·A, S·A), for which (1−γ)q = Hr and MΠ = ΠH.

    Row s·A + a is where discounted time is spent after taking action a in state s.
    """
    _check(problem, gamma, dual=True)
    return _pair_occupancy(problem, jnp.asarray(gamma, float), jnp.asarray(problem.policy))


@in_float64_if_concrete
def start_value(problem: Problem, gamma: Any, policy: Any = None) -> jax.Array:
    """A policy's expected return from the start distribution.

    At γ=1 it is −inf if an episode may never terminate.

    Args:
      policy: (S, A), or an action per state, such as a learner's `policy`. Default: the problem's.
    """
    check_problem_and_gamma(problem, gamma)
    policy = problem.policy if policy is None else policy
    if not checks.is_traced((problem, policy)):
        choices = Choices(offers(problem), problem.terminal, problem.hidden, problem.labels)
        policy = choices.policy("policy", policy)
    return value_of_start(problem, jnp.asarray(gamma, float), problem.padded(jnp.asarray(policy)))


def policy_iteration(problem: Problem, gamma: Any, *, dual: bool = False) -> Solution:
    """Evaluate a policy exactly and make it greedy, from the uniform one until nothing improves.

    With `dual`, each evaluation solves for H, and q is Hr/(1−γ). At γ=1, the result is the best of
    the policies that terminate.

    >>> import dualtd_jax as dtd
    >>> print(policy_iteration(dtd.problems.cliff_walking(), gamma=1).values[36])
    -13.0
    """
    _check(problem, gamma, dual)
    check_optimal_discount(problem, gamma)
    return _bounded(problem, _in_float64(_policy_iteration, problem, gamma, bool(dual)))


def value_iteration(
    problem: Problem, gamma: Any, *, dual: bool = False, iterations: int | None = None
) -> Solution:
    """Repeat q ← r + γP max q from 0 or, with `dual`, H ← (1−γ)I + γPΠH from I, with Π greedy.

    The policy takes all of a state's best actions alike. At γ=1, q starts from the uniform
    policy's. Unlike `policy_iteration`, it has no reverse derivative.

    Args:
      iterations: the most to make. Default: until only rounding is left.
    """
    _check(problem, gamma, dual)
    check_optimal_discount(problem, gamma)
    most = None if iterations is None else checks.whole_number("iterations", iterations, least=0)
    return _bounded(problem, _in_float64(_value_iteration, problem, gamma, bool(dual), most))


def check_optimal_discount(problem: Problem, gamma: Any) -> None:
    """Refuse γ=1 where some actions lead to a state from which no policy is sure to terminate."""
    if not checks.is_traced((problem, gamma)) and np.any(np.asarray(gamma) == 1):
        with_every_action(problem).check_discount(gamma)


def with_every_action(problem: Problem) -> Problem:
    """The problem under the uniform policy, which reaches whatever any policy can."""
    problem = replace(jax.device_get(problem), labels=problem.labels)
    offered = offers(problem)
    return problem.with_policy(*[offered / offered.sum(1, keepdims=True)] * 2)


@jax.jit
def optimum(problem: Problem, gamma: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """q*, a mask of the pairs that some policy can take, and the start's value. Both are flat."""
    state, _, next_state, probability, *_ = problem.outcomes

    def found(starts: np.ndarray, tails: np.ndarray, heads: np.ndarray, used: np.ndarray) -> Any:
        return reachable(starts, tails[used], heads[used])

    starts = problem.initial > 0
    seen = on_host(found, starts.astype(jnp.int32), starts, state, next_state, probability > 0)
    taken = ((seen > 0) & ~problem.terminal)[:, None] & offers(problem)
    solution = _policy_iteration(problem, gamma, False, look_ahead=True)
    best = problem.initial @ jnp.where(starts, solution.values, 0)
    return jnp.where(taken, solution.action_values, 0).ravel(), taken.ravel(), best


@jax.jit
def value_of_start(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    """`start_value`, unchecked. A policy that takes an action which is not offered gives NaN."""
    if policy.ndim == 1:
        policy = jax.nn.one_hot(policy, problem.actions)
    checks.require_shape("policy", policy, problem.policy.shape, "or an action per state")
    found = jnp.where(problem.initial > 0, _evaluated(problem, gamma, policy), 0)
    found = jnp.where((gamma == 1) & jnp.isnan(found).any(), -jnp.inf, problem.initial @ found)
    is_policy = jnp.abs((policy * offers(problem)).sum(1) - 1) <= checks.ROW_SUM_TOLERANCE
    return jnp.where((is_policy | problem.terminal).all(), found, jnp.nan)


@in_float64_if_concrete
def _in_float64(solve: Any, problem: Problem, gamma: Any, *options: Any) -> Solution:
    return solve(problem, jnp.asarray(gamma, float), *options)


def _bounded(problem: Problem, solution: Solution) -> Solution:
    if not checks.is_traced(solution):
        require_bounded(np.asarray(solution.values)[np.asarray(problem.reachable)])
    return solution


def require_bounded(optimal_values: np.ndarray) -> None:
    if not np.isfinite(optimal_values).all():
        raise ValueError(
            "the optimal values do not settle, as a policy can gain without terminating; "
            "use a lower gamma"
        )


def _check(problem: Problem, gamma: Any, dual: bool) -> None:
    check_problem_and_gamma(problem, gamma)
    if dual:
        check_dual_discount(gamma)
        if (pairs := problem.states * problem.actions) > MOST_MATRIX_STATES:
            raise ValueError(
                f"problem has {pairs:,} pairs of a state and an action, and H has the square of "
                f"that; above {MOST_MATRIX_STATES:,}, use the primal form"
            )


def _evaluated(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    """The values of another policy. At γ=1 they are NaN where it may never terminate."""
    state, action, next_state, probability, *_ = problem.outcomes
    taken = policy[state, action] * probability > 0

    def found(terminal: np.ndarray, tails: np.ndarray, heads: np.ndarray, used: np.ndarray) -> Any:
        return endless(terminal, tails[used], heads[used])

    none = jnp.zeros(problem.states, jnp.int32)
    search = partial(on_host, found, none, problem.terminal, state, next_state, taken)
    stuck = lax.cond(gamma == 1, search, lambda: none) > 0
    return values(replace(problem, policy=policy, endless=stuck), gamma)


@jax.jit
def _backed_up(problem: Problem, gamma: jax.Array, values: jax.Array) -> jax.Array:
    _, _, next_state, probability, reward, terminated = problem.outcomes
    ahead = jnp.where(terminated | (probability == 0), 0, values[next_state])
    return _where_offered(problem, pair_sums(problem, probability * (reward + gamma * ahead)))


def _where_offered(problem: Problem, action_values: jax.Array) -> jax.Array:
    return jnp.where(offers(problem), action_values.reshape(problem.policy.shape), -jnp.inf)


def _moves(problem: Problem) -> jax.Array:
    """P, (S·A, S)."""
    state, action, next_state, probability, *_ = problem.outcomes
    empty = jnp.zeros((problem.policy.size, problem.states))
    return empty.at[state * problem.actions + action, next_state].add(probability)


def _kept(problem: Problem, gamma: jax.Array) -> jax.Array:
    """(1−γ)I, except that the pair of an action which is not offered keeps all its time."""
    return jnp.diag(jnp.where(offers(problem).ravel(), 1 - gamma, 1))


@jax.jit
def _pair_occupancy(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    chain = (_moves(problem)[:, :, None] * policy).reshape(policy.size, policy.size)
    return jnp.linalg.solve(jnp.eye(policy.size) - gamma * chain, _kept(problem, gamma))


def _read_out(problem: Problem, gamma: jax.Array, occupancy: jax.Array) -> jax.Array:
    paid = jnp.matmul(occupancy, pair_rewards(problem).ravel(), precision="highest")
    return _where_offered(problem, paid / (1 - gamma))


def _uniform(problem: Problem) -> jax.Array:
    offered = offers(problem).astype(float)
    return offered / offered.sum(1, keepdims=True)


def _first_action_values(problem: Problem, gamma: jax.Array) -> jax.Array:
    """0, or at γ=1 those of a policy that terminates: from above, a loop could keep its value."""
    zeros = jnp.zeros(problem.policy.shape)

    def of_uniform() -> jax.Array:
        found = _backed_up(problem, gamma, _evaluated(problem, gamma, _uniform(problem)))
        return jnp.where(offers(problem), found, 0)

    return lax.cond(gamma == 1, of_uniform, lambda: zeros)


def _mean_under(policy: jax.Array, action_values: jax.Array) -> jax.Array:
    return (policy * jnp.where(policy > 0, action_values, 0)).sum(1)


@partial(jax.jit, static_argnames=("dual", "look_ahead"))
def _policy_iteration(
    problem: Problem, gamma: jax.Array, dual: bool, look_ahead: bool = False
) -> Solution:
    """To `look_ahead` ever further saves most evaluations where gains spread along a chain."""

    def solved(problem: Problem, gamma: jax.Array, policy: jax.Array, count: Any) -> Solution:
        occupancy = _pair_occupancy(problem, gamma, policy) if dual else None
        if occupancy is None:
            found = _backed_up(problem, gamma, _evaluated(problem, gamma, policy))
        else:
            found = _read_out(problem, gamma, occupancy)
        return Solution(policy, _mean_under(policy, found), found, occupancy, count)

    fixed = lax.stop_gradient((problem, gamma))

    def improve(carry: Any) -> Any:
        policy, earlier, count, _ = carry
        _, now, found, *_ = solved(*fixed, policy, count)
        # Only a clear gain changes an action: among equal ones, some may never terminate.
        margin = jnp.finfo(now.dtype).eps ** 0.75 * jnp.nanmax(jnp.abs(now))
        better = (found.max(1) > now + margin) & (jnp.nansum(now - earlier) > 0)
        changed = better
        if look_ahead:  # but not at γ=1, where it makes a loop look as good as the way out
            far = (fixed[1] < 1) & better.any()
            backups = far * (1 << jnp.minimum(count, _MOST_DOUBLINGS))
            found = lax.fori_loop(0, backups, lambda _, q: _backed_up(*fixed, q.max(1)), found)
            changed |= far
        greedy = jax.nn.one_hot(found.argmax(1), problem.actions)
        return jnp.where(changed[:, None], greedy, policy), now, count + 1, better.any()

    start = _uniform(problem), jnp.full(problem.states, -jnp.inf, float)
    policy, _, count, _ = lax.while_loop(lambda x: x[3], improve, (*start, jnp.int32(0), True))
    return solved(problem, gamma, policy, count)


@partial(jax.jit, static_argnums=(2, 3))
def _value_iteration(problem: Problem, gamma: jax.Array, dual: bool, most: int | None) -> Solution:
    rounding, states = jnp.finfo(gamma.dtype).eps, jnp.arange(problem.states)

    def read(estimate: jax.Array) -> jax.Array:
        return _read_out(problem, gamma, estimate) if dual else _where_offered(problem, estimate)

    def advance(carry: Any) -> Any:
        estimate, count, _ = carry
        if dual:
            ahead = estimate[states * problem.actions + first_greedy(read(estimate))]
            new = kept + gamma * jnp.matmul(moves, ahead, precision="highest")
        else:
            new = jnp.where(offers(problem), _backed_up(problem, gamma, read(estimate).max(1)), 0)
        change = jnp.nanmax(jnp.abs(new - estimate))
        return new, count + 1, change <= rounding * jnp.nanmax(jnp.abs(new))

    if dual:
        moves, kept = _moves(problem), _kept(problem, gamma)
    enough = jnp.where(
        gamma < 1, 1 + jnp.log(rounding) / jnp.log(gamma), MOST_UNDISCOUNTED_ITERATIONS
    )
    start = jnp.eye(problem.policy.size) if dual else _first_action_values(problem, gamma)
    estimate, count, settled = lax.while_loop(
        lambda x: ~x[2] & (x[1] < (enough if most is None else most)),
        advance,
        (start, jnp.int32(0), False),
    )
    found = jnp.where(settled | (gamma < 1) | (most is not None), read(estimate), jnp.nan)
    best = are_greedy(found).astype(float)
    return Solution(
        best / best.sum(1, keepdims=True), found.max(1), found, estimate if dual else None, count
    )
