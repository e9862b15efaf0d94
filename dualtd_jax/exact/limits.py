"""The weights that each learner converges to as its step size decays.

They follow from the representation, the rule's `StandardForm`, and the length of the episodes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper, one_setting
from dualtd_jax.core.types import Flag, Scalar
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
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import Incremental
from dualtd_jax.learners.projections import project_simplex
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.rules.rule import built_in_rules
from dualtd_jax.rules.standard_form import StandardForm, feature_units


@in_float64
def expected_update(
    problem: Problem, learner: Learner, hyper: Hyper, max_steps: int | None = None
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
    problem: Problem, learner: Learner, hyper: Hyper, max_steps: int | None = None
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


@in_float64
def limit_values(
    problem: Problem, learner: Learner, hyper: Hyper, max_steps: int | None = None
) -> jax.Array:
    """The values of `fixed_point`, (S,).

    They are read out before rounding to float32, as weights of nearly dependent features cancel.
    """
    problem, learner, hyper, steps = checked(problem, learner, hyper, max_steps)
    state = learner.init()._replace(weights=_fixed_point(problem, learner, hyper, steps))
    if learner.learns_model:
        state = state._replace(extra=(mean_rewards(problem), None))
    return learner.values(state, hyper)


def checked(
    problem: Problem, learner: Learner, hyper: Hyper, max_steps: int | None, linear: bool = False
) -> tuple[Problem, Incremental, Hyper, int | None]:
    require_problem(problem)
    learner = for_problem(learner, problem)
    # Rules' limits are compared at one Hyper, so it may hold any built-in rule's settings.
    settings = {k: x for rule in built_in_rules().values() for k, x in rule.extra_settings.items()}
    hyper = one_setting(hyper, {**settings, **learner.setting_defaults()})
    known = require_known_limit(learner, linear)
    learner.check(hyper)
    problem.check_discount(hyper.gamma)
    steps = None if max_steps is None else checks.whole_number("max_steps", max_steps)
    return problem, known, hyper, steps


def require_known_limit(learner: Learner, linear: bool = False) -> Incremental:
    """Raise ValueError unless the learner's limit is known and, if `linear`, it has features."""
    own = cast(Incremental, learner)
    if not getattr(learner, "has_exact_limit", False) or (linear and own.is_tabular):
        kinds = "td or dual_td" + ", or a table" * (not linear)
        raise ValueError(
            f"learner is a {type(learner).__name__}; pass one from {kinds}, with linear values"
        )
    standard_form(own)
    if own.optimizer is not None:
        raise ValueError("the learner has an optimizer, which may change its limit; remove that")
    return own


def standard_form(learner: Incremental) -> StandardForm:
    rule = learner.rule
    if (form := rule.claim("standard_form")) is None:
        why = "changes its parent's step" if rule.standard_form else "has no standard form"
        raise ValueError(
            f"the rule {rule} {why}, so its limit is not known; if its mean update is that of a "
            "built-in family, declare standard_form = dtd.StandardForm(...) in its class"
        )
    if not isinstance(form, StandardForm):
        raise ValueError(f"the standard_form of {rule} is {form!r}; pass dtd.StandardForm(...)")
    for name in ["eta"] * (form.update == "tdc") + [form.regularization]:
        if name is not None and name not in rule.extra_settings:
            raise ValueError(
                f"the standard form of {rule} needs {name!r}; add it to extra_settings"
            )
    return form


@partial(jax.jit, static_argnames="steps")
def _expected_update(
    problem: Problem, learner: Incremental, hyper: Hyper, steps: int | None
) -> tuple[jax.Array, jax.Array]:
    with jax.default_matmul_precision("highest"):
        return _moments(problem, learner, hyper, steps, lambda features: features, 0)


def _moments(
    problem: Problem,
    learner: Incremental,
    hyper: Hyper,
    steps: int | None,
    mix: Callable[[jax.Array], jax.Array],
    base: Scalar,
    features: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """A and b of the mean update, in other coordinates than the learner's own.

    The trace is built from `mix`, a linear function of the learner's features. The estimate is
    `base` plus a weighted sum of `features`, which by default are that same mix.
    """
    own, trace = learner.feature_table(), standard_form(learner).trace
    traced = mix(own)
    features = traced if features is None else features
    columns = jnp.column_stack([jnp.broadcast_to(base, len(features)), features])
    errors = hyper.gamma * following(problem, columns) - columns
    signal = mean_rewards(problem) * (1 - hyper.gamma if learner.is_dual else 1)
    errors = errors.at[:, 0].add(signal)
    if trace == "replacing":  # its trace is not linear in the features
        both = mix(replacing_times(problem, own, errors, hyper, steps).T).T
    elif trace == "emphatic":
        both = emphatic_times(problem, traced, errors, hyper, steps)
    else:
        both = trace_times(problem, traced, errors, hyper.gamma * hyper.lam, steps)
    return both[:, 1:], both[:, 0]


@partial(jax.jit, static_argnames="steps")
def _fixed_point(
    problem: Problem, learner: Incremental, hyper: Hyper, steps: int | None
) -> jax.Array:
    state = learner.init()
    start = state.weights
    with jax.default_matmul_precision("highest"):
        if learner.is_tabular:
            weights = _of_table(problem, learner, hyper, steps, start)
            return jnp.where(_moves_unvisited(problem, learner, steps), jnp.nan, weights)
        if learner.stays_on_simplex:
            flow = _flow_on_simplex(problem, learner, hyper, steps, start)
            return rest_point(*flow, project_simplex(start))
        weights, stable = _unconstrained(problem, learner, hyper, steps, start)
    return jnp.where(stable, learner.finalize(state._replace(weights=weights)).weights, jnp.inf)


def _flow_on_simplex(
    problem: Problem, learner: Incremental, hyper: Hyper, steps: int | None, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean update's matrix and offset, leaving out the part that the projection undoes."""
    form, table = standard_form(learner), learner.feature_table()
    moments = partial(_moments, problem, learner, hyper, steps)

    # On the simplex the features' mean only adds to the estimate, and would swamp the rest.
    def centred(features: jax.Array) -> jax.Array:
        return features - features.mean(1, keepdims=True)

    if form.update == "td":
        return moments(centred, table.mean(1))
    directions, used = _directions(problem, learner, steps)
    if form.update == "lstd":  # it heads straight for the unconstrained solution
        weighted = update_weights(problem, steps)[:, None] * table
        pull = directions @ (table @ directions).T @ weighted
        pull = jnp.where(used.sum() == len(start), jnp.eye(len(start)), pull)
        return -pull, pull @ _unconstrained(problem, learner, hyper, steps, start)[0]
    # Once h has settled, w moves by (βI − Aᵀ)h.
    matrix, offset = moments(lambda x: x @ directions, table.mean(1), centred(table))
    decay = _regularization(form, hyper)
    settled = jnp.linalg.inv(jnp.eye(len(used)) + decay * directions.T @ directions)
    push = (decay * directions - matrix.T) @ settled
    return push @ matrix, push @ offset


def whitening(features: jax.Array, distribution: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A basis of the directions that updates can take, and a mask of its non-zero columns.

    The columns' values are orthonormal under the distribution D. Features that are dependent up to
    float32's rounding count as dependent, at any scale.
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
    # This term is zero, but its derivative makes the span follow the features.
    moving = outside @ (features - fixed).T @ (root * left * used) @ (directions.T @ directions)
    return directions + moving, used


def _directions(
    problem: Problem, learner: Incremental, steps: int | None
) -> tuple[jax.Array, jax.Array]:
    """The learner's `whitening`. LSTD measures each weight in its feature's own unit."""
    extent = learner.feature_extent() if standard_form(learner).update == "lstd" else None
    scale = jnp.ones(1) if extent is None else feature_units(extent)
    directions, used = whitening(learner.feature_table() / scale, update_weights(problem, steps))
    return directions / scale[:, None], used


def _unconstrained(
    problem: Problem, learner: Incremental, hyper: Hyper, steps: int | None, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The solution of Aw + b = 0 that updates can reach from `start`, and whether it is stable."""
    form, features = standard_form(learner), learner.feature_table()
    directions, used = _directions(problem, learner, steps)
    moments = partial(_moments, problem, learner, hyper, steps, lambda x: x @ directions)
    matrix, offset = moments(features @ start)
    matrix -= jnp.diag(~used)
    weights = start - directions @ jnp.linalg.solve(matrix, offset)
    unknown = _moves_unvisited(problem, learner, steps) & (used.sum() < len(start))
    weights = jnp.where(unknown, jnp.nan, weights)
    if form.update in ("gtd2", "lstd"):
        return weights, jnp.bool_(True)

    matrix, lengths = lax.stop_gradient((matrix, directions.T @ directions + jnp.diag(~used)))
    if form.update == "tdc":
        rates = lax.stop_gradient((hyper.eta, _regularization(form, hyper)))
        return weights, _corrections_settle(matrix, lengths, *rates)
    # A negative definite A is stable, and that test survives rounding better than its eigenvalues.
    definite = jnp.linalg.eigvalsh(matrix + matrix.T)[-1] < 0
    decays = jnp.linalg.eigvals(jnp.linalg.solve(lengths, matrix)).real.max() < 0
    return weights, definite | decays


def _corrections_settle(
    matrix: jax.Array, lengths: jax.Array, eta: jax.Array, decay: jax.Array
) -> jax.Array:
    """Whether TDC's w and h are stable together, given A and I in whitened coordinates."""
    identity = jnp.eye(len(matrix))
    joint = jnp.block(
        [[matrix, -matrix.T - identity], [eta * matrix, -eta * (identity + decay * lengths)]]
    )
    rates = jnp.linalg.eigvals(jnp.linalg.solve(jnp.kron(jnp.eye(2), lengths), joint))
    return rates.real.max() <= 100 * jnp.finfo(matrix.dtype).eps * jnp.abs(rates).max()


def _regularization(form: StandardForm, hyper: Hyper) -> Any:
    return 0.0 if form.regularization is None else getattr(hyper, form.regularization)


def _moves_unvisited(problem: Problem, learner: Incremental, steps: int | None) -> Flag:
    """Whether a gradient rule also moves the values of states that only truncated steps reach."""
    if not standard_form(learner).is_gradient:
        return False
    updated, entered = _visited(problem, steps)
    return (entered & ~updated & ~problem.terminal).any()


def _of_table(
    problem: Problem, learner: Incremental, hyper: Hyper, steps: int | None, start: jax.Array
) -> jax.Array:
    """Updated states satisfy their Bellman equations, and the others keep their first values."""
    updated, entered = _visited(problem, steps)
    outcomes = problem.outcomes._replace(terminated=~updated[problem.outcomes.next_state])
    stopped = replace(
        problem, outcomes=outcomes, terminal=~updated, endless=problem.endless & updated
    )
    rows = start.reshape(len(start), -1)
    signal = mean_rewards(problem)[:, None]
    if learner.learns_matrix:
        identity, visit = jnp.eye(problem.states), 1 - hyper.gamma if learner.is_dual else 1.0
        signal = visit * identity + hyper.gamma * chain(problem) * problem.terminal
        if learner.learns_model:  # it finds out which states are terminal
            rows = jnp.where((entered & problem.terminal)[:, None], identity, rows)
    signal += hyper.gamma * following(problem, jnp.where(updated[:, None], 0, rows))
    solved = discounted_sum(stopped, hyper.gamma, signal)
    return jnp.where(updated[:, None], solved, rows).reshape(start.shape)


def _visited(problem: Problem, steps: int | None) -> tuple[jax.Array, jax.Array]:
    """Masks of the states that episodes take a step from, and of those that they enter."""
    state, _, next_state, *_ = problem.outcomes
    possible = outcome_chances(problem, sampled=True) > 0

    def spread(found: jax.Array) -> jax.Array:
        return found.at[next_state].max(possible & found[state])

    found = jnp.asarray(problem.reachable)
    if steps is not None and steps < problem.states:
        found = lax.fori_loop(1, steps, lambda _, found: spread(found), problem.initial > 0)
    return found & ~problem.terminal, spread(found)
