"""What a run is judged by, as JAX functions: exact values, their weights and their scale."""

from typing import Any

import jax
import jax.numpy as jnp

from dualtd_jax import exact
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.exact import control
from dualtd_jax.exact.precision import in_float64
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem
from dualtd_jax.run.acting import acts
from dualtd_jax.run.metrics import Case, Measure
from dualtd_jax.run.task import Reference

# In a trap, an estimate rightly falls by a reward at each step. With a scale of this many rewards,
# that does not count as divergence within 10¹⁰ steps.
_REWARDS_IN_A_TRAP = 1e4


def exact_reference(
    problem: Problem, learner: Learner, hyper: Hyper, measure: Measure, max_steps: int
) -> tuple[Reference, jax.Array | None]:
    """One run's reference and, if its learner acts, the optimal value of the start."""
    if not acts(learner):
        values = jnp.where(problem.reachable, exact.values(problem, hyper.gamma), 0)
        scale = jnp.maximum(jnp.abs(values).max(), largest_sampled_reward(problem))
        weights = exact.state_distribution(problem, max_steps)
        reference, best = Reference(values, weights, scale, jnp.zeros(())), None
    elif measure.kind == "regret":
        return _with_regret(problem, hyper.gamma, measure, max_steps)
    else:
        reference, best = optimal_reference(problem, hyper.gamma)
    case = Case.of(problem, learner, hyper, reference.values, reference.weights)
    return reference._replace(other=measure.prepared(case, max_steps)), best


@jax.jit
def optimal_reference(problem: Problem, gamma: jax.Array) -> tuple[Reference, jax.Array]:
    """Over the pairs that some policy can take and whose q* is finite; and the start's value."""
    values, taken, best = control.optimum(problem, gamma)
    trapped = jnp.isneginf(values)
    values, counted = jnp.where(trapped, 0, values), taken & ~trapped
    reward = jnp.maximum(
        _largest_reward(problem, counted), _REWARDS_IN_A_TRAP * _largest_reward(problem, trapped)
    )
    scale = jnp.maximum(jnp.abs(values).max(), reward)
    return Reference(values, counted / counted.sum(dtype=float), scale, jnp.zeros(())), best


def largest_sampled_reward(problem: Problem) -> Any:
    """A penalty that no run can meet says nothing of the size of its estimates."""
    sampled = problem.policy if problem.behavior is None else problem.behavior
    return _largest_reward(problem, (problem.reachable[:, None] & (sampled > 0)).ravel())


def _largest_reward(problem: Problem, pairs: Any) -> Any:
    """The largest size of a reward of the pairs in a flat mask, for NumPy and JAX alike."""
    state, action, _, _, reward, _ = problem.outcomes
    return abs(reward).max(initial=0, where=pairs[state * problem.actions + action])


@in_float64
def _with_regret(
    problem: Problem, gamma: jax.Array, measure: Measure, max_steps: int
) -> tuple[Reference, jax.Array]:
    """The regret adds up small differences of q*, so they are taken before it is rounded."""
    reference, best = optimal_reference(problem, gamma)
    other = measure.for_regret(problem, gamma, reference.values, reference.weights > 0, max_steps)
    return reference._replace(other=other), best
