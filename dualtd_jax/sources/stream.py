"""Runs drawn by XLA, a block of steps at a time."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.bits import one_key
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.xla import any_in_batch
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sources import walk
from dualtd_jax.sources.budget import Budget

MOST_SAMPLED_STEPS = 2**29


class Stream(NamedTuple):
    position: walk.Position  # of arrays (runs,)
    blocks: jax.Array  # drawn so far


class Block(NamedTuple):
    """The next steps of some runs, along the first axis of every field."""

    codes: jax.Array  # (runs, size), for `walk.decode`
    length: jax.Array  # the steps after this many are padding
    first_record: jax.Array


@on_any_mesh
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


@partial(jax.jit, static_argnames="budget")
def _sample(problem: Problem, key: jax.Array, budget: Budget) -> Transition:
    _, blocks = lax.scan(
        lambda stream, _: next_block(problem, stream, budget),
        start(problem, key[None], budget),
        length=budget.most_blocks,
    )
    steps = walk.decode(problem, blocks.codes.reshape(-1)[: budget.most_steps])
    valid = jnp.arange(budget.most_steps, dtype=jnp.int32) < blocks.length.sum(dtype=jnp.int32)
    return jax.tree.map(lambda field: jnp.where(valid, field, jnp.zeros_like(field)), steps)


def start(problem: Problem, keys: jax.Array, budget: Budget) -> Stream:
    """A stream for each row of key words, (runs, 2)."""
    position = jax.vmap(partial(walk.start, problem, budget.limits))(keys)
    return Stream(position, jnp.zeros((), jnp.uint32))


def block_clock(blocks: jax.Array, budget: Budget) -> walk.Clock:
    """The clock of each step in the block that follows so many."""
    size = budget.block_size  # a power of two, so that a block shares its clock's high word
    return blocks >> (33 - size.bit_length()), blocks * size + jnp.arange(size, dtype=jnp.uint32)


def next_block(problem: Problem, stream: Stream, budget: Budget) -> tuple[Stream, Block]:
    """Walk all the runs together: one chain alone would wait on memory at every step."""
    size, (high, lows) = budget.block_size, block_clock(stream.blocks, budget)

    def step(carry: tuple[walk.Position, jax.Array], drawn: tuple) -> tuple[tuple, jax.Array]:
        (position, length), (low, words) = carry, drawn
        move = walk.move(problem, position, low, walk.draw(problem, position, words))

        def settled() -> tuple[tuple, jax.Array]:
            after, code, last = walk.settle(problem, budget.limits, position, move, (high, low))
            return (after, jnp.where(last, (low % size + 1).astype(jnp.int32), length)), code

        plain = (position._replace(state=move.next_state), length), move.outcome
        return lax.cond(any_in_batch(move.eventful), settled, lambda: plain)

    first_record = stream.position.records
    length = size * (first_record < budget.records).astype(jnp.int32)
    words = walk.words(stream.position, (high, lows[:, None]))
    (position, length), codes = lax.scan(step, (stream.position, length), (lows, words))
    return Stream(position, stream.blocks + 1), Block(codes.T, length, first_record)
