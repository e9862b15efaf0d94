"""One run's exact reference, as JAX functions: the true values, their weights and their scale."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax import exact
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.types import Array, Scalar
from dualtd_jax.exact import control
from dualtd_jax.exact.precision import in_float64
from dualtd_jax.learners.adapter import LearnerLike, as_learner, for_problem
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.run.metrics import Metric, Prepared, Solved
from dualtd_jax.run.task import Reference
from dualtd_jax.run.unsolved import on_source
from dualtd_jax.sources.samplers import first_observation
from dualtd_jax.sources.source import Simulator

# In a trap, an estimate rightly falls by a reward at each step. With a scale of this many rewards,
# that does not count as divergence within 10¹⁰ steps.
_REWARDS_IN_A_TRAP = 1e4


def exact_reference(
    problem: Problem, learner: Learner, hyper: Hyper, metrics: Mapping[str, Metric], max_steps: int
) -> tuple[Reference, jax.Array | None]:
    """One run's reference and, if its learner acts, the optimal value of the start."""
    regrets = {name: metric for name, metric in metrics.items() if metric.kind == "regret"}
    if not learner.acts:
        values = jnp.where(problem.reachable, exact.values(problem, hyper.gamma), 0)
        scale = jnp.maximum(jnp.abs(values).max(), largest_sampled_reward(problem))
        weights = exact.state_distribution(problem, max_steps)
        reference, best = Reference(values, weights, scale, jnp.zeros(())), None
    elif regrets:
        reference, best = _with_regrets(problem, hyper.gamma, regrets, max_steps)
    else:
        reference, best = optimal_reference(problem, hyper.gamma)
    solved = Solved.of(problem, learner, hyper, reference.values, reference.weights)
    prepared = {
        name: reference.metrics[name] if name in regrets else x.prepared(name, solved, max_steps)
        for name, x in metrics.items()
    }
    return reference._replace(metrics=prepared), best


def unsolved_reference(source: Simulator, metrics: Mapping[str, Prepared]) -> Reference:
    """For a run on a simulator."""
    zero, probe = np.zeros(()), first_observation(source)[None]
    probability = zero if source.has_policy else None
    return Reference(None, None, zero, zero, None, {**metrics}, probe, probability)


def ready_to_run(
    learner: LearnerLike, problem: Problem | Simulator, metrics: Mapping[str, Metric]
) -> tuple[Learner, dict[str, Metric]]:
    """The learner and the metrics as they run on the problem. Raises ValueError if they cannot."""
    if isinstance(problem, Simulator):
        ready = as_learner(learner)
        metrics = {name: x.settled(True, ready.acts) for name, x in metrics.items()}
        return on_source(ready, problem, first_observation(problem), metrics), metrics
    require_problem(problem)
    ready = for_problem(learner, problem)
    metrics = {name: x.settled(False, ready.acts) for name, x in metrics.items()}
    for name, metric in metrics.items():
        metric.check(problem, ready, "error" if name == "error" else "a metric")
    return ready, metrics


def check_discount(problem: Problem | Simulator, learner: Learner, gamma: Scalar) -> None:
    """Raise ValueError if the problem has no exact solution at these discounts."""
    if isinstance(problem, Problem):
        (control.check_optimal_discount if learner.acts else Problem.check_discount)(problem, gamma)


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


def _largest_reward(problem: Problem, pairs: Array) -> Any:
    """The largest size of a reward of the pairs in a flat mask, for NumPy and JAX alike."""
    state, action, _, _, reward, _ = problem.outcomes
    return abs(reward).max(initial=0, where=pairs[state * problem.actions + action])


@in_float64
def _with_regrets(
    problem: Problem, gamma: jax.Array, regrets: Mapping[str, Metric], max_steps: int
) -> tuple[Reference, jax.Array]:
    """The regret adds up small differences of q*, so they are taken before q* is rounded."""
    reference, best = optimal_reference(problem, gamma)
    given = problem, gamma, reference.values, reference.weights > 0, max_steps
    prepared = {name: metric.for_regret(*given) for name, metric in regrets.items()}
    return reference._replace(metrics={**prepared}), best
