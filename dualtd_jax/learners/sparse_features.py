"""Features of which each observation has only a few: tile coding, and a user's own."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.vectors import Sparse, flat_observation

# Odd numbers whose products spread a tile's coordinates over all bits, as in MurmurHash3.
_MIXERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


class SparseFeatures(ABC):
    """Features of which each observation has a few. A learner's step touches only those.

    Attributes:
      size: how many features there are.
      active: how many of them an observation has.
    """

    size: int
    active: int
    is_distinct = False  # whether an observation's indices are known to differ

    @abstractmethod
    def at(self, observation: PyTree) -> Sparse:
        """One observation's features. Their `dense()` is the whole vector."""

    def user_code(self) -> dict[str, Any]:
        return {}

    def stored_attributes(self) -> dict[str, object] | None:
        """What built-in features were made from. The keys are part of the file format."""
        return None


@pytrees.register
@dataclass(frozen=True, eq=False)
class OwnFeatures(SparseFeatures):
    function: Any
    size: int = field(metadata=pytrees.STATIC)
    active: int = field(metadata=pytrees.STATIC)

    def at(self, observation: PyTree) -> Sparse:
        found = self.function(observation)
        indices, values = found if isinstance(found, tuple) else (found, np.ones(self.active))
        indices, values = jnp.asarray(indices), jnp.asarray(values, float)
        for name, array in ("indices", indices), ("values", values):
            checks.require_shape(f"the features' {name}", array, (self.active,), "as `active` says")
        if not jnp.issubdtype(indices.dtype, jnp.integer):
            raise ValueError(f"the features' indices are {indices.dtype}; return whole numbers")
        # JAX would clamp an index that is out of range, and so learn for another feature.
        in_range = (indices >= 0) & (indices < self.size)
        indices, values = jnp.where(in_range, indices, 0), jnp.where(in_range, values, jnp.nan)
        entries = zip(jnp.unstack(indices.astype(jnp.int32)), jnp.unstack(values), strict=True)
        return Sparse(self.size, tuple(entries))

    def user_code(self) -> dict[str, Any]:
        return {"features": self.function}


@pytrees.register
@dataclass(frozen=True, eq=False)
class TileCoding(SparseFeatures):
    """Each tiling has an equal part of the indices, so hashing never joins two tilings' tiles."""

    low: Any
    high: Any
    tiles: tuple[int, ...] = field(metadata=pytrees.STATIC)  # across each dimension
    active: int = field(metadata=pytrees.STATIC)  # the number of tilings
    size: int = field(metadata=pytrees.STATIC)

    is_distinct = True

    def at(self, observation: PyTree) -> Sparse:
        tilings, part = self.active, self.size // self.active
        point, parts = (
            flat_observation(observation, len(self.tiles)),
            np.multiply(self.tiles, tilings),
        )
        # A coordinate counts in parts of a tile, of which there is one for each tiling.
        scaled = (point - self.low) * (parts / (self.high - self.low))
        inside = jnp.where(scaled > 0, jnp.where(scaled < parts, scaled, parts), 0)
        coordinates = inside.astype(jnp.int32).astype(jnp.uint32)
        is_hashed, numbers = part < cells(self.tiles), jnp.arange(tilings, dtype=jnp.uint32)
        indices = numbers if is_hashed else jnp.zeros_like(numbers)
        offsets = tiling_offsets(tilings, len(self.tiles)).astype(np.uint32).T
        for coordinate, offset, count in zip(coordinates, offsets, self.tiles, strict=True):
            tile = jax.lax.div(coordinate + offset, np.uint32(tilings))
            indices = _mixed(indices, tile) if is_hashed else indices * (count + 1) + tile
        indices = jax.lax.rem(indices, np.uint32(part)) if is_hashed else indices
        each = jnp.unstack((indices + numbers * part).astype(jnp.int32))
        return Sparse(self.size, tuple((index, 1.0) for index in each), distinct=True)

    def stored_attributes(self) -> dict[str, object]:
        sizes = {"tiles": self.tiles, "tilings": self.active, "size": self.size}
        return {"low": self.low, "high": self.high, **sizes}


def cells(tiles: tuple[int, ...]) -> int:
    """The tiles of one tiling, which needs one more in each dimension to cover its offset."""
    return math.prod(count + 1 for count in tiles)


def tiling_offsets(tilings: int, dimensions: int) -> np.ndarray:
    """In parts of a tile. Asymmetric ones (1, 3, 5, …), as Sutton and Barto advise, avoid
    diagonal artefacts."""
    return np.outer(np.arange(tilings), 2 * np.arange(dimensions) + 1) % tilings


def _mixed(state: jax.Array, word: jax.Array) -> jax.Array:
    state = (state * _MIXERS[1] + word + 1) * _MIXERS[0]
    state = (state ^ state >> 15) * _MIXERS[1]
    return state ^ state >> 16
