"""Bases for continuous observations: each row is a distribution over some recorded steps."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from dualtd_jax.bases.chains import checked_discounts, listed
from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.hyper import check_positive
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import safe_root
from dualtd_jax.features import flat_observation
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.validation import checked_log

MOST_ANCHORS = 10_000


def kernel(
    steps: Transition | Log, gammas: Any, widths: Any = (0.1, 0.3), anchors: int = 512
) -> "KernelBases":
    """The M of a chain between recorded steps, at each of `widths` and then each of `gammas`.

    An observation is spread over the steps that start near it, with Gaussian weights, as in
    Ormoneit and Sen (2002). Each step leads to its next observation, which is spread again.

    Args:
      steps: of the policy to evaluate, or with their `ratio`. They need not follow each other.
      gammas: discounts below 1. Give some on either side of the one to be learned.
      widths: of the Gaussian, in standard deviations of each coordinate.
      anchors: how many of the valid steps to use, spread over them all.

    >>> steps = Transition(state=[0.0, 1.0], reward=[3, 0], next_state=[1.0, 0.0])
    >>> print(kernel(steps, gammas=[0, 0.5], widths=[0.1]).apply()(0.1).round(4))
    [3. 2.]
    """
    steps, count = checked_log(steps.steps if isinstance(steps, Log) else steps, None)
    gammas, widths = checked_discounts("gammas", listed("gammas", gammas)), listed("widths", widths)
    check_positive("widths", widths)
    if not count or not (
        checks.is_traced((steps.valid, steps.ratio)) or np.any(steps.valid * steps.ratio)
    ):
        raise ValueError("steps has none that is valid and has a ratio above 0; pass some")
    anchors = min(checks.whole_number("anchors", anchors, most=MOST_ANCHORS), count)
    return _built(steps.broadcast(), gammas, widths, jnp.arange(anchors))


@pytrees.register
@dataclass(frozen=True, eq=False)
class KernelBases:
    """What `kernel` returns. `steps` are its anchors; an episode that terminates pays no more."""

    steps: Transition  # with flat observations
    scale: Any  # of each coordinate
    gammas: Any
    widths: Any

    def apply(self, reward: Any = None) -> Partial:
        """Γ as a function of one observation, for a reward per anchor. Default: their own."""
        reward = self.steps.reward if reward is None else checks.finite_array("reward", reward)
        checks.require_shape("reward", reward, self.steps.reward.shape, "one for each anchor")
        return Partial(
            _smoothed, self, _products(self, jnp.asarray(reward, float)[:, None])[..., 0]
        )

    def rows(self, observation: Any) -> jax.Array:
        """One observation's row of each basis, (k, anchors). The rest of 1 has terminated."""
        products = _products(self, jnp.eye(len(self.steps.reward)))
        return jax.vmap(_smoothed, (None, -1, None), -1)(self, products, observation)

    def spread(self, point: jax.Array) -> jax.Array:
        """The point's distribution over the anchors, at each width."""
        squares = jnp.square((self.steps.state - point) / self.scale).sum(1)
        # Measured from the nearest anchor, so that some weight is left far from all of them.
        near = jnp.exp(
            (lax.stop_gradient(squares.min()) - squares) / (2 * self.widths[:, None] ** 2)
        )
        weights = near * self.steps.ratio
        return weights / weights.sum(1, keepdims=True)


@jax.jit
def _built(steps: Transition, gammas: Any, widths: Any, numbers: jax.Array) -> KernelBases:
    usable = jnp.cumsum(steps.valid & (steps.ratio > 0))
    # One from each stretch, at random: even steps could all fall on one phase of an episode.
    places = numbers + jax.random.uniform(jax.random.key(0), numbers.shape, jnp.float32)
    spaced = (places * (usable[-1] / len(numbers))).astype(usable.dtype)
    spaced = jnp.minimum(jnp.where(usable[-1] > len(numbers), spaced, numbers), usable[-1] - 1)
    steps = jax.tree.map(lambda x: x[jnp.searchsorted(usable, spaced + 1)], steps)
    distinct = numbers < usable[-1]  # any further anchors repeat the last, and get no weight
    points, following = (jax.vmap(flat_observation)(x) for x in (steps.state, steps.next_state))
    following = jnp.where(steps.terminated[:, None], points, following)  # which may be NaN
    scale = safe_root(points.var(0, where=distinct[:, None]))
    varies = scale > 10 * jnp.finfo(scale.dtype).eps * jnp.abs(points).max(0)
    steps = Transition(
        points, steps.reward, following, steps.terminated, ratio=steps.ratio * distinct
    )
    return KernelBases(steps.broadcast(), jnp.where(varies, scale, 1), gammas, widths)


@jax.jit
def _products(bases: KernelBases, paid: jax.Array) -> jax.Array:
    """Each anchor's row of M times each column of `paid`, (widths, gammas, anchors, columns)."""
    moves = jax.vmap(bases.spread, out_axes=1)(bases.steps.next_state)

    def solved(moves: jax.Array, gamma: jax.Array) -> jax.Array:
        system = jnp.eye(len(moves)) - gamma * jnp.where(bases.steps.terminated[:, None], 0, moves)
        return jnp.linalg.solve(system, (1 - gamma) * paid)

    return lax.map(lambda moves: lax.map(lambda gamma: solved(moves, gamma), bases.gammas), moves)


def _smoothed(bases: KernelBases, products: jax.Array, observation: Any) -> jax.Array:
    point = flat_observation(observation, len(bases.scale))
    return (bases.spread(point)[:, None] * products).sum(-1).ravel()
