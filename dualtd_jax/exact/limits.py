"""Where each learner ends up, as its step size decays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper, one_setting
from dualtd_jax.exact.other_traces import emphatic_times, replacing_times
from dualtd_jax.exact.precision import in_float64
from dualtd_jax.exact.simplex import rest_point
from dualtd_jax.exact.solutions import (
    chain,
    discounted_sum,
    mean_rewards,
    outcome_chances,
    update_weights,
)
from dualtd_jax.exact.traces import following, trace_times
from dualtd_jax.learners.adapter import for_problem
from dualtd_jax.learners.linear import DualLinear, Linear
from dualtd_jax.learners.projections import project_simplex
from dualtd_jax.learners.tables import OccupancyTable, ValueTable
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.rules.gradient import GTD2, TDC, TDRC, GradientRule
from dualtd_jax.rules.least_squares import LSTD, units
from dualtd_jax.rules.rule import TD
from dualtd_jax.rules.traces import EmphaticTD, ReplacingTD, TrueOnlineTD

_KNOWN_RULES = TD, ReplacingTD, TrueOnlineTD, EmphaticTD, GTD2, TDC, TDRC, LSTD
# Limits are compared at one Hyper, so any rule's settings may be given. A mistyped one may not.
_EVERY_SETTING = {name: x for rule in _KNOWN_RULES for name, x in rule.extra_settings.items()}


@in_float64
def expected_update(
    problem: Problem, learner: Any, hyper: Hyper, max_steps: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """A linear learner's A, (k, k), and b, (k,): its mean update is α(Aw + b), before projection.

    For the gradient rules and LSTD, they are those of TD(λ), whose solution those rules seek.

    Args:
      max_steps: where episodes are truncated. None is the limit of ever longer ones, which is
        the stationary chain of the paper's lemmas if nothing terminates.
    """
    return _expected_update(*checked(problem, learner, hyper, max_steps, linear=True))


@in_float64
def fixed_point(
    problem: Problem, learner: Any, hyper: Hyper, max_steps: int | None = None
) -> jax.Array:
    """The weights that the learner tends to as its step size decays, after `finalize`.

    They depend on the episodes' length and on when a dual learner projects. Whatever sampling never
    moves stays where it started. A rule that is unstable there gives +inf.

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
    learner = for_problem(learner, problem)
    hyper = one_setting(hyper, {**_EVERY_SETTING, **learner.setting_defaults()})
    require_known_limit(learner, linear)
    learner.check(hyper)
    problem.check_discount(hyper.gamma)
    steps = None if max_steps is None else checks.whole_number("max_steps", max_steps)
    return problem, learner, hyper, steps


def require_known_limit(learner: Any, linear: bool = False) -> None:
    if not isinstance(learner, Linear if linear else Linear | ValueTable):
        kinds = "td or dual_td" + ", or a table" * (not linear)
        raise ValueError(f"learner is a {type(learner).__name__}; pass one from {kinds}")
    if type(learner.rule) not in _KNOWN_RULES:
        raise ValueError(
            f"the learner's rule is {learner.rule}; only built-in ones have known limits"
        )
    if learner.optimizer is not None:
        raise ValueError("the learner has an optimizer, which may change its limit; remove that")


@partial(jax.jit, static_argnames="steps")
def _expected_update(problem: Problem, learner: Linear, hyper: Hyper, steps: int | None) -> Any:
    with jax.default_matmul_precision("highest"):
        return _moments(problem, learner, hyper, steps, lambda features: features, 0)


def _moments(
    problem: Problem,
    learner: Linear,
    hyper: Hyper,
    steps: int | None,
    mix: Callable[[jax.Array], jax.Array],
    base: Any,
    features: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """A and b, where a linear `mix` of the learner's features makes the trace.

    The estimate is `base` plus a sum of `features`, which by default are that same mix.
    """
    traced = mix(learner.features)
    features = traced if features is None else features
    columns = jnp.column_stack([jnp.broadcast_to(base, len(features)), features])
    errors = hyper.gamma * following(problem, columns) - columns
    signal = mean_rewards(problem) * (1 - hyper.gamma if isinstance(learner, DualLinear) else 1)
    errors = errors.at[:, 0].add(signal)
    if isinstance(learner.rule, ReplacingTD):  # its trace is not linear in the features
        both = mix(replacing_times(problem, learner.features, errors, hyper, steps).T).T
    elif isinstance(learner.rule, EmphaticTD):
        both = emphatic_times(problem, traced, errors, hyper, steps)
    else:
        both = trace_times(problem, traced, errors, hyper.gamma * hyper.lam, steps)
    return both[:, 1:], both[:, 0]


@partial(jax.jit, static_argnames="steps")
def _fixed_point(problem: Problem, learner: Any, hyper: Hyper, steps: int | None) -> jax.Array:
    start, project = learner.init().weights, getattr(learner, "project", None)
    with jax.default_matmul_precision("highest"):
        if isinstance(learner, ValueTable):
            weights = _of_table(problem, learner, hyper, steps, start)
            return jnp.where(_moves_unvisited(problem, learner, steps), jnp.nan, weights)
        if project not in (None, "end"):
            flow = _flow_on_simplex(problem, learner, hyper, steps, start)
            return rest_point(*flow, project_simplex(start))
        weights, stable = _unconstrained(problem, learner, hyper, steps, start)
    return jnp.where(stable, project_simplex(weights) if project else weights, jnp.inf)


def _flow_on_simplex(
    problem: Problem, learner: Linear, hyper: Hyper, steps: int | None, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean update's matrix and offset, but for what the projection undoes."""
    rule, moments = learner.rule, partial(_moments, problem, learner, hyper, steps)

    # On the simplex the features' mean only adds to the estimate, and would swamp the rest.
    def centred(features: jax.Array) -> jax.Array:
        return features - features.mean(1, keepdims=True)

    if not isinstance(rule, GradientRule | LSTD):
        return moments(centred, learner.features.mean(1))
    directions, used = _directions(problem, learner, steps)
    if isinstance(rule, LSTD):  # it heads straight for the unconstrained solution
        weighted = update_weights(problem, steps)[:, None] * learner.features
        pull = directions @ (learner.features @ directions).T @ weighted
        pull = jnp.where(used.sum() == len(start), jnp.eye(len(start)), pull)
        return -pull, pull @ _unconstrained(problem, learner, hyper, steps, start)[0]
    # Once h has settled, w moves by (βI − Aᵀ)h.
    matrix, offset = moments(
        lambda x: x @ directions, learner.features.mean(1), centred(learner.features)
    )
    decay = _regularization(rule, hyper)
    settled = jnp.linalg.inv(jnp.eye(len(used)) + decay * directions.T @ directions)
    push = (decay * directions - matrix.T) @ settled
    return push @ matrix, push @ offset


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


def _directions(
    problem: Problem, learner: Linear, steps: int | None
) -> tuple[jax.Array, jax.Array]:
    """The learner's `whitening`. LSTD measures each weight in its feature's own unit."""
    scale = units(learner.extent) if isinstance(learner.rule, LSTD) else jnp.ones(1)
    directions, used = whitening(learner.features / scale, update_weights(problem, steps))
    return directions / scale[:, None], used


def _unconstrained(
    problem: Problem, learner: Linear, hyper: Hyper, steps: int | None, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The solution of Aw + b = 0 that updates can reach from `start`, and whether they go there."""
    features = learner.features
    directions, used = _directions(problem, learner, steps)
    moments = partial(_moments, problem, learner, hyper, steps, lambda x: x @ directions)
    matrix, offset = moments(features @ start)
    matrix -= jnp.diag(~used)
    weights = start - directions @ jnp.linalg.solve(matrix, offset)
    unknown = _moves_unvisited(problem, learner, steps) & (used.sum() < len(start))
    weights, rule = jnp.where(unknown, jnp.nan, weights), learner.rule
    if isinstance(rule, GTD2 | LSTD):
        return weights, jnp.bool_(True)

    matrix, lengths = lax.stop_gradient((matrix, directions.T @ directions + jnp.diag(~used)))
    if isinstance(rule, TDC):
        rates = lax.stop_gradient((hyper.eta, _regularization(rule, hyper)))
        return weights, _corrections_settle(matrix, lengths, *rates)
    # Negative definite is enough, and is not lost in rounding as a small eigenvalue of A may be.
    definite = jnp.linalg.eigvalsh(matrix + matrix.T)[-1] < 0
    decays = jnp.linalg.eigvals(jnp.linalg.solve(lengths, matrix)).real.max() < 0
    return weights, definite | decays


def _corrections_settle(matrix: jax.Array, lengths: jax.Array, eta: Any, decay: Any) -> jax.Array:
    """Whether TDC's w and h are stable together, given A and the identity in whitened terms."""
    identity = jnp.eye(len(matrix))
    joint = jnp.block(
        [[matrix, -matrix.T - identity], [eta * matrix, -eta * (identity + decay * lengths)]]
    )
    rates = jnp.linalg.eigvals(jnp.linalg.solve(jnp.kron(jnp.eye(2), lengths), joint))
    return rates.real.max() <= 100 * jnp.finfo(matrix.dtype).eps * jnp.abs(rates).max()


def _regularization(rule: GradientRule, hyper: Hyper) -> Any:
    decay = rule.regularization(hyper)
    return 0.0 if decay is None else decay


def _moves_unvisited(problem: Problem, learner: Any, steps: int | None) -> Any:
    """Whether a gradient rule also moves the values of states that only truncated steps reach."""
    if not isinstance(learner.rule, GradientRule):
        return False
    updated, entered = _visited(problem, steps)
    return (entered & ~updated & ~problem.terminal).any()


def _of_table(
    problem: Problem, learner: ValueTable, hyper: Hyper, steps: int | None, start: jax.Array
) -> jax.Array:
    """Each state that is updated meets its Bellman equation, and bootstraps from the others."""
    updated, entered = _visited(problem, steps)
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
            rows = jnp.where((entered & problem.terminal)[:, None], identity, rows)
    signal += hyper.gamma * following(problem, jnp.where(updated[:, None], 0, rows))
    solved = discounted_sum(stopped, hyper.gamma, signal)
    return jnp.where(updated[:, None], solved, rows).reshape(start.shape)


def _visited(problem: Problem, steps: int | None) -> tuple[jax.Array, jax.Array]:
    """The states that episodes take a step from, and those that they come to."""
    state, _, next_state, *_ = problem.outcomes
    possible = outcome_chances(problem, sampled=True) > 0

    def spread(found: jax.Array) -> jax.Array:
        return found.at[next_state].max(possible & found[state])

    found = jnp.asarray(problem.reachable)
    if steps is not None and steps < problem.states:
        found = lax.fori_loop(1, steps, lambda _, found: spread(found), problem.initial > 0)
    return found & ~problem.terminal, spread(found)
