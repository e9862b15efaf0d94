"""Least-squares TD, which solves for the TD fixed point of all the steps so far."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper, check_positive
from dualtd_jax.core.types import Array
from dualtd_jax.core.vectors import Sparse, dense, dot, row
from dualtd_jax.rules.increments import Increment, added
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.sample import Sample, td_error
from dualtd_jax.rules.standard_form import StandardForm, feature_units
from dualtd_jax.rules.td import accumulating_trace, cleared

MOST_FEATURES = 30_000  # the inverse then takes 3.6 GB in float32
# About float32's rounding error. More slows ill-conditioned features, and 1e-8 lets noise in.
_DAMPING = 1e-7


class Inverse(NamedTuple):
    trace: jax.Array
    matrix: jax.Array  # the transpose of ridge · (Σz(f − γf′)ᵀ + ε)⁻¹
    # The other fields are used only in float32.
    residue: jax.Array  # the compensation term of the matrix's Kahan summation
    extent: jax.Array  # each feature's largest magnitude so far
    turn: jax.Array  # the feature to damp next


class LSTD(Rule):
    """LSTD(λ) (Boyan 2002), in the recursive form of Xu, He and Hu (2002). It has no step size.

    After every step, w solves Σδz = ε(w − w₀) over all steps so far, at a cost of k² each.

    ε is the extra setting `ridge`, 0.001 by default. If the features are an array, each feature's
    ε is multiplied by the square of its largest entry, so that the features' units do not matter.
    """

    name, stored_name = "lstd", "LSTD()"
    standard_form = StandardForm(update="lstd")
    extra_settings: ClassVar[Mapping[str, float]] = {"ridge": 1e-3}
    applies_step_size = needs_linear_values = True
    shared_memory = Inverse._fields[1:]

    def init(self, weights: jax.Array) -> Inverse:
        if len(weights) > MOST_FEATURES:
            raise ValueError(
                f"LSTD keeps a matrix of {len(weights):,}² numbers; "
                f"use another rule above {MOST_FEATURES:,} features or states"
            )
        zeros, matrix = super().init(weights), jnp.eye(len(weights), dtype=weights.dtype)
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
        memory = _minus_outer(memory, (memory.matrix * dense(slope)).sum(1), gain)
        return Increment(gain, td_error(weights, sample, hyper)), memory._replace(trace=kept)

    def restart(self, memory: Inverse, hyper: Hyper) -> Inverse:
        return memory._replace(trace=cleared(memory.trace, hyper))

    def check_settings(self, hyper: Hyper) -> None:
        check_positive("ridge", hyper.ridge)

    def first_memory(self, weights: jax.Array, extent: Array | None) -> Inverse:
        memory = self.init(weights)
        if extent is None:
            return memory
        units = feature_units(extent).astype(weights.dtype)
        return memory._replace(matrix=memory.matrix / units**2)


def _damped(memory: Inverse, features: jax.Array, ridge: jax.Array) -> Inverse:
    """Add to the inverse a small ridge penalty on changes of one weight, taking each in turn.

    The inverse stays large along directions that the features never take, and in float32 its
    rounding would swamp the rest. The penalty shrinks it there too, without moving the limit.
    """
    extent, turn = jnp.maximum(memory.extent, jnp.abs(features)), memory.turn
    strength = _DAMPING * len(features) * row(extent, turn) ** 2
    across, down = row(memory.matrix, turn), row(memory.matrix.T, turn)
    memory = _minus_outer(
        memory, down, across * (strength / (ridge + strength * row(across, turn)))
    )
    return memory._replace(extent=extent, turn=jnp.where(turn + 1 < len(features), turn + 1, 0))


def _minus_outer(memory: Inverse, left: jax.Array, right: jax.Array) -> Inverse:
    residue = None if memory.matrix.dtype == jnp.float64 else memory.residue
    matrix, residue = added((memory.matrix, residue), [Increment(-left, right)])
    return memory._replace(matrix=matrix, residue=memory.residue if residue is None else residue)
