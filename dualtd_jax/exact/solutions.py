"""Exact values, occupancies and state distributions, as differentiable JAX functions.

Small or dense problems are solved in JAX. Large sparse ones are solved on the host, with SciPy.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import check_dual_discount, check_representable, check_unit_interval
from dualtd_jax.core.types import Scalar
from dualtd_jax.core.xla import on_host
from dualtd_jax.exact import dense, sums, visits
from dualtd_jax.exact.moves import chances, is_dense
from dualtd_jax.exact.precision import in_float64
from dualtd_jax.problems.problem import Problem, require_problem

MOST_MATRIX_STATES = 30_000  # a matrix then takes 7.2 GB in float64
MOST_KEPT_FOR_GRADIENT = 2**31

Pair = tuple[jax.Array, jax.Array]


@in_float64
def values(problem: Problem, gamma: Scalar) -> jax.Array:
    """The target policy's state values v = Πr + γΠPv, (S,).

    At γ=1, a state that sampling cannot reach and that may never terminate has the value NaN.

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0])
    >>> values(loop, gamma=0.5).tolist()
    [4.0, 2.0]
    """
    check_problem_and_gamma(problem, gamma)
    problem.check_discount(gamma)
    if is_dense(problem) or checks.is_traced((problem, gamma)):
        return _require_solved(problem, gamma, _values(problem, jnp.asarray(gamma, float)))
    problem = jax.device_get(problem)
    reward = np.bincount(problem.outcomes.state, chances(problem) * problem.outcomes.reward)
    return discounted_sum(problem, gamma, reward[:, None])[:, 0]


@in_float64
def occupancy(problem: Problem, gamma: Scalar) -> jax.Array:
    """The paper's discounted occupancy matrix M = (1−γ)I + γΠPM, (S, S).

    Row s is the discounted distribution of the states that are visited from s.

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0])
    >>> print(3 * occupancy(loop, gamma=0.5)[0])
    [2. 1.]
    """
    check_problem_and_gamma(problem, gamma)
    check_dual_discount(gamma)
    gamma = jnp.asarray(gamma, float)
    return dense.solve(gamma * chain(problem), (1 - gamma) * jnp.eye(problem.states))


@in_float64
def successor_representation(problem: Problem, gamma: Scalar) -> jax.Array:
    """The successor representation Ψ, (S, S): the expected discounted visits to each state.

    A terminal state counts as visited once. In all other columns, Ψ = M/(1−γ).

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0])
    >>> print(3 * successor_representation(loop, gamma=0.5)[0])
    [4. 2.]
    """
    check_problem_and_gamma(problem, gamma)
    problem.check_discount(gamma)
    gamma = jnp.asarray(gamma, float)
    undefined = problem.endless[:, None] & (gamma == 1)
    matrix = jnp.where(problem.terminal[:, None] | undefined, 0, chain(problem))
    solution = dense.solve(gamma * matrix, jnp.eye(problem.states))
    undefined |= ~sums.is_modest(solution.sum(1, keepdims=True))
    return _require_solved(problem, gamma, jnp.where(undefined, jnp.nan, solution))


def state_distribution(problem: Problem, max_steps: int | None = 1000) -> jax.Array:
    """The paper's D, (S,): the expected fraction of an episode's steps spent in each state.

    Episodes start from `problem.initial`, follow the behaviour policy, and are truncated after
    `max_steps` steps. None gives the limit of ever longer episodes, which is the stationary
    distribution if nothing terminates. Terminal states get 0.

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0], initial=[1, 0])
    >>> print(3 * state_distribution(loop, max_steps=3))
    [2. 1.]
    """
    require_problem(problem)
    if max_steps is None and is_dense(problem):
        return _long_run(problem)[0]
    steps = checks.whole_number(
        "max_steps", checks.LARGEST_COUNT if max_steps is None else max_steps
    )
    if is_dense(problem):
        return _plain_distribution(problem, steps)
    if checks.is_traced(problem):
        return _host_distribution(problem, steps)
    return jnp.asarray(visits.require_settled(visits.shares(problem, steps), steps), float)


@partial(jax.jit, static_argnames="sampled")
def chain(problem: Problem, sampled: bool = False) -> jax.Array:
    """The state transition matrix ΠP, (S, S), of the target or, if `sampled`, behaviour policy."""
    if problem.states > MOST_MATRIX_STATES:
        raise ValueError(
            f"problem has {problem.states:,} states, and chain and occupancy are S×S; above "
            f"{MOST_MATRIX_STATES:,}, use values, discounted_sum or problem.outcomes"
        )
    state, _, next_state, *_ = problem.outcomes
    probability = outcome_chances(problem, sampled)
    empty = jnp.zeros((problem.states, problem.states), probability.dtype)
    return empty.at[state, next_state].add(probability)


@in_float64
def discounted_sum(problem: Problem, gamma: Scalar, reward: ArrayLike) -> jax.Array:
    """The expected discounted sum of `reward`, (S,) or (S, n), from each state on."""
    check_problem_and_gamma(problem, gamma)
    checks.require_shape(
        "reward", reward, (problem.states, *np.shape(reward)[1:2]), "a row per state"
    )
    if np.ndim(reward) == 1:
        return discounted_sum(problem, gamma, checks.finite_array("reward", reward)[:, None])[:, 0]
    if is_dense(problem) or checks.is_traced((problem, gamma, reward)):
        return _require_solved(problem, gamma, _discounted_sum(problem, gamma, reward))
    problem, gammas = jax.device_get(problem), np.array([gamma], np.float64)
    undefined = problem.endless[:, None] & (gammas == 1)
    ignored = problem.terminal[:, None] | undefined
    rewards = np.where(ignored, 0, checks.finite_array("reward", reward))
    solution = sums.require_found(sums.discounted_sums(problem, gammas, rewards.T), gammas)
    return jnp.asarray(np.where(undefined, np.nan, solution[..., 0].T), float)


def outcome_chances(problem: Problem, sampled: bool = False) -> jax.Array:
    """Each outcome's probability given its state, under the target or the `sampled` policy."""
    policy = problem.behavior if sampled and problem.behavior is not None else problem.policy
    state, action, _, probability, *_ = problem.outcomes
    return policy[state, action] * probability


def mean_rewards(problem: Problem) -> jax.Array:
    """Πr, (S,), recomputed from the outcomes so that gradients reach the policy and rewards."""
    rewards = outcome_chances(problem) * problem.outcomes.reward
    return jax.ops.segment_sum(rewards, problem.outcomes.state, problem.states)


def _require_solved(problem: Problem, gamma: Scalar, solution: jax.Array) -> jax.Array:
    """Raise a ValueError if the solve failed in a reachable state. Traced results pass."""
    if not checks.is_traced(solution):
        needed = np.asarray(problem.reachable) & ~(np.asarray(problem.endless) & (gamma == 1))
        sums.require_found(np.asarray(solution)[needed].reshape(1, -1, 1), np.array([gamma]))
    return solution


@jax.jit
def _values(problem: Problem, gamma: jax.Array) -> jax.Array:
    return _discounted_sum(problem, gamma, mean_rewards(problem)[:, None])[:, 0]


@jax.jit
def _discounted_sum(problem: Problem, gamma: jax.Array, reward: jax.Array) -> jax.Array:
    undefined = problem.endless[:, None] & (gamma == 1)
    solved = ~problem.terminal[:, None] & ~undefined
    reward = jnp.where(solved, reward, 0).astype(float)
    if is_dense(problem):
        matrix = gamma * jnp.where(solved, chain(problem), 0)
        solution = dense.solve(matrix, jnp.pad(reward, ((0, 0), (0, 1)), constant_values=1), True)
        return jnp.where(undefined | ~sums.is_modest(solution[:, -1:]), jnp.nan, solution[:, :-1])

    state, _, next_state, *_, terminated = problem.outcomes
    continues = solved[state] & ~terminated[:, None]
    probability = jnp.where(continues, outcome_chances(problem)[:, None], 0)

    def product(x: jax.Array) -> jax.Array:  # only differentiation calls this
        return x - gamma * jax.ops.segment_sum(probability * x[next_state], state, problem.states)

    def solve(_: object, rhs: jax.Array, transposed: bool = False) -> jax.Array:
        def run(problem: Problem, gamma: np.ndarray, rhs: np.ndarray) -> np.ndarray:
            gammas, right_sides = np.array([gamma], np.float64), rhs.T.astype(np.float64)
            return sums.discounted_sums(problem, gammas, right_sides, transposed)[..., 0].T

        return on_host(run, rhs, problem, gamma, rhs)

    solution = lax.custom_linear_solve(product, reward, solve, partial(solve, transposed=True))
    return jnp.where(undefined, jnp.nan, solution)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)
def _host_distribution(problem: Problem, steps: int) -> jax.Array:
    return on_host(partial(visits.shares, steps=steps), problem.initial, problem)


@_host_distribution.defjvp
def _derivative(steps: int, primals: tuple[Problem], tangents: tuple[Problem]) -> Pair:
    # Take every step, since a distribution can converge before its derivative does.
    return jax.jvp(partial(_plain_distribution, steps=steps), primals, tangents)


@partial(jax.jit, static_argnames="steps")
def _plain_distribution(problem: Problem, steps: int) -> jax.Array:
    """The state distribution by iterating the chain in JAX, which makes it differentiable."""
    # Squaring the matrix costs about as much as S steps, and halves the number of steps left.
    states, few = problem.states, max(problem.states, 1024)
    by_matrix = is_dense(problem) or (steps > few and states <= visits.MOST_SQUARED_STATES)
    if not by_matrix and steps * states > MOST_KEPT_FOR_GRADIENT:
        raise ValueError(
            f"max_steps is {steps}; the derivative of a large problem's state distribution keeps "
            f"every step, so lower it to at most {MOST_KEPT_FOR_GRADIENT // states:,}"
        )
    state, _, next_state, *_ = problem.outcomes
    transitions = (
        chain(problem, sampled=True) if by_matrix else outcome_chances(problem, sampled=True)
    )
    walk = visits.Walk(jnp.zeros_like(problem.initial), problem.initial, transitions, steps)

    @partial(jax.checkpoint, prevent_cse=False)  # a gradient stores S numbers per step
    def step(carry: Pair, _: None) -> tuple[Pair, None]:
        total, current = carry
        if by_matrix:
            following = current @ walk.moves
        else:
            following = jax.ops.segment_sum(transitions * current[state], next_state, states)
        return (total + current, following), None

    with jax.default_matmul_precision("highest"):
        while by_matrix and walk.steps > few:
            walk = walk.halved()
        (total, _), _ = lax.scan(step, (walk.visits, walk.current), length=walk.steps)
    total = jnp.where(problem.terminal, 0, total)
    return total / total.sum()


def update_weights(problem: Problem, max_steps: int | None) -> jax.Array:
    """The state distribution D, but with a tiny weight rather than 0 on transient states.

    Their updates still determine the weights that the recurrent states leave undetermined.
    """
    if max_steps is None and is_dense(problem):
        shares, transient = _long_run(problem)
        return jnp.where(shares > 0, shares, 1e-11 * transient)
    return state_distribution(problem, max_steps)


@jax.jit
def _long_run(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The distribution after 2⁶⁰ steps of the chain with restarts, and the visits until then.

    The chain is made lazy, staying put half the time, so that it is aperiodic.
    """
    matrix = jnp.where(problem.terminal[:, None], problem.initial, chain(problem, sampled=True))

    def doubled(carry: Pair, _: None) -> tuple[Pair, None]:
        power, visits = carry
        square = power @ power
        return (square / square.sum(1, keepdims=True), visits + visits @ power), None

    with jax.default_matmul_precision("highest"):
        start = (matrix + jnp.eye(problem.states)) / 2, problem.initial / 2
        (limit, visits), _ = lax.scan(doubled, start, length=60)
        shares, visits = (
            jnp.where(problem.terminal, 0, x) for x in (problem.initial @ limit, visits)
        )
    return shares / shares.sum(), lax.stop_gradient(visits)


def check_problem_and_gamma(problem: Problem, gamma: Scalar) -> None:
    require_problem(problem)
    check_unit_interval("gamma", gamma)
    checks.require_shape("gamma", gamma, (), "one number, and use jax.vmap for more")
    check_representable(gamma)
