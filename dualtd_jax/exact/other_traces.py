"""E[z·errorᵀ] for emphatic and replacing traces z, as `trace_times` gives for accumulating ones."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.exact.solutions import discounted_sum, update_weights
from dualtd_jax.exact.traces import following, moved, require_modest_work, trace_times
from dualtd_jax.problems.problem import Problem


def emphatic_times(
    problem: Problem, features: jax.Array, errors: jax.Array, hyper: Hyper, steps: int | None
) -> jax.Array:
    def emphasis(occupancy: jax.Array, follow_on: jax.Array) -> jax.Array:
        return hyper.lam * occupancy + (1 - hyper.lam) * follow_on

    def trace(carried: jax.Array, occupancy: jax.Array, follow_on: jax.Array) -> jax.Array:
        return carried + emphasis(occupancy, follow_on)[:, None] * features

    if steps is not None:
        return _step_by_step(problem, trace, features, errors, hyper, steps)
    occupancy = update_weights(problem, None)
    _, backward = jax.vjp(lambda rewards: discounted_sum(problem, hyper.gamma, rewards), occupancy)
    weights = emphasis(occupancy, *backward(occupancy))
    return trace_times(problem, features, errors, hyper.gamma * hyper.lam, None, weights)


def replacing_times(
    problem: Problem, features: jax.Array, errors: jax.Array, hyper: Hyper, steps: int | None
) -> jax.Array:
    def trace(carried: jax.Array, occupancy: jax.Array, follow_on: jax.Array) -> jax.Array:
        return jnp.where(features == 0, carried, occupancy[:, None] * features)

    if steps is not None:
        return _step_by_step(problem, trace, features, errors, hyper, steps)
    occupancy, decay = update_weights(problem, None), hyper.gamma * hyper.lam
    errors = _where_live(problem, errors)

    def of_feature(feature: jax.Array) -> jax.Array:
        """A feature is credited with the TD errors that occur before it is next active."""
        stops = problem.terminal | (feature != 0) | ~problem.reachable
        outcomes = problem.outcomes._replace(terminated=stops[problem.outcomes.next_state])
        stopped = replace(
            problem, outcomes=outcomes, terminal=stops, endless=problem.endless & ~stops
        )
        to_come = errors + decay * following(problem, discounted_sum(stopped, decay, errors))
        return (occupancy * feature) @ _where_live(problem, to_come)

    return lax.map(of_feature, features.T)


def _step_by_step(
    problem: Problem,
    trace: Callable[..., jax.Array],
    features: jax.Array,
    errors: jax.Array,
    hyper: Hyper,
    steps: int,
) -> jax.Array:
    """Average over the steps of a truncated episode.

    `trace(carried, occupancy, follow_on)` gives one step's expected trace in each state, from the
    decayed trace that arrives there, the probability of being there and the follow-on trace.
    """
    require_modest_work(problem, features, steps)

    @jax.checkpoint
    def advance(carry: tuple[jax.Array, ...], _: None) -> tuple[tuple[jax.Array, ...], None]:
        occupancy, follow_on, carried, total, length = carry
        follow_on += occupancy
        now = trace(carried, occupancy, follow_on)
        ahead = hyper.gamma * moved(problem, jnp.column_stack([follow_on, hyper.lam * now]))
        after = moved(problem, occupancy[:, None], sampled=True)[:, 0], ahead[:, 0], ahead[:, 1:]
        return (*after, total + now, length + occupancy @ (1.0 - problem.terminal)), None

    none = jnp.zeros_like(features)
    start = jnp.asarray(problem.initial), none[:, 0], none, none, jnp.zeros(())
    (*_, total, length), _ = lax.scan(advance, start, length=steps)
    return total.T @ _where_live(problem, errors) / length


def _where_live(problem: Problem, rows: jax.Array) -> jax.Array:
    return jnp.where((problem.reachable & ~problem.terminal)[:, None], rows, 0)
