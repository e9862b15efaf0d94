"""A step size that is cut wherever an update might overshoot its target."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper, check_positive
from dualtd_jax.core.vectors import Sparse, length
from dualtd_jax.rules.increments import Increment
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.sample import Sample, td_error
from dualtd_jax.rules.step_sizes import DefaultStep, UnitStep
from dualtd_jax.rules.td import accumulating_trace, cleared


class ObGD(Rule):
    """TD(λ) with overshooting-bounded gradient descent (Elsayed, Vasan and Mahmood 2024).

    w ← w + αδz / max(1, ακ max(|δ|, 1) ‖z‖₁)

    It is meant for networks that learn from one stream. Its extra setting is `kappa`, 2 by default,
    and its default step size is 1.
    """

    name, stored_name = "obgd", "ObGD()"
    extra_settings: ClassVar[Mapping[str, float]] = {"kappa": 2.0}
    reads_step_size = applies_step_size = True

    def increment(
        self, memory: jax.Array, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, jax.Array]:
        error, size = td_error(weights, sample, hyper), sample.step_size
        trace, memory = accumulating_trace(memory, sample, hyper)
        norm = length(trace) if isinstance(trace, Sparse) else jnp.abs(trace).sum()
        # A matrix has an error for each column. One size for all keeps its rows distributions.
        overshoot = size * hyper.kappa * jnp.maximum(jnp.abs(error).max(), 1) * norm
        return Increment(trace, error * (size / jnp.maximum(overshoot, 1))), memory

    def restart(self, memory: jax.Array, hyper: Hyper) -> jax.Array:
        return cleared(memory, hyper)

    def check_settings(self, hyper: Hyper) -> None:
        check_positive("kappa", hyper.kappa)

    def default_step(self, tabular: bool, on_simplex: bool) -> DefaultStep:
        return UnitStep()
