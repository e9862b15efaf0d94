"""Gradient-TD rules. They descend the projected Bellman error (MSPBE), so are stable off-policy."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper, check_at_least_zero, check_positive
from dualtd_jax.core.vectors import dot, length, when
from dualtd_jax.rules.increments import Increment, added
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.sample import Sample, td_error
from dualtd_jax.rules.standard_form import StandardForm
from dualtd_jax.rules.td import accumulating_trace, cleared


class Secondary(NamedTuple):
    trace: jax.Array
    weights: jax.Array  # the secondary weights h, for which f·h estimates the λ-return's error


class GradientRule(Rule):
    """w ← w + α[leading term − γ(1−λ)(z·h)f′],   h ← h + ηα[δz − (f·h)f − βh]"""

    extra_settings: ClassVar[Mapping[str, float]] = {"eta": 1.0}
    reads_step_size = True
    shared_memory = ("weights",)

    def init(self, weights: jax.Array) -> Secondary:
        return Secondary(super().init(weights), jnp.zeros_like(weights))

    def increment(
        self, memory: Secondary, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[list[Increment], Secondary]:
        (trace, kept), secondary = accumulating_trace(memory.trace, sample, hyper), memory.weights
        sampled = Increment(trace, td_error(weights, sample, hyper))
        expected = Increment(sample.features, dot(sample.features, secondary))
        # This λ belongs to the next step, which has no trace if this one is truncated.
        bootstrap = when(sample.truncated, lambda _: hyper.gamma, hyper.gamma * (1 - hyper.lam))
        correction = Increment(sample.next_features, -bootstrap * dot(trace, secondary))

        rate = hyper.eta * sample.step_size
        if (decay := self.regularization(hyper)) is not None:
            secondary = secondary - rate * decay * secondary
        secondary, _ = added((secondary, None), [sampled.times(rate), expected.times(-rate)])
        return [self._leading(sampled, expected), correction], Secondary(kept, secondary)

    def restart(self, memory: Secondary, hyper: Hyper) -> Secondary:
        return memory._replace(trace=cleared(memory.trace, hyper))

    def check_settings(self, hyper: Hyper) -> None:
        check_positive("eta", hyper.eta)
        if (decay := self.regularization(hyper)) is not None:
            check_at_least_zero("beta", decay)

    def regularization(self, hyper: Hyper) -> jax.Array | None:
        """The rate β at which h decays, or None if it does not."""
        return None

    def _reach(self, memory: Secondary, sample: Sample, hyper: Hyper) -> jax.Array:
        trace, own = accumulating_trace(memory.trace, sample, hyper)[0], length(sample.features)
        longer = jnp.maximum(own, length(sample.next_features))
        reach = jnp.maximum(length(trace), own) * longer * jnp.maximum(hyper.eta, 1)
        decay = self.regularization(hyper)
        return reach if decay is None else reach + hyper.eta * decay

    @abstractmethod
    def _leading(self, sampled: Increment, expected: Increment) -> Increment:
        """The first term of the update of w, chosen from δz and its estimate (f·h)f."""


class GTD2(GradientRule):
    """GTD2 (Sutton et al. 2009), with traces as in Ghiassian and Sutton (2021).

    w ← w + α[(f·h)f − γ(1−λ)(z·h)f′],   h ← h + ηα[δz − (f·h)f]

    Its extra setting is `eta`, 1 by default.
    """

    name, stored_name = "gtd2", "GTD2()"
    standard_form = StandardForm(update="gtd2")

    def _leading(self, sampled: Increment, expected: Increment) -> Increment:
        return expected


class TDC(GradientRule):
    """TD with a gradient correction (Sutton et al. 2009). With traces it is Maei's (2011) GTD(λ).

    w ← w + α[δz − γ(1−λ)(z·h)f′],   h ← h + ηα[δz − (f·h)f]

    Its extra setting is `eta`, 1 by default.
    """

    name, stored_name = "tdc", "TDC()"
    standard_form = StandardForm(update="tdc")

    def _leading(self, sampled: Increment, expected: Increment) -> Increment:
        return sampled


class TDRC(TDC):
    """TD with regularised corrections (Ghiassian et al. 2020): TDC whose h also decays by ηαβh.

    Its extra settings are `eta` and `beta`, both 1 by default.
    """

    name, stored_name = "tdrc", "TDRC()"
    standard_form = StandardForm(update="tdc", regularization="beta")
    extra_settings: ClassVar[Mapping[str, float]] = {"eta": 1.0, "beta": 1.0}

    def regularization(self, hyper: Hyper) -> jax.Array | None:
        return hyper.beta
