"""A run as one stream of steps that restarts itself, drawn a block at a time.

A step's random words depend only on the key and the step's number, so a trajectory is the same
whatever the block size, the precision, the device and the other streams drawn beside it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.fusion import any_in_batch, one_kernel
from dualtd_jax.problems.alias import lookup
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sampling.bits import Words, key_words, threefry
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.sampling.transition import Transition

MOST_SAMPLED_STEPS = 2**29

# The top bits of the counter say what its words are for, so that no two uses share any.
_RESTART, _FIRST_START = np.uint32(1 << 31), np.uint32(1 << 30)


class Stream(NamedTuple):
    """Where some runs stand. Every field but the last is (runs,)."""

    key: Words
    handle: jax.Array  # the current state's row in the problem's sampler
    deadline: jax.Array  # the number of the step that truncates this episode, modulo 2³²
    records: jax.Array  # errors that have come due
    blocks: jax.Array  # blocks drawn so far


class Block(NamedTuple):
    """The next steps of some runs, along the first axis of every field."""

    codes: jax.Array  # (runs, size): the outcome, with its bits inverted if the episode ends
    length: jax.Array  # the steps after this many are padding
    first_record: jax.Array
    first_step: jax.Array

    def due(self, budget: Budget) -> jax.Array:
        """For one run's block, whether an error is recorded after each step."""
        steps = self.first_step + jnp.arange(len(self.codes), dtype=jnp.uint32)
        return budget.is_due(self.codes < 0, steps)


def sample(
    problem: Problem,
    key: jax.Array,
    episodes: int | None = None,
    max_steps: int = 1000,
    *,
    total_steps: int | None = None,
) -> Transition:
    """The transitions that `simulate` learns from with the same key.

    Fields have shape (episodes * max_steps,), or (total_steps,). Episodes follow one another
    without gaps; if they end early, the rest is padding, with `valid` false.

    >>> from dualtd_jax.problems import random_mdp
    >>> steps = sample(random_mdp(), jax.random.key(0), episodes=2, max_steps=3)
    >>> steps.truncated.tolist()
    [False, False, True, False, False, True]
    """
    require_problem(problem)
    budget = Budget.of(episodes, total_steps, max_steps)
    if budget.most_steps > MOST_SAMPLED_STEPS:
        raise ValueError(
            f"episodes × max_steps or total_steps is {budget.most_steps:,}; sample at most "
            f"{MOST_SAMPLED_STEPS:,} steps, or use simulate, which does not keep them"
        )
    return _sample(problem, one_key(key), budget)


def one_key(key: Any) -> jax.Array:
    """The words of a single JAX key, (2,)."""
    dtype, shape = getattr(key, "dtype", None), np.shape(key)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and len(shape) == 1):
        raise ValueError(
            f"key is a {type(key).__name__} of shape {shape}; pass one key, "
            "jax.random.key(seed), and use jax.vmap for more"
        )
    return key_words(key)


@partial(jax.jit, static_argnames="budget")
def _sample(problem: Problem, key: jax.Array, budget: Budget) -> Transition:
    _, blocks = lax.scan(
        lambda stream, _: next_block(problem, stream, budget, fused=False),
        start(problem, key[None], budget),
        length=budget.most_blocks,
    )
    steps = decode(problem, blocks.codes.reshape(-1)[: budget.most_steps])
    valid = jnp.arange(budget.most_steps, dtype=jnp.int32) < blocks.length.sum(dtype=jnp.int32)
    return jax.tree.map(lambda field: jnp.where(valid, field, jnp.zeros_like(field)), steps)


def start(problem: Problem, keys: jax.Array, budget: Budget) -> Stream:
    """A stream for each row of key words, (runs, 2)."""
    key, zeros = (keys[:, 0], keys[:, 1]), jnp.zeros(len(keys), jnp.int32)
    handle = _draw_start(problem, threefry(key, (_FIRST_START, np.uint32(0))))
    deadline = jnp.full(len(keys), budget.max_steps - 1, jnp.uint32)
    return Stream(key, handle, deadline, zeros, jnp.zeros((), jnp.uint32))


def next_block(
    problem: Problem, stream: Stream, budget: Budget, fused: bool
) -> tuple[Stream, Block]:
    """Walk all the runs together: one chain alone would wait on memory at every step."""
    size = budget.block_size  # a power of two, so that a block shares its counter's high word
    high = stream.blocks >> (33 - size.bit_length())
    lows = stream.blocks * size + jnp.arange(size, dtype=jnp.uint32)
    sampler = problem.outcome_sampler

    def step(position: Any, low: jax.Array) -> tuple[Any, jax.Array]:
        (handle, progress), words = position
        outcome = sampler.draw(handle, words)
        handle = lookup(sampler.handles, lookup(problem.outcomes.next_state, outcome))
        ended = (handle == 0) | (progress[0] == low)
        due = budget.is_due(ended, low)

        def restart_and_count() -> tuple[Any, jax.Array]:
            deadline, records, length = progress
            fresh = _draw_start(problem, threefry(stream.key, (high | _RESTART, low)))
            last = due & (records == budget.records - 1)
            counted = (
                jnp.where(ended, low + np.uint32(budget.max_steps), deadline),
                records + (due & (records < budget.records)).astype(jnp.int32),
                jnp.where(last, (low % size + 1).astype(jnp.int32), length),
            )
            return (jnp.where(ended, fresh, handle), counted), jnp.where(ended, ~outcome, outcome)

        eventful = any_in_batch(ended | due)
        moved, code = lax.cond(eventful, restart_and_count, lambda: ((handle, progress), outcome))
        # Hashed a step ahead, the words are made while the walk waits on memory.
        return (moved, threefry(stream.key, (high, low + 1))), code

    kernel = one_kernel if fused else lambda function: function
    length = size * (stream.records < budget.records).astype(jnp.int32)
    position = (stream.handle, (stream.deadline, stream.records, length))
    words = threefry(stream.key, (high, lows[0]))
    (position, _), codes = kernel(partial(lax.scan, kernel(step)))((position, words), lows)
    handle, (deadline, records, length) = position
    block = Block(codes.T, length, stream.records, jnp.full(length.shape, lows[0]))
    return Stream(stream.key, handle, deadline, records, stream.blocks + 1), block


def decode(problem: Problem, codes: jax.Array) -> Transition:
    """The transitions that a block's codes stand for."""
    ended = codes < 0
    outcome = jnp.where(ended, ~codes, codes)
    state, action, next_state, _, reward, terminated = (
        lookup(field, outcome) for field in problem.outcomes
    )
    ratio: Any = 1.0
    if problem.behavior is not None:
        ratio = lookup(problem.policy, state, action) / lookup(problem.behavior, state, action)
    return Transition(
        state, reward, next_state, terminated, ended & ~terminated, action, None, ratio
    )


def _draw_start(problem: Problem, words: Words) -> jax.Array:
    state = problem.start_sampler.draw(problem.start_sampler.handles[0], words)
    return lookup(problem.outcome_sampler.handles, state)
