"""The interfaces of simulators, which take the place of a finite problem."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax

from dualtd_jax.core import bits
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.types import Array, Flag, Index, PyTree, Scalar


class Random(NamedTuple):
    """The randomness of one call of a `Source`."""

    bits: bits.Words

    def uniform(self, index: Index = 0) -> jax.Array:
        """A random number in (0, 1). Each index gives an independent one, and an array many."""
        return bits.uniform(self.bits, index)

    def key(self) -> jax.Array:
        """A JAX key, for `jax.random`. It is the same at each call, so split it for more."""
        return bits.as_key(self.bits)


class Simulator(ABC):
    """What samplers ask of a `Source` and of an `Environment`."""

    actions: int | None
    has_policy = False  # whether its own steps give their actions and probabilities

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @abstractmethod
    def init(self, random: Random) -> PyTree:
        """The world at the start of an episode."""

    @abstractmethod
    def advance(
        self, world: PyTree, action: jax.Array | None, random: Random
    ) -> tuple[PyTree, dict[str, Any]]:
        """The next world, and the fields of the `Transition` other than its observations."""

    def observe(self, world: PyTree) -> Array:
        """What a learner sees: a state's index, or an array for function features."""
        return world

    def on_policy(self) -> "Simulator":
        """The simulator whose own steps follow the policy that is being predicted."""
        return self

    def is_built_in(self) -> bool:
        """Whether it has no users' code, so that its `repr` tells it from any other."""
        return False


class Source(Simulator):
    """A simulator written in JAX, which `sample`, `simulate` and `sweep` take as their problem.

    Unlike an `Environment`, it needs no actions and no keys. Its *world* is any pytree of arrays
    that holds the state of an episode. `init(random)` returns the first, and `observe(world)` what
    a learner sees, which by default is the world itself.

    Attributes:
      actions: how many actions there are, or None if no learner may act in it.
    """

    actions: int | None = None

    @abstractmethod
    def step(
        self, world: PyTree, action: jax.Array | None, random: Random
    ) -> tuple[PyTree, Scalar, Flag]:
        """The next world, the reward, and whether the episode has terminated.

        The action is None for a learner that only predicts. The source then follows its own policy.
        """

    def advance(
        self, world: PyTree, action: jax.Array | None, random: Random
    ) -> tuple[PyTree, dict[str, Any]]:
        """What samplers call in place of `step`."""
        found = isolated(self.step, world, action, random)
        if not isinstance(found, tuple) or len(found) != 3:
            raise ValueError("the source's step must return (world, reward, terminated)")
        return found[0], {"reward": found[1], "terminated": found[2], "action": action}
