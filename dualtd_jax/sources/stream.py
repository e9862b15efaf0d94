"""Sampling a problem in plain JAX, a block of steps at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.bits import one_key
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sources import walk
from dualtd_jax.sources.budget import Budget

MOST_SAMPLED_STEPS = 2**29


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
    def block(position: walk.Position, number: jax.Array) -> tuple[walk.Position, PyTree]:
        position, *drawn = next_block(problem, budget, position, number)
        return position, drawn

    numbers = jnp.arange(budget.most_blocks, dtype=jnp.uint32)
    _, drawn = lax.scan(block, walk.start(problem, budget.limits, key), numbers)
    codes, valid = (field.reshape(-1)[: budget.most_steps] for field in drawn)
    steps = walk.decode(problem, codes)
    return jax.tree.map(lambda field: jnp.where(valid, field, jnp.zeros_like(field)), steps)


def block_clock(blocks: jax.Array, budget: Budget) -> walk.Clock:
    """The clock of each step in the block that follows so many."""
    size = budget.block_size  # a power of two, so that a block shares its clock's high word
    return blocks >> (33 - size.bit_length()), blocks * size + jnp.arange(size, dtype=jnp.uint32)


def next_block(
    problem: Problem, budget: Budget, position: walk.Position, number: jax.Array
) -> tuple[walk.Position, jax.Array, jax.Array]:
    """The position after a block, its steps' codes, and the mask of those within the run."""
    high, lows = clock = block_clock(number, budget)

    def step(position: walk.Position, drawn: PyTree) -> tuple[walk.Position, jax.Array]:
        return walk.advance(problem, budget.limits, position, (high, drawn[0]), drawn[1])

    position, codes = lax.scan(step, position, (lows, walk.step_bits(position.key, clock)))
    times = jnp.arange(budget.block_size, dtype=jnp.int32)
    last_record = jnp.where(walk.is_due(codes), times, -1).max()
    return position, codes, (position.records < budget.records) | (times <= last_record)
