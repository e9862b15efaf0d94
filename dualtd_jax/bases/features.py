"""The paper's Γ: exact, or estimated by sampling as the end of its section 3 proposes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dualtd_jax.bases.continuous import KernelBases
from dualtd_jax.bases.contract import Bases
from dualtd_jax.core import checks
from dualtd_jax.core.labelled import labelled, labels_of, require_same_order
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sources.model import model_of

MOST_SAMPLES = 10**7


def dual_features(
    bases: Bases | KernelBases, problem: Any = None, *, samples: int | None = None, key: Any = None
) -> Any:
    """The paper's Γ, (S, k), whose column i is Υ⁽ⁱ⁾Πr: what `dual_td` learns with.

    For `bases.kernel`, it is a function of one observation, and takes no other argument.

    Args:
      problem: gives the rewards. A log gives the means of those that it has seen, and 0 elsewhere.
      samples, key: to estimate each entry from this many draws of a state from its row of Υ⁽ⁱ⁾
        and of an action from the policy.
    """
    if isinstance(bases, KernelBases):
        if any(x is not None for x in (problem, samples, key)):
            raise ValueError("kernel bases have their steps' rewards; pass only the bases")
        return bases.apply()
    model, states = model_of(problem)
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
        chances = jnp.maximum(row, 0)[:, None] * problem.policy[:states]
        # What a row lacks has gone to a hidden terminal state, which pays nothing.
        chances = jnp.append(chances, jnp.maximum(1 - chances.sum(), 0))
        return jax.random.choice(key, jnp.append(rewards, 0), (samples,), p=chances).mean()

    rows = matrices.reshape(-1, states)
    batch = max(2**20 // max(samples, rewards.size), 1)
    estimates = jax.lax.map(estimate, (rows, jax.random.split(key, len(rows))), batch_size=batch)
    return estimates.reshape(-1, states).T
