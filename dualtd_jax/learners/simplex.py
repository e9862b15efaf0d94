"""When a dual learner projects its weights onto the simplex, and what it records in doing so."""

from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from dualtd_jax.core import checks
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Flag
from dualtd_jax.core.vectors import when
from dualtd_jax.learners.projections import onto_simplex
from dualtd_jax.learners.state import LearnerState

Timing: TypeAlias = str | int | None  # "step", "episode", "end", a number of steps, or never


class Projections(NamedTuple):
    """The dual learner's `state.extra`."""

    peak: jax.Array  # the largest |w| before any projection, which shows a divergence that it hides
    steps_since: jax.Array  # the last projection, if one is due every so many steps

    @classmethod
    def none_yet(cls, weights: jax.Array) -> Self:
        return cls(jnp.zeros((), weights.dtype), jnp.zeros((), jnp.int32))


def checked_timing(project: object) -> Timing:
    if not isinstance(project, str):
        return None if project is None else checks.whole_number("project", project)
    if project not in ("step", "episode", "end"):
        raise ValueError(
            f"project is {project!r}; pass 'step', 'episode', 'end', a number of steps or None"
        )
    return project


def projected_if_due(timing: Timing, state: LearnerState, step: Transition) -> LearnerState:
    due: Flag = timing == "step"
    if timing == "episode":
        due = step.terminated | step.truncated
    elif isinstance(timing, int):
        since = when(step.valid, lambda since: since + 1, state.extra.steps_since)
        due = since == timing
        state = state._replace(extra=state.extra._replace(steps_since=jnp.where(due, 0, since)))
        return jax.lax.cond(due & step.valid, projected, lambda state: state, state)
    return when(due & step.valid, projected, state)


def projected(state: LearnerState) -> LearnerState:
    weights, largest = onto_simplex(state.weights)
    # This ignores a NaN, which the weights themselves keep.
    peak = jnp.where(largest > state.extra.peak, largest, state.extra.peak)
    residue = state.residue
    if residue is not None:
        # The weights that stay positive should all move equally, so any difference is rounding.
        positive, moved = weights > 0, state.weights - weights
        common = jnp.where(positive, moved, 0).sum() / positive.astype(weights.dtype).sum()
        residue = jnp.where(positive, residue + (moved - common), 0)
    return state._replace(weights=weights, residue=residue, extra=state.extra._replace(peak=peak))


def as_one_step(steps: Transition) -> Transition:
    """For the timing, a step of parallel streams is one step, which ends an episode if any does."""
    ended = ((steps.terminated | steps.truncated) & steps.valid).any()
    return Transition(0, 0, 0, ended, valid=steps.valid.any())
