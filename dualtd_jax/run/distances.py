"""The built-in metrics' distances from the exact solution, in operations that kernels can hold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from dualtd_jax import exact
from dualtd_jax.bases import Bases
from dualtd_jax.core import pytrees
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.types import Array, PyTree, Scalar
from dualtd_jax.core.vectors import safe_root
from dualtd_jax.exact import theory
from dualtd_jax.exact.moves import is_dense
from dualtd_jax.exact.precision import in_float64
from dualtd_jax.exact.solutions import mean_rewards, outcome_chances
from dualtd_jax.exact.traces import following
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem

_HUGE = 2.0**24


@pytrees.register
@dataclass(frozen=True, eq=False)
class Prepared:
    """`measure(numbers, learner, state, hyper, scale)` is the metric of a finalized state."""

    numbers: Any
    measure: Callable[..., jax.Array] = field(metadata=pytrees.STATIC)
    is_own: bool = field(default=False, metadata=pytrees.STATIC)  # whether it is a user's
    of_episodes: bool = field(default=False, metadata=pytrees.STATIC)  # then `measure(episodes)`


def root_of_squares(
    gaps: jax.Array, weights: Scalar, scale: Scalar, floor: Scalar = 0.0
) -> jax.Array:
    """√(Σ weights·gaps² + floor²)."""
    # In units of the scale, the squares cannot overflow before the run counts as diverged.
    # Beside a huge penalty, those of ordinary gaps would underflow, so the unit is then smaller.
    scale = jnp.where(scale > _HUGE, scale * (1 / _HUGE), scale)
    gaps = gaps * (1 / scale)
    return scale * safe_root((weights * gaps * gaps).sum() + (floor / scale) ** 2)


def root_mean_square(
    numbers: PyTree, learner: Learner, state: PyTree, hyper: Hyper, scale: Scalar
) -> jax.Array:
    values, weights = numbers
    return root_of_squares(learner.estimates(state, hyper) - values, weights, scale)


def at_sampled_states(
    numbers: PyTree, learner: Learner, state: PyTree, hyper: Hyper, scale: Scalar
) -> jax.Array:
    observations, weights, values = numbers
    estimates = jax.vmap(lambda x: learner.value(state, x, hyper))(observations)
    return root_of_squares(estimates - values, weights, scale)


def largest(
    numbers: PyTree, learner: Learner, state: PyTree, hyper: Hyper, scale: Scalar
) -> jax.Array:
    values, covered = numbers
    return (covered * jnp.abs(learner.estimates(state, hyper) - values)).max()


def _within_span(
    numbers: PyTree, learner: Learner, state: PyTree, hyper: Hyper, scale: Scalar
) -> jax.Array:
    """An error that is the length of an affine function of the weights."""
    features, target, floor = numbers
    gaps = learner.with_feature_table(features).values(state, hyper) - target
    return root_of_squares(gaps, 1.0, scale, floor)


@in_float64
def bellman(
    problem: Problem, features: Array | None, gamma: Scalar, distribution: jax.Array
) -> Prepared:
    """The root of the mean squared projected Bellman error (MSPBE)."""
    reward = mean_rewards(problem)
    if features is not None:
        features = jnp.asarray(features, float)
        coordinates = theory.orthonormal(features, distribution).T * distribution
        drop = features - gamma * following(problem, features)
        return Prepared((coordinates @ drop, coordinates @ reward, jnp.zeros(())), _within_span)
    state, _, next_state, *_, terminated = problem.outcomes
    moves: Any = state, next_state, outcome_chances(problem) * ~terminated
    if is_dense(problem):
        moves = exact.chain(problem) * ~problem.terminal
    return Prepared((moves, reward, distribution), _residual)


def _residual(
    numbers: PyTree, learner: Learner, state: PyTree, hyper: Hyper, scale: Scalar
) -> jax.Array:
    (moves, reward, weights), values = numbers, learner.values(state, hyper)
    if isinstance(moves, tuple):
        ahead = jax.ops.segment_sum(moves[2] * values[moves[1]], moves[0], len(values))
    else:
        ahead = moves @ values
    return root_of_squares(reward + hyper.gamma * ahead - values, weights, scale)


@in_float64
def occupancy(
    problem: Problem, learner: Learner, gamma: Scalar, distribution: jax.Array, bases: Bases | None
) -> Prepared:
    """The error of M itself, whether it is a table or a mixture of bases."""
    solve = exact.occupancy if learner.is_dual else exact.successor_representation
    truth = jnp.where(problem.reachable[:, None], solve(problem, gamma), 0)
    if learner.learns_matrix or bases is None:
        return Prepared((truth, distribution), _between_matrices)
    # Each entry of M is a state of a larger problem, on which the bases are features.
    features, weights = bases.matrices().reshape(-1, truth.size).T, distribution.repeat(len(truth))
    basis = theory.orthonormal(features, weights)
    inside = (basis.T * weights) @ truth.ravel()
    floor = root_of_squares(basis @ inside - truth.ravel(), weights, 1.0)
    return Prepared(((1 - gamma) * (basis.T * weights) @ features, inside, floor), _within_span)


def _between_matrices(
    numbers: PyTree, learner: Learner, state: PyTree, hyper: Hyper, scale: Scalar
) -> jax.Array:
    truth, weights = numbers
    return root_of_squares(state.weights - truth, weights[:, None], 1.0)
