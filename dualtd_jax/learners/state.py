"""What a built-in learner carries from step to step."""

from typing import NamedTuple

import jax

from dualtd_jax.core.bits import Words
from dualtd_jax.core.types import Flag, PyTree
from dualtd_jax.core.vectors import when
from dualtd_jax.rules.step_sizes import count_up


class LearnerState(NamedTuple):
    """A built-in learner's state.

    `weights` is v, M or w, for control q or H, and for a network its parameters.
    """

    # Saved states name these fields, so they cannot be renamed.
    weights: PyTree
    memory: PyTree  # the rule's memory, which for TD(λ) is the eligibility trace
    steps: jax.Array  # the number of updates so far, which stops at the largest int32
    residue: PyTree  # the compensation term of the weights' Kahan summation; None in float64
    statistics: PyTree  # the running statistics of the default step size
    peak_error: jax.Array  # the largest |δ| so far, unless the steps cannot overshoot
    extra: PyTree = None  # the representation's own state
    optimizer_state: PyTree = None
    random_bits: Words | None = None  # the generator's state, for a rule that `uses_random_bits`

    def counted(self, valid: Flag) -> "LearnerState":
        return self._replace(steps=when(valid, count_up, self.steps))


class Streams(LearnerState):
    """The state of parallel streams that share their weights.

    Each stream has a row of its own in `memory`, `statistics`, `peak_error` and `random_bits`.
    """

    __slots__ = ()


def step_shape(state: object) -> tuple[int, ...]:
    """The shape of the rewards that one update takes."""
    return state.peak_error.shape[:1] if isinstance(state, Streams) else ()
