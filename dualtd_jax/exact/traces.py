"""Expectations of eligibility traces, over episodes whose ends reset the trace."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.types import Array, Scalar
from dualtd_jax.exact.moves import is_dense
from dualtd_jax.exact.solutions import chain, discounted_sum, outcome_chances, update_weights
from dualtd_jax.problems.problem import Problem

MOST_WORK = 10**12  # steps × outcomes × features, on a problem too large to square
_LEAST_WORK = 10**4  # the least work that a step is counted as


# The state distribution (S,), the expected trace by state (k, S), and the expected steps so far.
Carry = tuple[jax.Array, jax.Array, jax.Array]


class _Block(NamedTuple):
    """The effect of a block of steps, which repeated squaring makes longer."""

    sampled: jax.Array  # the behaviour policy's transition matrix, (S, S)
    target: jax.Array  # the target policy's, (S, S)
    decay: Scalar
    added: jax.Array | None  # the trace added from each state, (S, k, S); None for a single step
    lengths: jax.Array  # the expected steps before termination from each state, (S,)


def following(problem: Problem, columns: jax.Array) -> jax.Array:
    """Each column's expectation at the next state, (S, n), with 0 for a step that terminates."""
    state, _, next_state, *_, terminated = problem.outcomes
    if is_dense(problem):
        return chain(problem) @ jnp.where(problem.terminal[:, None], 0, columns)
    probability = jnp.where(terminated, 0, outcome_chances(problem))
    return jax.ops.segment_sum(probability[:, None] * columns[next_state], state, problem.states)


def trace_times(
    problem: Problem,
    features: jax.Array,
    errors: jax.Array,
    decay: Scalar,
    max_steps: int | None,
    weights: Array | None = None,
) -> jax.Array:
    """E[zδ], (k, n), for the trace z of `features` and each column δ of expected TD `errors`.

    A state's features are credited with all the errors that follow it, discounted by `decay`, minus
    those that would have come after the episode was truncated. `weights` replace the distribution
    D.
    """
    features = jnp.where(problem.terminal[:, None], 0, features)
    credit = features.T * (update_weights(problem, max_steps) if weights is None else weights)
    if max_steps is not None:
        credit -= _truncated_trace(problem, features, decay, max_steps)
    errors = jnp.where(problem.reachable[:, None], errors, 0)
    future_errors = jnp.where(problem.reachable[:, None], discounted_sum(problem, decay, errors), 0)
    return credit @ future_errors


def moved(problem: Problem, rows: jax.Array, sampled: bool = False) -> jax.Array:
    """Push a row of mass per state forward by one step: (ΠP)ᵀ @ rows, (S, n)."""
    if is_dense(problem):
        return chain(problem, sampled).T @ rows
    state, _, next_state, *_ = problem.outcomes
    probability = outcome_chances(problem, sampled)[:, None]
    return jax.ops.segment_sum(probability * rows[state], next_state, problem.states)


def require_modest_work(problem: Problem, features: jax.Array, steps: int) -> None:
    size = problem.states**2 if is_dense(problem) else len(problem.outcomes.state)
    if (work := steps * max(size * features.shape[1], _LEAST_WORK)) > MOST_WORK:
        raise ValueError(
            f"max_steps is {steps}; times this problem's outcomes and the features that is "
            f"{work:.0e}, so keep it below {MOST_WORK:.0e}, or pass None"
        )


def _truncated_trace(problem: Problem, features: jax.Array, decay: Scalar, steps: int) -> jax.Array:
    """The expected trace that truncation discards, by final state and per step taken, (k, S)."""
    live = 1.0 - problem.terminal
    carry = jnp.asarray(problem.initial), jnp.zeros_like(features.T), jnp.zeros(())
    if is_dense(problem):
        block = _Block(chain(problem, sampled=True), chain(problem), decay, None, live)
        while steps > 4 * max(problem.states, 256):  # doubling costs about as much as 2S steps
            if steps % 2:
                carry = _advance(features, block, carry)
            block, steps = _doubled(features, block), steps // 2
        advance = partial(_advance, features, block)
    else:
        require_modest_work(problem, features, steps)
        advance = partial(_advance_sparsely, problem, features, decay)
    step = jax.checkpoint(lambda carry, _: (advance(carry), None), prevent_cse=False)
    (_, trace, length), _ = lax.scan(step, carry, length=steps)
    return trace / length


def _advance(features: jax.Array, block: _Block, carry: Carry) -> Carry:
    (sampled, target, decay, added, lengths), (distribution, trace, length) = block, carry
    if added is None:
        trace = decay * (trace + features.T * distribution) @ target
    else:
        trace = decay * trace @ target + jnp.tensordot(distribution, added, 1)
    return distribution @ sampled, trace, length + distribution @ lengths


def _doubled(features: jax.Array, block: _Block) -> _Block:
    sampled, target, decay, added, lengths = block
    if added is None:
        added = decay * features[:, :, None] * target[:, None, :]
    added = decay * added @ target + jnp.tensordot(sampled, added, 1)
    # Renormalise, or the rounding errors in the row sums would compound.
    squares = [(square := x @ x) / square.sum(1, keepdims=True) for x in (sampled, target)]
    return _Block(squares[0], squares[1], decay**2, added, lengths + sampled @ lengths)


def _advance_sparsely(problem: Problem, features: jax.Array, decay: Scalar, carry: Carry) -> Carry:
    distribution, trace, length = carry
    trace = moved(problem, trace.T + features * distribution[:, None]).T * decay
    length += distribution @ (1.0 - problem.terminal)
    return moved(problem, distribution[:, None], sampled=True)[:, 0], trace, length
