"""The objects of the paper's sections 3 and 4."""

from functools import partial

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper, check_dual_discount, one_setting
from dualtd_jax.core.types import Scalar
from dualtd_jax.core.vectors import safe_root
from dualtd_jax.exact import dense, limits
from dualtd_jax.exact.precision import in_float64
from dualtd_jax.exact.simplex import rest_point
from dualtd_jax.exact.solutions import chain, mean_rewards, state_distribution, values
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import Incremental
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.rules.standard_form import StandardForm

_exactly = partial(jax.default_matmul_precision, "highest")


@in_float64
def td_operator(problem: Problem, matrix: ArrayLike, gamma: Scalar, lam: Scalar) -> jax.Array:
    """T⁽λ⁾M of equations 7 and 8, summed: (I − γλΠP)⁻¹[(1−γ)I + γ(1−λ)ΠPM]."""
    matrix, hyper = _square(problem, matrix), one_setting(Hyper(gamma, lam))
    check_dual_discount(gamma)
    gamma, lam, moves, identity = hyper.gamma, hyper.lam, chain(problem), jnp.eye(problem.states)
    with _exactly():
        one_step = (1 - gamma) * identity + gamma * (1 - lam) * moves @ matrix
        return dense.solve(gamma * lam * moves, one_step)


def contraction(gamma: Scalar, lam: Scalar) -> jax.Array:
    """Lemma 4's γ(1−λ)/(1−γλ), by which T⁽λ⁾ shrinks distances in the pseudo-norm.

    >>> float(contraction(gamma=0.5, lam=0))
    0.5
    """
    Hyper(gamma, lam)
    gamma, lam = jnp.asarray(gamma, float), jnp.asarray(lam, float)
    return gamma * (1 - lam) / jnp.where(gamma * lam == 1, 1, 1 - gamma * lam)


def pseudo_norm(problem: Problem, matrix: ArrayLike, max_steps: int | None = None) -> jax.Array:
    """‖M‖ = ‖MΠr‖_D, for an (S, S) matrix. It is on the scale of (1−γ)v."""
    matrix = _square(problem, matrix)
    with _exactly():
        return _norm(matrix @ mean_rewards(problem), state_distribution(problem, max_steps))


@in_float64
def projection(problem: Problem, features: ArrayLike, max_steps: int | None = None) -> jax.Array:
    """𝒫 = Γ(ΓᵀDΓ)⁻¹ΓᵀD of equation 14, (S, S), with a pseudo-inverse if Γ lacks full rank."""
    require_problem(problem)
    features = jnp.asarray(checks.finite_array("features", problem.padded(features)), float)
    shape = problem.states, features.shape[-1] if features.ndim > 1 else 1
    checks.require_shape("features", features, shape, "a row per state")
    with _exactly():
        distribution = state_distribution(problem, max_steps)
        basis = orthonormal(features, distribution)
        return basis @ (basis.T * distribution)


@in_float64
def error_bound(problem: Problem, learner: Learner, hyper: Hyper) -> jax.Array:
    """Theorem 1's bound on the error of a linear learner's limit, on the scale of v.

    It is (1−γλ)/(1−γ) times the least error that the features allow. It holds on-policy, for
    episodes that are never truncated, and only without a projection onto the simplex.
    """
    learner, truth, distribution, factor = _for_a_bound(problem, learner, hyper)
    with _exactly():
        basis = orthonormal(jnp.asarray(learner.feature_table(), float), distribution)
        return factor * _norm(basis @ (basis.T @ (distribution * truth)) - truth, distribution)


@in_float64
def simplex_error_bound(problem: Problem, learner: Learner, hyper: Hyper) -> jax.Array:
    """The bound of `error_bound`, with the least error that weights on the simplex allow.

    It holds for a dual learner that projects during learning, and not for one that projects only at
    the end.
    """
    learner, truth, distribution, factor = _for_a_bound(problem, learner, hyper)
    if not learner.stays_on_simplex:
        raise ValueError("learner does not project along the way; pass such a one from dual_td")
    gaps = jnp.asarray(learner.feature_table(), float) / (1 - hyper.gamma) - truth[:, None]
    with _exactly():
        centred = (gaps - gaps.mean(1, keepdims=True)).T * distribution
        start = jnp.full(gaps.shape[1], 1 / gaps.shape[1])
        best = rest_point(
            -centred @ (gaps - gaps.mean(1, keepdims=True)), -centred @ gaps.mean(1), start
        )
        return factor * _norm(gaps @ best, distribution)


def _for_a_bound(
    problem: Problem, learner: Learner, hyper: Hyper
) -> tuple[Incremental, jax.Array, jax.Array, jax.Array]:
    """The checked learner, the true values, the distribution D and the factor (1−γλ)/(1−γ)."""
    problem, learner, hyper, _ = limits.checked(problem, learner, hyper, None, linear=True)
    if limits.standard_form(learner) != StandardForm():
        raise ValueError(f"the learner's rule is {learner.rule}; the bounds are those of TD(λ)")
    if problem.behavior is not None:
        raise ValueError("problem is off-policy, where the bound does not hold")
    if not checks.is_traced(hyper.gamma):
        checks.require(hyper.gamma < 1, "gamma", hyper.gamma, "the bound needs gamma below 1")
    truth, factor = values(problem, hyper.gamma), 1 / (1 - contraction(hyper.gamma, hyper.lam))
    return learner, truth, state_distribution(problem, None), factor


def orthonormal(features: jax.Array, distribution: jax.Array) -> jax.Array:
    """Columns with the features' span that are orthonormal in D, or zero."""
    directions, used = limits.whitening(features, distribution)
    basis = features @ directions
    # This changes only rounding, but keeps them orthonormal in a derivative.
    factor = jnp.linalg.cholesky((basis.T * distribution) @ basis + jnp.diag(~used))
    return jax.scipy.linalg.solve_triangular(factor, basis.T, lower=True).T


def _norm(vector: jax.Array, distribution: jax.Array) -> jax.Array:
    return safe_root(distribution @ vector**2)


def _square(problem: Problem, matrix: ArrayLike) -> jax.Array:
    require_problem(problem)
    matrix = checks.finite_array("matrix", matrix)
    checks.require_shape("matrix", matrix, (problem.states,) * 2, "a row and a column per state")
    return jnp.asarray(matrix, float)
