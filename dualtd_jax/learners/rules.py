"""Update rules, each written once: for one step of one run, on any representation."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.hyper import Hyper
from dualtd_jax.learners.vectors import Vector, dot
from dualtd_jax.snapshots import fingerprint


class Sample(NamedTuple):
    """A transition as a representation sees it."""

    features: Vector
    next_features: Vector  # zero when the step terminates
    signal: jax.Array  # r in primal form, (1−γ)r in dual form, and (1−γ)e_s for the dual table
    ratio: Any


class Increment(NamedTuple):
    """The change of the weights for a step size of 1: the outer product of the two fields."""

    direction: Vector
    error: jax.Array  # shaped like the signal


class Rule(ABC):
    """An update rule. Subclass it, and pass an instance to any learner as `rule=`."""

    def __eq__(self, other: object) -> bool:
        return fingerprint(self) == fingerprint(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def init(self, weights: jax.Array) -> Any:
        """What the rule remembers between steps. Default: a trace of zeros."""
        return jnp.zeros(len(weights), weights.dtype)

    @abstractmethod
    def increment(
        self, memory: Any, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, Any]:
        """This step's increment, and the memory for the next."""

    def restart(self, memory: Any, hyper: Hyper) -> Any:
        """The memory after an episode's last step. Default: zeros."""
        return jax.tree.map(jnp.zeros_like, memory)


class TD(Rule):
    """TD(λ) with accumulating traces, equations 1 to 6 of the paper.

    δ = signal + (γf′ − f)·w,   z ← ρ(γλz + f),   w ← w + αδz

    With `hyper.traceless`, the stored trace is neither read nor written.
    """

    def increment(
        self, memory: jax.Array, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, Any]:
        error = sample.signal + dot(hyper.gamma * sample.next_features - sample.features, weights)
        if hyper.traceless:
            return Increment(sample.ratio * sample.features, error), memory
        trace = sample.ratio * (hyper.gamma * hyper.lam * memory + sample.features)
        return Increment(trace, error), trace

    def restart(self, memory: jax.Array, hyper: Hyper) -> jax.Array:
        return memory if hyper.traceless else jnp.zeros_like(memory)
