"""Checking a user's source on first use: its steps as a CPU kernel, beside the same in JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import NO_BITS
from dualtd_jax.core.types import PyTree
from dualtd_jax.run.kernels.cache import fall_back, have_compiled, once_per_structure
from dualtd_jax.run.kernels.trial import Trial, largest_finite
from dualtd_jax.run.task import Task
from dualtd_jax.sources.samplers import Sampler, SourceSampler
from dualtd_jax.translator import native
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign, call

_STEPS = 256


def passes(sampler: Sampler, task: Task) -> bool:
    """Whether a user's source draws the same steps in a kernel as it does in JAX."""
    if not isinstance(sampler, SourceSampler) or sampler.source.is_built_in():
        return True
    bits = np.random.default_rng(0).integers(2**32, size=(_STEPS, 4), dtype=np.uint32)
    actions = (bits[:, 0] % task.learner.actions).astype(np.int32) if task.acts else None
    worlds, *expected = jax.eval_shape(_rollout, sampler, actions, bits)
    if (trial := _compiled((sampler, worlds, actions, bits, expected))) is None:
        return False
    if trial.passed is None and have_compiled(task, trial.function):
        rollout = jax.jit(_rollout).lower(sampler, actions, bits).compile()
        worlds, *expected = jax.device_get(rollout(sampler, actions, bits))
        found = jax.tree.map(np.zeros_like, expected)
        native.run([trial.function.bound_to((sampler, worlds, actions, bits, found), slots=1)])
        trial.passed = all(
            np.allclose(ours, theirs, 1e-4, 1e-5 * largest_finite(1.0 * theirs), equal_nan=True)
            for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True)
        )
        if not trial.passed:
            fall_back(
                (sampler, task), "its source gave other steps in a kernel. Please report this"
            )
    return bool(trial.passed)


def _step(sampler: Sampler, world: PyTree, action: PyTree, bits: jax.Array) -> PyTree:
    return [sampler.draw(world, action, (bits[0], bits[1])), sampler.init((bits[2], bits[3]))]


def _rollout(sampler: Sampler, actions: PyTree, bits: jax.Array) -> PyTree:
    """Each step's world, its event, and the world that a restart would bring."""

    def step(world: PyTree, given: PyTree) -> PyTree:
        event, fresh = _step(sampler, world, *given)
        following, ended = sampler.arrival(event)
        return jax.tree.map(partial(jnp.where, ended), fresh, following), (world, event, fresh)

    return jax.lax.scan(step, sampler.init(NO_BITS), (actions, bits))[1]


@once_per_structure
def _compiled(shapes: PyTree) -> Trial:
    code = Assembly(native.vector_bytes())
    sampler, *by_step = arguments = code.parameters(shapes)
    with code.loop(0, _STEPS) as time:
        *given, found = jax.tree.map(lambda x: x.at(time), by_step)
        assign(code, found, call(code, _step, sampler, *given))
    return Trial(native.Function(code, arguments))
