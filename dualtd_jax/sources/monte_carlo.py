"""Monte Carlo estimates of a simulator's true values, at states that its behaviour visits."""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core import bits
from dualtd_jax.core.programs import is_tracing
from dualtd_jax.core.types import PyTree, Scalar
from dualtd_jax.core.xla import cpu_devices, on_device
from dualtd_jax.sources.samplers import SourceSampler
from dualtd_jax.sources.source import Simulator

_LONGEST_EPISODE = 10**5  # that states are sampled from
# Of the mean discount that remains: rollouts stop at the first, and are refused above the second.
_NEGLIGIBLE, _TOLERATED = 1e-4, 1e-3
_START, _VISIT, _CHOICE, _ROLLOUT = np.arange(4, dtype=np.uint32)  # what random bits are for


class Rollouts(NamedTuple):
    """The arguments of `monte_carlo_error`."""

    states: int
    rollouts: int
    horizon: int
    seed: int


class Estimates(NamedTuple):
    observations: jax.Array
    weights: jax.Array  # each state's share of the behaviour's visits
    values: jax.Array  # NaN if too many rollouts were cut off
    standard_error: jax.Array  # the weighted RMS of the values' own
    remaining: jax.Array  # the mean discount at which rollouts were cut off, 0 after terminating


def estimates(source: Simulator, gamma: Scalar, max_steps: int, plan: Rollouts) -> Estimates:
    """Raises ValueError if there are none, unless it is being traced."""
    behavior, target = (SourceSampler.of(x, acts=False) for x in (source, source.on_policy()))
    given = behavior, target, min(max_steps, _LONGEST_EPISODE), plan
    if is_tracing():
        return lax.stop_gradient(_estimates(*given, lax.stop_gradient(gamma)))
    found = _cached(*given, float(gamma), jnp.result_type(float))
    if found.remaining > _TOLERATED:
        raise ValueError(
            f"at gamma {gamma:g}, Monte Carlo cannot find the true values: after {plan.horizon:,} "
            f"steps, rollouts that have not terminated keep {found.remaining:.1%} of the weight. "
            "Lower gamma, or pass error=dtd.monte_carlo_error(horizon=...) with a longer horizon"
        )
    if not (np.isfinite(found.values).all() and np.isfinite(found.observations).all()):
        raise ValueError(
            "the source gave a reward or an observation that is not finite; "
            "find that step with dtd.sample"
        )
    return found


@lru_cache(256)
def _cached(
    behavior: SourceSampler,
    target: SourceSampler,
    max_steps: int,
    plan: Rollouts,
    gamma: float,
    precision: np.dtype,
) -> Estimates:
    with on_device(cpu_devices()[0]):  # so that every machine measures against the same values
        return jax.device_get(_estimates(behavior, target, max_steps, plan, gamma))


@partial(jax.jit, static_argnames="plan")
def _estimates(
    behavior: SourceSampler, target: SourceSampler, max_steps: int, plan: Rollouts, gamma: Scalar
) -> Estimates:
    numbers = jnp.arange(plan.states * plan.rollouts, dtype=jnp.uint32)
    keys = bits.threefry((jnp.uint32(plan.seed), jnp.uint32(0)), (numbers, np.uint32(0)))
    worlds, lengths = jax.vmap(partial(_visit, behavior, max_steps))(
        (keys[0][: plan.states], keys[1][: plan.states])
    )
    starts = jax.tree.map(lambda x: jnp.repeat(x, plan.rollouts, 0), worlds)
    returns, remaining = _returns(target, gamma, plan.horizon, starts, keys)
    returns, weights = returns.reshape(plan.states, -1), lengths / lengths.sum(dtype=float)
    values = jnp.where(remaining > _TOLERATED, jnp.nan, returns.mean(1))
    error = jnp.sqrt((weights * returns.var(1, ddof=1)).sum() / plan.rollouts)
    return Estimates(jax.vmap(behavior.observe)(worlds), weights, values, error, remaining)


def _visit(sampler: SourceSampler, max_steps: int, key: bits.Words) -> tuple[PyTree, jax.Array]:
    """One of an episode's worlds, by reservoir sampling, and the episode's length."""

    def step(carry: PyTree) -> PyTree:
        time, _, world, kept = carry
        is_kept = bits.uniform(bits.threefry(key, (_CHOICE, time)), 0) * (time + 1) < 1
        event = sampler.draw(world, None, bits.threefry(key, (_VISIT, time)))
        following, ended = sampler.arrival(event)
        return time + 1, ended, following, jax.tree.map(partial(jnp.where, is_kept), world, kept)

    world = sampler.init(bits.threefry(key, (_START, np.uint32(0))))
    first = jnp.uint32(0), False, world, world
    length, _, _, kept = lax.while_loop(lambda x: ~x[1] & (x[0] < max_steps), step, first)
    return kept, length


def _returns(
    sampler: SourceSampler, gamma: Scalar, horizon: int, worlds: PyTree, keys: bits.Words
) -> tuple[jax.Array, jax.Array]:
    """Each world's return, and the mean discount that remains. True values have no time limit."""

    def step(carry: PyTree) -> PyTree:
        time, discounts, returns, worlds = carry
        drawn = bits.threefry(keys, (_ROLLOUT, time))
        steps, worlds = jax.vmap(sampler.draw)(worlds, None, drawn)
        returns += jnp.where(discounts > 0, discounts * steps.reward, 0)
        return time + 1, jnp.where(steps.terminated, 0, gamma * discounts), returns, worlds

    def matters(carry: PyTree) -> jax.Array:
        return (carry[0] < horizon) & (carry[1].mean() > _NEGLIGIBLE)

    ones = jnp.ones(len(keys[0]))
    _, discounts, returns, _ = lax.while_loop(
        matters, step, (jnp.uint32(0), ones, 0 * ones, worlds)
    )
    return returns, discounts.mean()
