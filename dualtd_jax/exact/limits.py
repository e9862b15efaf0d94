"""Where each learner ends up, as its step size decays."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax import checks
from dualtd_jax.exact.precision import in_float64_if_concrete
from dualtd_jax.exact.simplex import rest_point
from dualtd_jax.exact.solutions import (
    chain,
    discounted_sum,
    mean_rewards,
    outcome_chances,
    update_weights,
)
from dualtd_jax.exact.traces import following, trace_times
from dualtd_jax.hyper import Hyper, one_setting
from dualtd_jax.learners.adapter import for_problem
from dualtd_jax.learners.linear import DualLinear, Linear
from dualtd_jax.learners.projections import project_simplex
from dualtd_jax.learners.rules import TD
from dualtd_jax.learners.tables import OccupancyTable, ValueTable
from dualtd_jax.problems.problem import Problem, require_problem


def expected_update(
    problem: Problem, learner: Any, hyper: Hyper, max_steps: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """A linear learner's A, (k, k), and b, (k,): its mean update is α(Aw + b), before projection.

    Args:
      max_steps: where episodes are truncated. None is the limit of ever longer ones, which is
        the stationary chain of the paper's lemmas if nothing terminates.
    """
    return _expected_update(*checked(problem, learner, hyper, max_steps, linear=True))


@in_float64_if_concrete
def fixed_point(
    problem: Problem, learner: Any, hyper: Hyper, max_steps: int | None = None
) -> jax.Array:
    """The weights that the learner tends to as its step size decays, after `finalize`.

    They depend on the episodes' length and on when a dual learner projects. Whatever sampling never
    moves stays where it started. An unstable A gives +inf.

    >>> import dualtd_jax as dtd
    >>> chain = dtd.problems.boyan_chain()
    >>> fixed_point(chain, dtd.td(dtd.features.boyan(chain)), Hyper(gamma=1)).round(2)[:3].tolist()
    [-24.0, -16.0, -8.0]
    """
    return _fixed_point(*checked(problem, learner, hyper, max_steps))


def checked(
    problem: Problem, learner: Any, hyper: Hyper, max_steps: int | None, linear: bool = False
) -> tuple[Problem, Any, Hyper, int | None]:
    require_problem(problem)
    learner, hyper = for_problem(learner, problem), one_setting(hyper)
    require_known_limit(learner, linear)
    learner.check(hyper)
    problem.check_discount(hyper.gamma)
    steps = None if max_steps is None else checks.whole_number("max_steps", max_steps)
    return problem, learner, hyper, steps


def require_known_limit(learner: Any, linear: bool = False) -> None:
    if not isinstance(learner, Linear if linear else Linear | ValueTable):
        kinds = "td or dual_td" + ", or a table" * (not linear)
        raise ValueError(f"learner is a {type(learner).__name__}; pass one from {kinds}")
    if type(learner.rule) is not TD:
        raise ValueError(f"the learner's rule is {learner.rule}; these are the limits of TD(λ)")


@partial(jax.jit, static_argnames="steps")
def _expected_update(problem: Problem, learner: Linear, hyper: Hyper, steps: int | None) -> Any:
    with jax.default_matmul_precision("highest"):
        return _moments(problem, learner, hyper, steps, learner.features, 0)


def _moments(
    problem: Problem, learner: Linear, hyper: Hyper, steps: int | None, features: Any, base: Any
) -> tuple[jax.Array, jax.Array]:
    """A and b for the learner's signal and these features, whose estimate is added to `base`."""
    columns = jnp.column_stack([jnp.broadcast_to(base, len(features)), features])
    errors = hyper.gamma * following(problem, columns) - columns
    signal = mean_rewards(problem) * (1 - hyper.gamma if isinstance(learner, DualLinear) else 1)
    both = trace_times(
        problem, features, errors.at[:, 0].add(signal), hyper.gamma * hyper.lam, steps
    )
    return both[:, 1:], both[:, 0]


@partial(jax.jit, static_argnames="steps")
def _fixed_point(problem: Problem, learner: Any, hyper: Hyper, steps: int | None) -> jax.Array:
    start, project = learner.init().weights, getattr(learner, "project", None)
    with jax.default_matmul_precision("highest"):
        if isinstance(learner, ValueTable):
            return _of_table(problem, learner, hyper, steps, start)
        if project not in (None, "end"):
            # On the simplex the features' mean only adds to the estimate, and would swamp the rest.
            mean = learner.features.mean(1)
            moments = _moments(
                problem, learner, hyper, steps, learner.features - mean[:, None], mean
            )
            return rest_point(*moments, project_simplex(start))
        weights, stable = _unconstrained(problem, learner, hyper, steps, start)
    return jnp.where(stable, project_simplex(weights) if project else weights, jnp.inf)


def whitening(features: jax.Array, distribution: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Directions that updates can take, whose values are orthonormal in D, and which are not zero.

    Features that are dependent but for float32's rounding count as dependent, at any scale.
    """
    fixed, root = lax.stop_gradient((features, jnp.sqrt(lax.stop_gradient(distribution))[:, None]))
    norms = jnp.linalg.norm(root * fixed, axis=0)
    units = jnp.where(norms > 0, 1 / jnp.where(norms > 0, norms, 1), 0)
    left, sizes, right = jnp.linalg.svd(root * fixed * units, full_matrices=False)
    used = sizes > sizes[0] * max(5e-7, jnp.finfo(sizes.dtype).eps * max(len(sizes), 16))
    directions = units[:, None] * right.T * jnp.where(used, 1 / jnp.where(used, sizes, 1), 0)

    span = jnp.linalg.qr(norms[:, None] * right.T)[0] * used
    outside = (jnp.eye(len(span)) - span @ span.T) * (used.sum() < (norms > 0).sum())
    directions -= outside @ directions
    # Zero, but in a derivative it makes the span follow the features.
    moving = outside @ (features - fixed).T @ (root * left * used) @ (directions.T @ directions)
    return directions + moving, used


def _unconstrained(
    problem: Problem, learner: Linear, hyper: Hyper, steps: int | None, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The solution of Aw + b = 0 that updates can reach from `start`, and whether they go there."""
    features = learner.features
    directions, used = whitening(features, update_weights(problem, steps))
    matrix, offset = _moments(
        problem, learner, hyper, steps, features @ directions, features @ start
    )
    matrix -= jnp.diag(~used)
    weights = start - directions @ jnp.linalg.solve(matrix, offset)

    # Negative definite is enough, and is not lost in rounding as a small eigenvalue of A may be.
    matrix, lengths = lax.stop_gradient((matrix, directions.T @ directions + jnp.diag(~used)))
    definite = jnp.linalg.eigvalsh(matrix + matrix.T)[-1] < 0
    decays = jnp.linalg.eigvals(jnp.linalg.solve(lengths, matrix)).real.max() < 0
    return weights, definite | decays


def _of_table(
    problem: Problem, learner: ValueTable, hyper: Hyper, steps: int | None, start: jax.Array
) -> jax.Array:
    """Each state that is updated meets its Bellman equation, and bootstraps from the others."""
    updated, ended = _visited(problem, steps)
    outcomes = problem.outcomes._replace(terminated=~updated[problem.outcomes.next_state])
    stopped = replace(
        problem, outcomes=outcomes, terminal=~updated, endless=problem.endless & updated
    )
    rows = start.reshape(len(start), -1)
    signal = mean_rewards(problem)[:, None]
    if isinstance(learner, OccupancyTable):
        identity = jnp.eye(problem.states)
        signal = learner.visit(hyper) * identity + hyper.gamma * chain(problem) * problem.terminal
        if learner.terminal is None:  # it finds out which states are terminal
            rows = jnp.where(ended[:, None], identity, rows)
    signal += hyper.gamma * following(problem, jnp.where(updated[:, None], 0, rows))
    solved = discounted_sum(stopped, hyper.gamma, signal)
    return jnp.where(updated[:, None], solved, rows).reshape(start.shape)


def _visited(problem: Problem, steps: int | None) -> tuple[jax.Array, jax.Array]:
    """The states that episodes take a step from, and the terminal ones that they end in."""
    state, _, next_state, *_ = problem.outcomes
    possible = outcome_chances(problem, sampled=True) > 0

    def spread(found: jax.Array) -> jax.Array:
        return found.at[next_state].max(possible & found[state])

    found = jnp.asarray(problem.reachable)
    if steps is not None and steps < problem.states:
        found = lax.fori_loop(1, steps, lambda _, found: spread(found), problem.initial > 0)
    return found & ~problem.terminal, spread(found) & problem.terminal
