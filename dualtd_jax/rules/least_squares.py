"""The rule that solves for the TD fixed point of everything it has seen."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper, check_positive
from dualtd_jax.core.vectors import Sparse, dense, dot, row
from dualtd_jax.rules.increments import Increment, added
from dualtd_jax.rules.rule import (
    Rule,
    Sample,
    accumulating_trace,
    cleared,
    empty_trace,
    td_error,
)

MOST_FEATURES = 30_000  # the inverse then takes 3.6 GB in float32
_DAMPING = 1e-7  # about a rounding. More slows ill-conditioned features, and 1e-8 lets noise in


class Inverse(NamedTuple):
    trace: jax.Array
    matrix: jax.Array  # the transpose of ridge · (Σz(f − γf′)ᵀ + ε)⁻¹
    # The rest serve only in float32.
    residue: jax.Array  # what rounding has kept from the matrix
    extent: jax.Array  # each feature's largest size so far
    turn: jax.Array  # the feature to damp next


class LSTD(Rule):
    """LSTD(λ) (Boyan 2002), in the recursive form of Xu, He and Hu (2002). It has no step size.

    After every step, w solves Σδz = ε(w − w₀) over all steps so far, at a cost of k² each.

    ε is the extra setting `ridge`, 0.001 by default. For features given as an array, each
    one's is multiplied by the square of its largest entry, so that their units do not matter.
    """

    stored_name = "LSTD()"
    extra_settings: ClassVar[Mapping[str, float]] = {"ridge": 1e-3}
    applies_step_size = True
    shared_memory = Inverse._fields[1:]

    def init(self, weights: jax.Array) -> Inverse:
        if len(weights) > MOST_FEATURES:
            raise ValueError(
                f"LSTD keeps a matrix of {len(weights):,}² numbers; "
                f"use another rule above {MOST_FEATURES:,} features or states"
            )
        zeros, matrix = empty_trace(weights), jnp.eye(len(weights), dtype=weights.dtype)
        return Inverse(zeros, matrix, jnp.zeros_like(matrix), zeros, jnp.zeros((), jnp.int32))

    def increment(
        self, memory: Inverse, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, Inverse]:
        if weights.dtype != jnp.float64 and not isinstance(sample.features, Sparse):
            memory = _damped(memory, sample.features, hyper.ridge)
        trace, kept = accumulating_trace(memory.trace, sample, hyper)
        slope = sample.features - hyper.gamma * sample.next_features
        gain = dot(trace, memory.matrix)
        gain = gain * (1 / (hyper.ridge + dot(slope, gain)))  # Sherman and Morrison's formula
        memory = _less(memory, (memory.matrix * dense(slope)).sum(1), gain)
        return Increment(gain, td_error(weights, sample, hyper)), memory._replace(trace=kept)

    def restart(self, memory: Inverse, hyper: Hyper) -> Inverse:
        return memory._replace(trace=cleared(memory.trace, hyper))

    def check_settings(self, hyper: Hyper) -> None:
        check_positive("ridge", hyper.ridge)

    def _first_memory(self, weights: jax.Array, extent: Any) -> Inverse:
        memory = self.init(weights)
        if extent is None:
            return memory
        return memory._replace(matrix=memory.matrix / units(extent).astype(weights.dtype) ** 2)


def units(extent: Any) -> jax.Array:
    return jnp.where(extent > 0, extent, 1)


def _damped(memory: Inverse, features: jax.Array, ridge: Any) -> Inverse:
    """The memory after also being told, faintly, that one weight is right as it is.

    Along directions that no step tests, the inverse would stay large, and in float32 its rounding
    would swamp the rest. This shrinks it there too, and does not move the limit.
    """
    extent, turn = jnp.maximum(memory.extent, jnp.abs(features)), memory.turn
    strength = _DAMPING * len(features) * row(extent, turn) ** 2
    across, down = row(memory.matrix, turn), row(memory.matrix.T, turn)
    memory = _less(memory, down, across * (strength / (ridge + strength * row(across, turn))))
    return memory._replace(extent=extent, turn=jnp.where(turn + 1 < len(features), turn + 1, 0))


def _less(memory: Inverse, left: jax.Array, right: jax.Array) -> Inverse:
    residue = None if memory.matrix.dtype == jnp.float64 else memory.residue
    matrix, residue = added((memory.matrix, residue), [Increment(-left, right)])
    return memory._replace(matrix=matrix, residue=memory.residue if residue is None else residue)
