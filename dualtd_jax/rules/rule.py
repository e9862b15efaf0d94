"""What an update rule is, and TD(λ). A rule is one step of one run, on any representation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.snapshots import fingerprint
from dualtd_jax.core.vectors import Vector, dot, length
from dualtd_jax.rules.increments import Increment


class Sample(NamedTuple):
    """A transition as a representation sees it."""

    features: Vector
    next_features: Vector  # zero when the step terminates
    signal: jax.Array  # r in primal form, (1−γ)r in dual form, and (1−γ)e_s for the dual table
    ratio: Any
    truncated: Any = False
    step_size: Any = None  # this step's α, for a rule that `reads_step_size`


class Rule(ABC):
    """An update rule. Subclass it, and pass an instance to any learner as `rule=`.

    Attributes:
      extra_settings: the rule's own settings and their defaults. It reads them from `hyper`, and
        `sweep` takes each as an axis.
      reads_step_size: whether it needs `sample.step_size`.
      applies_step_size: whether its increment is the change itself, which nothing may scale.
      shared_memory: the fields of its memory, a named tuple, that parallel streams have in common.
    """

    extra_settings: ClassVar[Mapping[str, float]] = {}
    reads_step_size = False
    applies_step_size = False
    shared_memory: ClassVar[tuple[str, ...]] = ()
    # Stored results know a built-in rule by these two. Raise the version when its numbers change.
    stored_name: ClassVar[str | None] = None
    version = 1

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and fingerprint(self) == fingerprint(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def stored_identity(self) -> str | None:
        """The rule's name in stored results, which no subclass inherits."""
        name = vars(type(self)).get("stored_name")
        return name if name is None or self.version == 1 else f"{name}, version {self.version}"

    def init(self, weights: jax.Array) -> Any:
        """What the rule remembers between steps. Default: a trace of zeros."""
        return empty_trace(weights)

    @abstractmethod
    def increment(
        self, memory: Any, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment | list[Increment], Any]:
        """This step's increment, or a list of them to add up, and the memory for the next."""

    def restart(self, memory: Any, hyper: Hyper) -> Any:
        """The memory after an episode's last step. Default: zeros."""
        return jax.tree.map(jnp.zeros_like, memory)

    def check_settings(self, hyper: Hyper) -> None:  # noqa: B027
        """Raise ValueError for extra settings, each a number or an array, that it cannot use."""

    def _first_memory(self, weights: jax.Array, extent: Any) -> Any:
        """`init`, given each feature's largest size, or None."""
        return isolated(self.init, weights)

    def _reach(self, memory: Any, sample: Sample, hyper: Hyper) -> jax.Array:
        """What a step of size 1 can do to a value. No default step size exceeds its inverse."""
        return jnp.maximum(sample.ratio, 1) * length(sample.features) ** 2


class TD(Rule):
    """TD(λ) with accumulating traces, equations 1 to 6 of the paper.

    δ = signal + (γf′ − f)·w,   z ← ρ(γλz + f),   w ← w + αδz

    With `hyper.traceless`, the stored trace is neither read nor written.
    """

    stored_name = "TD()"

    def increment(
        self, memory: jax.Array, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increment, Any]:
        error = td_error(weights, sample, hyper)
        trace, memory = accumulating_trace(memory, sample, hyper)
        return Increment(trace, error), memory

    def restart(self, memory: jax.Array, hyper: Hyper) -> jax.Array:
        return cleared(memory, hyper)


def td_error(weights: jax.Array, sample: Sample, hyper: Hyper) -> jax.Array:
    return sample.signal + dot(hyper.gamma * sample.next_features - sample.features, weights)


def empty_trace(weights: jax.Array) -> jax.Array:
    return jnp.zeros(len(weights), weights.dtype)


def accumulating_trace(stored: jax.Array, sample: Sample, hyper: Hyper) -> tuple[Vector, Any]:
    """ρ(γλz + f), and the trace to store."""
    if hyper.traceless:
        return sample.ratio * sample.features, stored
    trace = sample.ratio * (hyper.gamma * hyper.lam * stored + sample.features)
    return trace, trace


def cleared(stored: jax.Array, hyper: Hyper) -> jax.Array:
    return stored if hyper.traceless else jnp.zeros_like(stored)
