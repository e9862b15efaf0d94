"""Exact action values, and optimal policies by policy and value iteration in both forms."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import check_dual_discount
from dualtd_jax.core.types import Scalar
from dualtd_jax.exact import backups, traps
from dualtd_jax.exact.iteration import Solution, improve_policy, iterate_values
from dualtd_jax.exact.precision import in_float64, rescaled
from dualtd_jax.exact.solutions import MOST_MATRIX_STATES, check_problem_and_gamma, values
from dualtd_jax.problems.labels import label_of
from dualtd_jax.problems.pairs import offers
from dualtd_jax.problems.policies import Choices
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.reachability import reachable


@in_float64
def action_values(problem: Problem, gamma: Scalar) -> jax.Array:
    """The target policy's action values q = r + γPv, (S, A), with −inf for unavailable actions.

    >>> stay_or_swap = Problem.from_arrays([np.eye(2), np.eye(2)[::-1]], rewards=[2, 0])
    >>> action_values(stay_or_swap, gamma=0.5).tolist()
    [[3.5, 2.5], [0.5, 1.5]]
    """
    state_values = values(problem, gamma)
    return backups.backed_up(problem, jnp.asarray(gamma, float), state_values)


@in_float64
def pair_occupancy(problem: Problem, gamma: Scalar) -> jax.Array:
    """The state-action occupancy matrix H = (1−γ)(I − γPΠ)⁻¹, (S·A, S·A).

    Row s·A + a is the discounted distribution of the pairs visited after taking action a in state
    s. It satisfies (1−γ)q = Hr and MΠ = ΠH.
    """
    _check(problem, gamma, dual=True)
    return backups.occupancy_of(problem, jnp.asarray(gamma, float), jnp.asarray(problem.policy))


@in_float64
def start_value(problem: Problem, gamma: Scalar, policy: ArrayLike | None = None) -> jax.Array:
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


@in_float64
def policy_iteration(problem: Problem, gamma: Scalar, *, dual: bool = False) -> Solution:
    """Find an optimal policy by policy iteration, starting from the uniform policy.

    With `dual`, each evaluation solves for H, and q = Hr/(1−γ). At γ=1, the result is the best of
    the policies that terminate, and a state from which none surely does has the value −inf.

    >>> import dualtd_jax as dtd
    >>> print(policy_iteration(dtd.problems.cliff_walking(), gamma=1).values[36])
    -13.0
    """
    _check(problem, gamma, dual)
    check_optimal_discount(problem, gamma)
    return _bounded(problem, improve_policy(problem, jnp.asarray(gamma, float), bool(dual)))


@in_float64
def value_iteration(
    problem: Problem, gamma: Scalar, *, dual: bool = False, iterations: int | None = None
) -> Solution:
    """Find an optimal policy by value iteration.

    The primal form repeats q ← r + γP max q, from q = 0. The `dual` form repeats H ← (1−γ)I + γPΠH
    with Π greedy, from H = I. At γ=1, q starts at the values of a policy that terminates. The
    policy returned is uniform over each state's best actions. Unlike `policy_iteration`, this has
    no reverse-mode derivative.

    Args:
      iterations: the maximum number of backups. Default: until convergence to rounding error.
    """
    _check(problem, gamma, dual)
    check_optimal_discount(problem, gamma)
    most = None if iterations is None else checks.whole_number("iterations", iterations, least=0)
    undiscounted = not dual and (checks.is_traced(gamma) or bool(gamma == 1))
    solution = iterate_values(problem, jnp.asarray(gamma, float), bool(dual), most, undiscounted)
    return _bounded(problem, solution)


def check_optimal_discount(problem: Problem, gamma: Scalar) -> None:
    """Raise a ValueError at γ=1 if no policy surely terminates from any start state."""
    if checks.is_traced((problem, gamma)) or np.all(np.asarray(gamma) < 1):
        return
    starts = np.flatnonzero(np.asarray(problem.initial))
    if not traps.safe_actions(jax.device_get(problem))[starts].any():
        raise ValueError(
            "gamma is 1, but under every policy an episode may never terminate from state "
            f"{label_of(problem.labels.states, starts[0])}; "
            "use gamma below 1, or mark terminal states that some policy is sure to reach"
        )


def with_every_action(problem: Problem) -> Problem:
    """The problem under the uniform policy, which reaches whatever any policy can."""
    problem = replace(jax.device_get(problem), labels=problem.labels)
    offered = offers(problem)
    return problem.with_policy(*[offered / offered.sum(1, keepdims=True)] * 2)


@in_float64
@jax.jit
def optimum(problem: Problem, gamma: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The reference for control: q*, the mask of reachable pairs, and the optimal start value.

    The first two have shape (S·A,), and q* is 0 outside the mask.
    """
    starts = problem.initial > 0
    seen = backups.searched(reachable, problem, starts, problem.outcomes.probability > 0)
    taken = (seen & ~problem.terminal)[:, None] & offers(problem)
    solution = improve_policy(problem, gamma, look_ahead=True)
    best = problem.initial @ jnp.where(starts, solution.values, 0)
    return jnp.where(taken, solution.action_values, 0).ravel(), taken.ravel(), best


@in_float64
@jax.jit
def value_of_start(problem: Problem, gamma: jax.Array, policy: jax.Array) -> jax.Array:
    """`start_value` without checks. It is NaN if the policy takes an unavailable action."""
    if policy.ndim == 1:
        policy = jax.nn.one_hot(policy, problem.actions)
    checks.require_shape("policy", policy, problem.policy.shape, "or an action per state")
    policy = rescaled(policy, policy.sum(1, keepdims=True))
    value = jnp.where(problem.initial > 0, backups.evaluated(problem, gamma, policy), 0)
    value = jnp.where((gamma == 1) & jnp.isnan(value).any(), -jnp.inf, problem.initial @ value)
    is_policy = jnp.abs((policy * offers(problem)).sum(1) - 1) <= checks.ROW_SUM_TOLERANCE
    return jnp.where((is_policy | problem.terminal).all(), value, jnp.nan)


def _bounded(problem: Problem, solution: Solution) -> Solution:
    if not checks.is_traced(solution):
        require_bounded(np.asarray(solution.values)[np.asarray(problem.reachable)])
    return solution


def require_bounded(optimal_values: np.ndarray) -> None:
    if not (np.asarray(optimal_values) < np.inf).all():
        raise ValueError(
            "the optimal values do not settle, as a policy can gain without terminating, or its "
            "episodes are too long to follow; use a lower gamma"
        )


def _check(problem: Problem, gamma: Scalar, dual: bool) -> None:
    check_problem_and_gamma(problem, gamma)
    if dual:
        check_dual_discount(gamma)
        if (pairs := problem.states * problem.actions) > MOST_MATRIX_STATES:
            raise ValueError(
                f"problem has {pairs:,} pairs of a state and an action, and H has the square of "
                f"that; above {MOST_MATRIX_STATES:,}, use the primal form"
            )
