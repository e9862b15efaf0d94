"""TD(λ), and the accumulating eligibility trace that other rules also use."""

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.vectors import Vector
from dualtd_jax.rules.increments import Increment
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.sample import Sample, td_error
from dualtd_jax.rules.standard_form import StandardForm


class TD(Rule):
    """TD(λ) with accumulating traces, equations 1 to 6 of the paper.

    δ = signal + (γf′ − f)·w,   z ← ρ(γλz + f),   w ← w + αδz

    With `hyper.traceless`, the stored trace is neither read nor written.
    """

    name, stored_name = "td", "TD()"
    standard_form = StandardForm()
    direction_is_trace = shares_trace = changes_only_visited_row = _defers_trace = True

    def increment(
        self, memory: jax.Array, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, jax.Array]:
        error = td_error(weights, sample, hyper)
        trace, memory = accumulating_trace(memory, sample, hyper)
        return Increment(trace, error), memory

    def restart(self, memory: jax.Array, hyper: Hyper) -> jax.Array:
        return cleared(memory, hyper)


def accumulating_trace(stored: jax.Array, sample: Sample, hyper: Hyper) -> tuple[Vector, jax.Array]:
    """This step's trace ρ(γλz + f), and the trace to store. At λ = 0 the stored one is unused."""
    if hyper.traceless:
        return sample.ratio * sample.features, stored
    trace = sample.ratio * (hyper.gamma * hyper.lam * stored + sample.features)
    return trace, trace


def cleared(stored: jax.Array, hyper: Hyper) -> jax.Array:
    return stored if hyper.traceless else jnp.zeros_like(stored)
