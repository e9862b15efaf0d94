"""Bases for continuous observations, whose rows are distributions over recorded transitions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from dualtd_jax.bases.chains import checked_discounts, listed
from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.hyper import check_positive
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.core.vectors import flat_observation, safe_root
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.validation import checked_log

MOST_ANCHORS = 10_000


def kernel(
    steps: Transition | Log, gammas: ArrayLike, widths: ArrayLike = (0.1, 0.3), anchors: int = 512
) -> "KernelBases":
    """Kernel-based bases: the occupancy matrix M of a Markov chain on recorded transitions.

    As in Ormoneit and Sen (2002), a Gaussian kernel spreads an observation over the transitions
    that start near it, the anchors. Each anchor leads to its next observation, which is spread in
    turn. There is a basis for each of `widths` and, within that, each of `gammas`.

    Args:
      steps: transitions of the target policy, or with their `ratio`. They need not be consecutive.
      gammas: discounts below 1. Give some on either side of the one to be learned.
      widths: the kernel's bandwidths, in standard deviations of each coordinate.
      anchors: how many of the valid transitions to use. They are taken from all over `steps`.

    >>> steps = Transition(state=[0.0, 1.0], reward=[3, 0], next_state=[1.0, 0.0])
    >>> print(kernel(steps, gammas=[0, 0.5], widths=[0.1]).apply()(0.1).round(4))
    [3. 2.]
    """
    steps, count = checked_log(steps.steps if isinstance(steps, Log) else steps, None)
    gammas, widths = checked_discounts("gammas", listed("gammas", gammas)), listed("widths", widths)
    check_positive("widths", widths)
    is_traced = checks.is_traced((steps.valid, steps.ratio))
    if not count or not (is_traced or np.any(steps.valid * steps.ratio)):
        raise ValueError("steps has none that is valid and has a ratio above 0; pass some")
    anchors = min(checks.whole_number("anchors", anchors, most=MOST_ANCHORS), count)
    return _built(steps.broadcast(), gammas, widths, jnp.arange(anchors))


@pytrees.register
@dataclass(frozen=True, eq=False)
class KernelBases:
    """The bases that `kernel` returns. There are no more rewards after an episode terminates."""

    steps: Transition  # the anchors, with flattened observations
    scale: jax.Array  # each coordinate's standard deviation
    gammas: Array
    widths: Array

    def apply(self, reward: ArrayLike | None = None) -> Partial:
        """The features Γ as a function of an observation. `reward` defaults to the anchors' own."""
        reward = self.steps.reward if reward is None else checks.finite_array("reward", reward)
        checks.require_shape("reward", reward, self.steps.reward.shape, "one for each anchor")
        products = _products(self, jnp.asarray(reward, float)[:, None])
        return Partial(_smoothed, self, products[..., 0])

    def rows(self, observation: PyTree) -> jax.Array:
        """Each basis's row for an observation, (k, anchors). The missing mass has terminated."""
        products = _products(self, jnp.eye(len(self.steps.reward)))
        return jax.vmap(_smoothed, (None, -1, None), -1)(self, products, observation)

    def spread(self, point: jax.Array) -> jax.Array:
        """The point's distribution over the anchors at each width, (widths, anchors)."""
        squares = jnp.square((self.steps.state - point) / self.scale).sum(1)
        # Measure from the nearest anchor, so that the weights never all underflow.
        closeness = lax.stop_gradient(squares.min()) - squares
        near = jnp.exp(closeness / (2 * self.widths[:, None] ** 2))
        weights = near * self.steps.ratio
        return weights / weights.sum(1, keepdims=True)


@jax.jit
def _built(steps: Transition, gammas: Array, widths: Array, numbers: jax.Array) -> KernelBases:
    usable = jnp.cumsum(steps.valid & (steps.ratio > 0))
    # Stratified sampling, since evenly spaced anchors could all fall on one phase of an episode.
    places = numbers + jax.random.uniform(jax.random.key(0), numbers.shape, jnp.float32)
    spaced = (places * (usable[-1] / len(numbers))).astype(usable.dtype)
    spaced = jnp.minimum(jnp.where(usable[-1] > len(numbers), spaced, numbers), usable[-1] - 1)
    steps = jax.tree.map(lambda x: x[jnp.searchsorted(usable, spaced + 1)], steps)
    distinct = numbers < usable[-1]  # any further anchors repeat the last, and get no weight
    points, following = (jax.vmap(flat_observation)(x) for x in (steps.state, steps.next_state))
    following = jnp.where(steps.terminated[:, None], points, following)  # it may be NaN there
    scale = safe_root(points.var(0, where=distinct[:, None]))
    varies = scale > 10 * jnp.finfo(scale.dtype).eps * jnp.abs(points).max(0)
    steps = Transition(
        points, steps.reward, following, steps.terminated, ratio=steps.ratio * distinct
    )
    return KernelBases(steps.broadcast(), jnp.where(varies, scale, 1), gammas, widths)


@jax.jit
def _products(bases: KernelBases, rewards: jax.Array) -> jax.Array:
    """Each anchor's row of M times each column of `rewards`, (widths, gammas, anchors, columns)."""
    matrix = jax.vmap(bases.spread, out_axes=1)(bases.steps.next_state)

    def solved(matrix: jax.Array, gamma: jax.Array) -> jax.Array:
        system = jnp.eye(len(matrix)) - gamma * jnp.where(
            bases.steps.terminated[:, None], 0, matrix
        )
        return jnp.linalg.solve(system, (1 - gamma) * rewards)

    return lax.map(
        lambda matrix: lax.map(lambda gamma: solved(matrix, gamma), bases.gammas), matrix
    )


def _smoothed(bases: KernelBases, products: jax.Array, observation: PyTree) -> jax.Array:
    point = flat_observation(observation, len(bases.scale))
    return (bases.spread(point)[:, None] * products).sum(-1).ravel()
