"""Features for linear value functions. Most functions return a matrix with a row per state."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.labelled import labelled, labels_of
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.problems.problem import Problem, require_problem

__all__ = ["aggregation", "baird", "binary", "boyan", "fourier", "random", "tile_coding"]

MOST_ENTRIES = 2**31 - 1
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


def tile_coding(
    problem: Problem, tilings: int = 4, tiles: ArrayLike = 4, points: ArrayLike | None = None
) -> np.ndarray:
    """Tile coding: a binary feature for each tile of several offset grids, (S, k).

    Tiles that contain no state are left out.

    Args:
      tilings: the number of grids.
      tiles: the number of tiles across each dimension, as one number or one for each.
      points: each state's coordinates, (S, d). Default: the problem's positions on its map, or else
        the states' numbers.
    """
    require_problem(problem)
    if points is None:
        points = np.arange(problem.states) if problem.positions is None else problem.positions
    given = checks.finite_array("points", points)
    where = problem.padded(given.reshape(len(np.atleast_1d(given)), -1))
    checks.require_shape("points", where, (problem.states, where.shape[1]), "a row per state")
    tilings, dimensions = checks.whole_number("tilings", tilings, most=1024), where.shape[1]
    if np.ndim(tiles):
        checks.require_shape("tiles", tiles, (dimensions,), "a number for each dimension")
    tiles = [checks.whole_number("tiles", x) for x in np.broadcast_to(tiles, dimensions).tolist()]

    live = where[~problem.terminal]  # the grids span only the non-terminal states
    span = np.ptp(live, axis=0)
    scaled = (where - live.min(0)) / np.where(span > 0, span, 1) * tiles * (1 - 1e-12)
    # Asymmetric offsets (1, 3, 5, …), as Sutton and Barto advise, avoid diagonal artefacts.
    offsets = np.outer(np.arange(tilings), 2 * np.arange(dimensions) + 1) % tilings / tilings
    cells = [np.unique(np.floor(scaled + x), axis=0, return_inverse=True)[1] for x in offsets]
    return _indicators(problem, np.column_stack(cells))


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
    lows, highs = checks.finite_array("low", low).ravel(), checks.finite_array("high", high).ravel()
    checks.require_shape("high", highs, lows.shape, "like low")
    if not checks.is_traced((lows, highs)):
        checks.require(highs > lows, "high", highs, "pass more than low")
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


def flat_observation(observation: PyTree, size: int | None = None) -> jax.Array:
    """Flatten a pytree observation into one float vector, of length `size` if that is given."""
    point = jnp.concatenate([jnp.asarray(x, float).ravel() for x in jax.tree.leaves(observation)])
    if size is not None and len(point) != size:
        raise ValueError(f"the observation has {len(point)} numbers; pass one with {size}")
    return point


def _shape(problem: Problem, k: int) -> tuple[int, int]:
    require_problem(problem)
    return problem.states, checks.whole_number("k", k, most=MOST_ENTRIES // problem.states)


def _generator(seed: int) -> np.random.Generator:
    # Use a child stream, because the same seed also draws the problem's rewards.
    return np.random.default_rng(checks.seed_number("seed", seed)).spawn(1)[0]
