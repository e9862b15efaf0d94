"""A small multilayer perceptron, for those who need no library of networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.vectors import flat_observation
from dualtd_jax.learners.network import Network

Layers = list[tuple[jax.Array, jax.Array]]  # each one's weights, (inputs, outputs), and biases
_MOST_UNITS = 2**14


def mlp(sizes: Sequence[int]) -> Network:
    """A network with tanh units and a linear last layer.

    Its first weights are normal, with a variance of 1 over their layer's inputs, and its biases 0.
    It does not scale the observations.

    Args:
      sizes: the numbers in an observation, the units of each hidden layer, and the outputs. There
        is one output for prediction, and one for each action in control.

    >>> network = mlp([4, 32, 32, 2])
    >>> network.apply(network.init(jax.random.key(0)), jnp.ones(4)).shape
    (2,)
    """
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(f"sizes is {sizes!r}; pass a list such as [inputs, 32, 32, outputs]")
    checked = tuple(checks.whole_number("a layer's size", x, most=_MOST_UNITS) for x in sizes)
    return Network(_FirstLayers(checked), _forward)


@dataclass(frozen=True)
class _FirstLayers:
    """Unlike closures, two of these with the same sizes are equal, and so share compiled code."""

    sizes: tuple[int, ...]

    def __call__(self, key: jax.Array) -> Layers:
        keys = jax.random.split(key, len(self.sizes) - 1)
        return [
            (jax.random.normal(own, (inputs, outputs)) * inputs**-0.5, jnp.zeros(outputs))
            for own, (inputs, outputs) in zip(keys, pairwise(self.sizes), strict=True)
        ]


def _forward(layers: Layers, observation: PyTree) -> jax.Array:
    units = flat_observation(observation, len(layers[0][0]))
    for weights, biases in layers[:-1]:
        units = jnp.tanh(units @ weights + biases)
    return units @ layers[-1][0] + layers[-1][1]
