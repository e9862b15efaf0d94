"""The dual features Γ, computed exactly or by sampling as the paper's section 3 proposes."""

from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp

from dualtd_jax.bases.continuous import KernelBases
from dualtd_jax.bases.contract import Bases
from dualtd_jax.core import checks
from dualtd_jax.core.labelled import labelled, labels_of, require_same_order
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.model import model_of

MOST_SAMPLES = 10**7


def dual_features(
    bases: Bases | KernelBases,
    problem: Problem | Log | None = None,
    *,
    samples: int | None = None,
    key: jax.Array | None = None,
) -> Any:
    """The features Γ that `dual_td` learns with, (S, k), whose column i is Υ⁽ⁱ⁾Πr.

    For `bases.kernel`, the result is a function of one observation, and no other argument is taken.

    Args:
      problem: supplies the rewards. A log supplies its mean rewards, and 0 in unvisited states.
      samples, key: if given, each entry is a Monte Carlo estimate from this many draws of a state
        from its row of Υ⁽ⁱ⁾ and of an action from the policy.
    """
    if isinstance(bases, KernelBases):
        if any(x is not None for x in (problem, samples, key)):
            raise ValueError("kernel bases have their steps' rewards; pass only the bases")
        return bases.apply()
    model, states = model_of(cast(Problem | Log, problem))  # which rejects None
    if not isinstance(bases, Bases):
        raise ValueError(
            f"bases is a {type(bases).__name__}; pass dtd.bases.random(problem), "
            "or dtd.bases.from_matrices(array)"
        )
    if bases.states not in (states, model.states - model.hidden):
        raise ValueError(
            f"bases has {bases.states} states and the problem has {states}; "
            "build the bases for this problem"
        )
    require_same_order("the bases", bases, problem)
    if (samples is None) != (key is None):
        raise ValueError("samples and key go together; pass both, or neither for the exact Γ")
    if samples is None:
        features = bases.apply(model.expected_reward[: bases.states])
    else:
        samples = checks.whole_number("samples", samples, most=MOST_SAMPLES)
        features = _sampled(bases.matrices(), model, key, samples)
    return labelled(jnp.pad(features, ((0, states - bases.states), (0, 0))), labels_of(problem))


@partial(jax.jit, static_argnames="samples")
def _sampled(matrices: jax.Array, problem: Problem, key: jax.Array, samples: int) -> jax.Array:
    state, action, _, probability, reward, _ = problem.outcomes
    states = matrices.shape[-1]
    rewards = jnp.zeros(problem.policy.shape).at[state, action].add(probability * reward)[:states]

    def estimate(row_and_key: tuple[jax.Array, jax.Array]) -> jax.Array:
        row, key = row_and_key
        probabilities = jnp.maximum(row, 0)[:, None] * problem.policy[:states]
        # A row's missing mass belongs to a hidden terminal state, whose reward is 0.
        probabilities = jnp.append(probabilities, jnp.maximum(1 - probabilities.sum(), 0))
        return jax.random.choice(key, jnp.append(rewards, 0), (samples,), p=probabilities).mean()

    rows = matrices.reshape(-1, states)
    batch = max(2**20 // max(samples, rewards.size), 1)
    estimates = jax.lax.map(estimate, (rows, jax.random.split(key, len(rows))), batch_size=batch)
    return estimates.reshape(-1, states).T
