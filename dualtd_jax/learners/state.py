"""What a built-in learner carries from step to step."""

from typing import Any, NamedTuple

import jax

from dualtd_jax.core.vectors import when
from dualtd_jax.rules.step_sizes import count_up


class LearnerState(NamedTuple):
    """A built-in learner's state. `weights` is v, M or w, and for control q or H."""

    weights: jax.Array
    memory: Any  # the rule's; for TD(λ), the trace
    steps: jax.Array  # updates so far, which stops at the largest int32
    residue: Any  # what float32 rounded away from the weights; None in float64
    statistics: Any  # what the default step size has seen
    peak_error: jax.Array  # the largest TD error, unless the steps cannot overshoot
    extra: Any = None  # the representation's own
    optimizer_state: Any = None

    def counted(self, valid: Any) -> "LearnerState":
        return self._replace(steps=when(valid, count_up, self.steps))


class Streams(LearnerState):
    """The state of parallel streams. Each has a row in `statistics`, `peak_error` and its trace."""

    __slots__ = ()


def step_shape(state: Any) -> tuple[int, ...]:
    """The shape of the rewards that one update takes."""
    return state.peak_error.shape[:1] if isinstance(state, Streams) else ()
