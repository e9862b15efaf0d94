"""The interface of a simulator that a user writes, in place of a finite problem."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax

from dualtd_jax.core import bits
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


class Source(ABC):
    """A simulator written in JAX, which `sample`, `simulate` and `sweep` take as their problem.

    Its *world* is any pytree of arrays that holds the state of an episode. It has no exact
    solution, so a run on it needs your own `error=` function, whose true values are None.

    Attributes:
      actions: how many actions there are, or None if no learner may act in it.
    """

    actions: int | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @abstractmethod
    def init(self, random: Random) -> PyTree:
        """The world at the start of an episode."""

    @abstractmethod
    def step(
        self, world: PyTree, action: jax.Array | None, random: Random
    ) -> tuple[PyTree, Scalar, Flag]:
        """The next world, the reward, and whether the episode has terminated.

        The action is None for a learner that only predicts. The source then follows its own policy.
        """

    def observe(self, world: PyTree) -> Array:
        """What a learner sees: a state's index, or an array for function features."""
        return world
