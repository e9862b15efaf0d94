"""What eligibility traces add up to in expectation, over episodes that clear them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.exact.moves import is_dense
from dualtd_jax.exact.solutions import chain, discounted_sum, outcome_chances, update_weights
from dualtd_jax.problems.problem import Problem

MOST_WORK = 10**12  # steps × outcomes × features, on a problem too large to square
_LEAST_WORK = 10**4  # that a step costs


def following(problem: Problem, columns: jax.Array) -> jax.Array:
    """Each column's expectation at the next state, (S, n), with 0 for a step that terminates."""
    state, _, next_state, *_, terminated = problem.outcomes
    if is_dense(problem):
        return chain(problem) @ jnp.where(problem.terminal[:, None], 0, columns)
    chance = jnp.where(terminated, 0, outcome_chances(problem))
    return jax.ops.segment_sum(chance[:, None] * columns[next_state], state, problem.states)


def trace_times(
    problem: Problem,
    features: jax.Array,
    errors: jax.Array,
    decay: Any,
    max_steps: int | None,
    weights: Any = None,
) -> jax.Array:
    """E[zδ], (k, n), for the trace z of `features` and each column δ of expected TD `errors`.

    A state's features are credited with all the errors that follow it, discounted by `decay`,
    less those that would have come after the episode was cut off. `weights` replace D.
    """
    features = jnp.where(problem.terminal[:, None], 0, features)
    credit = features.T * (update_weights(problem, max_steps) if weights is None else weights)
    if max_steps is not None:
        credit -= _cut_off(problem, features, decay, max_steps)
    errors = jnp.where(problem.reachable[:, None], errors, 0)
    to_come = jnp.where(problem.reachable[:, None], discounted_sum(problem, decay, errors), 0)
    return credit @ to_come


def moved(problem: Problem, rows: jax.Array, sampled: bool = False) -> jax.Array:
    """Where one step takes what lies in each state, (S, n)."""
    if is_dense(problem):
        return chain(problem, sampled).T @ rows
    state, _, next_state, *_ = problem.outcomes
    chance = outcome_chances(problem, sampled)[:, None]
    return jax.ops.segment_sum(chance * rows[state], next_state, problem.states)


def require_modest_work(problem: Problem, features: jax.Array, steps: int) -> None:
    size = problem.states**2 if is_dense(problem) else len(problem.outcomes.state)
    if (work := steps * max(size * features.shape[1], _LEAST_WORK)) > MOST_WORK:
        raise ValueError(
            f"max_steps is {steps}; times this problem's outcomes and the features that is "
            f"{work:.0e}, so keep it below {MOST_WORK:.0e}, or pass None"
        )


def _cut_off(problem: Problem, features: jax.Array, decay: Any, steps: int) -> jax.Array:
    """The trace that truncation throws away, by the state that it had reached, per step taken."""
    live = 1.0 - problem.terminal
    carry = jnp.asarray(problem.initial), jnp.zeros_like(features.T), jnp.zeros(())
    if is_dense(problem):
        sampled, target = chain(problem, sampled=True), chain(problem)
        block = sampled, target, decay, None, live
        while steps > 4 * max(problem.states, 256):  # doubling costs about as much as 2S steps
            if steps % 2:
                carry = _advance(features, block, carry)
            block, steps = _doubled(features, *block), steps // 2
        advance = partial(_advance, features, block)
    else:
        require_modest_work(problem, features, steps)
        advance = partial(_advance_sparsely, problem, features, decay)
    step = jax.checkpoint(lambda carry, _: (advance(carry), None), prevent_cse=False)
    (_, trace, length), _ = lax.scan(step, carry, length=steps)
    return trace / length


def _advance(features: jax.Array, block: Any, carry: Any) -> Any:
    """A block of steps has its two chains, its decay, and the trace and length that it adds."""
    (sampled, target, decay, added, lengths), (where, trace, length) = block, carry
    if added is None:
        trace = decay * (trace + features.T * where) @ target
    else:
        trace = decay * trace @ target + jnp.tensordot(where, added, 1)
    return where @ sampled, trace, length + where @ lengths


def _doubled(features: Any, sampled: Any, target: Any, decay: Any, added: Any, lengths: Any) -> Any:
    if added is None:
        added = decay * features[:, :, None] * target[:, None, :]
    added = decay * added @ target + jnp.tensordot(sampled, added, 1)
    # Without the division, the rounding in the rows' sums would be squared too.
    squares = [(square := x @ x) / square.sum(1, keepdims=True) for x in (sampled, target)]
    return *squares, decay**2, added, lengths + sampled @ lengths


def _advance_sparsely(problem: Problem, features: jax.Array, decay: Any, carry: Any) -> Any:
    where, trace, length = carry
    trace = decay * moved(problem, trace.T + features * where[:, None]).T
    length += where @ (1.0 - problem.terminal)
    return moved(problem, where[:, None], sampled=True)[:, 0], trace, length
