"""Policies turn one state's action values into the probabilities of its actions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper, check_positive, check_unit_interval
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.snapshots import ComparedByContents
from dualtd_jax.core.vectors import larger

_MOST_UNROLLED = 32  # Up to this many actions, the code avoids operations that kernels lack.
_ROUNDINGS_IN_A_TIE = 16


class Policy(ComparedByContents, ABC):
    """How a control learner explores. Subclass it, and pass an instance as `policy=`.

    Attributes:
      extra_settings: the policy's own settings and their defaults. It reads them from `hyper`, and
        `sweep` takes each as an axis.
    """

    extra_settings: ClassVar[Mapping[str, float]] = {}
    _ignores_scale = False  # whether a positive multiple of q gives the same probabilities

    @abstractmethod
    def probabilities(self, values: jax.Array, hyper: Hyper) -> jax.Array:
        """Each action's probability, (A,), given one state's action values, (A,).

        An action that the state does not offer has the value −inf, and is never taken. The
        probabilities of the others are normalised, so any non-negative weights will do.
        """

    def check_settings(self, hyper: Hyper) -> None:
        """Raise ValueError for extra settings, each a number or an array, that it cannot use."""

    def _distribution(
        self, values: jax.Array, offered: jax.Array | None, hyper: Hyper
    ) -> jax.Array:
        weights = jnp.asarray(isolated(self.probabilities, values, hyper), values.dtype)
        if weights.shape != values.shape:
            raise ValueError(
                f"the policy returned shape {weights.shape}; "
                f"return {values.shape}, a probability for each action"
            )
        weights = weights if offered is None else jnp.where(offered, weights, 0)
        return weights / weights.sum()

    def _sample(
        self, values: jax.Array, offered: jax.Array | None, hyper: Hyper, bits: Words
    ) -> jax.Array:
        probabilities = self._distribution(values, offered, hyper)
        totals = _running_totals(probabilities)
        threshold = _top_24_bits(bits[0]) * np.float32(2**-24) * totals[-1]
        action = (totals[:-1] <= threshold).sum(dtype=jnp.int32) if len(values) > 1 else 0
        # Once a run has diverged, its probabilities may be NaN.
        fallback = 0 if offered is None else _first(offered)
        return jnp.where(totals[-1] > 0, action, fallback).astype(jnp.int32)


class EpsilonGreedy(Policy):
    """With probability ε any offered action, and otherwise any of the best. It is the default.

    ε is the extra setting `epsilon`, 0.1 by default.
    """

    extra_settings: ClassVar[Mapping[str, float]] = {"epsilon": 0.1}
    _ignores_scale = True

    def __init_subclass__(cls) -> None:
        if cls.probabilities is not EpsilonGreedy.probabilities:  # The shortcuts no longer hold.
            cls._sample, cls._ignores_scale = Policy._sample, False  # type: ignore[method-assign]

    def probabilities(self, values: jax.Array, hyper: Hyper) -> jax.Array:
        offered = (values != -jnp.inf).astype(values.dtype)
        return hyper.epsilon * offered / offered.sum() + (1 - hyper.epsilon) * greedy_probabilities(
            values
        )

    def check_settings(self, hyper: Hyper) -> None:
        check_unit_interval("epsilon", hyper.epsilon)

    def _sample(
        self, values: jax.Array, offered: jax.Array | None, hyper: Hyper, bits: Words
    ) -> jax.Array:
        # The comparison is in float32, so that both precisions explore on the same steps.
        explores = _top_24_bits(bits[0]) < jnp.asarray(hyper.epsilon, jnp.float32) * 2.0**24
        candidates = explores | are_greedy(values)
        if offered is not None:
            candidates &= offered
        if len(values) > _MOST_UNROLLED:
            counts = jnp.cumsum(candidates, dtype=jnp.uint32)
            return (counts <= bits[1] % counts[-1]).sum(dtype=jnp.int32)
        *earlier, total = accumulate(candidates.astype(jnp.uint32))
        chosen = (bits[1] >> 6) * total >> 26
        return sum(((count <= chosen).astype(jnp.int32) for count in earlier), jnp.int32(0))


class Softmax(Policy):
    """Boltzmann exploration: an action's probability is proportional to exp(q/τ).

    τ is the extra setting `temperature`, 1 by default.
    """

    extra_settings: ClassVar[Mapping[str, float]] = {"temperature": 1.0}

    def probabilities(self, values: jax.Array, hyper: Hyper) -> jax.Array:
        weights = jnp.exp((values - values.max()) / hyper.temperature)
        return weights / weights.sum()

    def check_settings(self, hyper: Hyper) -> None:
        check_positive("temperature", hyper.temperature)


POLICIES: dict[str, type[Policy]] = {"epsilon_greedy": EpsilonGreedy, "softmax": Softmax}


def are_greedy(values: jax.Array) -> jax.Array:
    """A mask of the best actions, along the last axis. It is never empty, even beside NaN.

    Values that differ only by rounding count as tied.
    """
    if (actions := values.shape[-1]) <= _MOST_UNROLLED:
        best = reduce(larger, (values[..., i : i + 1] for i in range(actions)))
    else:
        best = values.max(-1, keepdims=True)
    return ~(values < best - _ROUNDINGS_IN_A_TIE * jnp.finfo(values.dtype).eps * jnp.abs(best))


def first_greedy(values: jax.Array) -> jax.Array:
    """The first of the best actions, along the last axis."""
    return _first(are_greedy(values))


def greedy_probabilities(values: jax.Array) -> jax.Array:
    """The uniform distribution over one state's best actions."""
    best = are_greedy(values).astype(values.dtype)
    return best / best.sum()


def _first(mask: jax.Array) -> jax.Array:
    numbers = jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1)
    return jnp.where(mask, numbers, mask.shape[-1] - 1).min(-1)


def _top_24_bits(word: jax.Array) -> jax.Array:
    return (word >> 8).astype(jnp.int32).astype(jnp.float32)


def _running_totals(numbers: jax.Array) -> jax.Array:
    unrolled = len(numbers) <= _MOST_UNROLLED
    return jnp.stack(list(accumulate(numbers))) if unrolled else jnp.cumsum(numbers)
