"""Sampling in plain JAX, a block of steps at a time."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.bits import one_key
from dualtd_jax.core.programs import is_tracing
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import cpu_devices, on_device
from dualtd_jax.problems.alias import lookup
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sources import walk
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import Outcome, Sampler, sampler_of
from dualtd_jax.sources.source import Simulator

MOST_SAMPLED_STEPS = 2**29


@on_any_mesh
def sample(
    problem: Problem | Simulator,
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
    sampler, budget = sampler_of(problem), Budget.of(episodes, total_steps, max_steps)
    if budget.most_steps > MOST_SAMPLED_STEPS:
        raise ValueError(
            f"episodes × max_steps or total_steps is {budget.most_steps:,}; sample at most "
            f"{MOST_SAMPLED_STEPS:,} steps, or use simulate, which does not keep them"
        )
    # An accelerator takes a hundred times as long over each step of one trajectory.
    with nullcontext() if is_tracing() else on_device(cpu_devices()[0]):
        return _sample(sampler, one_key(key), budget)


@partial(jax.jit, static_argnames="budget")
def _sample(sampler: Sampler, key: jax.Array, budget: Budget) -> Transition:
    def block(position: walk.Position, number: jax.Array) -> tuple[walk.Position, Transition]:
        position, drawn, valid = next_block(sampler, budget, position, number)

        def or_padding(drawn: walk.Drawn, valid: jax.Array) -> Transition:
            step = drawn.transition(sampler)
            return jax.tree.map(lambda field: jnp.where(valid, field, jnp.zeros_like(field)), step)

        return position, jax.vmap(or_padding)(drawn, valid)

    numbers = jnp.arange(budget.most_blocks, dtype=jnp.uint32)
    _, steps = lax.scan(block, walk.start(sampler, budget.limits, key), numbers)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: budget.most_steps], steps)


def block_clock(blocks: jax.Array, budget: Budget) -> walk.Clock:
    """The clock of each step in the block that follows so many."""
    size = budget.block_size  # a power of two, so that a block shares its clock's high word
    return blocks >> (33 - size.bit_length()), blocks * size + jnp.arange(size, dtype=jnp.uint32)


def next_block(
    sampler: Sampler, budget: Budget, position: walk.Position, number: jax.Array
) -> tuple[walk.Position, walk.Drawn, jax.Array]:
    """The position after a block, its steps, and the mask of those within the run."""
    high, lows = clock = block_clock(number, budget)
    problem = sampler.problem

    def step(position: walk.Position, given: PyTree) -> tuple[walk.Position, PyTree]:
        position, drawn = walk.advance(sampler, budget.limits, position, (high, given[0]), given[1])
        # With more than one number a step, XLA no longer compiles the loop as one kernel.
        return position, drawn if problem is None else walk.packed(drawn.event.number, *drawn[1:])

    position, drawn = lax.scan(step, position, (lows, walk.step_bits(position.key, clock)))
    if problem is not None:
        outcomes, *flags = walk.unpacked(drawn)
        states = (
            lookup(x, outcomes) for x in (problem.outcomes.state, problem.outcomes.next_state)
        )
        drawn = walk.Drawn(Outcome(outcomes, *states), *flags)
    times = jnp.arange(budget.block_size, dtype=jnp.int32)
    last_record = jnp.where(drawn.due, times, -1).max()
    return position, drawn, (position.records < budget.records) | (times <= last_record)
