"""TD(λ) with replacing, dutch and emphatic eligibility traces."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.vectors import dot, without
from dualtd_jax.rules.increments import Increment
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.sample import Sample, td_error
from dualtd_jax.rules.standard_form import StandardForm
from dualtd_jax.rules.step_sizes import DefaultStep, VisitStep
from dualtd_jax.rules.td import TD, accumulating_trace, cleared


class ReplacingTD(TD):
    """TD(λ) with replacing traces (Singh and Sutton 1996).

    zᵢ ← ρfᵢ where fᵢ is not 0, and ργλzᵢ elsewhere

    It is meant for tables and sparse features. Where no feature is ever 0, it is TD(0).
    """

    name, stored_name = "replacing", "ReplacingTD()"
    standard_form = StandardForm(trace="replacing")
    direction_is_trace = _defers_trace = True

    def increment(
        self, memory: jax.Array, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, jax.Array]:
        if not hyper.traceless:
            memory = without(memory, sample.features)
        return super().increment(memory, weights, sample, hyper)


class Dutch(NamedTuple):
    trace: jax.Array  # e, which includes the step sizes
    old_value: jax.Array  # the value of this step's state before the previous step's update


class TrueOnlineTD(Rule):
    """True online TD(λ) (van Seijen and Sutton 2014), which equals the online λ-return algorithm.

    e ← ρ(γλe + α(1 − ργλe·f)f),   w ← w + δe + (f·w − f·w_old)(e − αρf)

    This is the form of van Hasselt, Mahmood and Sutton (2014), in which α may vary and ρ applies.
    """

    name, stored_name = "true_online", "TrueOnlineTD()"
    standard_form = StandardForm()
    reads_step_size = applies_step_size = direction_is_trace = needs_linear_values = True

    def init(self, weights: jax.Array) -> Dutch:
        return Dutch(super().init(weights), jnp.zeros(weights.shape[1:], weights.dtype))

    def increment(
        self, memory: Dutch, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[list[Increment], Dutch]:
        features, size = sample.features, sample.ratio * sample.step_size
        error = td_error(weights, sample, hyper)
        if hyper.traceless:
            return [Increment(size * features, error)], memory
        carried = sample.ratio * hyper.gamma * hyper.lam * memory.trace
        trace = carried + size * (1 - dot(features, carried)) * features
        shift = dot(features, weights) - memory.old_value
        terms = [Increment(trace, error + shift), Increment(features, -size * shift)]
        return terms, Dutch(trace, dot(sample.next_features, weights))

    def restart(self, memory: Dutch, hyper: Hyper) -> Dutch:
        return Dutch(*(cleared(part, hyper) for part in memory))


class Emphasis(NamedTuple):
    trace: jax.Array
    follow_on: jax.Array  # the previous step's ρF, where F is the follow-on trace


class EmphaticTD(Rule):
    """Emphatic TD(λ) (Sutton, Mahmood and White 2016), with an interest of 1 in every state.

    F ← 1 + γρ_old·F,   z ← ρ(γλz + (λ + (1−λ)F)f),   w ← w + αδz
    """

    name, stored_name = "emphatic", "EmphaticTD()"
    standard_form = StandardForm(trace="emphatic")
    direction_is_trace = True

    def init(self, weights: jax.Array) -> Emphasis:
        return Emphasis(super().init(weights), jnp.zeros((), weights.dtype))

    def increment(
        self, memory: Emphasis, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, Emphasis]:
        follow_on = 1 + hyper.gamma * memory.follow_on
        emphasized = (hyper.lam + (1 - hyper.lam) * follow_on) * sample.features
        trace, kept = accumulating_trace(memory.trace, sample._replace(features=emphasized), hyper)
        error = td_error(weights, sample, hyper)
        return Increment(trace, error), Emphasis(kept, sample.ratio * follow_on)

    def restart(self, memory: Emphasis, hyper: Hyper) -> Emphasis:
        return Emphasis(cleared(memory.trace, hyper), jnp.zeros_like(memory.follow_on))

    def default_step(self, tabular: bool, on_simplex: bool) -> DefaultStep:
        if tabular and self.direction_is_trace:
            return VisitStep(emphatic=True)
        return super().default_step(tabular, on_simplex)
