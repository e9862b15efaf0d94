"""Features for linear value functions. Most functions return a matrix with a row per state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.labelled import labelled, labels_of
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.core.vectors import flat_observation
from dualtd_jax.learners.adapter import as_pytree
from dualtd_jax.learners.sparse_features import (
    OwnFeatures,
    SparseFeatures,
    TileCoding,
    cells,
    tiling_offsets,
)
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sources.source import Simulator

__all__ = ["aggregation", "baird", "binary", "boyan", "fourier", "random", "sparse", "tile_coding"]

MOST_ENTRIES = 2**31 - 1
MOST_ACTIVE, MOST_SPARSE_FEATURES = 256, 2**28
MOST_FOURIER_FEATURES = 10**6


def random(problem: Problem, k: int = 5, seed: int = 0, constant: bool = False) -> np.ndarray:
    """The paper's random features φ, (S, k): N(0, 1) entries, and zeros for terminal states.

    With `constant`, the first of the k features is 1 instead.
    """
    features = _generator(seed).standard_normal(_shape(problem, k))
    features[:, : bool(constant)] = 1
    return labelled(features * ~problem.terminal[:, None], labels_of(problem))


def binary(problem: Problem, k: int = 6, active: int = 3, seed: int = 0) -> np.ndarray:
    """Random binary features as in the Collision task, (S, k), with `active` ones in each row.

    Terminal states get zeros.
    """
    shape = _shape(problem, k)
    ones = np.arange(shape[1]) < checks.whole_number("active", active, most=shape[1])
    features = _generator(seed).permuted(np.broadcast_to(ones, shape), axis=1)
    return labelled(1.0 * features * ~problem.terminal[:, None], labels_of(problem))


def aggregation(problem: Problem, groups: ArrayLike) -> np.ndarray:
    """State aggregation: a one-hot feature for each group of states, (S, groups).

    Args:
      groups: each state's group, (S,), or how many equal groups of consecutive states to make.

    >>> from dualtd_jax.problems import baird_star
    >>> aggregation(baird_star(), 2).sum(0).tolist()
    [4.0, 3.0]
    """
    require_problem(problem)
    return _indicators(problem, group_numbers(problem.padded(groups), problem.terminal)[:, None])


def sparse(function: Callable[[Any], Any], size: int, active: int) -> SparseFeatures:
    """Your own sparse features, for `td`, `sarsa` and `q_learning`.

    Args:
      function: a JAX function from one observation to the indices of its features, (active,), or
        to a tuple of those and their values. Values default to 1, and add up at an equal index.
      size: how many features there are. An index outside that range makes the run diverge.
      active: how many indices an observation has. Pad with values of 0.

    >>> sparse(lambda state: jnp.array([state, 3]), size=4, active=2).at(1).dense().tolist()
    [0.0, 1.0, 0.0, 1.0]
    """
    if not callable(function):
        raise ValueError(f"function is a {type(function).__name__}; pass a JAX function")
    size = checks.whole_number("size", size, most=MOST_SPARSE_FEATURES)
    active = checks.whole_number("active", active, most=MOST_ACTIVE)
    return OwnFeatures(as_pytree(function), size, active)


def tile_coding(
    problem: Problem | Simulator | tuple[ArrayLike, ArrayLike],
    tilings: int = 4,
    tiles: ArrayLike = 4,
    points: ArrayLike | None = None,
    size: int = 2**18,
) -> Any:
    """Tile coding: a binary feature for each tile of several offset grids.

    For a finite problem that is a matrix, (S, k), without the tiles that contain no state. For an
    environment it is sparse features of its observations. A step size is per weight, so divide
    yours by the number of tilings.

    Args:
      problem: a problem; an environment with `low` and `high`; or a pair of such bounds. An
        observation beyond them has the tiles at the edge.
      tilings: the number of grids.
      tiles: the number of tiles across each dimension, as one number or one for each.
      points: for a problem, each state's coordinates, (S, d). Default: its positions on its map, or
        else the states' numbers.
      size: for observations, the most features. More tiles than that share them by hashing.

    >>> tiles = tile_coding(([0, 0], [1, 1]), tilings=2, tiles=2)
    >>> tiles.size, np.flatnonzero(tiles.at(np.array([0.3, 0.9])).dense()).tolist()
    (18, [1, 14])
    """
    if isinstance(problem, Simulator | tuple):
        if points is not None:
            raise ValueError("points are for a finite problem; remove them")
        return _tiles_of_observations(problem, tilings, tiles, size)
    require_problem(problem)
    if points is None:
        points = np.arange(problem.states) if problem.positions is None else problem.positions
    given = checks.finite_array("points", points)
    where = problem.padded(given.reshape(len(np.atleast_1d(given)), -1))
    checks.require_shape("points", where, (problem.states, where.shape[1]), "a row per state")
    tilings, dimensions = checks.whole_number("tilings", tilings, most=1024), where.shape[1]
    counts = _tile_counts(tiles, dimensions)

    live = where[~problem.terminal]  # the grids span only the non-terminal states
    span = np.ptp(live, axis=0)
    scaled = (where - live.min(0)) / np.where(span > 0, span, 1) * counts * (1 - 1e-12)
    offsets = tiling_offsets(tilings, dimensions) / tilings
    groups = [np.unique(np.floor(scaled + x), axis=0, return_inverse=True)[1] for x in offsets]
    return _indicators(problem, np.column_stack(groups))


def _tiles_of_observations(source: Any, tilings: int, tiles: ArrayLike, size: int) -> TileCoding:
    bounds = source
    if isinstance(source, Simulator):
        bounds = getattr(source, "low", None), getattr(source, "high", None)
    if len(bounds) != 2 or any(bound is None for bound in bounds):
        raise ValueError(
            "tile coding needs the observations' bounds; pass (low, high) in place of the problem"
        )
    low, high = _bounds(*bounds)
    tilings = checks.whole_number("tilings", tilings, most=MOST_ACTIVE)
    counts = _tile_counts(tiles, len(low), most=2**24 // tilings)  # which float32 tells apart
    size = checks.whole_number("size", size, least=tilings, most=MOST_SPARSE_FEATURES)
    return TileCoding(low, high, counts, tilings, tilings * min(cells(counts), size // tilings))


def _tile_counts(
    tiles: ArrayLike, dimensions: int, most: int = checks.LARGEST_COUNT
) -> tuple[int, ...]:
    if np.ndim(tiles):
        checks.require_shape("tiles", tiles, (dimensions,), "a number for each dimension")
    each = np.broadcast_to(tiles, dimensions).tolist()
    return tuple(checks.whole_number("tiles", count, most=most) for count in each)


def _bounds(low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
    lows, highs = checks.finite_array("low", low).ravel(), checks.finite_array("high", high).ravel()
    checks.require_shape("high", highs, lows.shape, "like low")
    if not checks.is_traced((lows, highs)):
        checks.require(highs > lows, "high", highs, "pass more than low")
    return lows, highs


def group_numbers(groups: ArrayLike, terminal: np.ndarray) -> np.ndarray:
    """Each state's group, numbered from 0. Terminal states do not count towards a group's size."""
    states = len(terminal)
    if not np.ndim(groups):
        rank = np.maximum(np.cumsum(~terminal) - 1, 0)
        return rank * checks.whole_number("groups", groups, most=states) // (rank[-1] + 1)
    checks.require_shape("groups", groups, (states,), "a group for each state")
    return np.unique(groups, return_inverse=True)[1]


def _indicators(problem: Problem, partitions: np.ndarray) -> np.ndarray:
    """A column for each group of each column of `partitions` that has a non-terminal state."""
    live = np.flatnonzero(~problem.terminal)
    groups = partitions[live] + (partitions.max() + 1) * np.arange(partitions.shape[1])
    used, columns = np.unique(groups, return_inverse=True)
    features = np.zeros(_shape(problem, len(used)))
    features[live[:, None], columns.reshape(groups.shape)] = 1
    return labelled(features, labels_of(problem))


def boyan(problem: Problem, k: int = 4) -> np.ndarray:
    """Boyan's features, which interpolate between `k` evenly spaced states, the last state first.

    >>> from dualtd_jax.problems import boyan_chain
    >>> boyan(boyan_chain())[11].tolist()
    [0.75, 0.25, 0.0, 0.0]
    """
    states, k = _shape(problem, k)
    distance = np.linspace(k - 1, 0, states)[:, None] - np.arange(k)
    return labelled(np.maximum(1 - np.abs(distance), 0), labels_of(problem))


def baird(problem: Problem) -> np.ndarray:
    """The features of Baird's star, (S, S + 1): 2wᵢ + w₈ in the upper states, w₇ + 2w₈ below."""
    require_problem(problem)
    states, _ = _shape(problem, problem.states + 1)
    features = np.c_[2 * np.eye(states), np.ones(states)]
    features[-1, -2:] = 1, 2
    return labelled(features, labels_of(problem))


def fourier(low: ArrayLike, high: ArrayLike, order: int = 3) -> Partial:
    """The Fourier basis of Konidaris et al. (2011), as a function of one observation.

    With the observation scaled from [`low`, `high`] to x in [0, 1], there is a feature cos(πc·x)
    for each c in {0, …, `order`}ᵈ.

    >>> print(fourier(low=[0], high=[4], order=2)(4.0))
    [ 1. -1.  1.]
    """
    lows, highs = _bounds(low, high)
    terms, dimensions = checks.whole_number("order", order, least=0) + 1, len(lows)
    if terms**dimensions > MOST_FOURIER_FEATURES:
        raise ValueError(
            f"order {order} in {dimensions} dimensions gives over {MOST_FOURIER_FEATURES:,} "
            "features; lower it"
        )
    c = np.arange(terms**dimensions)[:, None] // terms ** np.arange(dimensions)[::-1] % terms
    return Partial(_cosines, lows, np.pi * c / (highs - lows))


def _cosines(low: Array, frequencies: Array, observation: PyTree) -> jax.Array:
    return jnp.cos((frequencies * (flat_observation(observation, len(low)) - low)).sum(1))


def _shape(problem: Problem, k: int) -> tuple[int, int]:
    require_problem(problem)
    return problem.states, checks.whole_number("k", k, most=MOST_ENTRIES // problem.states)


def _generator(seed: int) -> np.random.Generator:
    # Use a child stream, because the same seed also draws the problem's rewards.
    return np.random.default_rng(checks.seed_number("seed", seed)).spawn(1)[0]
