"""What a rule is given at each step."""

from typing import Any, NamedTuple

import jax

from dualtd_jax.core.bits import Words, uniform
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.types import Flag, Index
from dualtd_jax.core.vectors import Vector, dot


class Sample(NamedTuple):
    """One transition, in the terms of a representation. Compiled code drops unused fields.

    Attributes:
      features: f, the gradient of the state's value with respect to the weights.
      next_features: f′, the same for the next state. It is zero if the step terminates.
      signal: r in primal form, (1−γ)r in dual form, and the vector (1−γ)e_s for the dual table.
      ratio: the importance ratio ρ.
      truncated: whether the episode is cut off after this step.
      step_size: this step's α, for a rule that sets `reads_step_size`.
      value: the state's estimate, on the scale of the signal. With linear features it is f·w.
      next_value: the next state's estimate, or zero if the step terminates.
      discount: γ, or zero if the step terminates.
      action: the action taken, or None if the transition does not give it.
      target_probability: π(a|s), or None if the transition does not give it.
      behavior_probability: μ(a|s), or None if the transition does not give it.
      random_bits: two fresh uint32 words, for a rule that sets `uses_random_bits`.
      is_linear: whether values are f·w. It is False for a network.
    """

    features: Vector
    next_features: Vector
    signal: jax.Array
    ratio: jax.Array
    truncated: Flag = False
    step_size: Any = None
    value: Any = None
    next_value: Any = None
    discount: Any = None
    action: Any = None
    target_probability: Any = None
    behavior_probability: Any = None
    random_bits: Words | None = None
    is_linear: bool = True

    def uniform(self, index: Index = 0) -> jax.Array:
        """A random number in (0, 1) for this step. Each index gives an independent one."""
        if self.random_bits is None:
            raise ValueError(
                "the sample has no random bits; set uses_random_bits = True in the rule"
            )
        return uniform(self.random_bits, index)


def td_error(weights: jax.Array, sample: Sample, hyper: Hyper) -> jax.Array:
    """δ = signal + γv′ − v. With linear features, (γf′ − f)·w takes one product and not two."""
    if not sample.is_linear:
        return sample.signal + hyper.gamma * sample.next_value - sample.value
    return sample.signal + dot(hyper.gamma * sample.next_features - sample.features, weights)
