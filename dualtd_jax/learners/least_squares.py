"""The rule that solves for the TD fixed point of everything it has seen."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.hyper import Hyper, check_positive
from dualtd_jax.learners.increments import Increment
from dualtd_jax.learners.rules import (
    Rule,
    Sample,
    accumulating_trace,
    cleared,
    empty_trace,
    td_error,
)
from dualtd_jax.learners.vectors import dense, dot

MOST_FEATURES = 30_000  # the inverse then takes 3.6 GB in float32


class Inverse(NamedTuple):
    trace: jax.Array
    matrix: jax.Array  # the transpose of ridge · (Σz(f − γf′)ᵀ + εI)⁻¹


class LSTD(Rule):
    """LSTD(λ) (Boyan 2002), in the recursive form of Xu, He and Hu (2002). It has no step size.

    After every step, w solves Σδz = ε(w − w₀) over all steps so far, at a cost of k² each.

    ε is the extra setting `ridge`, 0.001 by default. For features given as an array, it is
    multiplied by the square of their largest entry, so that their units do not matter.
    """

    extra_settings: ClassVar[Mapping[str, float]] = {"ridge": 1e-3}
    applies_step_size = True
    shared_memory = ("matrix",)

    def init(self, weights: jax.Array) -> Inverse:
        if len(weights) > MOST_FEATURES:
            raise ValueError(
                f"LSTD keeps a matrix of {len(weights):,}² numbers; "
                f"use another rule above {MOST_FEATURES:,} features or states"
            )
        return Inverse(empty_trace(weights), jnp.eye(len(weights), dtype=weights.dtype))

    def increment(
        self, memory: Inverse, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, Inverse]:
        trace, kept = accumulating_trace(memory.trace, sample, hyper)
        slope = sample.features - hyper.gamma * sample.next_features
        gain = dot(trace, memory.matrix)
        gain = gain * (1 / (hyper.ridge + dot(slope, gain)))  # Sherman and Morrison's formula
        matrix = memory.matrix - (memory.matrix * dense(slope)).sum(1, keepdims=True) * gain
        return Increment(gain, td_error(weights, sample, hyper)), Inverse(kept, matrix)

    def restart(self, memory: Inverse, hyper: Hyper) -> Inverse:
        return memory._replace(trace=cleared(memory.trace, hyper))

    def check_settings(self, hyper: Hyper) -> None:
        check_positive("ridge", hyper.ridge)

    def _first_memory(self, weights: jax.Array, extent: Any) -> Inverse:
        memory = self.init(weights)
        if extent is None:
            return memory
        largest = jnp.asarray(extent, weights.dtype).max()
        return memory._replace(matrix=memory.matrix / jnp.where(largest > 0, largest, 1) ** 2)
