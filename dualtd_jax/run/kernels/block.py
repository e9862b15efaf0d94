"""A block of sampled steps, which kernels fold into the runs that share them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import row
from dualtd_jax.run import scan
from dualtd_jax.run.task import Step
from dualtd_jax.sources import walk
from dualtd_jax.sources.samplers import Outcome, ProblemSampler
from dualtd_jax.translator.code import INT32

_REALS = "reward", "ratio"


class Block(NamedTuple):
    """A row of steps for each seed. The fields that every rule reads are already looked up."""

    length: Any
    integers: Any  # each step's code, state and next state
    reals: Any  # its reward and, off policy, its ratio

    @classmethod
    def empty(cls, sampler: ProblemSampler, dtype: np.dtype, shape: tuple[int, ...]) -> "Block":
        """`shape` is that of the steps, with the seeds first."""
        reals = np.zeros((*shape, 1 + (sampler.problem.behavior is not None)), dtype)
        return cls(np.zeros(shape[0], INT32), np.zeros((*shape, 3), INT32), reals)

    def reals_of(self, transition: Transition) -> list[Any]:
        return [getattr(transition, name) for name in _REALS[: self.reals.shape[-1]]]


def step_at(source: tuple[ProblemSampler, Block], time: jax.Array) -> Step:
    """A step from one seed's row of a block."""
    sampler, block = source
    code, *states = row(block.integers, time)
    outcome, *flags = walk.unpacked(code)
    drawn = walk.Drawn(Outcome(outcome, *states), *flags)
    step = scan.as_step(sampler, drawn, time < block.length)
    reals = dict(zip(_REALS, row(block.reals, time), strict=False))
    eventful = walk.is_eventful(code)  # The inner loop then tests both flags at once.
    return step._replace(transition=step.transition._replace(**reals), eventful=eventful)
